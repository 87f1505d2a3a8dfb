//! Matches devices to tasks that are already placed, and makes the tasks.

use pinfold_topo_model::CpuSet;

use super::devices::Devices;
use super::minimise::Solution;
use super::shelf::{Candidate, Shelf, remoteness};
use super::{Context, Log, dealer};
use crate::explain::Choice;
use crate::{Note, Task};

/// Tasks on given CPUs, with the GPUs nearest to them.
pub(super) fn beside_cpus(context: Context, devices: &Devices, cpus: Vec<CpuSet>) -> Solution {
    let mut solution = Solution {
        gpus: devices.fixed.clone(),
        ..Solution::default()
    };
    if let Some(shelf) = devices.gpus.filter(|shelf| !shelf.ranked) {
        if !devices.by_links {
            solution.gpus = nearest_to(context, shelf, &devices.open_gpus, &cpus);
        }
        for (task, cpus) in cpus.iter().enumerate() {
            let first = dealer::first_cpu(context.topology, cpus);
            let distance = |gpus: &Vec<usize>| -> u32 {
                let each = gpus
                    .iter()
                    .map(|&gpu| remoteness(context.topology, cpus, first, &shelf.free[gpu]));
                each.map(|(distance, node, package)| {
                    distance + u32::from(node) + u32::from(package)
                })
                .sum()
            };
            let open =
                (task..solution.gpus.len()).take_while(|_| devices.by_links && !context.resizes());
            let nearest = open.min_by_key(|&set| distance(&solution.gpus[set]));
            solution.gpus.swap(task, nearest.unwrap_or(task));
            solution.cost.distance = solution
                .cost
                .distance
                .saturating_add(distance(&solution.gpus[task]));
        }
    }
    Solution { cpus, ..solution }
}

/// For each share, its indexes into the shelf out of `open`.
pub(super) fn nearest_to(
    context: Context,
    shelf: &Shelf,
    open: &[usize],
    shares: &[CpuSet],
) -> Vec<Vec<usize>> {
    let firsts: Vec<_> = shares
        .iter()
        .map(|share| dealer::first_cpu(context.topology, share))
        .collect();
    pair_up(context, shelf, open, shares.len(), |task, device| {
        (
            device.near.is_disjoint(&shares[task]),
            remoteness(context.topology, &shares[task], firsts[task], device),
            device.near.len(),
        )
    })
}

/// The tasks of a solution, with their NICs too.
pub(super) fn equip(
    context: Context,
    devices: &Devices,
    solution: Solution,
    log: &mut Log,
) -> Vec<Task> {
    let Solution { cpus, gpus, .. } = solution;
    let nics = match (devices.gpus, devices.nics) {
        (_, None) => Vec::new(),
        (None, Some(nics)) => nearest_to(context, nics, &devices.open_nics, &cpus),
        (Some(shelf), Some(nics)) => {
            log.choices.push(Choice::NicsByGpus);
            pair_up(
                context,
                nics,
                &devices.open_nics,
                cpus.len(),
                |task, nic| {
                    let own = gpus[task].iter().map(|&gpu| &shelf.free[gpu]);
                    own.map(|gpu| from_gpu(context, gpu, nic)).min()
                },
            )
        }
    };
    let task = |(rank, cpus)| Task {
        rank: rank as u32,
        local_rank: rank as u32,
        cpus: Some(cpus),
        ..Task::default()
    };
    let mut tasks: Vec<Task> = cpus.into_iter().enumerate().map(task).collect();
    for (shelf, chosen) in [(devices.gpus, gpus), (devices.nics, nics)] {
        let Some(shelf) = shelf else { continue };
        for (task, own) in tasks.iter_mut().zip(chosen) {
            let own = || own.iter().map(|&device| &shelf.free[device]);
            if task.devices.is_empty() {
                log.notes.extend(far_device(context, task, own()));
            }
            task.devices.extend(own().map(Candidate::assigned));
        }
    }
    tasks
}

