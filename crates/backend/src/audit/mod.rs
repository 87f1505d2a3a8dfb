//! Finds what is wrong with the placement of running processes, whoever placed them.
//!
//! [`audit`] first observes, through a [`Backend`], and then judges from the observations alone.

mod finding;
mod judge;
mod observe;
mod quota;
mod remedy;

use std::collections::BTreeMap;
use std::time::Duration;

use pinfold_placement::{Memory, Plan};
use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{CpuId, CpuSet, Devices, ErrorKind, NodeId};

use crate::{Backend, BackendError, Pid};

pub use finding::Finding;
pub use remedy::Remedy;

/// What an audit saw, and what is wrong with it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Audit {
    /// Whether all this is a simulator's.
    pub simulated: bool,
    /// The processes, by ascending id.
    pub processes: Vec<Process>,
    /// Those asked for that had ended, or ended meanwhile.
    pub gone: Vec<Pid>,
    /// Empty if all is well.
    pub findings: Vec<Finding>,
    #[serde(skip)]
    named: Vec<Pid>,
}

/// An audited process.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Process {
    /// Its id.
    pub pid: Pid,
    /// Its parent's id.
    pub parent: Pid,
    /// Its short name.
    pub name: String,
    /// Its rank in a job, where that is known.
    pub rank: Option<u32>,
    /// The CPUs of all of its threads.
    pub cpus: CpuSet,
    /// Its threads, by ascending id.
    pub threads: Vec<Thread>,
    /// The policy of its first thread; `None` where its memory cannot be read.
    pub memory: Option<Memory>,
    /// Its data on each node, as a [`Footprint`](crate::kernel::Footprint) counts it.
    #[serde(with = "pinfold_topo_model::wire::by_node")]
    pub bytes_per_node: BTreeMap<NodeId, u64>,
    /// The CPUs of its parent, which may be outside the audit.
    #[serde(skip)]
    parent_cpus: Option<CpuSet>,
}

/// A thread of an audited process.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Thread {
    /// Its id.
    pub tid: Pid,
    /// The CPUs that it may run on.
    pub cpus: CpuSet,
    /// Whether it wanted a CPU at nearly every look.
    pub busy: bool,
    /// The CPU that it was on at every look, unless it moved.
    pub stayed_on: Option<CpuId>,
}

/// Why there is no verdict.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AuditError {
    /// None of the processes asked for existed when the audit began.
    #[error("no such process: {}", finding::list(.0))]
    NoSuchProcess(Vec<Pid>),
    /// No process could be matched to a task of the plan.
    #[error(
        "no process has a rank in its environment ({}); name one process for each of the plan's {tasks} tasks, in rank order",
        observe::RANK_VARIABLES.join(", ")
    )]
    NoRanks {
        /// How many tasks the plan has.
        tasks: usize,
    },
    /// The backend failed.
    #[error(transparent)]
    Backend(#[from] BackendError),
}

impl AuditError {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Backend(error) => error.kind(),
            Self::NoSuchProcess(_) => ErrorKind::NotFound,
            Self::NoRanks { .. } => ErrorKind::InvalidInput,
        }
    }
}

/// Audits `processes` and their descendants or, if none is named, all of the user's; the calling
/// process only if it is named. With a `plan`, any drift from it is a finding too.
///
/// Telling busy threads from idle ones takes a few looks, and `sleep` is called between them, for
/// a fifth of a second in all: pass [`std::thread::sleep`].
///
/// # Errors
/// If no named process exists, or none can be matched to the plan. A process that ends during the
/// audit is left out, and is no error.
pub fn audit(
    backend: &dyn Backend,
    processes: &[Pid],
    plan: Option<&Plan>,
    sleep: impl FnMut(Duration),
) -> Result<Audit, AuditError> {
    let topology = backend.topology(Devices::Skip)?;
    let entries = observe::select(backend, processes)?;
    let ranks = observe::ranks(
        backend,
        &entries,
        processes,
        plan.map(|plan| plan.tasks.len()),
    )?;
    let quotas = quota::Watch::start(backend, entries.iter().map(|entry| entry.pid));
    let seen = observe::sample(backend, entries, &ranks, sleep).map_err(BackendError::from)?;
    let throttled = quotas.finish(backend);

    let mut findings = judge::findings(&topology, &seen, processes, plan);
    findings.extend(throttled);
    let is_gone = |pid: &Pid| {
        seen.binary_search_by_key(pid, |process| process.pid)
            .is_err()
    };
    Ok(Audit {
        simulated: backend.is_simulated(),
        gone: processes.iter().copied().filter(is_gone).collect(),
        processes: seen,
        findings,
        named: processes.to_vec(),
    })
}
