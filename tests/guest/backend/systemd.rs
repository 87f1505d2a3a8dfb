//! Where systemd owns the tree.

use std::fs;
use std::path::Path;

use pinfold::cgroup::Leftovers;
use pinfold::kernel::Threads;
use pinfold::{Linux, Place, Placement};

use super::{command, hierarchy, limits, passes, rerun, role, set};
use crate::support::eventually;

fn scopes() -> Vec<String> {
    let units = fs::read_dir("/sys/fs/cgroup/system.slice").unwrap();
    let names = units.map(|unit| unit.unwrap().file_name().into_string().unwrap());
    names.filter(|name| name.ends_with(".scope")).collect()
}

/// Runs a job through a reload of systemd, and returns the name of the unit that it was in.
fn run_a_job() -> String {
    let (linux, first) = (Linux::new(), hierarchy());
    assert_eq!(first.base(), hierarchy().base());
    let limits = limits("4-5", "1").with_memory(64 << 20);
    let step = first
        .start_job("ann", "1", &limits)
        .unwrap()
        .start_step("0", &limits)
        .unwrap();
    let child = linux
        .spawn(Placement::new().cgroup(&step), command(&["sleep", "600"]))
        .unwrap();
    assert!(
        command(&["systemctl", "daemon-reload"])
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(
        (step.granted().unwrap(), linux.affinity(child.pid())),
        (limits, Ok(set("4-5")))
    );
    step.end(Leftovers::Kill).unwrap();
    assert!(!child.wait().unwrap().success());
    assert_eq!(
        first.base().parent(),
        Some(Path::new("/sys/fs/cgroup/system.slice"))
    );
    first.base().file_name().unwrap().display().to_string()
}

#[test]
fn a_service_moves_to_a_scope_that_vanishes_with_it() {
    if role().is_some() {
        return assert!(run_a_job().starts_with("pinfold-"));
    }
    passes(rerun(&[], "service"));
    eventually("the scope has gone", || scopes().is_empty());
}

#[test]
fn the_next_owner_collects_a_dead_owners_scope() {
    match role().as_deref() {
        Some("dead") => {
            let limits = limits("4", "1");
            let job = hierarchy().start_job("ann", "1", &limits).unwrap();
            let step = job.start_step("0", &limits).unwrap();
            let sleep = command(&["sleep", "600"]);
            Linux::new()
                .spawn(Placement::new().cgroup(&step), sleep)
                .unwrap();
            std::process::exit(0);
        }
        Some(_) => drop(run_a_job()),
        None => {
            assert!(rerun(&[], "dead").status().unwrap().success());
            assert_eq!(scopes().len(), 1);
            passes(rerun(&[], "next"));
            eventually("both scopes have gone", || scopes().is_empty());
        }
    }
}

#[test]
fn a_service_adopts_its_persistent_job_after_it_was_stopped() {
    const READY: &str = "/run/pinfold-service-ready";
    match role().as_deref() {
        Some("first") => {
            let limits = limits("4", "0-3").with_millicpus(500);
            let job = hierarchy().start_job("ann", "1", &limits).unwrap();
            job.persist().unwrap();
            let step = job.start_step("0", &limits).unwrap();
            let sleep = command(&["sleep", "600"]);
            Linux::new()
                .spawn(Placement::new().cgroup(&step), sleep)
                .unwrap();
            fs::write(READY, "").unwrap();
            loop {
                std::thread::park();
            }
        }
        Some(_) => {
            assert_eq!(hierarchy().collect(), Ok(Default::default()));
            let job = hierarchy().adopt("ann", "1").unwrap();
            assert_eq!(job.adopt_steps().unwrap()[0].processes().unwrap().len(), 1);
            job.end().unwrap();
        }
        None => {
            let service = [
                "systemd-run",
                "--unit=agent",
                "-pKillMode=process",
                "-pDefaultDependencies=no",
                "-EPINFOLD_TEST_ROLE",
            ];
            assert!(rerun(&service, "first").status().unwrap().success());
            eventually("the job runs", || fs::exists(READY).unwrap());
            let stopped = command(&["systemctl", "stop", "agent"]).status();
            assert!(stopped.unwrap().success());
            passes(rerun(&[], "second"));
            eventually("both scopes have gone", || scopes().is_empty());
        }
    }
}

#[test]
fn a_delegated_scope_is_used_as_it_is() {
    if role().is_some() {
        return assert_eq!(run_a_job(), "mine.scope");
    }
    passes(rerun(
        &[
            "systemd-run",
            "--scope",
            "--unit=mine",
            "--property=Delegate=yes",
        ],
        "scope",
    ));
    eventually("the scope has gone", || scopes().is_empty());
}
