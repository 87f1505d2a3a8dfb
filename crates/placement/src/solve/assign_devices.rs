//! Matches devices to tasks that already have their CPUs, and builds the [`Task`]s. This ends the
//! selection pass.
//!
//! All NICs are assigned here. So are the GPUs of jobs with `cpu_list` or `millicpus`, unless their
//! links decide. The matching is greedy: the closest pair of a task and a device goes first.

use pinfold_topo_model::CpuSet;

use super::devices::Devices;
use super::inventory::{FreeDevice, Inventory, balanced_load, remoteness};
use super::minimise::Solution;
use super::{Context, Log, distribution};
use crate::explain::Choice;
use crate::{Note, Task};

/// The solution for tasks on the given CPUs, each with the nearest GPUs.
pub(super) fn with_nearest_gpus(
    context: Context,
    devices: &Devices,
    cpus: Vec<CpuSet>,
) -> Solution {
    let mut solution = Solution::on(cpus);
    let (gpus, cost) = (&mut solution.gpus, &mut solution.cost);
    gpus.clone_from(&devices.fixed);
    let Some(inventory) = devices.gpus.filter(|gpus| !gpus.in_rank_order) else {
        return solution;
    };
    if !devices.chosen_by_links {
        *gpus = nearest_to(context, inventory, &devices.eligible_gpus, &solution.cpus);
    }
    // Sets that were chosen for their links belong to no rank yet, so each task takes the nearest.
    let may_swap = devices.chosen_by_links && !context.is_resize();
    for (task, cpus) in solution.cpus.iter().enumerate() {
        let first = distribution::first_cpu(context.topology, cpus);
        let to_gpu = |&gpu: &usize| {
            let (distance, other_node, other_package) =
                remoteness(context.topology, cpus, first, &inventory.free[gpu]);
            distance + u32::from(other_node) + u32::from(other_package)
        };
        let distance = |set: &[usize]| set.iter().map(to_gpu).sum::<u32>();
        let remaining = (task..gpus.len()).take_while(|_| may_swap);
        let nearest = remaining.min_by_key(|&set| distance(&gpus[set]));
        gpus.swap(task, nearest.unwrap_or(task));
        cost.distance = cost.distance.saturating_add(distance(&gpus[task]));
    }
    solution
}

/// For each share, the nearest of the `eligible` devices, as indexes into the inventory.
pub(super) fn nearest_to(
    context: Context,
    inventory: &Inventory,
    eligible: &[usize],
    shares: &[CpuSet],
) -> Vec<Vec<usize>> {
    let topology = context.topology;
    let first_cpu = |share| distribution::first_cpu(topology, share);
    let firsts = Vec::from_iter(shares.iter().map(first_cpu));
    let distance = |task: usize, device: &FreeDevice| {
        let (cpus, local) = (&shares[task], &device.local_cpus);
        let remoteness = remoteness(topology, cpus, firsts[task], device);
        (local.is_disjoint(cpus), remoteness, local.len())
    };
    match_devices(context, inventory, eligible, shares.len(), distance)
}

/// Builds the tasks of a solution. Each gets the NICs nearest to its GPUs or, without GPUs, to its
/// CPUs.
pub(super) fn build_tasks(
    context: Context,
    devices: &Devices,
    solution: Solution,
    log: &mut Log,
) -> Vec<Task> {
    let Solution { cpus, gpus, .. } = solution;
    let nics = match (devices.gpus, devices.nics) {
        (_, None) => Vec::new(),
        (None, Some(nics)) => nearest_to(context, nics, &devices.eligible_nics, &cpus),
        (Some(inventory), Some(nics)) => {
            log.choices.push(Choice::NicsByGpus);
            let distance = |task: usize, nic: &FreeDevice| {
                let own = gpus[task].iter().map(|&gpu| &inventory.free[gpu]);
                own.map(|gpu| nic_distance(context, gpu, nic)).min()
            };
            match_devices(context, nics, &devices.eligible_nics, cpus.len(), distance)
        }
    };
    let task = |(rank, cpus)| Task {
        rank: rank as u32,
        local_rank: rank as u32,
        cpus: Some(cpus),
        ..Task::default()
    };
    let mut tasks: Vec<Task> = cpus.into_iter().enumerate().map(task).collect();
    for (inventory, chosen) in [(devices.gpus, gpus), (devices.nics, nics)] {
        let Some(inventory) = inventory else { continue };
        for (task, own) in tasks.iter_mut().zip(chosen) {
            let own = || own.iter().map(|&device| &inventory.free[device]);
            if task.devices.is_empty() {
                log.notes.extend(far_device_note(context, task, own()));
            }
            task.devices.extend(own().map(FreeDevice::assigned));
        }
    }
    tasks
}

