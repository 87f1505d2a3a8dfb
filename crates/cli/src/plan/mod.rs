//! `pinfold plan`: shows where a job's tasks would go.

mod groups;
mod show;

use std::io::Write;
use std::process::ExitCode;

use pinfold::launchers::ExportFormat;
use pinfold::plan::Hosts;
use pinfold::{Launch, Outline};

use self::groups::GroupArgs;
use crate::error::{Error, Result};
use crate::help::ShortHelp;
use crate::hosts::{HostArgs, are_numbered};
use crate::job::{JobArgs, see_gpus};
use crate::messages::note;
use crate::output::Output;

const EXAMPLES: &str = "\
Examples:
  pinfold plan -n 4
  pinfold plan -t 'pack:2 numa:2 core:8 pu:2' -n 4 -c 2 --distribute spread --mem-policy bind
  pinfold plan --hosts 2 --srun '-n 8 -c 2 -m block:fcyclic'
  pinfold plan --srun '-n 8 -c 7 --gpus-per-task=1' --slurm-conf slurm.conf --gres-conf gres.conf
  pinfold plan --job train.toml --format json > plan.json";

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
    "srun",
    "topology",
    "explain",
    "format",
];

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, short_help = COMMON)]
pub(crate) struct Args {
    #[command(flatten)]
    hosts: HostArgs,
    /// The output format
    #[arg(long, value_enum, default_value = "table", ignore_case = true)]
    format: Format,
    /// Say why each choice was made, and warn of likely slowdowns
    #[arg(long)]
    explain: bool,
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    groups: GroupArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// The tasks, and a map of the machine
    Table,
    /// The plan with its job, which check reads back
    Json,
    /// A picture of the tasks on the machine
    Svg,
    /// Flags that make srun place the tasks in the same way
    Srun,
    /// An Open MPI rankfile
    Rankfile,
    /// A numactl command for each rank
    Numactl,
    /// A taskset command for each rank
    Taskset,
    /// Each rank's part of an OCI runtime's configuration
    Oci,
    /// Each rank's OpenMP variables
    Openmp,
    /// Flags of docker run or podman run for each rank
    Docker,
    /// The properties of a systemd service for each rank
    Systemd,
}

impl Args {
    pub(crate) fn run(self, out: &mut Output) -> Result<ExitCode> {
        let request = self.job.request()?;
        let named = request.launch().map(Launch::hosts).unwrap_or_default();
        let cluster = self.hosts.load(request.devices(), named)?;
        let hosts = Hosts::from(&cluster);
        let mut job = request.job(hosts)?;
        // The GPU variables describe one machine, so they are ignored if there are several.
        if let [machine] = hosts.machines() {
            see_gpus(&mut job, machine)?;
        }
        let outline = Outline::new(hosts, &job)?;
        outline.notes().iter().for_each(note);

        match self.format {
            Format::Table | Format::Json if self.groups.are_given() => {
                self.groups
                    .write(out, hosts, &outline, matches!(self.format, Format::Json))?;
            }
            _ if self.groups.are_given() => {
                return Err(Error::input(
                    "--groups, --tree and --locality go with --format table or json",
                ));
            }
            Format::Table => show::table(out, &outline)?,
            Format::Svg => show::svg(out, &outline)?,
            Format::Json => out.json(&outline)?,
            Format::Srun => export(out, &outline, ExportFormat::Srun)?,
            Format::Rankfile => export(out, &outline, ExportFormat::Rankfile)?,
            Format::Numactl => export(out, &outline, ExportFormat::Numactl)?,
            Format::Taskset => export(out, &outline, ExportFormat::Taskset)?,
            Format::Oci => export(out, &outline, ExportFormat::Oci)?,
            Format::Openmp => export(out, &outline, ExportFormat::OpenMp)?,
            Format::Docker => export(out, &outline, ExportFormat::Docker)?,
            Format::Systemd => export(out, &outline, ExportFormat::Systemd)?,
        }
        if self.explain {
            let launcher_reasons = request.reasons(hosts)?;
            show::reasons(
                out,
                &outline,
                &launcher_reasons,
                matches!(self.format, Format::Table),
            )?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn export(out: &mut Output, outline: &Outline, format: ExportFormat) -> Result<()> {
    let overview = outline.overview();
    let inherited = |name: &str| std::env::var(name).ok();
    let exported =
        pinfold::launchers::export_in(&overview, format, &inherited).map_err(Error::refused)?;
    if exported.names_hosts && are_numbered(overview.hosts.list()) {
        note(
            "the output names the hosts n0, n1, ..., which are placeholders: give their \
             real names with --hosts",
        );
    }
    for part in &exported.left_out {
        note(format_args!("this format leaves out {part}"));
    }
    Ok(write!(out, "{exported}")?)
}
