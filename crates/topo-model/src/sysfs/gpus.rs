//! Which GPUs their drivers offer, and in how many parts.

use super::devices::{driver, is_passed_through};
use super::files::{Files, field};
use crate::classify::mark_gpus;
use crate::{CpuSet, Device, DeviceKind, GpuPartition, PciAddress, Vendor};

pub(super) const NVIDIA_GPUS: &str = "proc/driver/nvidia/gpus";
pub(super) const KFD_NODES: &str = "sys/devices/virtual/kfd/kfd/topology/nodes";

/// Reads from a GPU's or accelerator's sysfs `directory` whether it is hidden, its model and tiles.
pub(super) fn read_one(files: &Files<'_>, directory: &str, device: &mut Device) {
    let is_denied = |(prefix, folder): (&str, &str)| {
        let name = device.names.iter().find(|name| name.starts_with(prefix));
        name.is_some_and(|name| !files.may_open(&format!("dev/{folder}/{name}")))
    };
    // CUDA works without a render node, so an NVIDIA GPU is not hidden by lacking one.
    let is_nvidia = device.vendor == Some(Vendor::NVIDIA);
    let denied = !is_nvidia
        && [("renderD", "dri"), ("accel", "accel")]
            .into_iter()
            .any(is_denied);
    device.hidden = denied
        || match driver(files, directory).as_str() {
            // No driver is bound. That does not hide an NVIDIA GPU, whose driver loads on first
            // use, nor a GPU in a copy of sysfs that has no drivers at all.
            "driver" => {
                !is_nvidia && device.names.is_empty() && files.list("sys/bus/pci/drivers").is_some()
            }
            // CUDA does not run on nouveau.
            "nouveau" => true,
            name => is_passed_through(name),
        };
    if device.vendor == Some(Vendor::AMD) {
        device.set_model(
            &files
                .text(&format!("{directory}/product_name"))
                .unwrap_or_default(),
        );
    }
    if device.vendor == Some(Vendor::INTEL) && device.kind == DeviceKind::Gpu {
        let tiles = intel_tiles(files, directory, device);
        if tiles > 1 {
            device.partitions = vec![GpuPartition::default(); tiles];
        }
    }
}

/// Gives each GPU the partitions that its vendor's driver offers. Returns the KFD node of each AMD
/// GPU, by ROCm's index.
pub(super) fn add_partitions(files: &Files<'_>, devices: &mut [Device]) -> Vec<u32> {
    add_nvidia(files, devices);
    let amd_nodes = add_amd(files, devices);
    add_intel(devices);
    mark_gpus(devices);
    amd_nodes
}

/// Counts the tiles of an Intel GPU. The xe driver lists them. i915 lists GTs, which are tiles only
/// on a Data Center GPU Max: on other cards the second GT is the media engine.
fn intel_tiles(files: &Files<'_>, directory: &str, device: &Device) -> usize {
    let count = |path: &str, prefix: &str| {
        let numbers: Option<CpuSet> = files.numbered(path, prefix);
        numbers.map_or(0, |numbers| numbers.len())
    };
    let is_max = matches!(device.product, Some(0x0b69 | 0x0b6e | 0x0bd0..=0x0bdb));
    let card = device
        .names
        .iter()
        .find(|name| is_max && name.starts_with("card"));
    let gts = card.map_or(0, |card| count(&format!("{directory}/drm/{card}/gt"), "gt"));
    gts.max(count(directory, "tile"))
}

/// Level Zero finds GPUs by their render nodes, and numbers tiles across all discrete GPUs.
fn add_intel(devices: &mut [Device]) {
    let is_intel = |device: &&mut Device| {
        device.vendor == Some(Vendor::INTEL) && device.kind == DeviceKind::Gpu
    };
    let mut gpus: Vec<&mut Device> = devices.iter_mut().filter(is_intel).collect();
    let renders = |gpu: &Device| gpu.names.iter().any(|name| name.starts_with("renderD"));
    if gpus.iter().any(|gpu| renders(gpu)) {
        gpus.iter_mut().for_each(|gpu| gpu.hidden |= !renders(gpu));
    }
    gpus.retain(|gpu| !gpu.hidden && !gpu.is_integrated());
    if gpus.iter().any(|gpu| gpu.computes()) {
        let tiles = gpus.into_iter().flat_map(|gpu| {
            gpu.partitions
                .resize(gpu.partitions.len().max(1), GpuPartition::default());
            &mut gpu.partitions
        });
        tiles
            .zip(0..)
            .for_each(|(tile, index)| tile.index = Some(index));
    }
}

