//! The faults that an audit names.

use std::fmt;

use pinfold_placement::Memory;
use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{CpuId, CpuSet, NodeSet};

use crate::Pid;

/// One fault in the placement of running processes. It prints as a line that starts with its kind.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Finding {
    /// Busy threads take turns on one CPU.
    Stacked {
        /// The CPU.
        cpu: CpuId,
        /// The threads.
        threads: Vec<Pid>,
    },
    /// Bound tasks have CPUs in common.
    Overlap {
        /// The CPUs that all of these tasks have.
        cpus: CpuSet,
        /// The first process of each task.
        processes: Vec<Pid>,
    },
    /// Much of a process's data is on nodes far from its CPUs.
    FarMemory {
        /// The process.
        process: Pid,
        /// The process's CPUs.
        cpus: CpuSet,
        /// The far nodes.
        nodes: NodeSet,
        /// The process's bytes on those nodes.
        bytes: u64,
        /// The process's bytes on all nodes.
        total_bytes: u64,
    },
    /// A process has more busy threads than CPUs for them.
    TooManyThreads {
        /// The process.
        process: Pid,
        /// How many of its threads are busy.
        busy_threads: usize,
        /// The CPUs that the busy threads may run on.
        cpus: CpuSet,
    },
    /// A CPU quota stopped a cgroup's processes during the audit.
    Throttled {
        /// The quota, in CPUs.
        quota_cpus: f64,
        /// The audited processes of the cgroup.
        processes: Vec<Pid>,
    },
    /// A process's CPUs are not those of its task.
    CpuDrift {
        /// The process.
        process: Pid,
        /// The process's rank.
        rank: u32,
        /// The CPUs that the plan gives the task; `None` for an unbound task.
        planned: Option<CpuSet>,
        /// The CPUs of all the process's threads.
        actual: CpuSet,
    },
    /// A process's memory policy is not that of its task.
    PolicyDrift {
        /// The process.
        process: Pid,
        /// The process's rank.
        rank: u32,
        /// The policy that the plan gives the task.
        planned: Memory,
        /// The process's policy.
        actual: Memory,
    },
    /// Much of a process's data is outside the nodes of its task's policy.
    PageDrift {
        /// The process.
        process: Pid,
        /// The process's rank.
        rank: u32,
        /// The policy that the plan gives the task.
        planned: Memory,
        /// The other nodes.
        nodes: NodeSet,
        /// The process's bytes on those nodes.
        bytes: u64,
    },
    /// A process has a rank that the plan does not.
    Unplanned {
        /// The process.
        process: Pid,
        /// The process's rank.
        rank: u32,
    },
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mib = |bytes: &u64| bytes >> 20;
        match self {
            Self::Stacked { cpu, threads } => {
                write!(
                    f,
                    "stacked: busy threads {} take turns on CPU {cpu}",
                    list(threads)
                )
            }
            Self::Overlap { cpus, processes } => {
                write!(
                    f,
                    "overlap: processes {} are all bound to CPUs {cpus}",
                    list(processes)
                )
            }
            Self::FarMemory {
                process,
                cpus,
                nodes,
                bytes,
                total_bytes,
            } => write!(
                f,
                "far memory: process {process} has {} of its {} MiB on nodes {nodes}, far from its CPUs {cpus}",
                mib(bytes),
                mib(total_bytes)
            ),
            Self::TooManyThreads {
                process,
                busy_threads,
                cpus,
            } => write!(
                f,
                "more threads than CPUs: process {process} has {busy_threads} busy threads for CPUs {cpus}"
            ),
            Self::Throttled {
                quota_cpus,
                processes,
            } => write!(
                f,
                "throttled: a cgroup's quota of {quota_cpus:.2} CPUs holds back processes {}",
                list(processes)
            ),
            Self::CpuDrift {
                process,
                rank,
                planned,
                actual,
            } => write!(
                f,
                "drift: process {process} (rank {rank}) has CPUs {actual}, and the plan {}",
                planned
                    .as_ref()
                    .map_or("leaves it unbound".into(), |cpus| format!("says {cpus}"))
            ),
            Self::PolicyDrift {
                process,
                rank,
                planned,
                actual,
            } => write!(
                f,
                "drift: process {process} (rank {rank}) has memory policy {actual}, and the plan says {planned}"
            ),
            Self::PageDrift {
                process,
                rank,
                planned,
                nodes,
                bytes,
            } => write!(
                f,
                "drift: process {process} (rank {rank}) has {} MiB on nodes {nodes}, and the plan says {planned}",
                mib(bytes)
            ),
            Self::Unplanned { process, rank } => {
                write!(
                    f,
                    "drift: process {process} has rank {rank}, and the plan has no such task"
                )
            }
        }
    }
}

/// The first few ids, for a message.
pub(super) fn list(pids: &[Pid]) -> String {
    let (shown, rest) = pids.split_at(pids.len().min(8));
    let shown = shown
        .iter()
        .map(Pid::to_string)
        .collect::<Vec<_>>()
        .join(", ");
    match rest.len() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
