//! The last term of the cost: a heuristic score for how much a placement fragments the machine for
//! later jobs. It amounts to best fit, with small and large jobs at opposite ends of the machine.
//!
//! The weights were chosen by replaying generated traces of mixed jobs on four machines that are
//! four fifths full.

use std::ops::Range;

use pinfold_topo_model::{CpuId, CpuSet, Level};

use super::Context;
use super::tree::TIERS;
use super::units::Units;
use crate::Unit;

/// For a package, node and L3: the penalty for using an empty one. It falls to 0 as the domain
/// fills, which gives best fit.
const EMPTINESS: [u64; 3] = [384, 1024, 1536];
/// The extra penalty for using an entirely free domain, which a large job could have had.
const UNTOUCHED: [u64; 3] = [0, 768, 1024];
/// The penalty for each free GPU of a domain. GPUs are scarcer than CPUs, so it outweighs the
/// penalties for CPUs.
pub(super) const FREE_GPU: u64 = 8192;
/// For a job without a size: the penalty for each factor of 2 by which a site has fewer CPUs per
/// GPU than the best site. It outweighs [`FREE_GPU`].
pub(super) const HALVED_CPUS: u64 = FREE_GPU << 16;
/// The penalties for the wrong end of the machine. Small jobs start from the low end and large ones
/// from the high end, so that the gaps between small jobs do not break up the room for large ones.
const SMALL_AT_HIGH_END: u64 = 1536;
const LARGE_AT_LOW_END: u64 = 128;
const LARGE_TASK_CPUS: usize = 12;
/// The penalty if a task must share a core with something else.
const SHARED_CORE: u64 = 1024;
/// The penalty for leaving a core partly used in a cell that has no such core yet. This gathers
/// partly used cores in few cells.
const FIRST_PARTIAL_CORE: u64 = 1536;

/// The penalty for using the domains around `cpu`, at each tier for which `starts_domain` is true. `free`
/// is the number of their free CPUs.
pub(super) fn of_domains(
    context: Context,
    starts_domain: [bool; 3],
    cpu: CpuId,
    free: usize,
) -> u64 {
    let topology = context.topology;
    let of_tier = |tier: usize| {
        let domain = topology.index_of(TIERS[tier], cpu);
        let size = domain.map_or(free, |index| topology.spans(TIERS[tier])[index.0].len());
        EMPTINESS[tier] * free.min(size) as u64 / size.max(1) as u64
            + UNTOUCHED[tier] * u64::from(free >= size)
    };
    (0..3)
        .filter(|&tier| starts_domain[tier])
        .map(of_tier)
        .sum()
}

/// The penalty for using the cell at these `positions` of the logical order.
pub(super) fn of_cell(
    context: Context,
    units: &Units,
    free: &CpuSet,
    positions: Range<usize>,
) -> u64 {
    let (topology, size) = (context.topology, positions.len());
    let mut positions = positions.take_while(|_| !free.is_empty());
    let Some(position) = positions.find(|&position| free.contains(topology.order()[position]))
    else {
        return 0;
    };
    let (per_task, end) = (units.per_task as usize, topology.order().len());
    let core = |cpu| topology.domain_of(Level::Core, cpu).map(|core| &core.cpus);
    let width = match units.unit {
        Unit::Core => core(topology.order()[position]).map_or(1, CpuSet::len),
        Unit::Cpu => 1,
    };
    let wrong_end = if per_task * width >= LARGE_TASK_CPUS && !context.held.cpus.is_empty() {
        LARGE_AT_LOW_END * (end - position) as u64 / end as u64
    } else {
        SMALL_AT_HIGH_END * position as u64 / end as u64
    };
    if units.unit == Unit::Core {
        return wrong_end;
    }
    let in_partial_core = |&cpu: &CpuId| core(cpu).is_some_and(|core| !core.is_subset(free));
    let stray_threads = match free.len() {
        all if all == size => 0,
        _ => free.iter().filter(in_partial_core).count(),
    };
    wrong_end
        + match stray_threads {
            0 => FIRST_PARTIAL_CORE * u64::from(per_task % 2 == 1),
            _ => SHARED_CORE * u64::from(free.len() - stray_threads < per_task),
        }
}
