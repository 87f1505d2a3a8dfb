//! Development tasks, run as `cargo xtask TASK`.

mod bench;
mod c;
mod conformance;
mod guest;
mod job_stub;
mod package;
mod schemas;

use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Time pinfold beside its peers
    Bench(bench::Args),
    /// Install the C library, test it, or write its header
    #[command(subcommand)]
    C(c::Task),
    /// Compare what is read from real machines with hwloc's answers
    Conformance(conformance::Args),
    /// Run the guest tests on a real kernel with several NUMA nodes, under QEMU
    Guest(guest::Args),
    /// Package the crates, and use them from outside the checkout
    Package(package::Args),
    /// Write the JSON Schemas of the stored formats to schemas/, and the Python types of a job
    Schemas,
}

fn main() -> Result<ExitCode> {
    match Task::parse() {
        Task::Bench(args) => args.run(),
        Task::C(task) => task.run(),
        Task::Conformance(args) => args.run(),
        Task::Guest(args) => args.run(),
        Task::Package(args) => args.run(),
        Task::Schemas => schemas::write(),
    }
}

/// The root of the repository.
fn root() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.ancestors().nth(2).expect("xtask lies in crates/")
}

/// The cargo that started us, in the root of the repository.
fn cargo() -> Command {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(root());
    cargo
}

/// Runs a command and returns its standard output. It is an error if the command fails.
fn output(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot start {command:?}"))?;
    ensure!(output.status.success(), "{command:?}: {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}
