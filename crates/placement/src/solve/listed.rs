//! Resolves a job's `cpu_list` and `task_gpus`, and checks that what they name is free. Nothing is
//! searched for.

use std::collections::{BTreeMap, BTreeSet};

use pinfold_topo_model::CpuSet;

use super::scope::{Scope, resolve, without_isolated};
use super::{Context, Log};
use crate::ledger::Hold;
use crate::{AssignedDevice, DeviceClass, DeviceId, Note, Reason};

/// Each task's CPUs, or `None` for a job without `cpu_list`.
pub(super) fn cpus(
    context: Context,
    scope: &Scope,
    count: usize,
    log: &mut Log,
) -> Result<Option<Vec<CpuSet>>, Reason> {
    if context.job.cpu_list.is_empty() {
        return Ok(None);
    }
    let mut shares = Vec::with_capacity(count);
    let mut dropped = CpuSet::new();
    for (entry, local_rank) in context.job.cpu_list.iter().take(count).zip(0..) {
        let locations = context.job.within.iter().chain([entry]);
        let named = without_isolated(context, resolve(context, "cpu_list", entry)?, locations);
        if named.is_empty() {
            return Err(Reason::EmptyListEntry { local_rank });
        }
        let usable = &named & &scope.usable;
        if usable != named {
            if usable.is_empty() || !context.job.best_effort {
                return Err(Reason::UnusableCpus {
                    local_rank,
                    unusable: scope.obstacles(context, &named),
                });
            }
            dropped |= &(&named - &usable);
        }
        shares.push(usable);
    }
    if !dropped.is_empty() {
        log.note(Note::DroppedCpus { cpus: dropped });
    }
    while shares.len() < count {
        shares.extend_from_within(..shares.len().min(count - shares.len()));
    }
    Ok(Some(shares))
}

/// Each task's GPUs, or an empty list for a job without `task_gpus`.
pub(super) fn gpus(context: Context, count: usize) -> Result<Vec<Vec<AssignedDevice>>, Reason> {
    let (topology, job, held) = (context.topology, context.job, context.held);
    if job.task_gpus.is_empty() {
        return Ok(Vec::new());
    }
    topology.devices().ok_or(Reason::DevicesUnknown)?;
    let present: BTreeMap<_, _> = DeviceId::gpus(topology).collect();
    let lists = (0..count).filter_map(|local_rank| job.listed_gpus(local_rank));
    let wanted = lists.clone().flatten().chain(job.gpu_list.iter().flatten());
    let wanted: BTreeSet<DeviceId> = wanted.copied().collect();
    if let Some(&device) = wanted.iter().find(|gpu| !present.contains_key(gpu)) {
        let key = "task_gpus".into();
        return Err(Reason::NoSuchDevice { key, device });
    }

    let is_held = |gpu: &&DeviceId| match held.hold_on(**gpu) {
        Some(Hold::Shared(_)) => !job.share_devices,
        hold => hold.is_some(),
    };
    let is_visible = |gpu: &&DeviceId| job.gpu_list.as_ref().is_none_or(|all| all.contains(gpu));
    let usable = wanted.iter().filter(is_visible).filter(|gpu| !is_held(gpu));
    if usable.count() < wanted.len() {
        // A job made from a launcher's flags could list other GPUs instead. So the refusal counts
        // all free GPUs, and not only the listed ones.
        let free = present
            .keys()
            .filter(|gpu| is_visible(gpu) && !is_held(gpu));
        let available = free.count().min(wanted.len() - 1);
        // The refusal states tasks times GPUs per task. If the GPUs do not divide evenly, report
        // them as one task's.
        let divides = wanted.len().is_multiple_of(count);
        let tasks = if divides { count } else { 1 };
        return Err(Reason::TooFewDevices {
            class: DeviceClass::Gpu,
            tasks: tasks as u32,
            each: (wanted.len() / tasks) as u32,
            available: available as u32,
            held: present.keys().filter(is_held).count() as u32,
            present: present.len() as u32,
        });
    }
    let assigned = |gpu: &DeviceId| AssignedDevice {
        pci: gpu.pci,
        kind: present[gpu].kind,
        partition: gpu.partition,
        fabric: false,
    };
    Ok(lists
        .map(|own| own.iter().map(assigned).collect())
        .collect())
}
