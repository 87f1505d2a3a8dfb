//! `cargo xtask package`: packages the workspace, and builds and runs the result outside the
//! checkout.

mod rules;

use std::fs;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use pinfold::Plan;

use crate::{output, root};
use rules::Package;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Also build each package by itself, and install the last commit from its git URL, as a
    /// release build
    #[arg(long)]
    git: bool,
}

impl Args {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let scratch = tempfile::tempdir()?;
        let scratch = scratch.path();
        let packages = rules::packages()?;
        unpack(&packages, scratch, self.git)?;

        let cli = packages
            .iter()
            .find(|package| package.name == "pinfold-cli");
        let cli = cli.context("the workspace has no pinfold-cli")?;
        output(cargo(scratch, &scratch.join(cli.stem())).arg("build"))?;
        main_job(&scratch.join("target/debug/pinfold"), scratch)?;
        eprintln!("package: the command built from the packaged crates runs the main job");

        embed(&cli.version, scratch)?;
        eprintln!("package: a crate that depends on pinfold alone runs on both backends");

        if self.git {
            install_from_git()?;
            eprintln!("package: the command installed from git runs the main job");
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Cargo in `directory`. All builds share a fresh target directory, so no stale file hides an
/// error.
fn cargo(scratch: &Path, directory: &Path) -> Command {
    let mut cargo = crate::cargo();
    cargo
        .current_dir(directory)
        .env("CARGO_TARGET_DIR", scratch.join("target"))
        .env("CARGO_PROFILE_DEV_DEBUG", "false");
    cargo
}

/// Unpacks the packaged crates in `scratch`, and patches them in for those of the registry.
fn unpack(packages: &[Package], scratch: &Path, verify: bool) -> Result<()> {
    let package = "package --locked --allow-dirty";
    let each = packages
        .iter()
        .flat_map(|package| ["--package", &package.name]);
    output(
        cargo(scratch, root())
            .args(package.split(' ').chain(each))
            .args((!verify).then_some("--no-verify")),
    )?;
    let mut patches = String::from("[patch.crates-io]\n");
    for package in packages {
        let archive = format!("target/package/{}.crate", package.stem());
        output(
            Command::new("tar")
                .args(["-xzf", &archive])
                .current_dir(scratch),
        )?;
        if package.is_library() {
            patches += &format!("{}.path = {:?}\n", package.name, package.stem());
        }
    }
    fs::create_dir(scratch.join(".cargo"))?;
    Ok(fs::write(scratch.join(".cargo/config.toml"), patches)?)
}

fn main_job(binary: &Path, directory: &Path) -> Result<()> {
    let pinfold = |args: &str| {
        output(
            Command::new(binary)
                .args(args.split(' '))
                .current_dir(directory),
        )
    };
    let seen = pinfold("run -n 2 --oversubscribe -- grep Cpus_allowed_list /proc/self/status")?;
    ensure!(seen.lines().count() == 2, "two tasks printed {seen:?}");

    fs::write(directory.join("machine"), "pack:2 numa:4 l3:3 core:8 pu:2")?;
    let plan = pinfold("plan -t machine -n 24 -c 8 --mem-policy bind --format json")?;
    ensure!(Plan::from_json(&plan)?.tasks.len() == 24, "{plan}");
    Ok(())
}

/// Builds the example scheduler as a crate of its own.
fn embed(version: &str, scratch: &Path) -> Result<()> {
    let directory = scratch.join("scheduler");
    fs::create_dir_all(directory.join("src"))?;
    let manifest = format!(
        "package = {{ name = 'scheduler', edition = '2024' }}\ndependencies.pinfold = '{version}'\n"
    );
    fs::write(directory.join("Cargo.toml"), manifest)?;
    fs::copy(root().join("Cargo.lock"), directory.join("Cargo.lock"))?;
    fs::copy(
        root().join("examples/scheduler.rs"),
        directory.join("src/main.rs"),
    )?;
    for backend in ["linux", "sim"] {
        let log = output(
            cargo(scratch, &directory)
                .arg("run")
                .env("PINFOLD_BACKEND", backend),
        )?;
        let ran = log.starts_with(&format!("backend: {backend}\n")) && log.contains("a: done");
        ensure!(ran, "on {backend}, the scheduler printed:\n{log}");
    }
    Ok(())
}

fn install_from_git() -> Result<()> {
    let prefix = tempfile::tempdir()?;
    let prefix = prefix.path();
    let url = format!("file://{}", root().display());
    let install = [
        "install",
        "--locked",
        "--root",
        ".",
        "--git",
        &url,
        "pinfold-cli",
    ];
    output(cargo(prefix, prefix).args(install))?;
    main_job(&prefix.join("bin/pinfold"), prefix)
}
