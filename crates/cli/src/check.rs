//! `pinfold check`: checks a saved plan against a machine.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use pinfold::Host;

use crate::error::Result;
use crate::files::read_plan;
use crate::hosts::HostArgs;
use crate::output::Output;

const EXAMPLES: &str = "\
Examples:
  pinfold check plan.json
  pinfold check -t node7.xml plan.json
  pinfold check -t small.xml -t large.xml plan.json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(flatten)]
    hosts: HostArgs,
    /// The output of plan --format json
    #[arg(value_name = "PLAN.json")]
    plan: PathBuf,
}

impl Args {
    pub(crate) fn run(self, out: &mut Output) -> Result<ExitCode> {
        let plan = read_plan(&self.plan)?;
        let named = plan.hosts.iter().map(Host::new).collect();
        let cluster = self.hosts.load(plan.job.devices(), named)?;
        match pinfold::check(&cluster, &plan.job, &plan) {
            Ok(()) => writeln!(out, "the plan is valid")?,
            Err(faults) => {
                writeln!(out, "{faults}")?;
                return Ok(ExitCode::FAILURE);
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
