//! PCI devices and their names.

use super::files::{Files, SetFile};
use super::nics::read_ports;
use super::{Devices, gpus, nvml, xgmi};
use crate::classify::device_kind;
use crate::{CpuSet, Description, Device, DeviceKind, PciAddress, ReadError, Vendor, limits};

pub(super) const DIRECTORY: &str = "sys/bus/pci/devices";

/// A device's subdirectories whose entries are its names, such as `net/eth0`.
const NAMING_CLASSES: [&str; 6] = ["accel", "cxi", "drm", "infiniband", "net", "nvme"];

/// Leaves `facts.devices` as `None` if the tree lists no PCI device at all.
pub(super) fn describe(files: &Files<'_>, wanted: Devices, facts: &mut Description) {
    let Some(names) = files.list(DIRECTORY).filter(|names| !names.is_empty()) else {
        return;
    };
    let found = names.iter().filter_map(|name| read_one(files, name));
    let mut devices: Vec<Device> = found.take(limits::DEVICES + 1).collect();
    if devices.len() > limits::DEVICES {
        files.fail(ReadError::too_large(DIRECTORY, limits::DEVICES, "devices"));
    }
    let amd_nodes = gpus::add_partitions(files, &mut devices);
    if wanted == Devices::Read {
        facts.links = xgmi::read(files, &amd_nodes, &devices);
        facts.links.extend(nvml::read(files, &mut devices));
    }
    facts.devices = Some(devices);
}

/// The CPUs that are local to a device. Its `numa_node` is not used: that is often -1 even where
/// these files are right.
pub(super) fn local_cpus(files: &Files<'_>, directory: &str) -> Option<CpuSet> {
    SetFile::new(&["local_cpus", "local_cpulist"]).read(files, directory)
}

/// A device's `vendor` or `device` id.
pub(super) fn pci_id(files: &Files<'_>, directory: &str, file: &str) -> Option<u16> {
    u16::try_from(files.hexadecimal(&format!("{directory}/{file}"))?).ok()
}

/// The name of the driver that is bound to a device, or "driver" where there is no such link.
pub(super) fn driver(files: &Files<'_>, directory: &str) -> String {
    let path = files.follow(directory, "driver");
    path.rsplit('/').next().unwrap_or_default().to_owned()
}

/// Whether this driver passes its devices through to virtual machines.
pub(super) fn is_passed_through(driver: &str) -> bool {
    driver.contains("vfio") || ["pci-stub", "pciback"].contains(&driver)
}

fn read_one(files: &Files<'_>, name: &str) -> Option<Device> {
    let pci = name.parse().ok()?;
    let directory = files.follow(DIRECTORY, name);
    let id = |file| pci_id(files, &directory, file);
    let class = (files.hexadecimal(&format!("{directory}/class"))? >> 8) as u16;
    // Most functions are bridges and the like, whose vendor need not be read.
    device_kind(class, None)?;
    let vendor = id("vendor").map(Vendor);
    let kind = device_kind(class, vendor)?;
    let path = directory
        .split('/')
        .filter_map(|part| part.parse::<PciAddress>().ok());
    let names = read_names(files, &directory);
    let cpus = local_cpus(files, &directory).unwrap_or_default();
    let mut device = Device {
        class: Some(class),
        vendor,
        product: id("device"),
        bridges: path.filter(|&above| above != pci).collect(),
        names,
        partitions: Vec::new(),
        ..Device::new(pci, kind, cpus)
    };
    match kind {
        DeviceKind::Nic => read_ports(files, &directory, &mut device),
        DeviceKind::Gpu | DeviceKind::Accel => gpus::read_one(files, &directory, &mut device),
        DeviceKind::Storage => {}
    }
    Some(device)
}

fn read_names(files: &Files<'_>, directory: &str) -> Vec<String> {
    let mut names = Vec::new();
    for entry in files.list(directory).unwrap_or_default() {
        if NAMING_CLASSES.contains(&entry.as_str()) {
            names.extend(
                files
                    .list(&format!("{directory}/{entry}"))
                    .unwrap_or_default(),
            );
        } else if entry.starts_with("virtio") {
            names.extend(
                files
                    .list(&format!("{directory}/{entry}/net"))
                    .unwrap_or_default(),
            );
        }
    }
    names.sort();
    names
}
