//! `cargo xtask bench`: builds and starts the benchmarks' binaries, which link or load the peers' C
//! libraries and so stay out of the default build.

use std::process::{ExitCode, Stdio};

use anyhow::Result;
use serde_json::Value;

/// cargo's arguments for the pool's benchmark, and for all the others.
const POOL: &[&str] = &["--profile=plain", "--package=pool-bench"];
const OTHERS: &[&str] = &[
    "--release",
    "--package=xtask",
    "--features=peers",
    "--bin=bench",
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Run only this benchmark
    name: Option<String>,
    /// Of `pool`, run only the cases whose names contain all of these
    words: Vec<String>,
    /// Print a list of {"case", "subject", "ns"}
    #[arg(long)]
    json: bool,
    /// Build, and time nothing
    #[arg(long)]
    build_only: bool,
}

impl Args {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let binaries: &[_] = match self.name.as_deref() {
            Some("pool") => &[POOL],
            Some(_) => &[OTHERS],
            None => &[OTHERS, POOL],
        };
        // Some benchmarks time the command as a whole process.
        let command = ["build", "--release", "--package=pinfold-cli"];
        if binaries.contains(&OTHERS) && !crate::cargo().args(command).status()?.success() {
            return Ok(ExitCode::FAILURE);
        }
        let (prints_json, mut rows) = (self.json && !self.build_only, Vec::new());
        for &binary in binaries {
            let mut cargo = crate::cargo();
            // Without more room for thread-local data, jemalloc cannot be loaded beside mimalloc.
            cargo.env("GLIBC_TUNABLES", "glibc.rtld.optional_static_tls=16384");
            cargo
                .arg(if self.build_only { "build" } else { "run" })
                .args(binary);
            if !self.build_only {
                cargo
                    .args(["--quiet", "--"])
                    .args(self.name.iter().filter(|_| binary == OTHERS));
                cargo.args(&self.words).args(self.json.then_some("--json"));
            }
            let stdout = if prints_json {
                Stdio::piped()
            } else {
                Stdio::inherit()
            };
            let output = cargo.stdout(stdout).spawn()?.wait_with_output()?;
            if !output.status.success() {
                return Ok(ExitCode::FAILURE);
            }
            if prints_json {
                rows.extend(serde_json::from_slice::<Vec<Value>>(&output.stdout)?);
            }
        }
        if prints_json {
            println!("{}", serde_json::to_string_pretty(&rows)?);
        }
        Ok(ExitCode::SUCCESS)
    }
}
