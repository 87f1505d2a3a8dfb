//! What can be wrong with the processes to pin.

use pinfold_backend::Pid;
use pinfold_launchers::VisibilityError;
use pinfold_placement::JobKey;
use pinfold_topo_model::ErrorKind;

/// Why processes cannot be the tasks of a job. Nothing has changed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PinError {
    /// The list is empty.
    #[error("no process is named")]
    NoProcess,
    /// The process has ended, never existed, or is hidden from the caller.
    #[error("there is no process {0}")]
    NoSuchProcess(Pid),
    /// One process cannot be two tasks.
    #[error("process {0} is named twice")]
    Repeated(Pid),
    /// The id is that of a thread other than its process's main thread.
    #[error(
        "{thread} is a thread of process {process}; name the process, and choose threads by their name"
    )]
    Thread {
        /// The id that was given.
        thread: Pid,
        /// Its process.
        process: Pid,
    },
    /// The id is that of a kernel thread.
    #[error("{0} is a kernel thread, which belongs to no job")]
    KernelThread(Pid),
    /// The caller may not change the process's affinity.
    #[error("process {0} is another user's; only that user, or root, can pin it")]
    NotYours(Pid),
    /// The job says how many tasks it has, and there are more or fewer processes.
    #[error(
        "the job has {tasks} task{} and each needs one process, but the number named is {processes}",
        if *tasks == 1 { "" } else { "s" }
    )]
    TaskCount {
        /// The job's tasks.
        tasks: usize,
        /// The processes.
        processes: usize,
    },
    /// The processes' cpusets have no CPU in common, so there is nothing to divide among them.
    #[error(
        "the cpusets of the processes have no CPU in common; pin them separately, or list the CPUs of each"
    )]
    NoCommonCpu,
    /// The process would leave the CPUs that its job holds.
    #[error(
        "process {process} belongs to the job {job:?}, which would keep its CPUs; pin that job's tasks by themselves"
    )]
    InOtherJob {
        /// The process.
        process: Pid,
        /// Its job's name in the ledger.
        job: String,
    },
    /// Only a cgroup enforces a quota.
    #[error(
        "a pin cannot enforce {}, which needs a cgroup",
        JobKey::from("max_millicpus")
    )]
    Quota,
    /// The pattern for the names of threads does not parse.
    #[error("{pattern:?} is no pattern for names: {problem}")]
    Pattern {
        /// The pattern.
        pattern: String,
        /// What is wrong with it.
        problem: &'static str,
    },
    /// No thread of a task matches the pattern.
    #[error(
        "no thread of process {process} is named {pattern:?}; their names are {}",
        list(names)
    )]
    NoSuchThread {
        /// The task's process.
        process: Pid,
        /// The pattern.
        pattern: String,
        /// The names of its threads.
        names: Vec<String>,
    },
    /// A process's variables do not tell which GPUs it sees.
    #[error("process {process}: {cause}")]
    Gpus {
        /// The process.
        process: Pid,
        /// Why not.
        cause: VisibilityError,
    },
}

/// Each name is quoted and escaped, since a thread can put any bytes in its name.
fn list(names: &[String]) -> String {
    let (shown, rest) = names.split_at(names.len().min(40));
    let shown: Vec<_> = shown.iter().map(|name| format!("{name:?}")).collect();
    let more = match rest.len() {
        0 => String::new(),
        more => format!(" and {more} more"),
    };
    let cut = if names.iter().any(|name| name.len() == 15) {
        " (Linux cuts a name to 15 bytes)"
    } else {
        ""
    };
    format!("{}{more}{cut}", shown.join(", "))
}

impl PinError {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::NoSuchProcess(_) | Self::NoSuchThread { .. } => ErrorKind::NotFound,
            Self::NotYours(_) => ErrorKind::PermissionDenied,
            Self::Quota => ErrorKind::Unsupported,
            Self::InOtherJob { .. } => ErrorKind::InUse,
            Self::NoCommonCpu => ErrorKind::DoesNotFit,
            _ => ErrorKind::InvalidInput,
        }
    }
}
