//! Finds the CPUs near the GPUs and NICs that Kubernetes gave a container.
//!
//! This reads sysfs for each new container, and does not use the `Topology`. Drivers are loaded and
//! virtual functions are created long after the plugin starts, and the plugin's own container may
//! not be allowed to open any GPU.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use pinfold::CpuSet;
use pinfold::machine::PciAddress;

use crate::api;

const NVIDIA_MAJOR: i64 = 195;
/// A pod's author controls the variables, so only this many device names are looked up.
const MAX_NAMES: usize = 256;

struct NvidiaGpu {
    pci: PciAddress,
    uuid: Option<String>,
    minor: Option<i64>,
}

/// The CPUs that are local to a container's GPUs or, without GPUs, to its NICs. `root` is the
/// directory that holds `sys/` and `proc/`.
pub fn near_devices(root: &Path, container: &api::Container) -> CpuSet {
    let nvidia = LazyCell::new(|| nvidia_gpus(root));
    let mut addresses = BTreeSet::new();

    // A privileged container has all of the host's device nodes, so they say nothing. Only such a
    // container has `/dev/kmsg`.
    let nodes = &container.linux.devices;
    let is_privileged = nodes.iter().any(|node| node.path == "/dev/kmsg");
    for node in nodes.iter().filter(|it| it.kind == "c" && !is_privileged) {
        let group = node.path.strip_prefix("/dev/vfio/");
        if let Some(group) = group.and_then(|group| group.parse::<u32>().ok()) {
            let members = root.join(format!("sys/kernel/iommu_groups/{group}/devices"));
            addresses.extend(addresses_in(&members));
        } else if node.major == NVIDIA_MAJOR {
            let gpu = nvidia.iter().find(|gpu| gpu.minor == Some(node.minor));
            addresses.extend(gpu.map(|gpu| gpu.pci));
        } else {
            let link = root.join(format!("sys/dev/char/{}:{}", node.major, node.minor));
            let path = fs::read_link(link).unwrap_or_default();
            let mut upwards = path.iter().rev();
            addresses.extend(upwards.find_map(|part| part.to_str()?.parse::<PciAddress>().ok()));
        }
    }

    for (name, is_nvidias) in names(container).take(MAX_NAMES) {
        addresses.extend(name.parse().ok().or_else(|| {
            let gpus = is_nvidias.then(|| &*nvidia)?;
            // `0:1` and `MIG-GPU-UUID/1/0` are instances of a GPU.
            let name = name.trim_start_matches("MIG-").split([':', '/']).next()?;
            let gpu = match name.parse::<usize>() {
                Ok(index) => gpus.get(index),
                Err(_) => gpus.iter().find(|gpu| gpu.uuid.as_deref() == Some(name)),
            };
            Some(gpu?.pci)
        }));
    }

    let (mut near_gpus, mut near_nics) = (CpuSet::new(), CpuSet::new());
    for pci in addresses {
        let read =
            |file| fs::read_to_string(root.join(format!("sys/bus/pci/devices/{pci}/{file}")));
        let near = match read("class").unwrap_or_default().get(..4) {
            // Display controllers, coprocessors and accelerators.
            Some("0x03" | "0x0b" | "0x12") => &mut near_gpus,
            Some("0x02") => &mut near_nics,
            _ => continue,
        };
        let cpus = read("local_cpulist").unwrap_or_default();
        *near |= &cpus.trim().parse().unwrap_or_default();
    }
    match near_gpus.is_empty() {
        true => near_nics,
        false => near_gpus,
    }
}

/// The names of a container's devices in its CDI entries and variables, each with whether it is
/// NVIDIA's.
fn names(container: &api::Container) -> impl Iterator<Item = (&str, bool)> {
    let annotations = container.annotations.iter();
    let annotated = annotations.filter(|(key, _)| key.starts_with("cdi.k8s.io/"));
    let listed = container.cdi_devices.iter().map(|device| &device.name);
    let cdi = listed.chain(annotated.map(|(_, names)| names));
    let variables = container.env.iter().filter_map(|variable| {
        let (name, list) = str::from_utf8(variable).ok()?.split_once('=')?;
        let is_nvidias = name == "NVIDIA_VISIBLE_DEVICES";
        // The SR-IOV device plugin lists addresses.
        (is_nvidias || name.starts_with("PCIDEVICE_")).then_some((list, is_nvidias))
    });
    let lists = cdi.map(|list| (list.as_str(), false)).chain(variables);
    lists.flat_map(|(list, is_nvidias)| {
        // A CDI name is `VENDOR/CLASS=DEVICE`.
        list.split(',').map(move |name| match name.split_once('=') {
            Some((kind, device)) => (device.trim(), kind.contains("nvidia.com/")),
            None => (name.trim(), is_nvidias),
        })
    })
}

/// NVIDIA's GPUs by PCI address, which is the order of their indexes.
fn nvidia_gpus(root: &Path) -> Vec<NvidiaGpu> {
    let directory = root.join("proc/driver/nvidia/gpus");
    let read = |pci| {
        let text = fs::read_to_string(directory.join(format!("{pci}/information")));
        let text = text.unwrap_or_default();
        let after = |name| text.lines().find_map(|line| line.strip_prefix(name));
        let field = |name| after(name).map(str::trim);
        NvidiaGpu {
            pci,
            uuid: field("GPU UUID:").map(str::to_owned),
            minor: field("Device Minor:").and_then(|minor| minor.parse().ok()),
        }
    };
    addresses_in(&directory).into_iter().map(read).collect()
}

fn addresses_in(directory: &Path) -> BTreeSet<PciAddress> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let addresses = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    addresses.collect()
}
