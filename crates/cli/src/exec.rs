//! `pinfold exec`: one rank under a launcher takes its share of the host and becomes the command.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use pinfold::{Place, rank};

use crate::backend::{BackendArgs, print_calls, show_doubts};
use crate::error::{Error, Result, note};
use crate::job::{self, JobArgs};
use crate::output::Output;
use crate::request::Request;
use crate::variables::VariableArgs;

const EXAMPLES: &str = "\
Examples:
  srun -N 2 -n 16 pinfold exec -- ./solver
  mpirun -n 8 pinfold exec -c 4 --mem-policy bind --openmp -- ./solver
  torchrun --nproc-per-node 8 --no-python pinfold exec --gpus 1 -- python train.py";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The program to become, and its arguments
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
        // A rank's SLURM_ variables describe the launcher that started it, and not --srun.
        let request = self.job.request_in(|_| None)?;
        let (backend, sim) = self.backend.choose()?;
        let share = match request {
            Request::Own(job) => rank::share(&*backend, &job)?,
            Request::Launch(launch, flags) => {
                let variable = |name: &str| env::var(name).ok();
                rank::share_as(&*backend, &launch, |job| flags.over(job), variable)?
            }
        };
        if share.task.local_rank == 0 {
            share.notes.iter().for_each(note);
            job::show_notes(&share.plan);
        }
        let placed = backend.place_thread(share.placement())?;
        show_doubts(share.task.rank, placed.report());
        job::show_place(&share.task);
        if let Some(sim) = sim {
            print_calls(&sim, out)?;
            return Ok(ExitCode::SUCCESS);
        }

        let mut command = Command::new(&self.command[0]);
        let variables = share.variables_with(self.variables.openmp(), &self.variables.env);
        variables.apply(command.args(&self.command[1..]));
        Err(Error::Program {
            source: command.exec(),
            program: self.command[0].clone().into(),
        })
    }
}

/// Every failure of `exec` has one status.
impl From<rank::Error> for Error {
    fn from(error: rank::Error) -> Self {
        Self::refused(error)
    }
}
