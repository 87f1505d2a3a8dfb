//! `pinfold exec`: binds one rank of a launcher to its share of the host, and execs the command.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use pinfold::{Place, rank};

use crate::backend::{BackendArgs, print_calls};
use crate::error::{Error, Result};
use crate::help::ShortHelp;
use crate::job::{JobArgs, Request};
use crate::messages::{note, show_notes, show_placement};
use crate::output::Output;
use crate::variables::VariableArgs;

const EXAMPLES: &str = "\
Examples:
  srun -N 2 -n 16 pinfold exec -- ./solver
  mpirun -n 8 pinfold exec -c 4 --mem-policy bind --openmp -- ./solver
  torchrun --nproc-per-node 8 --no-python pinfold exec --gpus 1 -- python train.py";

/// The flags that `-h` shows.
const COMMON: &[&str] = &[
    "cores",
    "cpus",
    "gpus",
    "memory",
    "mem-policy",
    "distribute",
    "within",
    "job",
    "openmp",
    "env",
];

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, short_help = COMMON)]
pub(crate) struct Args {
    /// The program to run, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    variables: VariableArgs,
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    backend: BackendArgs,
}

impl Args {
    pub(crate) fn run(self, out: &mut Output) -> Result<ExitCode> {
        // A rank's `SLURM_` variables describe the srun that started it, so `--srun` ignores them.
        let request = self.job.request_in(|_| None)?;
        let (backend, sim) = self.backend.choose()?;
        let share = match request {
            Request::Job(job) => rank::share(&*backend, &job)?,
            Request::Launch(launch, flags) => {
                let variable = |name: &str| env::var(name).ok();
                rank::share_as(&*backend, &launch, |job| flags.apply(job), variable)?
            }
        };
        if share.task.local_rank == 0 {
            share.notes.iter().for_each(note);
            show_notes(&share.plan);
        }
        let placed = backend.place_thread(share.placement())?;
        show_placement(&share.topology, &share.task, placed.report());
        if let Some(sim) = sim {
            print_calls(&sim, out)?;
            return Ok(ExitCode::SUCCESS);
        }

        let mut command = Command::new(&self.command[0]);
        let variables = share.variables_with(self.variables.openmp(), &self.variables.env);
        variables.apply(command.args(&self.command[1..]));
        Err(Error::program(self.command[0].as_ref(), command.exec()))
    }
}
