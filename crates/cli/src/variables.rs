//! The flags that add variables to each task's environment.

use pinfold::launchers::{OpenMp, Template};

#[derive(clap::Args)]
pub(crate) struct VariableArgs {
    /// Pin an OpenMP thread to each core, through OMP_NUM_THREADS, OMP_PLACES and OMP_PROC_BIND
    #[arg(long)]
    openmp: bool,
    /// Set a variable in each task; VALUE may hold {rank}, {local_rank}, {tasks}, {cpus}, {nodes},
    /// {gpus} or a sum such as {rank+8000}
    #[arg(long, value_name = "NAME=VALUE")]
    pub(crate) env: Vec<Template>,
}

impl VariableArgs {
    pub(crate) fn openmp(&self) -> OpenMp {
        match self.openmp {
            true => OpenMp::Pin,
            false => OpenMp::AsNeeded,
        }
    }
}