fn add_nvidia(files: &Files<'_>, devices: &mut [Device]) {
    let Some(listed) = files.list(NVIDIA_GPUS) else {
        return;
    };
    // CUDA sees only the GPUs that the driver lists here, and a container runtime removes the
    // others from the list. So hide every NVIDIA GPU first, and then reveal the listed ones.
    for device in devices.iter_mut() {
        device.hidden |= device.vendor == Some(Vendor::NVIDIA);
    }
    for name in listed {
        let Some(device) = devices
            .iter_mut()
            .find(|device| name.parse() == Ok(device.pci))
        else {
            continue;
        };
        let information = files
            .text(&format!("{NVIDIA_GPUS}/{name}/information"))
            .unwrap_or_default();
        // Until the driver has initialized a GPU, it prints question marks for the UUID.
        let uuid = field(&information, "GPU UUID").filter(|uuid| !uuid.contains('?'));
        let minor = field(&information, "Device Minor").and_then(|minor| minor.parse::<u32>().ok());
        device.hidden = field(&information, "GPU Excluded") == Some("Yes")
            || minor.is_some_and(|minor| !files.may_open(&format!("dev/nvidia{minor}")));
        device.vendor = Some(Vendor::NVIDIA);
        device.set_model(field(&information, "Model").unwrap_or_default());
        device.partitions = vec![GpuPartition {
            index: None,
            uuid: uuid.map(str::to_owned),
            mig_profile: None,
        }];
    }
}

/// KFD, AMD's compute driver, has one node for each GPU partition. ROCm numbers those nodes that it
/// can read and whose render node it can open. Returns them in that order.
fn add_amd(files: &Files<'_>, devices: &mut [Device]) -> Vec<u32> {
    let nodes: CpuSet = files.numbered(KFD_NODES, "").unwrap_or_default();
    for device in devices.iter_mut() {
        device.hidden |= device.vendor == Some(Vendor::AMD) && !nodes.is_empty();
    }
    let gpus = nodes.iter().filter_map(|node| {
        let properties = files.text(&format!("{KFD_NODES}/{node}/properties"))?;
        let number = |key| field(&properties, key)?.parse::<u64>().ok();
        number("simd_count").filter(|&count| count > 0)?;
        let minor = number("drm_render_minor");
        if minor.is_some_and(|minor| !files.may_open(&format!("dev/dri/renderD{minor}"))) {
            return None;
        }
        let [low, bus] = (number("location_id")? as u16).to_le_bytes();
        let domain = number("domain").unwrap_or(0) as u32;
        let pci = PciAddress {
            domain,
            bus,
            device: low >> 3,
            function: low & 7,
        };
        Some((node.0, pci, number("unique_id").filter(|&id| id != 0)))
    });
    let mut counted = Vec::new();
    for (index, (node, pci, id)) in (0..).zip(gpus) {
        counted.push(node);
        let find = |pci| {
            let gpu = |device: &Device| matches!(device.kind, DeviceKind::Gpu | DeviceKind::Accel);
            devices
                .iter()
                .position(|device| device.pci == pci && gpu(device))
        };
        // A partition's address has the partition's number in place of the PCI function.
        if let Some(found) = find(pci).or_else(|| find(PciAddress { function: 0, ..pci })) {
            let uuid = id.map(|id| format!("GPU-{id:016x}"));
            devices[found].hidden = false;
            devices[found].partitions.push(GpuPartition {
                index: Some(index),
                uuid,
                mig_profile: None,
            });
        }
    }
    counted
}
