//! `pinfold run`: plans a job, starts each task on its CPUs, and waits.

mod cgroups;
mod keeper;
mod label;
mod launcher_link;
mod orphans;
mod relay;
mod signals;
mod start;
mod supervision;
mod wait;

use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use pinfold::Supervisor;
use pinfold::run::{Options, Run};

use self::cgroups::CgroupArgs;
pub(crate) use self::relay::RelayArgs;
use self::start::start_task;
use self::supervision::{JobExit, Supervision};
use crate::admission::AdmitArgs;
use crate::backend::{BackendArgs, print_calls};
use crate::error::{Result, Status};
use crate::help::ShortHelp;
use crate::job::{JobArgs, see_gpus};
use crate::messages::{show_event, show_notes, show_task_count};
use crate::output::Output;
use crate::variables::VariableArgs;

const EXAMPLES: &str = "\
Examples:
  pinfold run -n 2 --label -- grep Cpus_allowed_list /proc/self/status
  pinfold run -n 4 -c 2 --mem-policy bind --cgroup -- ./solver
  pinfold run --torch -n 2 --gpus 1 -- python train.py
  pinfold run -n 4 --env 'PORT={rank+8000}' -- ./server
  pinfold run --backend sim -t 'pack:2 numa:1 core:8 pu:2' -n 4 -- ./solver";

/// The flags that `-h` shows.
const COMMON: &[&str] = &[
    "tasks",
    "cores",
    "cpus",
    "gpus",
    "memory",
    "mem-policy",
    "distribute",
    "within",
    "job",
    "torch",
    "label",
    "wait",
];

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, short_help = COMMON)]
pub(crate) struct Args {
    /// The program that every task runs, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    /// Put the task's rank before each line of output
    #[arg(short, long)]
    label: bool,
    /// After a task fails, how long the others have between SIGTERM and SIGKILL
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = seconds)]
    grace: Duration,
    /// Set the variables of torch.distributed, in place of torchrun; each task sees all the job's
    /// GPUs
    #[arg(long)]
    torch: bool,
    #[command(flatten)]
    variables: VariableArgs,
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    others: AdmitArgs,
    #[command(flatten)]
    cgroups: CgroupArgs,
    #[command(flatten)]
    backend: BackendArgs,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text
        .parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.ok_or("expected a number of seconds, such as 30 or 0.5")
}

impl Args {
    pub(crate) fn run(self, out: &mut Output) -> Result<ExitCode> {
        let request = self.job.request()?;
        let (backend, sim) = self.backend.choose()?;
        let topology = backend.topology(request.devices())?;
        let mut job = request.job(&topology)?;
        see_gpus(&mut job, &topology)?;

        let mut options = Options::default();
        options.ledger = (!self.others.share).then(|| self.others.ledger.for_this_machine());
        options.wait = self.others.wait;
        options.translation = request.translation();
        options.memory_limit = self.cgroups.memory_limit;
        options.partition = self.cgroups.partition();
        options.grace = self.grace;
        options.openmp = self.variables.openmp();
        options.torch = self.torch;
        options.env = self.variables.env;
        options.on_event = Arc::new(show_event);
        // Declared before `run`, so that it is dropped after it and guards the job to its end.
        let watchdog;
        let mut run = Run::admit(
            backend.clone(),
            topology,
            job.clone(),
            &self.command,
            options,
        )?;
        show_notes(run.plan());
        show_task_count(&job, run.plan());

        watchdog = match self.cgroups.confine(&backend, &mut run) {
            Err(error) if error.status == Status::Refused && run.plan().job.best_effort => {
                error.prefixed("cgroup dropped").report();
                None
            }
            started => started?,
        };
        if let Some(sim) = sim {
            simulate(&run)?;
            print_calls(&sim, out)?;
            return Ok(ExitCode::SUCCESS);
        }
        if run.is_in_a_ledger() {
            return keeper::run(run, watchdog, self.grace, self.label);
        }
        let supervision = Supervision::new(self.grace, self.label, None)?;
        supervision.run(&run, |_| Ok(())).map(JobExit::into_exit)
    }
}

fn simulate(run: &Run) -> Result<()> {
    let mut tasks = Supervisor::new(Duration::ZERO);
    for task in &run.plan().tasks {
        start_task(run, task, run.command(task), &mut tasks)?;
    }
    while tasks.running().len() > 0 {
        tasks.poll()?;
    }
    Ok(run.end()?)
}
