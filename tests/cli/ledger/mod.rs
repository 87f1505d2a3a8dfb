//! Independent launches stay apart. What needs several users or many CPUs is in the guest tests.

mod files;
mod queue;
mod race;
mod runs;
mod scripts;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use pinfold::{Backend, CpuSet, Devices, Linux};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Finish, Running, eventually, pinfold};

const MACHINE: &str = "pack:2 numa:1(memory=16GiB) core:4 pu:1";
/// Prints its CPUs and its process id, and sleeps.
const STAY: &str = "echo $PINFOLD_TASK_CPUS; echo $$; exec sleep 600";

struct Site(TempDir);

impl Site {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("ledger.json")
    }

    fn pinfold(&self, words: &str) -> Command {
        let mut command = pinfold(words.split(' '));
        command
            .env("PINFOLD_LEDGER", self.path())
            .env("P", env!("CARGO_BIN_EXE_pinfold"));
        command
    }

    fn run(&self, flags: &str, script: &str) -> Command {
        let mut command = self.pinfold(&format!("run {flags} -- sh -c"));
        command.arg(script);
        command
    }

    fn admit(&self, flags: &str) -> Command {
        let mut command = self.pinfold(&format!("ledger admit {flags} -t"));
        command.arg(MACHINE);
        command
    }

    /// One of the lists of `ledger show`.
    fn shown(&self, list: &str) -> Vec<Value> {
        let shown = parse(&self.pinfold("ledger show --format json").succeeds());
        shown[list].as_array().unwrap().clone()
    }

    fn names(&self) -> Vec<String> {
        let jobs = self.shown("jobs");
        jobs.iter()
            .map(|job| job["name"].as_str().unwrap().into())
            .collect()
    }

    /// The jobs' files whose names have this ending, oldest first.
    fn files(&self, ending: &str) -> Vec<PathBuf> {
        let all = fs::read_dir(self.0.path())
            .unwrap()
            .map(|file| file.unwrap().path());
        let mut files: Vec<_> = all
            .filter(|file| *file != self.path() && file.to_str().unwrap().ends_with(ending))
            .collect();
        files.sort();
        files
    }

    /// Starts a command that must queue, and waits until it is the `place`th to do so.
    fn queue(&self, place: usize, command: &mut Command) -> Running {
        let waiter = Running::start(command);
        eventually("it waits", || self.shown("waiting").len() == place);
        waiter
    }
}

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

fn own_cpus() -> CpuSet {
    Linux::new()
        .topology(Devices::Skip)
        .unwrap()
        .inherited_cpus()
        .clone()
}

/// The flags of a job that takes every CPU.
fn everything() -> String {
    format!("--cpus {}", own_cpus().len())
}
