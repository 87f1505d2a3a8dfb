//! The options of a run, and the events that it reports.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use pinfold_backend::BackendError;
use pinfold_backend::cgroup::Partition;
use pinfold_launchers::{OpenMp, Template};
use pinfold_placement::{ByteSize, JobKey};

use crate::ledger_file::{Damage, LedgerFile, LedgerFileError, Translation};

/// How a [`Run`](super::Run) treats other jobs and its own tasks.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// The ledger to admit the job to: by default the machine's. With `None` the job ignores other
    /// jobs, and they ignore it.
    pub ledger: Option<LedgerFile>,
    /// Whether it queues if other jobs leave no room.
    pub wait: bool,
    /// How to adapt a job that lists its CPUs to those that are free.
    pub translation: Translation,
    /// The most memory that the whole job may use, once it is [confined](super::Run::confine).
    pub memory_limit: Option<ByteSize>,
    /// Whether its cgroup is a cpuset partition, which takes its CPUs from all other processes.
    pub partition: Partition,
    /// How long the other tasks have between `SIGTERM` and `SIGKILL` after one has failed.
    pub grace: Duration,
    /// Which of OpenMP's variables the tasks get.
    pub openmp: OpenMp,
    /// Whether the tasks get what torch.distributed needs: `RANK`, `LOCAL_RANK`, `WORLD_SIZE`,
    /// `LOCAL_WORLD_SIZE`, `MASTER_ADDR`, a free `MASTER_PORT` and a thread count. Each then sees all
    /// of the job's GPUs, in the order of the local ranks.
    pub torch: bool,
    /// More variables for each task. They override all others.
    pub env: Vec<Template>,
    /// Called with each [`Event`], to show it to the user. By default it does nothing.
    pub on_event: Arc<dyn Fn(Event) + Send + Sync>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            ledger: Some(LedgerFile::machine()),
            wait: false,
            translation: Translation::default(),
            memory_limit: None,
            partition: Partition::Shared,
            grace: Duration::from_secs(5),
            openmp: OpenMp::AsNeeded,
            torch: false,
            env: Vec::new(),
            on_event: Arc::new(|_| {}),
        }
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut options = f.debug_struct("Options");
        options
            .field("ledger", &self.ledger)
            .finish_non_exhaustive()
    }
}

/// Something that does not stop a job, and that its user may want to know.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The job queues, for this reason.
    Waiting(&'a LedgerFileError),
    /// These damaged entries of the ledger were skipped when the job was planned.
    Damaged(&'a [Damage]),
    /// The ledger cannot be used. The job has no size, so it runs without an entry.
    LedgerUnusable(&'a LedgerFileError),
    /// The quota of an ancestor cgroup gives the job less CPU time than its CPUs have.
    Throttled {
        /// How many CPUs it has.
        cpus: usize,
        /// The time that it gets, in CPUs.
        quota: f64,
    },
    /// A best-effort job runs without this limit, since it is not confined to a cgroup.
    DroppedLimit(&'a JobKey),
    /// A shared job could not be moved, and so keeps its CPUs from other jobs.
    Immovable(&'a BackendError),
    /// The kernel killed processes of the job for lack of memory. They need not have been tasks.
    OutOfMemory {
        /// How many.
        kills: u64,
        /// The job's limit.
        limit: ByteSize,
    },
}
