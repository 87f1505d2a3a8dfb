//! Classifies devices and core kinds, so that the sysfs and XML readers get the same results.

use std::collections::BTreeMap;

use crate::{CpuSet, Device, DeviceKind, GpuPartition, Vendor};

/// The makers of the display chips in servers' management controllers.
const BMC_VENDORS: [Vendor; 2] = [Vendor(0x102b), Vendor(0x1a03)];

const MICROSOFT: Vendor = Vendor(0x1414);

/// The kind of a PCI function; `None` for one that does not matter to placement, such as a bridge.
pub(crate) fn device_kind(class: u16, vendor: Option<Vendor>) -> Option<DeviceKind> {
    let bmc = vendor.is_some_and(|vendor| BMC_VENDORS.contains(&vendor));
    match class {
        0x0300 | 0x0302 | 0x0380 if !bmc => Some(DeviceKind::Gpu),
        0x0200..=0x02ff | 0x0c06 => Some(DeviceKind::Nic),
        0x1200..=0x12ff | 0x0b40 => Some(DeviceKind::Accel),
        0x0108 => Some(DeviceKind::Storage),
        _ => None,
    }
}

/// Decides which devices can run GPU jobs: those end up with at least one partition.
///
/// On entry, a device has partitions only if a driver or runtime reported it. A source may name no
/// driver at all, so the other devices are judged by their PCI ids. A device that could never
/// compute, such as emulated VGA, loses its `hidden` mark.
pub(crate) fn mark_gpus(devices: &mut [Device]) {
    for device in devices.iter_mut() {
        let computes = device.computes() || is_compute_model(device);
        device.hidden &= computes || is_other_accelerator(device);
        if device.hidden {
            device.partitions.clear();
        } else if computes && device.partitions.is_empty() {
            device.partitions.push(GpuPartition::default());
        }
    }
    // WSL shows all of Windows's display adapters with the same ids, integrated and software ones
    // too. Nothing says which of them a runtime can use, so only the first counts as a GPU.
    let is_wsl = |device: &&mut Device| device.vendor == Some(MICROSOFT) && device.computes();
    for adapter in devices.iter_mut().filter(is_wsl).skip(1) {
        adapter.partitions.clear();
    }
    // An integrated GPU is used only where there is no discrete one.
    if devices
        .iter()
        .any(|device| device.computes() && !device.is_integrated())
    {
        let integrated = devices.iter_mut().filter(|device| device.is_integrated());
        integrated.for_each(|device| device.partitions.clear());
    }
}

/// Whether the PCI ids alone show that the device is a GPU to compute on.
fn is_compute_model(device: &Device) -> bool {
    match (device.kind, device.vendor) {
        // The Rage and Radeon chips in this range only drive the consoles of old servers.
        (DeviceKind::Gpu, Some(Vendor::AMD)) => !matches!(device.product, Some(0x4000..=0x5fff)),
        (DeviceKind::Gpu, Some(Vendor::NVIDIA | Vendor::INTEL)) => true,
        // A 3D controller has no display to serve. Emulated VGA never claims this class.
        (DeviceKind::Gpu, _) => device.class == Some(0x0302),
        (DeviceKind::Accel, Some(Vendor::AMD)) => true,
        _ => false,
    }
}

/// Lets other makers' accelerators stand in for GPUs on a machine that has none.
pub(crate) fn mark_accelerators(devices: &mut [Device]) {
    let is_gpu =
        |device: &Device| !is_other_accelerator(device) && (device.computes() || device.hidden);
    let has_gpu = devices.iter().any(is_gpu);
    for device in devices
        .iter_mut()
        .filter(|device| is_other_accelerator(device))
    {
        device.hidden &= !has_gpu;
        if !has_gpu && !device.hidden && device.partitions.is_empty() {
            device.partitions.push(GpuPartition::default());
        }
    }
}

/// Whether it is an accelerator that is not AMD's. Coprocessors (class `0x0b40`) do not count: they
/// compress and encrypt, and no program runs on them.
fn is_other_accelerator(device: &Device) -> bool {
    device.kind == DeviceKind::Accel
        && device.vendor != Some(Vendor::AMD)
        && device.class != Some(0x0b40)
}

/// Whether a GPU is part of a GH200, GB200 or GB300. Linux shows such a GPU's memory as NUMA nodes.
pub(crate) fn is_grace_gpu(vendor: Option<Vendor>, product: Option<u16>) -> bool {
    vendor == Some(Vendor::NVIDIA)
        && matches!(product, Some(0x2342 | 0x2345 | 0x2348 | 0x2941 | 0x31c2))
}

/// Groups CPUs into kinds, slowest first, by a figure that differs a little between identical
/// cores, such as the highest frequency. Only a gap of more than 5% starts a new kind.
pub(crate) fn kinds_by_noisy_figure(figures: BTreeMap<u64, CpuSet>) -> Vec<CpuSet> {
    let mut kinds: Vec<CpuSet> = Vec::new();
    let mut previous = 0;
    for (figure, cpus) in figures {
        match kinds.last_mut() {
            Some(kind) if figure - previous <= previous / 20 => *kind |= &cpus,
            _ => kinds.push(cpus),
        }
        previous = figure;
    }
    kinds
}
