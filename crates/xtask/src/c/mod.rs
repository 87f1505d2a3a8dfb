//! `cargo xtask c`: the C library's header, installation and tests.

mod install;
mod test;

use std::path::PathBuf;
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Result, ensure};

use crate::{cargo, output, root};

#[derive(clap::Subcommand)]
pub(crate) enum Task {
    /// Write crates/c/include/pinfold.h from the Rust sources
    Header {
        /// Write nothing, and fail if it is stale
        #[arg(long)]
        check: bool,
    },
    /// Build libpinfold, and install it with its header and pkg-config file; honours DESTDIR
    Install(install::Args),
    /// Install to a scratch directory, and run the C tests, example and manual against that
    Test {
        /// The cargo profile to build with
        #[arg(long, default_value = "dev")]
        profile: String,
    },
}

impl Task {
    pub(crate) fn run(self) -> Result<ExitCode> {
        match self {
            Self::Header { check } => generate_header(check)?,
            Self::Install(args) => {
                let staging = env::var_os("DESTDIR").unwrap_or_default();
                for file in args.install(staging.as_ref())? {
                    println!("installed {}", file.display());
                }
            }
            Self::Test { profile } => test::run(profile)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn header() -> PathBuf {
    root().join("crates/c/include/pinfold.h")
}

fn generate_header(check: bool) -> Result<()> {
    let run = "run --quiet --package=xtask --features=header --bin=header";
    let fresh = output(cargo().args(run.split(' ')))?;
    if check {
        let is_fresh = fs::read_to_string(header())? == fresh;
        ensure!(is_fresh, "pinfold.h is stale: run `cargo xtask c header`");
        return Ok(());
    }
    Ok(fs::write(header(), fresh)?)
}
