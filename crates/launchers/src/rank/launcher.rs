//! The launchers that are known, and their variables.

use std::fmt;

/// A program that starts ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Launcher {
    /// PyTorch's `torchrun`, or whatever else sets `LOCAL_RANK` and `LOCAL_WORLD_SIZE`.
    Torchrun,
    /// The `deepspeed` command.
    DeepSpeed,
    /// MVAPICH's `mpirun_rsh`.
    Mvapich,
    /// Open MPI's `mpirun`.
    OpenMpi,
    /// The `mpiexec` of MPICH and Intel MPI.
    Hydra,
    /// HPE Cray's `mpiexec`.
    Pals,
    /// `flux run`.
    Flux,
    /// `srun`.
    Slurm,
}

impl Launcher {
    /// Each launcher can be started by the ones after it. Flux can also be started by an MPI
    /// launcher.
    pub(super) const INNERMOST_FIRST: [Self; 8] = [
        Self::Torchrun,
        Self::DeepSpeed,
        Self::Mvapich,
        Self::OpenMpi,
        Self::Hydra,
        Self::Pals,
        Self::Flux,
        Self::Slurm,
    ];

    /// The launchers of MPI libraries.
    pub const MPI: [Self; 4] = [Self::Mvapich, Self::OpenMpi, Self::Hydra, Self::Pals];

    /// The flag or variable that stops the launcher from binding its ranks, worded for a message.
    pub fn unbinding_flag(self) -> &'static str {
        match self {
            Self::Torchrun => "no --numa-binding",
            Self::DeepSpeed => "no --bind_cores_to_rank",
            Self::Mvapich => "MV2_ENABLE_AFFINITY=0",
            Self::OpenMpi => "--bind-to none",
            Self::Hydra => "-bind-to none (I_MPI_PIN=off with Intel MPI)",
            Self::Pals => "--cpu-bind none",
            Self::Flux => "-o cpu-affinity=off",
            Self::Slurm => "--cpu-bind=none",
        }
    }

    /// The names of four variables: the local rank, the host's count of ranks, the rank, and the
    /// job's count of ranks. Flux has no count for the host, so its second variable is the number
    /// of hosts.
    pub fn variables(self) -> [&'static str; 4] {
        match self {
            Self::Torchrun => ["LOCAL_RANK", "LOCAL_WORLD_SIZE", "RANK", "WORLD_SIZE"],
            Self::DeepSpeed => ["LOCAL_RANK", "LOCAL_SIZE", "RANK", "WORLD_SIZE"],
            Self::Mvapich => [
                "MV2_COMM_WORLD_LOCAL_RANK",
                "MV2_COMM_WORLD_LOCAL_SIZE",
                "MV2_COMM_WORLD_RANK",
                "MV2_COMM_WORLD_SIZE",
            ],
            Self::OpenMpi => [
                "OMPI_COMM_WORLD_LOCAL_RANK",
                "OMPI_COMM_WORLD_LOCAL_SIZE",
                "OMPI_COMM_WORLD_RANK",
                "OMPI_COMM_WORLD_SIZE",
            ],
            Self::Hydra => ["MPI_LOCALRANKID", "MPI_LOCALNRANKS", "PMI_RANK", "PMI_SIZE"],
            Self::Pals => [
                "PALS_LOCAL_RANKID",
                "PALS_LOCAL_SIZE",
                "PALS_RANKID",
                "PMI_SIZE",
            ],
            Self::Flux => [
                "FLUX_TASK_LOCAL_ID",
                "FLUX_JOB_NNODES",
                "FLUX_TASK_RANK",
                "FLUX_JOB_SIZE",
            ],
            Self::Slurm => [
                "SLURM_LOCALID",
                "SLURM_STEP_TASKS_PER_NODE",
                "SLURM_PROCID",
                "SLURM_STEP_NUM_TASKS",
            ],
        }
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Torchrun => "torchrun",
            Self::DeepSpeed => "deepspeed",
            Self::Mvapich => "mpirun_rsh",
            Self::OpenMpi => "mpirun",
            Self::Hydra | Self::Pals => "mpiexec",
            Self::Flux => "flux",
            Self::Slurm => "srun",
        })
    }
}
