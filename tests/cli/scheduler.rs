//! The example scheduler, on both backends.

#[path = "../../examples/scheduler.rs"]
mod example;

use std::process::Command;

use pinfold::kernel::Call;
use pinfold::{Backend, Devices, JobSpec, Linux, Sim};

use crate::support::Finish;

fn log(backend: &impl Backend, queue: &[(&str, JobSpec)]) -> String {
    let mut log = Vec::new();
    example::schedule(backend, queue, &mut log).unwrap();
    String::from_utf8(log).unwrap()
}

#[test]
fn it_does_the_same_on_linux_as_on_a_simulator_of_this_machine() {
    let machine = Linux::new().topology(Devices::Skip).unwrap();
    let cpus = machine.inherited_cpus().len() as u32;
    let queue = [("one", 1), ("all", cpus), ("more", cpus + 1)]
        .map(|(name, cpus)| (name, JobSpec::tasks(1).cpus(cpus)));

    let real = log(&Linux::new(), &queue);
    let all = machine.inherited_cpus();
    let end = format!(
        "one: done\nall: started on CPUs {all}\nall: done\nmore: too large for this machine\n"
    );
    assert!(
        real.starts_with("backend: linux\n") && real.ends_with(&end),
        "{real}"
    );
    assert_eq!(
        log(&Sim::new(machine), &queue),
        real.replace("linux", "sim")
    );
}

#[test]
fn a_job_waits_until_its_cpus_are_free() {
    let sim = Sim::new("pack:2 numa:1 core:2 pu:1".parse().unwrap());
    let queue = ["a", "b", "c"].map(|name| (name, JobSpec::tasks(2).cores(1)));
    insta::assert_snapshot!(log(&sim, &queue), @r"
    backend: sim
    a: started on CPUs 0-1
    b: started on CPUs 2-3
    a: done
    c: started on CPUs 0-1
    b: done
    c: done
    ");

    let calls = sim
        .take_calls()
        .into_iter()
        .filter(|logged| logged.call == Call::SetAffinity);
    let bound: Vec<_> = calls
        .map(|logged| logged.arguments.split(' ').nth(1).unwrap().to_owned())
        .collect();
    assert_eq!(bound.len(), 6);
    assert_eq!(bound[..2], bound[4..]);
}

#[test]
fn its_main_runs_on_the_chosen_backend() {
    example::main().unwrap();
}

#[test]
fn two_variables_move_it_to_the_simulator() {
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "scheduler::its_main_runs_on_the_chosen_backend"])
        .env("PINFOLD_BACKEND", "sim")
        .env(
            "PINFOLD_TOPOLOGY",
            "pack:1 core:3 pu:2(indexes=900,901,902,903,904,905)",
        )
        .succeeds();
    assert!(
        output.contains("backend: sim\na: started on CPUs 90"),
        "{output}"
    );
}
