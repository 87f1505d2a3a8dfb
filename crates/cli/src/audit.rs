//! `pinfold audit`: shows where running processes are, and names what is wrong.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::ValueEnum;
use pinfold::audit::{Audit, Process, Remedy, Thread, audit};
use pinfold::{CpuSet, Pid};
use serde::Serialize;

use crate::check::read_plan;
use crate::error::{Error, Result, note};
use crate::ledger::FileArgs;
use crate::output::Output;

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
    /// How to print the result
    #[arg(long, default_value = "table", ignore_case = true)]
    format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Format {
    Table,
    Json,
}

#[derive(Serialize)]
struct Versioned<'a> {
    version: u32,
    #[serde(flatten)]
    audit: &'a Audit,
    remedy: Option<&'a Remedy>,
}

impl Args {
    pub(crate) fn run(self, out: &mut Output) -> Result<ExitCode> {
        let plan = self.plan.as_deref().map(read_plan).transpose()?;
        let pids: Vec<_> = self.pids.into_iter().map(Pid).collect();
        let backend = &*crate::backend::of_settings()?;
        // Status 1 is kept for findings.
        let audit =
            audit(backend, &pids, plan.as_ref(), std::thread::sleep).map_err(Error::input)?;
        for pid in &audit.gone {
            note(format_args!("process {pid} is not running"));
        }
        let ledger = FileArgs::default().for_this_machine();
        let defaults = |job: &mut _| crate::settings::get().fill_in(job);
        let remedy = pinfold::pin::remedy(backend, &audit, plan.as_ref(), &ledger, defaults);
        match self.format {
            Format::Table => print(&audit, remedy.as_ref(), out)?,
            Format::Json => out.json(&Versioned {
                version: 1,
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

type Row = [String; 8];

fn print(audit: &Audit, remedy: Option<&Remedy>, out: &mut Output) -> io::Result<()> {
    if audit.simulated {
        writeln!(out, "# simulated: these are no real processes")?;
    }
    let header = [
        "PID",
        "RANK",
        "NAME",
        "THREADS",
        "BUSY",
        "CPUS",
        "POLICY",
        "DATA BY NODE",
    ];
    print_table(header, audit.processes.iter().flat_map(rows), out)?;
    writeln!(out)?;
    if audit.findings.is_empty() {
        writeln!(out, "nothing is wrong")?;
    }
    for finding in &audit.findings {
        writeln!(out, "{finding}")?;
    }
    let Some(remedy) = remedy else { return Ok(()) };
    let what = match (remedy.mends.len(), audit.findings.len()) {
        (_, 1) => "this".to_owned(),
        (mended, all) if mended == all => "these".to_owned(),
        (mended, all) => format!("{mended} of these {all}"),
    };
    writeln!(out, "\nto mend {what}, run:\n{remedy}")
}

/// The process and, if its threads differ in their CPUs, each run of threads that do not.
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
    if process
        .threads
        .iter()
        .any(|thread| thread.cpus != process.cpus)
    {
        for run in process.threads.chunk_by(|a, b| a.cpus == b.cpus) {
            let name = match run {
                [first, .., last] => format!("  threads {}..{}", first.tid, last.tid),
                _ => format!("  thread {}", run[0].tid),
            };
            let [threads, busy, cpus] = counts(run, &run[0].cpus);
            let blank = String::new;
            rows.push([
                blank(),
                blank(),
                name,
                threads,
                busy,
                cpus,
                blank(),
                blank(),
            ]);
        }
    }
    rows
}

pub(crate) fn mib(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / 1048576.0)
}

/// A process chooses its own name, and could put terminal commands in it.
pub(crate) fn printable(name: &str) -> String {
    name.replace(char::is_control, "?")
}

pub(crate) fn print_table<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
    out: &mut Output,
) -> io::Result<()> {
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).collect();
    let width = |column: usize| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    };
    let widths: [usize; N] = std::array::from_fn(width);
    for row in &rows {
        let cells: Vec<_> = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}"))
            .collect();
        writeln!(out, "{}", cells.join("  ").trim_end())?;
    }
    Ok(())
}
