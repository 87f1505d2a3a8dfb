//! `cargo xtask bench`: builds and starts the `bench` binary, which links the peers' C libraries
//! and so stays out of the default build.

use std::process::ExitCode;

use anyhow::Result;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Run only this benchmark
    name: Option<String>,
    /// Print a list of {"case", "subject", "ns"}
    #[arg(long)]
    json: bool,
    /// Build, and time nothing
    #[arg(long)]
    build_only: bool,
}

impl Args {
    pub(crate) fn run(self) -> Result<ExitCode> {
        // Some benchmarks time the command as a whole process.
        if !crate::cargo()
            .args(["build", "--release", "--package=pinfold-cli"])
            .status()?
            .success()
        {
            return Ok(ExitCode::FAILURE);
        }
        let mut cargo = crate::cargo();
        // Without more room for thread-local data, jemalloc cannot be loaded beside mimalloc.
        cargo.env("GLIBC_TUNABLES", "glibc.rtld.optional_static_tls=16384");
        cargo.arg(if self.build_only { "build" } else { "run" });
        cargo.args([
            "--release",
            "--package=xtask",
            "--features=peers",
            "--bin=bench",
        ]);
        if !self.build_only {
            cargo
                .args(["--quiet", "--"])
                .args(self.name)
                .args(self.json.then_some("--json"));
        }
        Ok(if cargo.status()?.success() {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        })
    }
}
