//! Checks the devices of one host's tasks.

use std::collections::{BTreeMap, BTreeSet};

use pinfold_topo_model::DeviceKind;

use super::{Fault, Host};
use crate::{AssignedDevice, DeviceClass, DeviceId, Task};

pub(super) fn check(host: Host, faults: &mut Vec<Fault>) {
    let job = host.job;
    let mut owners = BTreeMap::new();
    for task in host.tasks {
        let rank = task.rank;
        let listed = job.listed_gpus(task.local_rank as usize);
        let gpus = listed.map_or(job.gpus.unwrap_or(0), |gpus| gpus.len() as u32);
        for (class, asked) in [
            (DeviceClass::Gpu, gpus),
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
            let listed = listed.filter(|_| assigned.class() == DeviceClass::Gpu);
            if !is_usable(host, assigned) || listed.is_some_and(|gpus| !gpus.contains(&device)) {
                faults.push(Fault::UnusableDevice { rank, device });
            }
            let may_share = job.share_devices || assigned.fabric || listed.is_some();
            if let Some(other) = owners
                .insert(device, rank)
                .filter(|&other| other == rank || !may_share)
            {
                faults.push(Fault::SharedDevice {
                    rank,
                    other,
                    device,
                });
            }
        }
    }
    if job.require_linked {
        // With one GPU per task, all GPUs of the job must be linked to each other.
        let together = if job.gpus == Some(1) {
            host.tasks.len()
        } else {
            1
        };
        faults.extend(
            host.tasks
                .chunks(together)
                .filter_map(|tasks| unlinked(host, tasks)),
        );
    }
}

fn unlinked(host: Host, tasks: &[&Task]) -> Option<Fault> {
    let devices = tasks.iter().flat_map(|task| &task.devices);
    let gpus = devices.filter(|device| device.class() == DeviceClass::Gpu);
    let gpus: BTreeSet<DeviceId> = gpus.map(AssignedDevice::id).collect();
    let mut pairs = gpus
        .iter()
        .flat_map(|&a| gpus.range(a..).skip(1).map(move |&b| [a, b]));
    let links = host.topology.links();
    let [one, other] = pairs.find(|pair| {
        links
            .binary_search_by_key(pair, |link| link.between)
            .is_err()
    })?;
    Some(Fault::NotLinked { one, other })
}

fn is_usable(host: Host, assigned: &AssignedDevice) -> bool {
    let mut devices = host.topology.devices().unwrap_or_default().iter();
    let Some(device) =
        devices.find(|device| device.pci == assigned.pci && device.kind == assigned.kind)
    else {
        return false;
    };
    if device.kind == DeviceKind::Nic {
        return assigned.partition.is_none()
            && !device.down
            && (device.is_fabric() || !assigned.fabric);
    }
    let exists = match (assigned.partition, device.partitions.len()) {
        (None, partitions) => partitions == 1,
        (Some(partition), partitions) => partitions > 1 && (partition as usize) < partitions,
    };
    exists
        && !assigned.fabric
        && host
            .job
            .gpu_list
            .as_ref()
            .is_none_or(|listed| listed.contains(&assigned.id()))
}
