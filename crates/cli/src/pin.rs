//! `pinfold pin`: places running processes as the tasks of a job.

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use pinfold::pin::{Options, Pinned, machine, pin};
use pinfold::{Devices, Pid};

use crate::admission::{AdmitArgs, keep_in_the_background};
use crate::backend;
use crate::error::Result;
use crate::help::ShortHelp;
use crate::job::JobArgs;
use crate::messages::{note, show_event, show_notes};
use crate::output::{Format, Output, mib, printable};

const EXAMPLES: &str = "\
Examples:
  pinfold pin $(pgrep solver)
  pinfold pin 4121 -c 4 --descendants --move-pages
  pinfold pin 4121 --threads 'io-*' --cpu-list 0-1";

/// The flags that `-h` shows.
const COMMON: &[&str] = &[
    "cores",
    "cpus",
    "gpus",
    "distribute",
    "within",
    "cpu-list",
    "descendants",
    "threads",
    "move-pages",
    "wait",
    "format",
];

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, short_help = COMMON)]
pub(crate) struct Args {
    /// The processes, one for each task, in rank order
    #[arg(required = true, value_name = "PID", value_delimiter = ',')]
    pids: Vec<u32>,
    /// Also pin each process's descendants
    #[arg(long)]
    descendants: bool,
    /// Pin only the threads whose name matches, with *, ? and [...] as in a shell
    #[arg(long, value_name = "GLOB")]
    threads: Option<String>,
    /// Move each process's memory to its task's NUMA nodes
    #[arg(long)]
    move_pages: bool,
    /// The output format
    #[arg(long, default_value = "table", ignore_case = true)]
    format: Format,
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    others: AdmitArgs,
}

impl Args {
    pub(crate) fn run(self, out: &mut Output) -> Result<ExitCode> {
        let pids: Vec<_> = self.pids.into_iter().map(Pid).collect();
        let request = self.job.request()?;
        let backend = &*backend::from_settings()?;
        // Here the machine only serves to translate a launcher's flags. `pin` reads it again.
        let devices = (request.launch()).map_or(Devices::Skip, |_| request.devices());
        let job = request.job(&machine(backend, &pids, devices)?)?;

        let mut options = Options::default();
        options.descendants = self.descendants;
        options.threads = self.threads;
        options.move_pages = self.move_pages;
        options.ledger = self.others.ledger.for_this_machine();
        options.share = self.others.share;
        options.wait = self.others.wait;
        options.translation = request.translation();
        options.on_event = Arc::new(show_event);
        let pinned = pin(backend, &pids, job, &options)?;

        show_notes(&pinned.plan);
        pinned.notes.iter().for_each(note);
        let printed = match self.format {
            Format::Table => print(&pinned, self.move_pages, out),
            Format::Json => out.versioned_json(&pinned),
        };
        let printed = printed.and_then(|()| out.flush());
        if pinned.is_in_a_ledger() {
            keep_in_the_background(pinned, |pinned, linux| pinned.keep(linux, None));
        }
        Ok(printed.map(|()| ExitCode::SUCCESS)?)
    }
}

fn print(pinned: &Pinned, moved: bool, out: &mut Output) -> io::Result<()> {
    if pinned.simulated {
        writeln!(out, "# simulated: these are no real processes")?;
    }
    let headings = ["PID", "RANK", "NAME", "THREADS", "CPUS", "NODES", "DATA"];
    let rows = || {
        pinned.processes.iter().map(|process| {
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
        })
    };
    out.table(headings, rows)?;
    let mut grant = pinned.grant.iter();
    grant.try_for_each(|name| writeln!(out, "\nheld in the ledger as {name}"))
}
