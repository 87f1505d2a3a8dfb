//! `pinfold plan`: shows where a job's tasks would go.

mod layout;
mod table;

use std::process::ExitCode;

use pinfold::Devices;

use crate::error::Result;
use crate::job::{self, JobArgs};
use crate::output::Output;
use crate::source::SourceArgs;

const EXAMPLES: &str = "\
Examples:
  pinfold plan -n 4
  pinfold plan -t 'pack:2 numa:2 core:8 pu:2' -n 4 -c 2 --distribute spread --mem-policy bind
  pinfold plan --job train.toml --format json > plan.json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(flatten)]
    source: SourceArgs,
    /// How to show it
    #[arg(long, value_enum, default_value = "table", ignore_case = true)]
    format: Format,
    #[command(flatten)]
    job: JobArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// A row for each task
    Table,
    /// The plan with its job, which check reads back
    Json,
}

impl Args {
    pub(crate) fn run(self, out: &mut Output) -> Result<ExitCode> {
        let mut job = self.job.job()?;
        let topology = self.source.load(Devices::read_if(job.needs_devices()))?;
        job::see_gpus(&mut job, &topology)?;
        let plan = pinfold::plan(&topology, &job)?;
        job::show_notes(&plan);
        match self.format {
            Format::Table => {
                table::write(out, &plan)?;
                layout::write(out, &plan.layouts)?;
            }
            Format::Json => out.json(&plan)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
