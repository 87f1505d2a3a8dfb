//! Places a job with `millicpus`, whose tasks each run on all the CPUs that it may use.

use pinfold_topo_model::CpuSet;

use super::devices::Devices;
use super::minimise::Solution;
use super::{Context, pairing};
use crate::Reason;

/// The most that the job could ask of `cpus`, which no job holds.
fn left(context: Context, cpus: &CpuSet) -> u64 {
    context.held.millicpus_left(context.topology, cpus)
}

pub(super) fn has_room(context: Context, cpus: &CpuSet, count: usize, each: u32) -> bool {
    left(context, cpus) >= count as u64 * u64::from(each)
}

/// Of several domains, the best is the one that the job is in already, or else the roomiest.
pub(super) fn place(context: Context, devices: &Devices, cpus: &CpuSet, count: usize) -> Solution {
    let mut solution = pairing::beside_cpus(context, devices, vec![cpus.clone(); count]);
    solution.cost.moved = u32::from(context.had(0).is_some_and(|had| had.is_disjoint(cpus)));
    solution.cost.fragmentation = u64::MAX - left(context, cpus);
    solution
}

/// The refusal of a job for which the pool is too small, or each domain of the one that it requires.
pub(super) fn too_few(context: Context, usable: &CpuSet, count: usize) -> Option<Reason> {
    let Context { topology, job, .. } = context;
    let each = job.millicpus?;
    let required = job.require_one.filter(|_| !job.best_effort);
    let domains = required.iter().flat_map(|&level| topology.domains(level));
    let roomiest = domains
        .map(|domain| &domain.cpus & usable)
        .max_by_key(|cpus| left(context, cpus));
    let cpus = roomiest.unwrap_or_else(|| usable.clone());
    (!has_room(context, &cpus, count, each)).then(|| Reason::TooFewMillicpus {
        tasks: count as u32,
        each,
        available: left(context, &cpus),
        cpus,
    })
}
