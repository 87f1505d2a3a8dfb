//! `plan`'s table, map and reasons, and the SVG of `plan` and `topo`.

mod explain;
mod gpus;
mod svg;
mod text;

use std::path::{Path, PathBuf};
use std::process::Command;

use pinfold::{Devices, JobSpec, Topology};

use crate::support::{Finish, pinfold};

/// `pinfold plan` on a fixture, whatever the caller's colours and visible GPUs.
fn plan(machine: &str, flags: &str) -> Command {
    let mut command = pinfold(["plan", "-t", &format!("fixtures/machines/{machine}")]);
    command.args(flags.split_whitespace()).env_clear();
    command
}

/// Each case's command line and output, for a snapshot.
fn transcript(cases: &[(&str, &str)], keep: impl Fn(String) -> String) -> String {
    let case = |&(machine, flags): &(&str, &str)| {
        let output = keep(plan(machine, flags).succeeds());
        format!("$ pinfold plan -t {machine} {flags}\n{output}")
    };
    Vec::from_iter(cases.iter().map(case)).join("\n")
}

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn fixtures() -> Vec<Topology> {
    let files = std::fs::read_dir(in_repository("fixtures/machines")).unwrap();
    let load = |file: std::io::Result<std::fs::DirEntry>| {
        pinfold::load(file.unwrap().path(), Devices::Read).unwrap()
    };
    files.map(load).collect()
}

/// Jobs that together fill every column of the table. Some of them fit each fixture.
fn jobs() -> Vec<JobSpec> {
    let files = [
        "version = 1",
        "tasks = 3\nreserve = 'thread:0'",
        "tasks = 5\ncpus = 1\ndistribute = 'spread'\nmemory = '1G'\nmem_policy = 'bind'",
        "tasks = 4\nbind = 'numa'",
        "tasks = 2\nbind = 'none'",
        "tasks = 70\noversubscribe = true",
        "tasks = 2\ncores = 2\ndistribute = 'numa=fcyclic'\nroles = {io = 1}",
        "gpus = 1\nnics = 1\nshare_devices = true\nroles = {io = 1}\nmemory = '1G'",
        "tasks = 1\ngpus = 4\ncores = 2",
        "tasks = 2\nsmt = 1\narenas = {budget = '1G', per = 'task'}",
    ];
    files
        .iter()
        .map(|file| JobSpec::parse(file).unwrap())
        .collect()
}

/// A machine whose NIC has markup and terminal escapes in its name.
fn machine_with_an_odd_name() -> Topology {
    let json = r#"{"version": 1, "cpus": "0-3", "devices": [{"pci": "0000:01:00.0", "kind": "nic",
        "cpus": "0-3", "names": ["<b>&\"\u001b[2J\u202e\u0000\uffff\né"]}]}"#;
    serde_json::from_str(json).unwrap()
}
