//! The errors of reading a launcher's flags, and of translating them into a job.

use pinfold_placement::{JobSpec, Term};
use pinfold_topo_model::wire::Serialize;
use pinfold_topo_model::{CpuSet, ErrorKind, Level};

/// Flags that are wrong on any machine, or that pinfold does not support.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message says what its fields are")]
pub enum FlagError {
    /// A quote is not closed.
    #[error("a quote in the flags is not closed")]
    OpenQuote,
    /// The launcher has no such flag, as far as pinfold knows.
    #[error("{0} is not a flag that pinfold knows: leave it out if it does not affect placement")]
    Unknown(String),
    /// An unexpanded shell variable, such as `$FLAGS`, stands where a flag could be.
    #[error("{0} could hold flags or the program: write its value out, or leave the program out")]
    Unexpanded(String),
    /// An abbreviation fits more than one flag.
    #[error("{flag} could be --{one} or --{other}")]
    Ambiguous {
        flag: String,
        one: &'static str,
        other: &'static str,
    },
    /// A flag, variable or site setting affects placement in a way that pinfold does not model.
    #[error("{0} affects placement and is not supported")]
    Unsupported(String),
    /// A flag lacks its value.
    #[error("{0} needs a value")]
    NoValue(String),
    /// A flag has a value that it cannot take.
    #[error("{flag}: {value:?} is not {expected}")]
    BadValue {
        flag: String,
        value: String,
        expected: &'static str,
    },
    /// Flags contradict each other.
    #[error("{0}")]
    Conflict(&'static str),
    /// A file that a flag names cannot be read or understood.
    #[error("{path}: {reason}")]
    File { path: String, reason: String },
}

impl FlagError {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Unsupported(_) => ErrorKind::Unsupported,
            _ => ErrorKind::InvalidInput,
        }
    }
}

/// Why the launcher would not start the job on these hosts.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize)]
#[serde(tag = "name", content = "details", rename_all = "snake_case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message says what its fields are")]
pub enum LaunchRefusal {
    /// The flags ask for more hosts than there are.
    #[error(
        "the flags ask for {asked} hosts, and the allocation has {available}: give more with {}",
        Term::Key("hosts")
    )]
    TooFewHosts { asked: usize, available: usize },
    /// The flags name a host that is not there.
    #[error("host {0} is not in the allocation")]
    NoSuchHost(String),
    /// The hosts have no room for the tasks.
    #[error("the job has {tasks} tasks, and {limit} leave room for {room}")]
    NoRoom {
        tasks: u64,
        room: u64,
        limit: &'static str,
    },
    /// There are more tasks than the planner's limits allow.
    #[error("{0} tasks are past the limit of {total}, or of {each} on one host", total = JobSpec::MAX_TASKS, each = JobSpec::MAX_PER_HOST)]
    TooManyTasks(u64),
    /// The flags ask for more threads per core than there are.
    #[error("the flags ask for {asked} threads per core, and the machine has {available}")]
    TooFewThreads { asked: usize, available: usize },
    /// A list names CPUs that the step was not given.
    #[error("--cpu-bind names CPUs {cpus}, and the step has {step}")]
    OutsideStep { cpus: CpuSet, step: CpuSet },
    /// The binding needs a step that has the whole host, and this step has only a part.
    #[error("this --cpu-bind needs the whole host, and the step has only CPUs {0}")]
    PartialHost(CpuSet),
    /// The machine lacks a level that the flags name.
    #[error("the machine has no {0} level")]
    NoSuchLevel(Level),
    /// A list or a rankfile names something that the machine lacks.
    #[error("there is no {level} {index}: the machine has {count} there, counted from 0")]
    NoSuchIndex {
        level: Level,
        index: u32,
        count: usize,
    },
    /// No free CPU is left to bind a rank to.
    #[error("no free CPU is left to bind rank {local_rank} of a host to: {hint}")]
    NoFreeCpu {
        local_rank: usize,
        hint: &'static str,
    },
    /// A rank's CPUs do not lie in one package.
    #[error("the CPUs of rank {local_rank} of a host would not lie in one package")]
    AcrossPackages { local_rank: usize },
    /// The flags ask for more GPUs than there are.
    #[error("the flags ask for more GPUs than there are: {asked}, of {available}")]
    TooFewGpus { asked: u64, available: u64 },
    /// The flags ask for a type of GPU that no host has.
    #[error("the hosts have no GPU of the type {0:?}")]
    NoSuchGpuType(String),
    /// A Slurm site's files do not determine a host's settings, or give the host a setting that
    /// pinfold does not model.
    #[error("{0}")]
    Site(String),
    /// A rankfile has no line for a rank.
    #[error("the rankfile has no line for rank {0}")]
    MissingRank(u32),
    /// The flags contradict each other on this machine.
    #[error("{0}")]
    Conflict(&'static str),
}

impl LaunchRefusal {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::NoSuchHost(_)
            | Self::TooManyTasks(_)
            | Self::Site(_)
            | Self::MissingRank(_)
            | Self::Conflict(_) => ErrorKind::InvalidInput,
            _ => ErrorKind::DoesNotFit,
        }
    }
}
