//! What a resize did to threads and pages.

use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{CpuSet, NodeSet};

use crate::Pid;

/// What [`Cgroup::resize`](super::Cgroup::resize) or [`Job::apply`](super::Job::apply) did beyond
/// changing the cgroups.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Resized {
    /// The threads whose CPUs changed. A thread that had and still has all of its cgroup's CPUs is
    /// left out.
    pub repinned: Vec<Repinned>,
    /// The processes whose memory now belongs on other nodes.
    pub migrated: Vec<Migrated>,
}

/// A thread whose affinity a resize has changed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Repinned {
    /// Its process.
    pub process: Pid,
    /// The thread.
    pub thread: Pid,
    /// The CPUs that it had.
    pub from: CpuSet,
    /// The CPUs that it has.
    pub to: CpuSet,
}

/// A process whose pages were sent to other nodes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Migrated {
    /// The process.
    pub process: Pid,
    /// Where its memory belongs now.
    pub nodes: NodeSet,
    /// How much of its data is still elsewhere; `None` if that cannot be read.
    pub stray_bytes: Option<u64>,
    /// Whether its memory policy still sends new pages to other nodes. No call changes the policy
    /// of a running process. Only a bind in a task's own cgroup is sure to follow a resize.
    pub stale_policy: bool,
}