fn from_gpu(context: Context, gpu: &Candidate, nic: &Candidate) -> impl Ord + use<> {
    (
        gpu.device.bridges_to(nic.device).unwrap_or(usize::MAX),
        remoteness(context.topology, &gpu.near, gpu.landmark, nic),
        // A NIC of unknown locality claims every CPU, so a narrower claim is the better one.
        nic.near.len(),
        nic.near.is_disjoint(&gpu.near),
    )
}

/// A note if the task has CPUs that are local to none of its devices.
fn far_device<'a>(
    context: Context,
    task: &Task,
    mut devices: impl Iterator<Item = &'a Candidate<'a>> + Clone,
) -> Option<Note> {
    let (cpus, listed) = (task.cpus.as_ref()?, !context.job.cpu_list.is_empty());
    let near: CpuSet = devices.clone().map(|device| &*device.near).collect();
    let far = if listed || context.job.millicpus.is_some() {
        cpus.is_disjoint(&near)
    } else {
        !cpus.is_subset(&near)
    };
    far.then_some(())?;
    Some(Note::FarDevice {
        local_rank: task.local_rank,
        device: devices.next()?.id,
        cpus: cpus - &near,
        listed,
    })
}

/// Each task's indexes into the shelf, out of `open`, which must be able to serve them. Devices
/// that must be shared end up with users as equal in number as can be.
fn pair_up<D: Ord>(
    context: Context,
    shelf: &Shelf,
    open: &[usize],
    tasks: usize,
    distance: impl Fn(usize, &Candidate) -> D,
) -> Vec<Vec<usize>> {
    // Only a job without a size or GPUs fits or not by the NICs that it gets.
    let matters =
        context.job.require_linked || (context.job.size().is_none() && context.job.gpus.is_none());
    if context.any_fit && !matters {
        return vec![open[..shelf.each].to_vec(); tasks];
    }
    let (mut chosen, mut users) = shelf.kept(context, open, tasks);
    let (fabric, plain): (Vec<usize>, Vec<usize>) =
        open.iter().partition(|&&nic| shelf.free[nic].fabric);
    let (kept, mut each) = (chosen.clone(), 0);
    for open in [fabric, plain].into_iter().filter(|open| !open.is_empty()) {
        each = shelf.each.min(each + open.len());
        let uses = chosen
            .iter()
            .map(|own| each.saturating_sub(own.len()))
            .sum();
        let (level, mut at_level) =
            Shelf::level(open.iter().map(|&device| users[device]), uses, tasks);
        // The closest pairs go first, so that no task takes a far device that is another's near one.
        let of_task = |task| open.iter().map(move |&device| (task, device));
        let mut pairs: Vec<(usize, usize)> = (0..tasks).flat_map(of_task).collect();
        pairs.sort_by_cached_key(|&(task, device)| distance(task, &shelf.free[device]));
        for past_level in [false, true] {
            for &(task, device) in &pairs {
                let (own, next) = (&mut chosen[task], users[device] + 1);
                let has_room = past_level || next < level + usize::from(at_level > 0);
                if has_room && own.len() < each && !own.contains(&device) {
                    at_level = at_level.saturating_sub(usize::from(next == level));
                    users[device] = next;
                    own.push(device);
                }
            }
        }
        // A task that had all the idlest devices already went past the level, so another makes way.
        for &(task, idle) in &pairs {
            let is_busier = |&busy: &usize| {
                users[busy] > users[idle] + 1 && open.contains(&busy) && !kept[task].contains(&busy)
            };
            if let Some(place) = chosen[task]
                .iter()
                .position(is_busier)
                .filter(|_| !chosen[task].contains(&idle))
            {
                users[std::mem::replace(&mut chosen[task][place], idle)] -= 1;
                users[idle] += 1;
            }
        }
    }
    chosen
}
