//! How many packages, NUMA nodes and L3s a set of CPUs touches.

use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{CpuSet, Level, Topology};

/// The number of packages, nodes and L3s that some CPUs touch. Spans compare in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Span {
    /// Packages.
    pub packages: usize,
    /// NUMA nodes.
    pub nodes: usize,
    /// Third-level caches.
    pub l3s: usize,
}

impl Span {
    /// The span of `cpus`.
    pub fn of(topology: &Topology, cpus: &CpuSet) -> Self {
        Self::by_level(|level| {
            topology
                .domains(level)
                .iter()
                .filter(|domain| !domain.cpus.is_disjoint(cpus))
                .count()
        })
    }

    /// For each level separately, the fewest domains that hold `count` of the `open` CPUs.
    pub(crate) fn least(topology: &Topology, open: &CpuSet, count: usize) -> Self {
        Self::by_level(|level| {
            let mut sizes: Vec<usize> = topology
                .domains(level)
                .iter()
                .map(|domain| (&domain.cpus & open).len())
                .collect();
            sizes.sort_unstable();
            let mut missing = count;
            let needed = sizes.into_iter().rev().take_while(|&size| {
                let wanted = missing > 0 && size > 0;
                missing = missing.saturating_sub(size);
                wanted
            });
            needed.count()
        })
    }

    fn by_level(count: impl Fn(Level) -> usize) -> Self {
        Self {
            packages: count(Level::Package),
            nodes: count(Level::Numa),
            l3s: count(Level::L3),
        }
    }
}
