//! Places a job with `millicpus`. There is no search: every task runs on all the CPUs that the job
//! may use and that no job holds.

use pinfold_topo_model::CpuSet;

use super::devices::Devices;
use super::minimise::Solution;
use super::{Context, assign_devices};
use crate::Reason;

/// The millicpus that other fractional jobs leave on `cpus`.
fn free_millicpus(context: Context, cpus: &CpuSet) -> u64 {
    context.held.millicpus_left(context.topology, cpus)
}

pub(super) fn has_room(context: Context, cpus: &CpuSet, count: usize, each: u32) -> bool {
    free_millicpus(context, cpus) >= count as u64 * u64::from(each)
}

/// Puts every task on `cpus`. The cost ranks domains: first the one that the job is in already,
/// then the one with the most free millicpus.
pub(super) fn place(context: Context, devices: &Devices, cpus: &CpuSet, count: usize) -> Solution {
    let mut solution =
        assign_devices::with_nearest_gpus(context, devices, vec![cpus.clone(); count]);
    solution.cost.moved = u32::from(
        context
            .old_cpus(0)
            .is_some_and(|old_cpus| old_cpus.is_disjoint(cpus)),
    );
    solution.cost.fragmentation = u64::MAX - free_millicpus(context, cpus);
    solution
}

/// The refusal if too few millicpus are free. With `require_one`, it describes the domain that has
/// the most.
pub(super) fn too_few(context: Context, usable: &CpuSet, count: usize) -> Option<Reason> {
    let Context { topology, job, .. } = context;
    let each = job.millicpus?;
    let required = job.require_one.filter(|_| !job.best_effort);
    let domains = required.iter().flat_map(|&level| topology.domains(level));
    let roomiest = domains
        .map(|domain| &domain.cpus & usable)
        .max_by_key(|cpus| free_millicpus(context, cpus));
    let cpus = roomiest.unwrap_or_else(|| usable.clone());
    (!has_room(context, &cpus, count, each)).then(|| Reason::TooFewMillicpus {
        tasks: count as u32,
        each,
        available: free_millicpus(context, &cpus),
        cpus,
    })
}
