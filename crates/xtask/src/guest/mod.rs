//! `cargo xtask guest`: builds `tests/guest` here and runs it in throw-away Linux guests.

mod boots;
mod machine;

use std::ffi::OsStr;
use std::fs;
use std::io::BufRead;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::sync::Mutex;
use std::thread;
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
    /// Use only these boots
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = PossibleValuesParser::new(BOOTS.iter().map(|boot| boot.name)))]
    boot: Vec<String>,
    /// Run a bash command in place of the tests, with pinfold on its PATH
    #[arg(long, value_name = "COMMAND", conflicts_with_all = ["filter", "full"])]
    shell: Option<String>,
    /// How many guests run at a time, each on one CPU [default: the CPUs, and 4 at most]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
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
            build(
                BOOTS
                    .iter()
                    .any(|boot| self.wants(boot) && boot.machine.python_package),
            )?;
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
            .run("", ["bash", "-c", command].map(OsStr::new))?
            .status
            .into())
    }

    fn wants(&self, boot: &Boot) -> bool {
        match &self.boot[..] {
            [] => self.full || self.filter.is_some() || boot.set == Set::Smoke,
            names => names.iter().any(|name| name == boot.name),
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
        let with_tests = |boot: &'static Boot| {
            let chosen = tests
                .iter()
                .copied()
                .filter(|t| boot.runs(t) && t.contains(filter));
            Some((boot, Vec::from_iter(chosen))).filter(|(_, chosen)| !chosen.is_empty())
        };
        let wanted = BOOTS.iter().filter(|boot| self.wants(boot));
        let boots = Vec::from_iter(wanted.filter_map(with_tests));
        ensure!(!boots.is_empty(), "no guest test matches");

        let jobs = self
            .jobs
            .map_or(thread::available_parallelism()?.get().min(4), usize::from);
        let (queue, failed) = (Mutex::new(boots.iter()), Mutex::new(Vec::new()));
        let next = || queue.lock().expect("no boot panics").next();
        thread::scope(|scope| {
            for _ in 0..jobs {
                scope.spawn(|| {
                    while let Some((boot, chosen)) = next() {
                        if !passes(boot, &binary, chosen) {
                            failed.lock().expect("no boot panics").push(boot.name);
                        }
                    }
                });
            }
        });
        let failed = failed.into_inner()?;
        ensure!(failed.is_empty(), "failed boots: {}", failed.join(", "));
        Ok(ExitCode::SUCCESS)
    }
}

fn passes(boot: &Boot, binary: &Path, tests: &[&str]) -> bool {
    eprintln!("guest {}: booting for {} tests", boot.name, tests.len());
    let start = Instant::now();
    let result = run_on(boot, binary, tests);
    let seconds = start.elapsed().as_secs();
    match &result {
        Ok(()) => eprintln!("guest {}: passed in {seconds} s", boot.name),
        Err(error) => eprintln!("guest {}: failed after {seconds} s: {error:#}", boot.name),
    }
    result.is_ok()
}

fn run_on(boot: &Boot, binary: &Path, tests: &[&str]) -> Result<()> {
    let flags = ["--test-threads=1", "--exact"].iter().chain(tests);
    let run = boot.machine.run(
        &format!("{}: ", boot.name),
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
fn binary_directory() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name(""))
}

/// A link to the test binary, whose own name holds a hash.
fn last_built() -> Result<PathBuf> {
    Ok(binary_directory()?.join("guest-tests"))
}

fn build(python_package: bool) -> Result<()> {
    if python_package {
        let installed = Command::new(crate::root().join("crates/python/install")).status()?;
        ensure!(installed.success(), "the Python package does not build");
    }
    let output = crate::cargo()
        .args([
            "test",
            "--no-run",
            // The features of `cargo test --workspace`, so that nothing is built twice.
            "--workspace",
            "--test",
            "guest",
            // Building the nri tests makes cargo build `pinfold-nri`, which the guest tests run.
            "--test",
            "nri",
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
