//! Why a rank has no share.

use pinfold_backend::BackendError;
use pinfold_launchers::{LaunchRefusal, Launcher, RankError, VisibilityError};
use pinfold_placement::Refusal;
use pinfold_topo_model::{CpuSet, TopologyError};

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
    /// The job names another number of tasks than the launcher started.
    #[error("the job has {asked} tasks, but {launcher} started {started}: leave the number out")]
    OtherCount {
        asked: u32,
        launcher: Launcher,
        started: u32,
    },
    /// The job differs from host to host.
    #[error("a rank cannot tell which host it is on, so its job cannot have `host_lists`")]
    HostLists,
    /// The launcher has bound this rank, and does not say where the others are.
    #[error(
        "this rank is bound to CPUs {own}, and those of its host's other ranks cannot be known: give {launcher} {}, or name the CPUs with `within`",
        launcher.unbinding_flag()
    )]
    UnknownCpus { own: CpuSet, launcher: Launcher },
    /// The launcher shows each rank other GPUs.
    #[error(
        "srun shows each rank other GPUs, so they would not agree on a plan: give it --gpu-bind=none"
    )]
    UnknownGpus,
    /// The plan has fewer tasks than the host has ranks.
    #[error("the job has no task {0}")]
    NoTask(u32),
    /// The machine cannot be read.
    #[error(transparent)]
    Backend(#[from] BackendError),
    /// The launcher's CPUs are none of this machine's.
    #[error(transparent)]
    Topology(#[from] TopologyError),
    /// The GPU variables cannot be matched to the machine.
    #[error(transparent)]
    Visibility(#[from] VisibilityError),
    /// The launcher whose flags stand for the job would refuse them.
    #[error(transparent)]
    Launch(#[from] LaunchRefusal),
    /// The job does not fit the host.
    #[error(transparent)]
    Refused(#[from] Refusal),
}
