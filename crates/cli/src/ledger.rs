//! `pinfold ledger`: shares a machine among scripts and programs in any language.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use pinfold::ledger::{LedgerError, Replay};
use pinfold::ledger_file::{
    Damage, JOB_VARIABLE, KEEPER, Lease, LedgerFile, LedgerFileError, Listing, Request, Tenure,
};
use pinfold::settings::{BackendChoice, Origin, Verbosity};
use pinfold::{ByteSize, Devices, Grant, Linux, Pid, Topology};
use serde::Serialize;

use crate::error::{Error, Result, note};
use crate::job::{self, JobArgs};
use crate::output::Output;
use crate::settings;
use crate::source::SourceArgs;

const EXAMPLES: &str = "\
Examples:
  pinfold ledger show
  pinfold ledger admit --name build -c 4 --memory 8G --pid $$ | jq -r .cpus
  pinfold ledger release build
  pinfold ledger replay -t node.xml --reserve core:0 trace.jsonl";

const MAX_TRACE: ByteSize = ByteSize::mib(256);

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show who holds what, who shares the rest, and who waits
    Show {
        #[command(flatten)]
        source: SourceArgs,
        #[command(flatten)]
        file: FileArgs,
        /// How to show it
        #[arg(long, value_enum, default_value = "table", ignore_case = true)]
        format: Format,
    },
    /// Grant a job CPUs, memory and devices, and print the grant
    Admit(Box<Admit>),
    /// Take a grant back, and print it
    Release {
        /// The job's name
        name: String,
        /// Whose job it is, for root to say where several users have one of that name
        #[arg(long, value_name = "UID")]
        user: Option<u32>,
        #[command(flatten)]
        file: FileArgs,
        /// How to show it
        #[arg(long, value_enum, default_value = "json", ignore_case = true)]
        format: Format,
    },
    /// Run a trace through a ledger in memory, and print how often jobs were split
    Replay(Box<Trace>),
}

#[derive(clap::Args)]
struct Admit {
    /// The job's name [default: job- and a number]
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// End the grant when this process does, as in --pid $$ [default: keep it until released]
    #[arg(long)]
    pid: Option<u32>,
    /// If there is no room, queue for it
    #[arg(long)]
    wait: bool,
    /// How to show it
    #[arg(long, value_enum, default_value = "json", ignore_case = true)]
    format: Format,
    #[command(flatten)]
    file: FileArgs,
    #[command(flatten)]
    source: SourceArgs,
    #[command(flatten)]
    job: JobArgs,
}

#[derive(clap::Args)]
struct Trace {
    /// One event a line: {"admit":"j1","cpus":6} or {"release":"j1"}
    trace: PathBuf,
    /// How to show it
    #[arg(long, value_enum, default_value = "table", ignore_case = true)]
    format: Format,
    #[command(flatten)]
    source: SourceArgs,
    #[command(flatten)]
    rules: JobArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// For people
    Table,
    /// For programs
    Json,
}

#[derive(Default, clap::Args)]
pub(crate) struct FileArgs {
    /// Use a ledger of your own [default: the machine's, in /dev/shm]
    #[arg(long, value_name = "FILE")]
    ledger: Option<PathBuf>,
}

impl FileArgs {
    pub(crate) fn for_this_machine(&self) -> LedgerFile {
        let named = self.ledger.as_ref().or(settings::get().ledger.as_ref());
        named.map_or_else(LedgerFile::machine, LedgerFile::at)
    }

    /// A machine that is only `described`, or simulated, keeps out of the ledger that real jobs use.
    fn file(&self, described: bool) -> Result<LedgerFile> {
        let (file, settings) = (self.for_this_machine(), settings::get());
        let from_a_file =
            self.ledger.is_none() && matches!(settings.origin_of("ledger"), Origin::File { .. });
        let standing = from_a_file || file.is_machines();
        if standing && (described || settings.backend == BackendChoice::Sim) {
            return Err(Error::input(
                "a machine other than this one needs a ledger of its own: name one with --ledger",
            ));
        }
        Ok(file)
    }
}

pub(crate) fn tell_waiting(why: &LedgerFileError) {
    settings::tell(Verbosity::Normal, format_args!("waiting: {why}"));
}

