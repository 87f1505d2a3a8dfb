//! The `pinfold` command. Each subcommand is a module with an `Args` that has a `run` method.

mod admission;
mod audit;
mod backend;
mod capture;
mod check;
mod completions;
mod config;
mod cpus;
mod error;
mod error_json;
mod exec;
mod files;
mod flag_values;
mod help;
mod hosts;
mod job;
mod ledger;
mod library_errors;
mod man;
mod messages;
mod output;
mod pin;
mod plan;
mod run;
mod settings;
mod source;
mod spelling;
mod topo;
mod variables;
mod watchdog;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use error::{Error, Result, WRAPPERS};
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
    /// Print only errors, and what a job asked for but does not get
    #[arg(short, long, global = true, help_heading = "Messages")]
    #[arg(overrides_with = "verbose")]
    quiet: bool,
    /// Also print where each task is placed
    #[arg(short, long, global = true, help_heading = "Messages")]
    verbose: bool,
}

// Only the chosen subcommand's flags are built, which keeps `exec` quick to start. A `///` comment
// on an `Args` struct would replace the description given here.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Show a machine's CPUs, caches, NUMA nodes and devices
    Topo(topo::Args),
    /// Save this machine as a small archive that -t reads
    Capture(capture::Args),
    /// Print the CPUs that a location names
    Cpus(cpus::Args),
    /// Show where a job's tasks would go
    Plan(Box<plan::Args>),
    /// Check that a saved plan is valid on a machine
    Check(check::Args),
    /// Start a job's tasks on this machine, each on its own CPUs, and wait for them
    Run(Box<run::Args>),
    /// Run a command as one rank under srun, mpirun or torchrun, on its share of the host
    Exec(Box<exec::Args>),
    /// Show the CPUs and memory of running processes, and report placement problems
    Audit(audit::Args),
    /// Place running processes as the tasks of a job
    Pin(Box<pin::Args>),
    /// Print the completions for a shell
    Completions(completions::Args),
    /// Write the man pages
    Man(man::Args),
    /// Show, admit and release the jobs that share this machine, or replay a trace
    Ledger(ledger::Args),
    /// Show each setting and where it came from
    Config(config::Args),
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
            Self::Completions(args) => args.run(&Cli::command(), out),
            Self::Man(args) => args.run(Cli::command()),
            Self::Ledger(args) => args.run(out),
            Self::Config(args) => args.run(out),
            Self::Watchdog(args) => args.run(),
            Self::Relay(args) => args.run(),
        }
    }
}

fn main() -> ExitCode {
    pinfold::job::with_spelling(spelling::spell, run)
}

fn run() -> ExitCode {
    let mut out = Output::new();
    let result = match Cli::try_parse() {
        Ok(cli) => {
            let verbosity = (cli.verbose.then_some("verbose")).or(cli.quiet.then_some("quiet"));
            let loaded = settings::load(verbosity).map_err(Error::input);
            let result = loaded.and_then(|()| cli.command.run(&mut out));
            let flushed = out.flush();
            result.and_then(|status| Ok(flushed.map(|()| status)?))
        }
        Err(help) if !help.use_stderr() => help.exit(),
        Err(usage) => Err(usage.into()),
    };
    result.unwrap_or_else(|error| {
        error.report();
        if is_wrapper() {
            return (error.status.of_wrapper() as u8).into();
        }
        // After other output, an error document would make standard output invalid JSON.
        if out.is_unused() && error_json::is_asked_for() {
            let document = error_json::Document::new(&error);
            let _ = out.versioned_json(&document).and_then(|()| out.flush());
        }
        (error.status as u8).into()
    })
}

/// Whether the subcommand is one of [`WRAPPERS`]. It works even if the flags do not parse.
fn is_wrapper() -> bool {
    let matches = Cli::command().ignore_errors(true).try_get_matches();
    matches.is_ok_and(|matches| WRAPPERS.contains(&matches.subcommand_name().unwrap_or_default()))
}
