//! `pinfold ledger`: lets scripts admit, list and release the jobs that share a machine.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use pinfold::job::JobKey;
use pinfold::ledger::Replay;
use pinfold::ledger_file::{JOB_VARIABLE, Lease, Lifetime, Listing, Request};
use pinfold::{ByteSize, Devices, Grant, Pid, Topology};
use serde::Serialize;

use crate::admission::{LedgerArgs, keep_in_the_background};
use crate::error::{Error, Result};
use crate::files::read_text;
use crate::help::ShortHelp;
use crate::job::{JobArgs, see_gpus};
use crate::messages::{list_devices, note, show_damage, show_notes, show_waiting};
use crate::output::{Format, Output};
use crate::settings;
use crate::source::SourceArgs;

const EXAMPLES: &str = "\
Examples:
  pinfold ledger show
  pinfold ledger admit --name build -c 4 --memory 8G --pid $$ | jq -r .cpus
  pinfold ledger release build
  pinfold ledger replay -t node.xml --reserve core:0 trace.jsonl";

/// The lines of [`EXAMPLES`] for one subcommand.
fn examples(action: &str) -> String {
    let lines = EXAMPLES
        .lines()
        .filter(|line| line.contains(&format!("ledger {action}")));
    format!("Examples:\n{}", Vec::from_iter(lines).join("\n"))
}

/// The flags that `admit -h` shows.
const COMMON_TO_ADMIT: &[&str] = &[
    "name", "pid", "wait", "tasks", "cores", "cpus", "gpus", "memory", "within", "job", "format",
];

/// The flags that `replay -h` shows.
const COMMON_TO_REPLAY: &[&str] = &[
    "topology",
    "reserve",
    "within",
    "whole-cores",
    "distribute",
    "job",
    "format",
];

const MAX_TRACE: ByteSize = ByteSize::mib(256);

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the jobs that hold CPUs, the shared jobs, and the jobs that wait
    #[command(after_help = examples("show"))]
    Show {
        #[command(flatten)]
        source: SourceArgs,
        #[command(flatten)]
        file: LedgerArgs,
        /// The output format
        #[arg(long, value_enum, default_value = "table", ignore_case = true)]
        format: Format,
    },
    /// Grant a job CPUs, memory and devices, and print the grant
    Admit(Box<Admit>),
    /// Release a job's grant, and print the grant
    #[command(after_help = examples("release"))]
    Release {
        /// The job's name
        name: String,
        /// The job's owner; root needs this if several users have a job of that name
        #[arg(long, value_name = "UID")]
        user: Option<u32>,
        #[command(flatten)]
        file: LedgerArgs,
        /// The output format
        #[arg(long, value_enum, default_value = "json", ignore_case = true)]
        format: Format,
    },
    /// Run a trace through a ledger in memory, and print how often jobs were split
    Replay(Box<ReplayArgs>),
}

#[derive(clap::Args)]
#[command(after_help = examples("admit"), short_help = COMMON_TO_ADMIT)]
struct Admit {
    /// The job's name [default: job- and a number]
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// Release the grant when this process ends, as in --pid $$ [default: keep it until released]
    #[arg(long)]
    pid: Option<u32>,
    /// If other jobs leave no room, wait in a queue
    #[arg(long)]
    wait: bool,
    /// The output format
    #[arg(long, value_enum, default_value = "json", ignore_case = true)]
    format: Format,
    #[command(flatten)]
    file: LedgerArgs,
    #[command(flatten)]
    source: SourceArgs,
    #[command(flatten)]
    job: JobArgs,
}

#[derive(clap::Args)]
#[command(after_help = examples("replay"), short_help = COMMON_TO_REPLAY)]
struct ReplayArgs {
    /// A file with one event per line: {"admit":"j1","cpus":6} or {"release":"j1"}
    trace: PathBuf,
    /// The output format
    #[arg(long, value_enum, default_value = "table", ignore_case = true)]
    format: Format,
    #[command(flatten)]
    source: SourceArgs,
    #[command(flatten)]
    rules: JobArgs,
}

