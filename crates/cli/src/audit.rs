//! `pinfold audit`: shows the CPUs and memory of running processes, and reports problems.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use pinfold::audit::{Audit, Process, Remedy, Thread, audit};
use pinfold::pin::remedy;
use pinfold::{Backend, CpuSet, JobSpec, Pid};
use serde::Serialize;

use crate::admission::LedgerArgs;
use crate::error::{Error, Result};
use crate::files::read_plan;
use crate::messages::note;
use crate::output::{Format, Output, mib, printable};
use crate::{backend, settings};

const EXAMPLES: &str = "\
Examples:
  pinfold audit
  pinfold audit $(pgrep solver) --format json
  pinfold audit $LAUNCHER_PID --plan plan.json

The exit status is 1 if there is a finding.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// Processes to audit, with their descendants [default: all of yours]
    #[arg(value_name = "PID", value_delimiter = ',')]
    pids: Vec<u32>,
    /// Also report any drift from this plan
    #[arg(long, value_name = "PLAN.json")]
    plan: Option<PathBuf>,
    /// The output format
    #[arg(long, default_value = "table", ignore_case = true)]
    format: Format,
}

#[derive(Serialize)]
struct Document<'a> {
    #[serde(flatten)]
    audit: &'a Audit,
    remedy: Option<&'a Remedy>,
}

impl Args {
    pub(crate) fn run(self, out: &mut Output) -> Result<ExitCode> {
        let plan = self.plan.as_deref().map(read_plan).transpose()?;
        let pids: Vec<_> = self.pids.into_iter().map(Pid).collect();
        let backend = &*backend::from_settings()?;
        // Every error here has status 2, since status 1 means that there are findings.
        let audit =
            audit(backend, &pids, plan.as_ref(), std::thread::sleep).map_err(Error::input)?;
        for pid in &audit.gone {
            note(format_args!("process {pid} is not running"));
        }
        let ledger = LedgerArgs::default().for_this_machine();
        let remedy = remedy(backend, &audit, plan.as_ref(), &ledger, settings::fill_in);
        if remedy.is_none() && !audit.findings.is_empty() {
            report_unfit_settings(backend);
        }
        match self.format {
            Format::Table => print(&audit, remedy.as_ref(), out)?,
            Format::Json => out.versioned_json(&Document {
                audit: &audit,
                remedy: remedy.as_ref(),
            })?,
        }
        Ok(if audit.findings.is_empty() {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        })
    }
}

/// A remedy is a `pinfold pin`, so there is none while the settings keep every job off the machine.
fn report_unfit_settings(backend: &dyn Backend) {
    let mut job = JobSpec::default();
    settings::fill_in(&mut job);
    if job != JobSpec::default()
        && let Ok(machine) = backend.topology(job.devices())
        && let Err(refusal) = pinfold::plan(&machine, &job)
    {
        Error::from(refusal)
            .prefixed("no fix can be suggested")
            .report();
    }
}

type Row = [String; 8];

fn print(audit: &Audit, remedy: Option<&Remedy>, out: &mut Output) -> io::Result<()> {
    if audit.simulated {
        writeln!(out, "# simulated: these are no real processes")?;
    }
    let headings = [
        "PID",
        "RANK",
        "NAME",
        "THREADS",
        "BUSY",
        "CPUS",
        "POLICY",
        "DATA BY NODE",
    ];
    out.table(headings, || audit.processes.iter().flat_map(rows))?;
    writeln!(out)?;
    if audit.findings.is_empty() {
        writeln!(out, "nothing is wrong")?;
    }
    for finding in &audit.findings {
        writeln!(out, "{finding}")?;
    }
    let Some(remedy) = remedy else { return Ok(()) };
    let what = match (remedy.fixes.len(), audit.findings.len()) {
        (_, 1) => "this".to_owned(),
        (fixed, all) if fixed == all => "these".to_owned(),
        (fixed, all) => format!("{fixed} of these {all}"),
    };
    writeln!(out, "\nto fix {what}, run:\n{remedy}")
}

/// A row for the process. If its threads differ in affinity, also a row for each run of threads
/// with the same affinity.
fn rows(process: &Process) -> Vec<Row> {
    let counts = |threads: &[Thread], cpus: &CpuSet| {
        let busy = threads.iter().filter(|thread| thread.busy).count();
        [
            threads.len().to_string(),
            busy.to_string(),
            cpus.to_string(),
        ]
    };
    let [threads, busy, cpus] = counts(&process.threads, &process.cpus);
    let data = process
        .bytes_per_node
        .iter()
        .map(|(node, &bytes)| format!("{node}: {}", mib(bytes)));
    let mut rows = vec![[
        process.pid.to_string(),
        process.rank.map_or("-".into(), |rank| rank.to_string()),
        printable(&process.name),
        threads,
        busy,
        cpus,
        process
            .memory
            .as_ref()
            .map_or("unknown".into(), ToString::to_string),
        data.collect::<Vec<_>>().join(", "),
    ]];
    if (process.threads.iter()).any(|thread| thread.cpus != process.cpus) {
        for run in process.threads.chunk_by(|a, b| a.cpus == b.cpus) {
            let mut row = Row::default();
            row[2] = match run {
                [first, .., last] => format!("  threads {}..{}", first.tid, last.tid),
                _ => format!("  thread {}", run[0].tid),
            };
            [row[3], row[4], row[5]] = counts(run, &run[0].cpus);
            rows.push(row);
        }
    }
    rows
}
