//! The last term of the cost: how much worse off later jobs are if this one uses a subtree.
//!
//! The weights were chosen by replaying generated traces of mixed jobs on four machines that are
//! four fifths full.

use std::ops::Range;

use pinfold_topo_model::{CpuId, CpuSet, Level};

use super::Context;
use super::tree::TIERS;
use super::units::Units;
use crate::Unit;

/// For each tier, using a domain that is all free rather than one that is full. Best fit follows.
const EMPTINESS: [u64; 3] = [384, 1024, 1536];
/// On top of that, for each tier, breaking into a domain that a large job could have had whole.
const UNTOUCHED: [u64; 3] = [0, 768, 1024];
/// Each free GPU of a domain. GPUs are scarcer than CPUs, so their best fit comes first.
pub(super) const FREE_GPU: u64 = 8192;
/// Each halving of the CPUs that a task without a size gets beside its GPU, which outweighs that.
pub(super) const HALF_THE_CPUS: u64 = FREE_GPU << 16;
/// Being at the wrong end of the machine. Small jobs start from the low end and large ones from
/// the high end, so that the holes which small ones leave do not spoil the room for large ones.
const SMALL_AT_HIGH_END: u64 = 1536;
const LARGE_AT_LOW_END: u64 = 128;
/// The CPUs from which a task counts as large.
const LARGE: usize = 12;
/// Having to share a core with something else.
const SHARED_CORE: u64 = 1024;
/// Leaving the first odd thread in a cell. Those do least harm together.
const FIRST_ODD_THREAD: u64 = 1536;

/// For breaking into the domains around `cpu`, in the tiers that it `opens`, with so many CPUs free.
pub(super) fn of_domains(context: Context, opens: [bool; 3], cpu: CpuId, free: usize) -> u64 {
    let topology = context.topology;
    let of_tier = |tier: usize| {
        let domain = topology.index_of(TIERS[tier], cpu);
        let size = domain.map_or(free, |index| topology.spans(TIERS[tier])[index.0].len());
        EMPTINESS[tier] * free.min(size) as u64 / size.max(1) as u64
            + UNTOUCHED[tier] * u64::from(free >= size)
    };
    (0..3).filter(|&tier| opens[tier]).map(of_tier).sum()
}

/// For using the `free` CPUs of the cell at these `positions`.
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
    let (each, end) = (units.each as usize, topology.order().len());
    let core = |cpu| topology.domain_of(Level::Core, cpu).map(|core| &core.cpus);
    let width = match units.unit {
        Unit::Core => core(topology.order()[position]).map_or(1, CpuSet::len),
        Unit::Cpu => 1,
    };
    let wrong_end = if each * width >= LARGE && !context.held.cpus.is_empty() {
        LARGE_AT_LOW_END * (end - position) as u64 / end as u64
    } else {
        SMALL_AT_HIGH_END * position as u64 / end as u64
    };
    if units.unit == Unit::Core {
        return wrong_end;
    }
    let is_odd = |&cpu: &CpuId| core(cpu).is_some_and(|core| !core.is_subset(free));
    let odd_threads = match free.len() {
        all if all == size => 0,
        _ => free.iter().filter(is_odd).count(),
    };
    wrong_end
        + match odd_threads {
            0 => FIRST_ODD_THREAD * u64::from(each % 2 == 1),
            _ => SHARED_CORE * u64::from(free.len() - odd_threads < each),
        }
}
