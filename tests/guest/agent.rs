//! The example agent sees the same on Linux as on a simulator of this machine.

#[path = "../cli/agent_runs.rs"]
#[allow(
    dead_code,
    reason = "the example's `main` is run by the command's tests"
)]
mod agent_runs;

use std::fs;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;

use agent_runs::{life, running, simulated, without_amounts};
use nix::sys::signal::{SIGKILL, raise};
use pinfold::{Backend, Devices, Linux, SimCgroups};

use crate::backend::{is_v2, rerun, role};

#[test]
fn the_agent_sees_the_same_as_on_the_simulator_across_a_kill() {
    let linux = || Arc::new(Linux::new());
    if let Some(directory) = role() {
        let directory = Path::new(&directory);
        let log = life(1, linux(), &directory.join("state.json"));
        fs::write(directory.join("log"), log).unwrap();
        raise(SIGKILL).unwrap();
    }
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    let mut first = rerun(&[], directory.to_str().unwrap());
    first.stdout(Stdio::null()).status().unwrap();

    let mut log = fs::read_to_string(directory.join("log")).unwrap();
    log += &running(linux());
    log += &life(2, linux(), &directory.join("state.json"));
    log += &running(linux());

    let cgroups = if is_v2() {
        SimCgroups::V2
    } else {
        SimCgroups::V1
    };
    let expected = simulated(linux().topology(Devices::Read).unwrap(), cgroups);
    assert!(log.contains("batch: preempted by urgent"), "{log}");
    assert_eq!(without_amounts(&log), without_amounts(&expected));
}
