//! `cargo xtask guest`: builds `tests/guest` here and runs it in throw-away Linux guests.

mod boots;
mod machine;

use std::ffi::OsStr;
use std::fs;
use std::io::BufRead;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;

use boots::{BOOTS, Boot, Set};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Run only the tests whose names contain this, on every boot that has them
    filter: Option<String>,
    /// Run every boot, not only the smoke set
    #[arg(long)]
    full: bool,
    /// Use only this boot
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(BOOTS.iter().map(|boot| boot.name)))]
    boot: Option<String>,
    /// Run a bash command in place of the tests, with pinfold on its PATH
    #[arg(long, value_name = "COMMAND", conflicts_with_all = ["filter", "full"])]
    shell: Option<String>,
    /// Build, and boot nothing
    #[arg(long)]
    build_only: bool,
    /// Boot what was last built
    #[arg(long, conflicts_with = "build_only")]
    no_build: bool,
}

impl Args {
    pub(crate) fn run(self) -> Result<ExitCode> {
        if !self.no_build {
            build()?;
        }
        if self.build_only {
            return Ok(ExitCode::SUCCESS);
        }
        let Some(command) = &self.shell else {
            return self.run_tests();
        };
        let boot = BOOTS
            .iter()
            .find(|boot| self.wants(boot))
            .context("no boot is listed")?;
        Ok(boot
            .machine
            .run(["bash", "-c", command].map(OsStr::new))?
            .status
            .into())
    }

    fn wants(&self, boot: &Boot) -> bool {
        match &self.boot {
            Some(name) => name == boot.name,
            None => self.full || self.filter.is_some() || boot.set == Set::Smoke,
        }
    }

    fn run_tests(&self) -> Result<ExitCode> {
        let binary = fs::canonicalize(last_built()?).context("the guest tests are not built")?;
        let listing = Command::new(&binary)
            .args(["--list", "--format=terse"])
            .output()?;
        let listing = String::from_utf8(listing.stdout)?;
        let tests: Vec<_> = listing
            .lines()
            .filter_map(|l| l.strip_suffix(": test"))
            .collect();
        boots::check_table(BOOTS, &tests)?;

        let filter = self.filter.as_deref().unwrap_or_default();
        let (mut booted, mut failed) = (0, Vec::new());
        for boot in BOOTS.iter().filter(|boot| self.wants(boot)) {
            let chosen: Vec<_> = tests
                .iter()
                .filter(|t| boot.runs(t) && t.contains(filter))
                .collect();
            if chosen.is_empty() {
                continue;
            }
            eprintln!("guest {}: booting for {} tests", boot.name, chosen.len());
            let start = Instant::now();
            let verdict = run_on(boot, &binary, &chosen);
            let seconds = start.elapsed().as_secs();
            match verdict {
                Ok(()) => eprintln!("guest {}: passed in {seconds} s", boot.name),
                Err(error) => {
                    eprintln!("guest {}: failed after {seconds} s: {error:#}", boot.name);
                    failed.push(boot.name);
                }
            }
            booted += 1;
        }
        ensure!(booted > 0, "no guest test matches");
        ensure!(failed.is_empty(), "failed boots: {}", failed.join(", "));
        Ok(ExitCode::SUCCESS)
    }
}

fn run_on(boot: &Boot, binary: &Path, tests: &[&&str]) -> Result<()> {
    let flags = ["--test-threads=1", "--exact"]
        .iter()
        .chain(tests.iter().copied());
    let run = boot.machine.run(
        [binary.as_os_str()]
            .into_iter()
            .chain(flags.map(OsStr::new)),
    )?;
    ensure!(run.status == 0, "exit status {}", run.status);
    let all_ran = format!("test result: ok. {} passed;", tests.len());
    ensure!(run.log.contains(&all_ran), "not every test ran");
    Ok(())
}

/// The directory that holds this program and the `pinfold` binary.
fn binaries() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name(""))
}

/// A link to the test binary, whose own name holds a hash.
fn last_built() -> Result<PathBuf> {
    Ok(binaries()?.join("guest-tests"))
}

fn build() -> Result<()> {
    let output = crate::cargo()
        .args([
            "test",
            "--no-run",
            "--test",
            "guest",
            "--message-format=json-render-diagnostics",
        ])
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "the guest tests do not build");
    let binary = output
        .stdout
        .lines()
        .filter_map(|line| serde_json::from_str::<serde_json::Value>(&line.ok()?).ok())
        .filter(|message| message["target"]["name"] == "guest")
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .context("cargo named no test binary")?;
    let link = last_built()?;
    let _ = fs::remove_file(&link);
    Ok(std::os::unix::fs::symlink(binary, link)?)
}
