//! What two CPUs, two sets of CPUs or two ranks have in common.

use std::fmt;

use crate::{CpuId, CpuSet, Level, Topology};

bitflags::bitflags! {
    /// Things that can be shared, from a hardware thread to a cluster of hosts.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Shared: u16 {
        /// A hardware thread.
        const THREAD = 1 << Level::Thread as u16;
        /// A core.
        const CORE = 1 << Level::Core as u16;
        /// A first-level data cache.
        const L1 = 1 << Level::L1 as u16;
        /// A second-level cache.
        const L2 = 1 << Level::L2 as u16;
        /// A group of cores: [`Level::Cluster`].
        const CORE_CLUSTER = 1 << Level::Cluster as u16;
        /// A third-level cache.
        const L3 = 1 << Level::L3 as u16;
        /// A die.
        const DIE = 1 << Level::Die as u16;
        /// A home NUMA node.
        const NUMA = 1 << Level::Numa as u16;
        /// A package.
        const PACKAGE = 1 << Level::Package as u16;
        /// A board or book.
        const BOARD = 1 << Level::Board as u16;
        /// A host.
        const HOST = 1 << 13;
        /// A rack or other unit of hosts.
        const RACK = 1 << 14;
        /// A cluster of hosts.
        const CLUSTER = 1 << 15;
    }
}

impl From<Level> for Shared {
    fn from(level: Level) -> Self {
        Self::from_bits_retain(1 << level as u16)
    }
}

/// Which hardware two CPUs, CPU sets or ranks share. Each level is shared, not shared or unknown.
///
/// ```
/// use pinfold::{CpuId, Shared, Topology};
///
/// let machine = Topology::from_synthetic("pack:2 core:2 pu:2")?;
/// let locality = machine.locality(CpuId(0), CpuId(2));
/// assert_eq!(locality.shares(Shared::PACKAGE), Some(true));
/// assert_eq!(locality.shares(Shared::CORE), Some(false));
/// assert_eq!(locality.shares(Shared::L3), None); // The description names no cache.
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Locality {
    shared: Shared,
    apart: Shared,
}

impl Locality {
    /// Nothing is known.
    pub const UNKNOWN: Self = Self {
        shared: Shared::empty(),
        apart: Shared::empty(),
    };

    /// Two ranks on the same host, of which at least one is not bound to CPUs.
    pub const SAME_HOST: Self = Self {
        shared: Shared::HOST.union(Shared::RACK).union(Shared::CLUSTER),
        apart: Shared::empty(),
    };

    /// Two ranks on different hosts, given whether their racks and their clusters are the same.
    pub fn across_hosts(same_rack: Option<bool>, same_cluster: Option<bool>) -> Self {
        // Racks are named within a cluster: two clusters may each have a rack "r1".
        let same_rack = if same_cluster == Some(false) {
            Some(false)
        } else {
            same_rack
        };
        let same_cluster = same_cluster.or(same_rack.filter(|&same| same));
        let apart = Shared::all() - Shared::RACK - Shared::CLUSTER;
        Self {
            apart,
            ..Self::UNKNOWN
        }
        .with(Shared::RACK, same_rack)
        .with(Shared::CLUSTER, same_cluster)
    }

    /// Whether all of `things` are shared; `None` where that is not known.
    pub fn shares(self, things: Shared) -> Option<bool> {
        if self.apart.intersects(things) {
            return Some(false);
        }
        self.shared.contains(things).then_some(true)
    }

    /// What is known to be shared.
    pub fn shared(self) -> Shared {
        self.shared
    }

    /// The levels for which it is not known whether they are shared.
    pub fn unknown(self) -> Shared {
        !(self.shared | self.apart)
    }

    #[inline]
    fn with(mut self, thing: Shared, shared: Option<bool>) -> Self {
        self.shared.set(thing, shared == Some(true));
        self.apart.set(thing, shared == Some(false));
        self
    }
}

/// Such as `l3 numa package host (unknown: die board)`. `host` implies `rack` and `cluster`, which
/// are then left out.
impl fmt::Display for Locality {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let implied = if self.shared.contains(Shared::HOST) {
            Shared::RACK | Shared::CLUSTER
        } else {
            Shared::empty()
        };
        let names = |things: Shared| {
            let names: Vec<_> = things.iter_names().map(|(name, _)| name).collect();
            names.join(" ").to_lowercase().replace('_', "-")
        };
        match names(self.shared - implied).as_str() {
            "" => f.write_str("nothing")?,
            shared => f.write_str(shared)?,
        }
        match names(self.unknown()).as_str() {
            "" => Ok(()),
            unknown => write!(f, " (unknown: {unknown})"),
        }
    }
}

impl Topology {
    /// What two CPUs share, in constant time. A level is unknown where neither CPU has a domain
    /// in it, and every level is unknown for a CPU that is not online.
    pub fn locality(&self, a: CpuId, b: CpuId) -> Locality {
        if !self.cpus().contains(a) || !self.cpus().contains(b) {
            return Locality::SAME_HOST;
        }
        Level::ALL
            .into_iter()
            .fold(Locality::SAME_HOST, |locality, level| {
                let (ours, theirs) = (self.index_of(level, a), self.index_of(level, b));
                locality.with(level.into(), ours.or(theirs).map(|_| ours == theirs))
            })
    }

    /// What two sets share. A level is shared if one of its domains has a CPU of each set.
    pub fn locality_of_sets(&self, a: &CpuSet, b: &CpuSet) -> Locality {
        let (a, b) = (a & self.cpus(), b & self.cpus());
        if a.is_empty() || b.is_empty() {
            return Locality::SAME_HOST;
        }
        Level::ALL
            .into_iter()
            .fold(Locality::SAME_HOST, |locality, level| {
                // The CPUs of every domain that has a CPU of `a`.
                let mut reach = CpuSet::new();
                for cpu in &a {
                    if let Some(domain) =
                        self.domain_of(level, cpu).filter(|_| !reach.contains(cpu))
                    {
                        reach |= &domain.cpus;
                    }
                }
                let shared = !reach.is_disjoint(&b);
                // The sets are known to be apart only if one of them lies wholly in domains.
                let covered = || {
                    a.is_subset(&reach) || b.iter().all(|cpu| self.index_of(level, cpu).is_some())
                };
                locality.with(level.into(), (shared || covered()).then_some(shared))
            })
    }
}
