//! How a job is run, and what its user is told on the way.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use pinfold_backend::BackendError;
use pinfold_backend::cgroup::Partition;
use pinfold_launchers::{OpenMp, Template};
use pinfold_placement::ByteSize;

use crate::ledger_file::{Damage, LedgerFile, LedgerFileError, Translation};

/// How a [`Run`](super::Run) treats other jobs and its own tasks.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// The ledger that keeps it apart from other jobs: by default the machine's. With `None` it
    /// takes no notice of them, and keeps nothing from them.
    pub ledger: Option<LedgerFile>,
    /// Whether it queues if other jobs leave no room.
    pub wait: bool,
    /// How it follows what is free, if it lists its CPUs.
    pub translation: Translation,
    /// The most memory that the whole job may use, once it is [confined](super::Run::confine).
    pub memory_limit: Option<ByteSize>,
    /// Whether it takes its CPUs from all other processes, once it is confined.
    pub partition: Partition,
    /// How long the other tasks have between `SIGTERM` and `SIGKILL` after one has failed.
    pub grace: Duration,
    /// Which of OpenMP's variables the tasks get.
    pub openmp: OpenMp,
    /// Whether the tasks get what torch.distributed needs: `RANK`, `LOCAL_RANK`, `WORLD_SIZE`,
    /// `LOCAL_WORLD_SIZE`, `MASTER_ADDR`, a free `MASTER_PORT` and a thread count. Each then sees all
    /// of the job's GPUs, in the order of the local ranks.
    pub torch: bool,
    /// More variables for each task, which win over all others.
    pub env: Vec<Template>,
    /// Is given what the user may want to know. By default it does nothing.
    pub tell: Arc<dyn Fn(Event) + Send + Sync>,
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
            tell: Arc::new(|_| {}),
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
    /// The job was planned without these entries of the ledger.
    Damaged(&'a [Damage]),
    /// The job has no size, and runs outside a ledger that cannot be used.
    Unlisted(&'a LedgerFileError),
    /// A cgroup above the job gives it less CPU time than its CPUs have.
    Throttled {
        /// How many CPUs it has.
        cpus: usize,
        /// The time that it gets, in CPUs.
        quota: f64,
    },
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
