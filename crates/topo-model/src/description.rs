//! The facts of a machine as a source gives them, before they are checked.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use crate::wire::{Deserialize, Serialize};
use crate::{CpuId, CpuSet, Device, Level, Link, Node, NodeSet};

/// The CPUs that share one core, cache, node, package or the like.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Domain {
    /// Its online CPUs.
    pub cpus: CpuSet,
    /// The kernel's number, where there is one. Core numbers repeat from package to package.
    pub os_id: Option<u32>,
    /// A cache's size.
    pub bytes: Option<u64>,
}

impl Domain {
    /// A domain without a number or a size.
    pub fn new(cpus: CpuSet) -> Self {
        Self {
            cpus,
            os_id: None,
            bytes: None,
        }
    }
}

/// A cgroup's limit on CPU time. It throttles tasks, but does not change which CPUs they run on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct CpuQuota {
    /// The microseconds that the tasks may run, in all, during each period.
    pub runtime_us: u64,
    /// The length of a period in microseconds.
    pub period_us: NonZeroU64,
}

impl CpuQuota {
    /// How many CPUs the quota keeps busy.
    pub fn cpus(self) -> f64 {
        self.runtime_us as f64 / self.period_us.get() as f64
    }
}

/// What is known of a machine: the input of [`Topology::new`](crate::Topology::new).
///
/// Only `cpus` is required. Every other set may name CPUs that are not online.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Description {
    /// The online CPUs.
    pub cpus: CpuSet,
    /// The CPUs that the cgroup permits; `None` for all.
    pub allowed_cpus: Option<CpuSet>,
    /// The affinity that the reading process started with; `None` for the allowed CPUs that are
    /// not isolated.
    pub inherited_cpus: Option<CpuSet>,
    /// The CPUs that the kernel's scheduler moves no task to, as with `isolcpus=`.
    pub isolated_cpus: CpuSet,
    /// The nodes that the cgroup permits; `None` for all.
    pub allowed_nodes: Option<NodeSet>,
    /// The CPU time that the cgroup permits; `None` for no quota.
    pub cpu_quota: Option<CpuQuota>,
    /// The bytes of memory that the cgroup permits; `None` for no limit.
    pub memory_limit: Option<u64>,
    /// The domains of each level. Entries for [`Level::Thread`] and [`Level::Numa`] are ignored,
    /// since those two levels are derived from `cpus` and `nodes`.
    pub domains: BTreeMap<Level, Vec<Domain>>,
    /// The CPUs in logical order; `None` to nest the domains and sort siblings by lowest CPU.
    pub order: Option<Vec<CpuId>>,
    /// The NUMA nodes. An empty list means a single node 0 with every CPU.
    pub nodes: Vec<Node>,
    /// Relative latencies, a row and a column for each node by ascending id.
    pub distances: Option<Vec<Vec<u32>>>,
    /// The CPUs of each core kind, from slowest to fastest.
    pub cpu_kinds: Vec<CpuSet>,
    /// The devices; `None` where they were not read.
    pub devices: Option<Vec<Device>>,
    /// The links between devices. A link to a device that is not in `devices` is left out.
    pub links: Vec<Link>,
    /// One sentence for each fact that was left out because it contradicted the rest.
    pub dropped: Vec<String>,
}

impl Description {
    /// A flat machine with these CPUs online.
    pub fn new(cpus: CpuSet) -> Self {
        Self {
            cpus,
            ..Self::default()
        }
    }

    /// Adds a domain to a level.
    pub fn add(&mut self, level: Level, domain: Domain) {
        self.domains.entry(level).or_default().push(domain);
    }
}
