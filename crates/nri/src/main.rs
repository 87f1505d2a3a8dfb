//! `pinfold-nri`: the plugin, and the command that shows its status.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::Parser;
use signal_hook::consts::{SIGINT, SIGTERM};

/// Gives the containers of a Kubernetes node their CPUs and memory nodes, as an NRI plugin
#[derive(Parser)]
#[command(
    name = "pinfold-nri",
    version,
    args_conflicts_with_subcommands = true,
    after_help = "Examples:\n  pinfold-nri --reserve core:0\n  pinfold-nri status"
)]
struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    options: pinfold_nri::Options,
    /// Where the plugin answers `status`
    #[arg(long, global = true, value_name = "PATH")]
    #[arg(default_value = "/run/pinfold-nri/status.sock")]
    status_socket: PathBuf,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show who holds what, with a map of the machine
    Status,
}

fn run(args: Args) -> Result<()> {
    let path = &args.status_socket;
    if let Some(Command::Status) = args.command {
        let plugin = UnixStream::connect(path);
        let mut plugin =
            plugin.with_context(|| format!("no plugin answers at {}", path.display()))?;
        return match io::copy(&mut plugin, &mut io::stdout()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(()),
        };
    }
    // Process 1 of a container ignores any signal for which it has no handler. The plugin has
    // nothing to save, so the handler just exits.
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_shutdown(signal, 0, Arc::new(true.into()))?;
    }
    match pinfold_nri::run(args.options, path)? {}
}

fn main() -> ExitCode {
    match run(Args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("pinfold-nri: {error:#}");
            ExitCode::FAILURE
        }
    }
}
