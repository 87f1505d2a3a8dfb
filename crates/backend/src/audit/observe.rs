//! Asks a backend which processes exist and what they are doing.

use std::collections::BTreeMap;
use std::time::Duration;

use pinfold_placement::Memory;
use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{CpuId, CpuSet, ErrorKind, NodeId};

use super::finding;
use crate::kernel::{Activity, Errno, OsResult, ProcessEntry, unless_gone};
use crate::running::descendants_of;
use crate::{Backend, BackendError, Pid};

const SAMPLES: usize = 5;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(50);

/// The variables in which launchers put a task's rank. Inner launchers come first, since torchrun,
/// for example, often runs inside srun.
pub const RANK_VARIABLES: [&str; 7] = [
    "PINFOLD_RANK",
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "PALS_RANKID",
    "FLUX_TASK_RANK",
    "SLURM_PROCID",
];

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
    /// Its bytes of data on each node, as a [`Footprint`](crate::kernel::Footprint) counts them.
    #[serde(with = "pinfold_topo_model::wire::by_node")]
    pub bytes_per_node: BTreeMap<NodeId, u64>,
    /// The CPUs of its parent, which may be outside the audit.
    #[serde(skip)]
    pub(super) parent_cpus: Option<CpuSet>,
}

/// A thread of an audited process.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Thread {
    /// Its id.
    pub tid: Pid,
    /// The CPUs that it may run on.
    pub cpus: CpuSet,
    /// Whether it was runnable in at least four of the five samples.
    pub busy: bool,
    /// The CPU that it was on in every sample; `None` if it moved.
    pub stayed_on: Option<CpuId>,
}

/// Why an audit could not be made.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AuditError {
    /// None of the processes asked for existed when the audit began.
    #[error("no such process: {}", finding::list(.0))]
    NoSuchProcess(Vec<Pid>),
    /// No process could be matched to a task of the plan.
    #[error(
        "no process has a rank in its environment ({}); name one process for each of the plan's {tasks} tasks, in rank order",
        RANK_VARIABLES.join(", ")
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

/// The processes to audit, by ascending id.
pub(super) fn select(
    backend: &dyn Backend,
    named: &[Pid],
) -> Result<Vec<ProcessEntry>, AuditError> {
    let mut table = backend.process_table().map_err(BackendError::from)?;
    if named.is_empty() {
        table.retain(|entry| entry.same_user);
    } else {
        let family = descendants_of(table.iter().map(|entry| (entry.pid, entry.parent)), named);
        table.retain(|entry| family.contains_key(&entry.pid));
        if table.is_empty() {
            return Err(AuditError::NoSuchProcess(named.to_vec()));
        }
    }
    let caller = backend.current_process();
    table.retain(|entry| entry.pid != caller || named.contains(&caller));
    Ok(table)
}

/// The rank of each process that has one.
///
/// All ranks come from the same variable. Otherwise torchrun under srun would get srun's rank
/// beside its workers' own ranks. If no variable tells the processes apart and the plan has one
/// task for each named process, the named processes are ranked in order.
pub(super) fn ranks(
    backend: &dyn Backend,
    entries: &[ProcessEntry],
    named: &[Pid],
    tasks: Option<usize>,
) -> Result<BTreeMap<Pid, u32>, AuditError> {
    let mut by_variable = RANK_VARIABLES.map(|_| BTreeMap::new());
    for entry in entries {
        let environment = backend.environment(entry.pid).unwrap_or_default();
        for (name, ranks) in RANK_VARIABLES.iter().zip(&mut by_variable) {
            let rank = environment.get(*name).and_then(|rank| rank.parse().ok());
            ranks.extend(rank.map(|rank| (entry.pid, rank)));
        }
    }
    let found = by_variable.into_iter().find(|ranks| !ranks.is_empty());
    // Processes started by hand in a batch script all inherit its rank.
    let tells_apart = |ranks: &BTreeMap<Pid, u32>| {
        let first = ranks.values().next();
        named.len() < 2 || ranks.values().any(|rank| Some(rank) != first)
    };
    match (found, tasks) {
        (found, Some(tasks))
            if tasks == named.len() && !found.as_ref().is_some_and(tells_apart) =>
        {
            Ok(named.iter().copied().zip(0..).collect())
        }
        (None, Some(tasks)) => Err(AuditError::NoRanks { tasks }),
        (found, _) => Ok(found.unwrap_or_default()),
    }
}

/// The samples of each thread of one process.
type Samples = BTreeMap<Pid, Vec<Activity>>;

/// Samples every thread several times, and then describes the processes that are still alive.
pub(super) fn sample(
    backend: &dyn Backend,
    entries: Vec<ProcessEntry>,
    ranks: &BTreeMap<Pid, u32>,
    mut sleep: impl FnMut(Duration),
) -> OsResult<Vec<Process>> {
    let mut samples = vec![Samples::new(); entries.len()];
    for round in 0..SAMPLES {
        if round > 0 {
            sleep(SAMPLE_INTERVAL);
        }
        for (entry, samples) in entries.iter().zip(&mut samples) {
            sample_threads(backend, entry.pid, samples)?;
        }
    }
    let mut processes = Vec::new();
    for (entry, samples) in entries.into_iter().zip(samples) {
        let rank = ranks.get(&entry.pid).copied();
        processes.extend(describe(backend, entry, rank, samples)?);
    }
    Ok(processes)
}

/// Adds a sample of each live thread, and forgets the threads that have ended.
fn sample_threads(backend: &dyn Backend, process: Pid, samples: &mut Samples) -> OsResult<()> {
    let mut earlier = std::mem::take(samples);
    for tid in unless_gone(backend.threads(process))?.unwrap_or_default() {
        if let Some(activity) = unless_gone(backend.activity(process, tid))? {
            let mut own = earlier.remove(&tid).unwrap_or_default();
            own.push(activity);
            samples.insert(tid, own);
        }
    }
    Ok(())
}

/// `None` if the process has ended.
fn describe(
    backend: &dyn Backend,
    entry: ProcessEntry,
    rank: Option<u32>,
    samples: Samples,
) -> OsResult<Option<Process>> {
    let mut threads = Vec::new();
    for (tid, own) in samples {
        threads.extend(unless_gone(backend.affinity(tid))?.map(|cpus| Thread {
            tid,
            cpus,
            busy: own.iter().filter(|sample| sample.runnable).count() >= SAMPLES - 1,
            stayed_on: Some(own[0].cpu).filter(|&cpu| own.iter().all(|sample| sample.cpu == cpu)),
        }));
    }
    let footprint = match backend.footprint(entry.pid) {
        Ok(footprint) => Some(footprint),
        Err(error) if error.errno == Errno::ESRCH => return Ok(None),
        Err(error) if matches!(error.errno, Errno::EACCES | Errno::EPERM | Errno::ENOSYS) => None,
        Err(error) => return Err(error),
    };
    // A parent in another namespace has the id 0, which would mean the caller.
    let parent = Some(entry.parent).filter(|&parent| parent != Pid(0));
    let parent_cpus = parent.and_then(|parent| backend.affinity(parent).ok());
    Ok((!threads.is_empty()).then(|| Process {
        pid: entry.pid,
        parent: entry.parent,
        parent_cpus,
        name: entry.name,
        rank,
        cpus: threads.iter().map(|thread| &thread.cpus).collect(),
        threads,
        memory: footprint.as_ref().map(|footprint| footprint.policy.clone()),
        bytes_per_node: footprint.unwrap_or_default().bytes,
    }))
}
