//! `pinfold pin`: places running processes as the tasks of a job.

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use pinfold::pin::{Options, Pinned, machine, pin};
use pinfold::place::Shortfall;
use pinfold::{BackendError, Devices, ErrorKind, Pid};
use serde::Serialize;

use crate::audit::{Format, mib, print_table, printable};
use crate::error::{Error, Result, note};
use crate::job::{JobArgs, show_notes};
use crate::ledger::keep_in_the_background;
use crate::output::Output;
use crate::run::{AdmitArgs, tell_event};

const EXAMPLES: &str = "\
Examples:
  pinfold pin $(pgrep solver)
  pinfold pin 4121 -c 4 --descendants --move-pages
  pinfold pin 4121 --threads 'io-*' --cpu-list 0-1";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The processes, one for each task, in rank order
    #[arg(required = true, value_name = "PID", value_delimiter = ',')]
    pids: Vec<u32>,
    /// Take each process's descendants along
    #[arg(long)]
    descendants: bool,
    /// Pin only the threads of this name, with *, ? and [...] as in a shell
    #[arg(long, value_name = "GLOB")]
    threads: Option<String>,
    /// Move their memory to their tasks' nodes
    #[arg(long)]
    move_pages: bool,
    /// How to print the result
    #[arg(long, default_value = "table", ignore_case = true)]
    format: Format,
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    others: AdmitArgs,
}

#[derive(Serialize)]
struct Versioned<'a> {
    version: u32,
    #[serde(flatten)]
    pinned: &'a Pinned,
}

impl Args {
    pub(crate) fn run(self, out: &mut Output) -> Result<ExitCode> {
        let pids: Vec<_> = self.pids.into_iter().map(Pid).collect();
        let request = self.job.request()?;
        let backend = &*crate::backend::of_settings()?;
        // Only a launcher's flags need the machine to become a job.
        let devices = (request.launch()).map_or(Devices::Skip, |_| request.devices());
        let job = request.job(&machine(backend, &pids, devices).map_err(with_advice)?)?;

        let mut options = Options::default();
        options.descendants = self.descendants;
        options.threads = self.threads;
        options.move_pages = self.move_pages;
        options.ledger = self.others.file.for_this_machine();
        options.share = self.others.share;
        options.wait = self.others.wait;
        options.translation = request.translation();
        options.tell = Arc::new(tell_event);
        let pinned = pin(backend, &pids, job, &options).map_err(with_advice)?;

        show_notes(&pinned.plan);
        pinned.notes.iter().for_each(note);
        let printed = match self.format {
            Format::Table => print(&pinned, self.move_pages, out),
            Format::Json => out.json(&Versioned {
                version: 1,
                pinned: &pinned,
            }),
        };
        let printed = printed.and_then(|()| out.flush());
        if pinned.is_in_a_ledger() {
            keep_in_the_background(pinned, |pinned, linux| pinned.keep(linux, None));
        }
        Ok(printed.map(|()| ExitCode::SUCCESS)?)
    }
}

fn with_advice(error: pinfold::Error) -> Error {
    match &error {
        pinfold::Error::Pin(cause)
            if matches!(
                cause.kind(),
                ErrorKind::PermissionDenied
                    | ErrorKind::DoesNotFit
                    | ErrorKind::InUse
                    | ErrorKind::Unsupported
            ) =>
        {
            Error::refused(error)
        }
        pinfold::Error::Backend(BackendError::InProcess { cause, .. }) if matches!(&**cause, BackendError::NotGranted { shortfall, .. } if **shortfall == Shortfall::AlreadyRunning) => {
            Error::refused(format!(
                "{error}\nadd --best-effort to pin it all the same, and --move-pages to bring its memory to those nodes"
            ))
        }
        _ => error.into(),
    }
}

fn print(pinned: &Pinned, moved: bool, out: &mut Output) -> io::Result<()> {
    if pinned.simulated {
        writeln!(out, "# simulated: these are no real processes")?;
    }
    let header = ["PID", "RANK", "NAME", "THREADS", "CPUS", "NODES", "DATA"];
    let rows = pinned.processes.iter().map(|process| {
        let data = match process.stray_bytes {
            None => "unknown".to_owned(),
            Some(stayed) if moved => {
                format!("{} moved, {} stayed", mib(process.moved_bytes), mib(stayed))
            }
            Some(0) => "in place".to_owned(),
            Some(strays) => format!("{} on other nodes", mib(strays)),
        };
        [
            process.pid.to_string(),
            process.rank.to_string(),
            printable(&process.name),
            process.threads.len().to_string(),
            process.cpus.to_string(),
            process.nodes.to_string(),
            data,
        ]
    });
    print_table(header, rows, out)?;
    let mut grant = pinned.grant.iter();
    grant.try_for_each(|name| writeln!(out, "\nheld in the ledger as {name}"))
}