/// A sort key for NICs: the PCIe bridges to the GPU, then the NUMA distance.
fn nic_distance(context: Context, gpu: &FreeDevice, nic: &FreeDevice) -> impl Ord + use<> {
    (
        gpu.device.bridges_to(nic.device).unwrap_or(usize::MAX),
        remoteness(context.topology, &gpu.local_cpus, gpu.first_cpu, nic),
        // A NIC of unknown locality is listed as local to every CPU, so prefer a smaller set.
        nic.local_cpus.len(),
        nic.local_cpus.is_disjoint(&gpu.local_cpus),
    )
}

/// A note if the task has CPUs that are local to none of its devices.
fn far_device_note<'a>(
    context: Context,
    task: &Task,
    mut devices: impl Iterator<Item = &'a FreeDevice<'a>> + Clone,
) -> Option<Note> {
    let (cpus, listed) = (task.cpus.as_ref()?, !context.job.cpu_list.is_empty());
    let local_cpus: CpuSet = devices.clone().map(|device| &*device.local_cpus).collect();
    let far = if listed || context.job.millicpus.is_some() {
        cpus.is_disjoint(&local_cpus)
    } else {
        !cpus.is_subset(&local_cpus)
    };
    far.then_some(())?;
    Some(Note::FarDevice {
        local_rank: task.local_rank,
        device: devices.next()?.id,
        cpus: cpus - &local_cpus,
        listed,
    })
}

/// Each task's devices, as indexes into the inventory. `eligible` must be enough for all tasks.
/// Where devices must be shared, their numbers of users end up as equal as possible.
fn match_devices<D: Ord>(
    context: Context,
    inventory: &Inventory,
    eligible: &[usize],
    tasks: usize,
    distance: impl Fn(usize, &FreeDevice) -> D,
) -> Vec<Vec<usize>> {
    // Under `any_fit`, any devices will do, so skip the matching. There are two exceptions:
    // `require_linked`, and a job with neither a size nor GPUs, whose NICs decide its CPUs.
    let job = context.job;
    let matters = job.require_linked || (job.size().is_none() && job.gpus.is_none());
    if context.any_fit && !matters {
        return vec![eligible[..inventory.per_task].to_vec(); tasks];
    }
    let (mut chosen, mut users) = inventory.kept(context, eligible, tasks);
    let (fabric, plain): (Vec<usize>, Vec<usize>) = eligible
        .iter()
        .partition(|&&nic| inventory.free[nic].fabric);
    let (kept, mut per_task) = (chosen.clone(), 0);
    for group in [fabric, plain].iter().filter(|group| !group.is_empty()) {
        per_task = inventory.per_task.min(per_task + group.len());
        // The closest pairs go first, so that no task takes a device that is closer to another.
        let of_task = |task| group.iter().map(move |&device| (task, device));
        let mut pairs: Vec<(usize, usize)> = (0..tasks).flat_map(of_task).collect();
        pairs.sort_by_cached_key(|&(task, device)| distance(task, &inventory.free[device]));
        take_in_order(&pairs, group, per_task, &mut chosen, &mut users);

        // If a device ended up above the balanced load, move a task from it to a less used one.
        for &(task, idle) in &pairs {
            let is_busier = |&busy: &usize| {
                users[busy] > users[idle] + 1
                    && group.contains(&busy)
                    && !kept[task].contains(&busy)
            };
            let place = chosen[task].iter().position(is_busier);
            if let Some(place) = place.filter(|_| !chosen[task].contains(&idle)) {
                users[std::mem::replace(&mut chosen[task][place], idle)] -= 1;
                users[idle] += 1;
            }
        }
    }
    chosen
}

/// Goes through `pairs` of a task and one of the `devices`, until each task has `per_task` devices.
/// The first pass gives no device more users than [`balanced_load`] allows. The second pass lifts
/// that limit, since a task cannot take one device twice and may have every device that is still
/// below it.
fn take_in_order(
    pairs: &[(usize, usize)],
    devices: &[usize],
    per_task: usize,
    chosen: &mut [Vec<usize>],
    users: &mut [usize],
) {
    let missing = chosen.iter().map(|own| per_task.saturating_sub(own.len()));
    let current = devices.iter().map(|&device| users[device]);
    let (load, mut may_reach_load) = balanced_load(current, missing.sum(), chosen.len());
    for may_exceed in [false, true] {
        for &(task, device) in pairs {
            let (own, next) = (&mut chosen[task], users[device] + 1);
            let has_room = may_exceed || next < load + usize::from(may_reach_load > 0);
            if has_room && own.len() < per_task && !own.contains(&device) {
                may_reach_load = may_reach_load.saturating_sub(usize::from(next == load));
                users[device] = next;
                own.push(device);
            }
        }
    }
}