/// Any user can make any number of these, so only the first few are named.
pub(crate) fn report(damaged: &[Damage]) {
    let (named, rest) = damaged.split_at(damaged.len().min(5));
    named.iter().for_each(note);
    if !rest.is_empty() {
        note(format_args!(
            "so are {} more, which `ledger show --format json` lists",
            rest.len()
        ));
    }
}

impl Args {
    pub(crate) fn run(self, out: &mut Output) -> Result<ExitCode> {
        match self.action {
            Action::Show {
                source,
                file,
                format,
            } => show(&file.file(source.is_given())?.list()?, &source, format, out)?,
            Action::Admit(admit) => admit.run(out)?,
            Action::Release {
                name,
                user,
                file,
                format,
            } => match (file.file(false)?.release_of(user, &name)?, format) {
                (entry, Format::Json) => out.json(&entry)?,
                (entry, Format::Table) => writeln!(out, "released CPUs {}", entry.grant.cpus)?,
            },
            Action::Replay(trace) => trace.run(out)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(Serialize)]
struct Shown<'a> {
    version: u32,
    #[serde(flatten)]
    listing: &'a Listing,
}

fn show(listing: &Listing, source: &SourceArgs, format: Format, out: &mut Output) -> Result<()> {
    report(&listing.damaged);
    if let Format::Json = format {
        return Ok(out.json(&Shown {
            version: 1,
            listing,
        })?);
    }
    if listing.jobs.is_empty() {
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
    /// What `run` would set for each task.
    environments: Vec<BTreeMap<String, String>>,
}

impl Admit {
    fn run(self, out: &mut Output) -> Result<()> {
        let file = self.file.file(self.source.is_given())?;
        let asked = self.job.request()?;
        let topology = self.source.load(asked.devices())?;
        let mut job = asked.job(&topology)?;
        job::see_gpus(&mut job, &topology)?;
        let mut request = Request::of_this_process();
        request.name = self.name;
        request.translation = asked.translation();
        request.tenure = self
            .pid
            .map_or(Tenure::UntilReleased, |pid| Tenure::Process(Pid(pid)));
        let described = self.source.is_given() || settings::get().backend == BackendChoice::Sim;
        let (lease, topology) = match (self.wait, described) {
            (false, _) => (file.admit(&topology, &job, &request)?, topology),
            (true, false) => file.wait_here(&job, &request, tell_waiting)?,
            (true, true) => file.wait_for(|| Ok(topology.clone()), &job, &request, tell_waiting)?,
        };
        report(lease.damaged());
        if let Err(error) =
            print_grant(&lease, &topology, self.format, out).and_then(|()| out.deliver())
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
    job::show_notes(&grant.plan);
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
        Format::Table => writeln!(out, "{} holds CPUs {}", name.escape_debug(), grant.cpus),
    }
}

/// Other pid namespaces cannot see the process that holds the grant. They can see a keeper that
/// ends with it.
pub(crate) fn keep_in_the_background<T>(mut grant: T, keep: impl FnOnce(&mut T, &Linux)) {
    let linux = Linux::new();
    match linux.fork() {
        Ok(Some(_)) => std::mem::forget(grant),
        Ok(None) => {
            let _ = CString::new(KEEPER).map(|name| nix::sys::prctl::set_name(&name));
            let _ = linux.detach();
            keep(&mut grant, &linux);
        }
        Err(error) => note(format_args!(
            "other pid namespaces will not see the grant end: {error}"
        )),
    }
}

impl Trace {
    fn run(self, out: &mut Output) -> Result<()> {
        let asked = self.rules.request()?;
        let topology = self.source.load(asked.devices())?;
        let rules = asked.job(&topology)?;
        let trace = job::read_text(&self.trace, MAX_TRACE)?;
        let replay = pinfold::ledger::replay(&topology, &rules, &trace)
            .map_err(|error| Error::file(&self.trace, error))?;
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

impl From<LedgerFileError> for Error {
    fn from(error: LedgerFileError) -> Self {
        match error {
            LedgerFileError::Ledger(LedgerError::Refused(refusal)) => refusal.into(),
            LedgerFileError::NoRoom { .. }
            | LedgerFileError::KeptByOuter { .. }
            | LedgerFileError::NotYours { .. }
            | LedgerFileError::Ledger(_) => Self::refused(error),
            _ => Self::input(error),
        }
    }
}
