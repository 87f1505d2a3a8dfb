//! `pinfold plan`: shows where a job's tasks would go.

mod groups;
mod show;

use std::io::Write;
use std::process::ExitCode;

use pinfold::launchers::ExportFormat;
use pinfold::plan::Hosts;
use pinfold::{Launch, Outline};

use self::groups::GroupArgs;
use crate::error::{Error, Result, note};
use crate::hosts::{HostArgs, are_numbered};
use crate::job::{self, JobArgs};
use crate::output::Output;

const EXAMPLES: &str = "\
Examples:
  pinfold plan -n 4
  pinfold plan -t 'pack:2 numa:2 core:8 pu:2' -n 4 -c 2 --distribute spread --mem-policy bind
  pinfold plan --hosts 2 --srun '-n 8 -c 2 -m block:fcyclic'
  pinfold plan --srun '-n 8 -c 7 --gpus-per-task=1' --slurm-conf slurm.conf --gres-conf gres.conf
  pinfold plan --job train.toml --format json > plan.json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(flatten)]
    hosts: HostArgs,
    /// How to show it
    #[arg(long, value_enum, default_value = "table", ignore_case = true)]
    format: Format,
    /// Say why each choice was made, and warn of what usually costs speed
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
    /// Flags that make srun place the tasks so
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
        // This process's variables can describe only one kind of machine.
        if let [machine] = hosts.machines() {
            job::see_gpus(&mut job, machine)?;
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
            let of_launcher = request.reasons(hosts)?;
            show::reasons(
                out,
                &outline,
                &of_launcher,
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
            "these flags name the hosts, and n0, n1, ... only stand for yours: give --hosts their names",
        );
    }
    for part in &exported.left_out {
        note(format_args!(
            "this format leaves out {part}, which `pinfold exec` would apply"
        ));
    }
    Ok(write!(out, "{exported}")?)
}
