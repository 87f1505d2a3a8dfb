//! The `pinfold` command. Each subcommand is a module with an `Args` that has a `run` method.

mod arena_flags;
mod audit;
mod backend;
mod capture;
mod check;
mod completions;
mod counts;
mod cpus;
mod error;
mod error_json;
mod exec;
mod flags;
mod hosts;
mod job;
mod ledger;
mod man;
mod output;
mod pin;
mod plan;
mod request;
mod run;
mod settings;
mod source;
mod topo;
mod variables;
mod watchdog;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use error::{Error, Result};
use output::Output;

const EXAMPLES: &str = "\
Examples:
  pinfold topo
  pinfold plan -n 4 -c 2 --distribute spread
  pinfold run -n 2 -- grep Cpus_allowed_list /proc/self/status";

/// Decides which CPUs, memory and devices each task of a job gets, and makes the kernel keep to it.
#[derive(Parser)]
#[command(name = "pinfold", version, max_term_width = 100, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    verbosity: settings::VerbosityArgs,
}

// Only the chosen subcommand's flags are built, which keeps `exec` quick to start. A `///` comment
// on an `Args` struct would replace the description given here.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Show a machine
    Topo(topo::Args),
    /// Save this machine as a small archive that -t reads
    Capture(capture::Args),
    /// Print the CPUs that a location names
    Cpus(cpus::Args),
    /// Show where a job's tasks would go
    Plan(Box<plan::Args>),
    /// Judge a saved plan against a machine
    Check(check::Args),
    /// Start every task of a job on this machine, in its place, and wait
    Run(Box<run::Args>),
    /// Be one rank under srun, mpirun or torchrun: take a share of the host and run a command
    Exec(Box<exec::Args>),
    /// Show where running processes are, and name what is wrong
    Audit(audit::Args),
    /// Place running processes as the tasks of a job
    Pin(Box<pin::Args>),
    /// Print the completions for a shell
    Completions(completions::Args),
    /// Write the man pages
    Man(man::Args),
    /// Share this machine among scripts: show, admit and release jobs, or replay a trace
    Ledger(ledger::Args),
    /// Show each setting and where it came from
    Config(settings::Args),
    /// Clean up after a killed `run --cgroup`, which starts this itself
    #[command(hide = true)]
    Watchdog(watchdog::Args),
    /// Label the output of a process that outlives `run --label`, which starts this itself
    #[command(hide = true)]
    Relay(run::RelayArgs),
}

impl Command {
    fn run(self, out: &mut Output) -> Result<ExitCode> {
        match self {
            Self::Topo(args) => args.run(out),
            Self::Capture(args) => args.run(out),
            Self::Cpus(args) => args.run(out),
            Self::Plan(args) => args.run(out),
            Self::Check(args) => args.run(out),
            Self::Run(args) => args.run(out),
            Self::Exec(args) => args.run(out),
            Self::Audit(args) => args.run(out),
            Self::Pin(args) => args.run(out),
            Self::Completions(args) => args.run(out),
            Self::Man(args) => args.run(),
            Self::Ledger(args) => args.run(out),
            Self::Config(args) => args.run(out),
            Self::Watchdog(args) => args.run(),
            Self::Relay(args) => args.run(),
        }
    }
}

fn main() -> ExitCode {
    pinfold::job::with_spelling(flags::spell, run)
}

fn run() -> ExitCode {
    let mut out = Output::new();
    let result = match Cli::try_parse() {
        Ok(cli) => {
            let result = cli
                .verbosity
                .load_settings()
                .and_then(|()| cli.command.run(&mut out));
            let flushed = out.flush();
            result.and_then(|status| Ok(flushed.map(|()| status)?))
        }
        Err(help) if !help.use_stderr() => help.exit(),
        Err(usage) => Err(Error::Usage(usage)),
    };
    result.unwrap_or_else(|error| {
        error.report();
        let wraps = wraps_a_command();
        // A second document would spoil the first.
        if !wraps && out.is_unused() && error_json::is_asked_for() {
            let document = error_json::Document::new(&error);
            let _ = out.json(&document).and_then(|()| out.flush());
        }
        error.status(wraps).into()
    })
}

/// Whether the subcommand gives another program's exit status, even if its flags did not parse.
fn wraps_a_command() -> bool {
    Cli::command()
        .ignore_errors(true)
        .try_get_matches()
        .is_ok_and(|matches| matches!(matches.subcommand_name(), Some("run" | "exec")))
}
