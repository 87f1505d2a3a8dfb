//! Which GPUs their drivers offer, and in how many parts.

use super::devices::{driver, is_passed_through};
use super::files::{Files, field};
use crate::classify::mark_gpus;
use crate::{CpuSet, Device, DeviceKind, GpuPartition, PciAddress, Vendor};

pub(super) const NVIDIA_GPUS: &str = "proc/driver/nvidia/gpus";
pub(super) const AMD_NODES: &str = "sys/devices/virtual/kfd/kfd/topology/nodes";

/// Reads what a GPU's or an accelerator's own `directory` says.
pub(super) fn read_one(files: &Files<'_>, directory: &str, device: &mut Device) {
    let is_denied = |(prefix, folder): (&str, &str)| {
        let name = device.names.iter().find(|name| name.starts_with(prefix));
        name.is_some_and(|name| !files.may_open(&format!("dev/{folder}/{name}")))
    };
    // CUDA needs no render node.
    let is_nvidia = device.vendor == Some(Vendor::NVIDIA);
    let denied = !is_nvidia
        && [("renderD", "dri"), ("accel", "accel")]
            .into_iter()
            .any(is_denied);
    device.hidden = denied
        || match driver(files, directory).as_str() {
            // There is no link. NVIDIA's driver is loaded on first use, and a copy may lack all links.
            "driver" => {
                !is_nvidia && device.names.is_empty() && files.list("sys/bus/pci/drivers").is_some()
            }
            // It only draws.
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

/// Returns the node of AMD's driver for each of ROCm's indexes.
pub(super) fn ask_drivers(files: &Files<'_>, devices: &mut [Device]) -> Vec<u32> {
    add_nvidia(files, devices);
    let amd_nodes = add_amd(files, devices);
    add_intel(devices);
    mark_gpus(devices);
    amd_nodes
}

/// The xe driver lists tiles. i915 lists GTs, which are tiles only on a Max card: on others the
/// second is the media engine.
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

/// Level Zero finds GPUs by their render nodes, and numbers tiles across the discrete ones.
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
    let Some(driven) = files.list(NVIDIA_GPUS) else {
        return;
    };
    // CUDA sees the GPUs that the driver lists here, and a container's runtime takes the others off
    // this list.
    for device in devices.iter_mut() {
        device.hidden |= device.vendor == Some(Vendor::NVIDIA);
    }
    for name in driven {
        let Some(device) = devices
            .iter_mut()
            .find(|device| name.parse() == Ok(device.pci))
        else {
            continue;
        };
        let information = files
            .text(&format!("{NVIDIA_GPUS}/{name}/information"))
            .unwrap_or_default();
        // Until the driver has started a GPU, question marks stand for its UUID.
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

/// ROCm counts the GPU nodes of the kernel's compute driver, one for each partition, that it can
/// read and whose render node it can open.
fn add_amd(files: &Files<'_>, devices: &mut [Device]) -> Vec<u32> {
    let nodes: CpuSet = files.numbered(AMD_NODES, "").unwrap_or_default();
    for device in devices.iter_mut() {
        device.hidden |= device.vendor == Some(Vendor::AMD) && !nodes.is_empty();
    }
    let gpus = nodes.iter().filter_map(|node| {
        let properties = files.text(&format!("{AMD_NODES}/{node}/properties"))?;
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
        // A partition puts its own number in the place of the function's.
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