impl Args {
    pub(crate) fn run(self, out: &mut Output) -> Result<ExitCode> {
        match self.action {
            Action::Show {
                source,
                file,
                format,
            } => show(
                &file.for_source(source.is_given())?.list()?,
                &source,
                format,
                out,
            )?,
            Action::Admit(admit) => admit.run(out)?,
            Action::Release {
                name,
                user,
                file,
                format,
            } => match (file.for_source(false)?.release_of(user, &name)?, format) {
                (entry, Format::Json) => out.json(&entry)?,
                (entry, Format::Table) => {
                    let devices = entry.grant.devices().map(|device| format!(", {device}"));
                    let devices = String::from_iter(devices);
                    writeln!(out, "released CPUs {}{devices}", entry.grant.cpus)?;
                }
            },
            Action::Replay(trace) => trace.run(out)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn show(listing: &Listing, source: &SourceArgs, format: Format, out: &mut Output) -> Result<()> {
    show_damage(&listing.damaged);
    if let Format::Json = format {
        return Ok(out.versioned_json(listing)?);
    }
    if listing.jobs.is_empty() && listing.shared.is_empty() {
        writeln!(out, "no job holds anything")?;
    }
    let mut jobs = listing.jobs.iter().chain(&listing.shared);
    let has_gpus = jobs.clone().any(|job| job.grant.plan.job.has_gpus());
    let topology = source.load(Devices::read_if(has_gpus))?;
    jobs.try_for_each(|job| writeln!(out, "{}", job.on(&topology)))?;
    let mut waiting = listing.waiting.iter();
    Ok(waiting.try_for_each(|waiter| writeln!(out, "{waiter}"))?)
}

#[derive(Serialize)]
struct Admitted<'a> {
    name: &'a str,
    #[serde(flatten)]
    grant: &'a Grant,
    /// The variables that `run` would set for each task.
    environments: Vec<BTreeMap<String, String>>,
}

impl Admit {
    fn run(self, out: &mut Output) -> Result<()> {
        let file = self.file.for_source(self.source.is_given())?;
        let asked = self.job.request()?;
        let topology = self.source.load(asked.devices())?;
        let mut job = asked.job(&topology)?;
        see_gpus(&mut job, &topology)?;
        let mut request = Request::of_this_process();
        request.name = self.name;
        request.translation = asked.translation();
        request.lifetime = self
            .pid
            .map_or(Lifetime::UntilReleased, |pid| Lifetime::Process(Pid(pid)));
        let is_other_machine = self.source.is_given() || settings::is_simulated();
        let (lease, topology) = match (self.wait, is_other_machine) {
            (false, _) => (file.admit(&topology, &job, &request)?, topology),
            (true, false) => file.wait_here(&job, &request, show_waiting)?,
            (true, true) => file.wait_for(|| Ok(topology.clone()), &job, &request, show_waiting)?,
        };
        show_damage(lease.damaged());
        // Nobody could release a grant whose name was never printed.
        if let Err(error) =
            print_grant(&lease, &topology, self.format, out).and_then(|()| out.flush_or_fail())
        {
            lease.release();
            return Err(error.into());
        }
        if self.pid.is_some() {
            keep_in_the_background(lease, |lease, linux| lease.keep(linux, None, |_| true));
        }
        Ok(())
    }
}

fn print_grant(
    lease: &Lease,
    topology: &Topology,
    format: Format,
    out: &mut Output,
) -> std::io::Result<()> {
    let (name, grant) = (lease.name().unwrap_or_default(), lease.grant());
    show_notes(&grant.plan);
    let environment = |task| {
        let mut variables = pinfold::environment(topology, &grant.plan, task);
        variables.insert(JOB_VARIABLE.to_owned(), name.to_owned());
        variables
    };
    match format {
        Format::Json => out.json(&Admitted {
            name,
            grant,
            environments: grant.plan.tasks.iter().map(environment).collect(),
        }),
        Format::Table => {
            let verb = grant.plan.job.millicpus.map_or("holds", |_| "shares");
            let (name, devices) = (name.escape_debug(), list_devices(topology, grant.devices()));
            writeln!(out, "{name} {verb} CPUs {}{devices}", grant.cpus)
        }
    }
}

impl ReplayArgs {
    fn run(self, out: &mut Output) -> Result<()> {
        let asked = self.rules.request()?;
        let topology = self.source.load(asked.devices())?;
        let rules = asked.job(&topology)?;
        let sizes = [
            ("tasks", rules.tasks),
            ("cores", rules.cores),
            ("cpus", rules.cpus),
            ("millicpus", rules.millicpus),
        ];
        for (key, _) in sizes.into_iter().filter(|(_, size)| size.is_some()) {
            let key = JobKey::from(key);
            note(format_args!(
                "{key} has no effect, since the trace gives each job's size"
            ));
        }
        let trace = read_text(&self.trace, MAX_TRACE)?;
        let replay = pinfold::ledger::replay(&topology, &rules, &trace)
            .map_err(|error| Error::file(&self.trace, error))?;
        // If nothing was admitted, the cause is usually a flag or a setting, and not the trace.
        if replay.admitted == 0
            && let Err(refusal) = pinfold::plan(&topology, &rules.cpus(1))
        {
            Error::from(refusal)
                .prefixed("no job can be admitted")
                .report();
        }
        if let Format::Json = self.format {
            return Ok(out.json(&replay)?);
        }
        let Replay {
            admitted, refused, ..
        } = replay;
        writeln!(out, "{admitted} admitted, {refused} refused")?;
        let shares = [
            (replay.package_split, "in more packages than they need"),
            (replay.numa_split, "in more NUMA nodes than they need"),
            (replay.l3_split, "in more L3s than they need"),
            (replay.shared_core, "share a core with another job"),
        ];
        Ok(shares
            .iter()
            .try_for_each(|(share, what)| writeln!(out, "{:5.1}% {what}", share * 100.0))?)
    }
}
