//! Checks the devices of one host's tasks.

use std::collections::BTreeMap;

use pinfold_topo_model::DeviceKind;

use super::{Fault, Host};
use crate::{AssignedDevice, DeviceClass};

pub(super) fn check(host: Host, faults: &mut Vec<Fault>) {
    let job = host.job;
    let mut owners = BTreeMap::new();
    for task in host.tasks {
        let rank = task.rank;
        for (class, asked) in [
            (DeviceClass::Gpu, job.gpus.unwrap_or(0)),
            (DeviceClass::Nic, job.nics.unwrap_or(0)),
        ] {
            let planned = task
                .devices
                .iter()
                .filter(|device| device.class() == class)
                .count() as u32;
            if planned != asked {
                faults.push(Fault::DeviceCount {
                    rank,
                    class,
                    asked,
                    planned,
                });
            }
        }
        for assigned in &task.devices {
            let device = assigned.id();
            if !is_usable(host, assigned) {
                faults.push(Fault::UnusableDevice { rank, device });
            }
            if let Some(other) = owners
                .insert(device, rank)
                .filter(|&other| other == rank || !job.share_devices)
            {
                faults.push(Fault::SharedDevice {
                    rank,
                    other,
                    device,
                });
            }
        }
    }
}

fn is_usable(host: Host, assigned: &AssignedDevice) -> bool {
    let mut devices = host.topology.devices().unwrap_or_default().iter();
    let Some(device) =
        devices.find(|device| device.pci == assigned.pci && device.kind == assigned.kind)
    else {
        return false;
    };
    if device.kind == DeviceKind::Nic {
        return assigned.partition.is_none();
    }
    let exists = match (assigned.partition, device.partitions.len()) {
        (None, partitions) => partitions == 1,
        (Some(partition), partitions) => partitions > 1 && (partition as usize) < partitions,
    };
    exists
        && host
            .job
            .gpu_list
            .as_ref()
            .is_none_or(|listed| listed.contains(&assigned.id()))
}
