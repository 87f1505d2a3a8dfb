//! `pinfold completions`: generates shell completions from the flags.

use std::io::Write;
use std::process::ExitCode;

use clap::Command;
use clap_complete::Shell;

use crate::error::Result;
use crate::output::Output;

const EXAMPLES: &str = "\
Examples:
  pinfold completions bash > ~/.local/share/bash-completion/completions/pinfold
  pinfold completions zsh > ~/.zfunc/_pinfold
  pinfold completions fish > ~/.config/fish/completions/pinfold.fish";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The shell
    #[arg(ignore_case = true)]
    shell: Shell,
}

impl Args {
    pub(crate) fn run(self, cli: &Command, out: &mut Output) -> Result<ExitCode> {
        // The generator would offer the hidden subcommands too.
        let shown = cli.get_subcommands().filter(|sub| !sub.is_hide_set());
        let mut cli = Command::new("pinfold")
            .version(env!("CARGO_PKG_VERSION"))
            .args(cli.get_arguments().cloned())
            .subcommands(shown.cloned());
        // The generator panics if a write fails, so it writes to memory.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut cli, "pinfold", &mut script);
        out.write_all(&script)?;
        Ok(ExitCode::SUCCESS)
    }
}
