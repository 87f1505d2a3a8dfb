//! Narrows the inventories to the devices that one attempt may use, and fixes a task's GPUs in
//! advance where the search has no choice.

use pinfold_topo_model::{CpuId, CpuSet};

use super::Context;
use super::inventory::Inventory;
use crate::GpuVisibility;

#[derive(Clone, Default)]
pub(super) struct Devices<'a> {
    pub(super) gpus: Option<&'a Inventory<'a>>,
    pub(super) nics: Option<&'a Inventory<'a>>,
    /// The devices that this attempt may use, as indexes into the inventories.
    pub(super) eligible_gpus: Vec<usize>,
    pub(super) eligible_nics: Vec<usize>,
    /// By local rank, the GPUs that are chosen before the CPUs. Empty if there are none.
    pub(super) fixed: Vec<Vec<usize>>,
    /// Whether the sets in `fixed` were chosen for their links. Any rank may then get any set.
    pub(super) chosen_by_links: bool,
}

impl<'a> Devices<'a> {
    /// The devices that are local to some CPU of `region`, or all without one. `None` if they are
    /// too few for `tasks`.
    pub(super) fn new(
        context: Context,
        gpus: Option<&'a Inventory<'a>>,
        nics: Option<&'a Inventory<'a>>,
        region: Option<&CpuSet>,
        tasks: usize,
    ) -> Option<Self> {
        let eligible = |inventory: Option<&Inventory>| {
            let Some(inventory) = inventory else {
                return Some(Vec::new());
            };
            let is_local = |&device: &usize| {
                region.is_none_or(|region| !inventory.free[device].local_cpus.is_disjoint(region))
            };
            let mut eligible: Vec<usize> = (0..inventory.free.len()).filter(is_local).collect();
            inventory.keep_least_used(context, &mut eligible);
            // A running task cannot change its devices.
            let all = Vec::from_iter(0..inventory.free.len());
            let kept = || inventory.kept(context, &all, tasks).0;
            let keeps = !context.is_resize() || kept().iter().flatten().all(is_local);
            let follows = !inventory.in_rank_order
                || all.iter().take(tasks * inventory.per_task).all(is_local);
            (keeps && follows && inventory.are_enough(context, &eligible, tasks))
                .then_some(eligible)
        };
        let (eligible_gpus, eligible_nics) = (eligible(gpus)?, eligible(nics)?);
        let mut devices = Self {
            fixed: gpus.map_or_else(Vec::new, |inventory| {
                fixed_gpus(context, inventory, &eligible_gpus, tasks)
            }),
            chosen_by_links: false,
            gpus,
            nics,
            eligible_gpus,
            eligible_nics,
        };
        devices.prefer_one_model(context, tasks);
        Some(devices)
    }

    /// A task's GPUs work together, so it gets GPUs of one model if there are enough.
    fn prefer_one_model(&mut self, context: Context, tasks: usize) {
        let is_free = self.fixed.is_empty() && !context.job.require_linked;
        let Some(inventory) = self
            .gpus
            .filter(|inventory| inventory.per_task > 1 && is_free)
        else {
            return;
        };
        let mut models = inventory.by_model(&self.eligible_gpus);
        let sets = models
            .iter()
            .flat_map(|alike| alike.chunks_exact(inventory.per_task));
        if models[0].len() >= tasks * inventory.per_task {
            self.eligible_gpus = models.swap_remove(0);
        } else if sets.clone().count() >= tasks {
            self.fixed = sets.take(tasks).map(<[usize]>::to_vec).collect();
            self.fixed.sort_unstable();
        }
    }

    /// The devices that decide where tasks go: their GPUs or, without GPUs, their NICs.
    pub(super) fn primary(&self) -> Option<&'a Inventory<'a>> {
        self.gpus.or(self.nics)
    }

    /// The local CPUs of the [`primary`](Self::primary) devices.
    pub(super) fn localities(&self) -> Vec<&CpuSet> {
        let devices = self
            .primary()
            .into_iter()
            .flat_map(|inventory| &inventory.free);
        let mut localities: Vec<&CpuSet> = devices.map(|device| &*device.local_cpus).collect();
        localities.dedup();
        localities
    }

    /// Whether any of the first `tasks` tasks still lacks a GPU.
    pub(super) fn has_choice(&self, tasks: usize) -> bool {
        self.gpus.is_some_and(|inventory| {
            (0..tasks).any(|task| self.fixed_gpus_of(task).len() < inventory.per_task)
        })
    }

    pub(super) fn fixed_gpus_of(&self, task: usize) -> &[usize] {
        self.fixed.get(task).map_or(&[], Vec::as_slice)
    }

    /// A CPU that is local to a task's first fixed GPU, if it has one.
    pub(super) fn cpu_near_fixed_gpus(&self, task: usize) -> Option<CpuId> {
        Some(self.gpus?.free[*self.fixed_gpus_of(task).first()?].first_cpu)
    }
}

/// By local rank, the GPUs that need no search. There are three cases: ranks must follow the
/// runtime's order, tasks must share too few GPUs evenly, or tasks keep their GPUs in a resize.
fn fixed_gpus(
    context: Context,
    gpus: &Inventory,
    eligible: &[usize],
    tasks: usize,
) -> Vec<Vec<usize>> {
    let too_few = eligible.len() < tasks * gpus.per_task;
    let by_number = context.job.gpu_visibility == Some(GpuVisibility::All);
    if by_number || ((gpus.in_rank_order || too_few) && !context.is_resize()) {
        let mut in_turn = eligible.iter().copied().cycle();
        let mut fixed: Vec<Vec<usize>> = (0..tasks)
            .map(|_| in_turn.by_ref().take(gpus.per_task).collect())
            .collect();
        if !gpus.in_rank_order {
            fixed.sort_unstable();
        }
        return fixed;
    }
    if !context.is_resize() {
        return Vec::new();
    }
    let (mut kept, mut users) = gpus.kept(context, eligible, tasks);
    for own in kept.iter_mut().filter(|_| too_few || gpus.in_rank_order) {
        while own.len() < gpus.per_task {
            let others = eligible.iter().filter(|gpu| !own.contains(gpu));
            let Some(&least_used) = others.min_by_key(|&&gpu| users[gpu]) else {
                break;
            };
            users[least_used] += 1;
            own.push(least_used);
        }
    }
    kept
}
