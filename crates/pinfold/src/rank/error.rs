//! Why a rank has no share.

use pinfold_backend::BackendError;
use pinfold_launchers::{LaunchRefusal, Launcher, RankError, VisibilityError};
use pinfold_placement::{JobKey, Refusal};
use pinfold_topo_model::{CpuSet, ErrorKind, TopologyError};

/// Why a rank has no share.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message says what its fields are")]
pub enum Error {
    /// The launcher's variables give no rank.
    #[error(transparent)]
    Variables(#[from] RankError),
    /// The job has several tasks, and nothing says which one this is.
    #[error(
        "the job has {asked} tasks, but no launcher started this process: use `pinfold run`, or set LOCAL_RANK and LOCAL_WORLD_SIZE"
    )]
    NoLauncher { asked: u32 },
    /// The job's number of tasks differs from the number that the launcher started.
    #[error("the job has {asked} tasks, but {launcher} started {started}: leave the number out")]
    OtherCount {
        asked: u32,
        launcher: Launcher,
        started: u32,
    },
    /// The job differs from host to host.
    #[error("a rank cannot tell which host it is on, so its job cannot have `host_lists`")]
    HostLists,
    /// The job has payload banks.
    #[error(
        "ranks under another launcher have no common parent that could create the shared memory for {}: start them with `pinfold run`, or leave that out",
        JobKey::from("banks")
    )]
    Banks,
    /// The job has a quota of CPU time, and is not best effort.
    #[error(
        "a rank cannot enforce {}, which needs a cgroup: use `pinfold run --cgroup`, or leave it out",
        JobKey::from("max_millicpus")
    )]
    Quota,
    /// The launcher has bound this rank, and does not say where the others are.
    #[error(
        "this rank is bound to CPUs {own}, and those of its host's other ranks cannot be known: give {launcher} {}, or name the CPUs with {}",
        launcher.unbinding_flag(),
        JobKey::from("within")
    )]
    UnknownCpus { own: CpuSet, launcher: Launcher },
    /// An OpenMP runtime has narrowed the affinity that the ranks were to divide.
    #[error(
        "OpenMP has pinned {program} to CPUs {cpus}, so those of the job cannot be known: start it without OMP_PROC_BIND, OMP_PLACES, GOMP_CPU_AFFINITY and KMP_AFFINITY, or name the CPUs with {}",
        JobKey::from("within")
    )]
    PinnedByOpenMp { program: String, cpus: CpuSet },
    /// The ranks run several programs, which may ask for different jobs.
    #[error(
        "{0} started several programs, and ranks with different jobs would overlap: start one, such as a script that picks the program by PINFOLD_RANK"
    )]
    SeveralPrograms(Launcher),
    /// Flux did not say how many tasks this host has.
    #[error("`flux job taskmap` gives no map of this job's tasks: {0}")]
    TaskMap(String),
    /// The launcher shows each rank different GPUs, and does not say which the other ranks have.
    #[error(
        "{0} shows each rank other GPUs, and those of this host's other ranks cannot be known: {advice}",
        advice = match .0 {
            Launcher::Slurm => "give it --gpu-bind=none",
            _ => "show every rank all of them",
        }
    )]
    UnknownGpus(Launcher),
    /// Slurm gave the rank more or fewer GPUs than the job asks for.
    #[error(
        "srun shows this rank {given} GPUs of its own, and the job asks for {asked}: ask for those, or give srun --gpu-bind=none"
    )]
    OtherGpuCount { asked: u32, given: usize },
    /// The plan has fewer tasks than the host has ranks.
    #[error("the job has no task {0}")]
    NoTask(u32),
    /// The machine cannot be read.
    #[error(transparent)]
    Backend(#[from] BackendError),
    /// The CPUs that the launcher names do not exist on this machine.
    #[error(transparent)]
    Topology(#[from] TopologyError),
    /// The GPU variables cannot be matched to the machine.
    #[error(transparent)]
    Visibility(#[from] VisibilityError),
    /// srun or mpirun would refuse the flags that describe the job.
    #[error(transparent)]
    Launch(#[from] LaunchRefusal),
    /// The job does not fit the host.
    #[error(transparent)]
    Refused(#[from] Refusal),
}

impl Error {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Variables(error) => error.kind(),
            Self::Backend(error) => error.kind(),
            Self::Topology(error) => error.kind(),
            Self::Visibility(error) => error.kind(),
            Self::Launch(error) => error.kind(),
            Self::Refused(error) => error.kind(),
            Self::NoLauncher { .. }
            | Self::OtherCount { .. }
            | Self::OtherGpuCount { .. }
            | Self::HostLists
            | Self::NoTask(_) => ErrorKind::InvalidInput,
            Self::UnknownCpus { .. }
            | Self::PinnedByOpenMp { .. }
            | Self::SeveralPrograms(_)
            | Self::Banks
            | Self::Quota
            | Self::UnknownGpus(_) => ErrorKind::Unsupported,
            Self::TaskMap(_) => ErrorKind::System,
        }
    }
}
