//! `pinfold man`: pages made from the help, so they cannot go stale.

use std::path::PathBuf;
use std::process::ExitCode;
use std::{fs, io, iter};

use clap::builder::Resettable;
use clap::{Command, CommandFactory};
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use crate::Cli;
use crate::error::{Error, Result};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  pinfold man ~/.local/share/man/man1 && man pinfold-run")]
pub(crate) struct Args {
    /// Where to put pinfold.1 and a page for each command
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

impl Args {
    pub(crate) fn run(self) -> Result<ExitCode> {
        fs::create_dir_all(&self.directory).map_err(|error| Error::file(&self.directory, error))?;
        let mut cli = Cli::command().disable_help_subcommand(true);
        cli.build();
        let shown = cli.get_subcommands().filter(|sub| !sub.is_hide_set());
        for command in iter::once(&cli).chain(shown) {
            let (name, text) = page(command)?;
            let path = self.directory.join(name);
            fs::write(&path, text).map_err(|error| Error::file(&path, error))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// The file's name and text. The examples keep their lines, which `Man` would run together.
fn page(command: &Command) -> io::Result<(String, Vec<u8>)> {
    let man = Man::new(command.clone().after_help(Resettable::Reset))
        .source(concat!("pinfold ", env!("CARGO_PKG_VERSION")))
        .manual("pinfold manual");
    let mut text = Vec::new();
    man.render(&mut text)?;

    let mut examples = Roff::new();
    examples.control("SH", ["EXAMPLES"]).control("nf", []);
    let help = command.get_after_help().unwrap_or_default().to_string();
    for line in help.lines().filter(|line| *line != "Examples:") {
        examples.text([roman(line.trim_start())]);
    }
    examples.control("fi", []).to_writer(&mut text)?;
    Ok((man.get_filename(), text))
}
