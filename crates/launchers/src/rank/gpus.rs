//! Which GPUs a launcher shows to each rank.

use super::{Launcher, torch};
use crate::variables::Lookup;

/// Which GPUs a launcher shows to each rank of a host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GpuBinding {
    /// Every rank sees the same GPUs, as far as the launcher's variables say.
    Common,
    /// Every rank sees torchrun's own GPUs. With `--virtual-local-rank`, local rank *r* sees only
    /// GPU *r* of those.
    Torchrun,
    /// Each rank sees GPUs that no other rank sees. The list has all of the step's GPUs, if Slurm
    /// gives them. Its numbers count the whole host's GPUs, even those that a cgroup hides.
    PerRank(Option<Vec<usize>>),
    /// Ranks see different GPUs, and two ranks may see the same GPU.
    Overlapping,
}

impl GpuBinding {
    pub(super) fn of(launcher: Launcher, local_tasks: u32, variable: Lookup) -> Self {
        match launcher {
            _ if local_tasks == 1 => Self::Common,
            Launcher::Torchrun if torch::is_torchrun(variable) => Self::Torchrun,
            Launcher::Slurm => Self::of_slurm(variable),
            _ => Self::Common,
        }
    }

    fn of_slurm(variable: Lookup) -> Self {
        let of_gpus = |list: String| {
            let mut entries = list.split('+');
            entries.find_map(|entry| Some(entry.split_once("gpu:")?.1.to_owned()))
        };
        let per_task = || {
            let count = variable("SLURM_GPUS_PER_TASK");
            count.or_else(|| variable("SLURM_TRES_PER_TASK").filter(|list| list.contains("gpu")))
        };
        let bind = variable("SLURM_GPU_BIND")
            .or_else(|| of_gpus(variable("SLURM_TRES_BIND")?))
            .or_else(|| per_task().map(|_| "per_task:".to_owned()))
            .or_else(|| variable("SLURM_NTASKS_PER_GPU").map(|tasks| format!("single:{tasks}")));
        match bind
            .as_deref()
            .map(|bind| bind.trim_start_matches("verbose").trim_start_matches(','))
        {
            None | Some("" | "none") => Self::Common,
            Some(bind) if bind == "single:1" || bind.starts_with("per_task:") => {
                let numbers =
                    |list: String| list.split(',').map(|id| id.trim().parse().ok()).collect();
                let listed: Option<Vec<usize>> = variable("SLURM_STEP_GPUS").and_then(numbers);
                // Slurm 24.11 puts only the rank's own GPUs in `SLURM_STEP_GPUS`. The list is then
                // shorter than `SLURM_GPUS_ON_NODE`, and is not used.
                let count = variable("SLURM_GPUS_ON_NODE").and_then(|count| count.parse().ok());
                Self::PerRank(
                    listed.filter(|listed| count.is_none_or(|count: usize| listed.len() >= count)),
                )
            }
            Some(_) => Self::Overlapping,
        }
    }
}
