//! Devices and roles, from the command line to a task's thread pools.

#[path = "../../examples/thread_pools.rs"]
mod example;

use std::process::Command;
use std::sync::Arc;

use pinfold::kernel::Threads;
use pinfold::{Plan, Sim, Workers};
use serde_json::Value;

use crate::support::{Finish, pinfold};

const SWITCHED: &str = "fixtures/machines/gpu4-switched.json";

#[test]
fn plan_honours_the_visible_devices() {
    let json = pinfold(["plan", "-t", SWITCHED, "--gpus", "1", "--format", "json"])
        .env("CUDA_VISIBLE_DEVICES", "3,0")
        .succeeds();
    let buses: Vec<_> = Plan::from_json(&json)
        .unwrap()
        .tasks
        .iter()
        .map(|task| task.devices[0].pci.bus)
        .collect();
    assert_eq!(buses, [0xd3, 0x13]);
}

#[test]
fn a_grant_carries_each_tasks_devices_and_roles() {
    let json = pinfold([
        "ledger", "admit", "-t", SWITCHED, "--gpus", "1", "--nics", "1", "--role", "comm=1",
    ])
    .succeeds();
    let last = &serde_json::from_str::<Value>(&json).unwrap()["environments"][3];
    assert_eq!(
        ["CUDA_VISIBLE_DEVICES", "PINFOLD_NICS", "PINFOLD_ROLE_COMM"]
            .map(|name| last[name].clone()),
        ["3", "0000:d4:00.0", "15,31"]
    );
}

#[test]
fn a_grant_and_an_export_follow_the_inherited_variables() {
    let command = |words: &[&str]| {
        pinfold(words)
            .args(["-t", "fixtures/machines/gpu8-crossed.json", "--gpus", "1"])
            .envs([
                ("ROCR_VISIBLE_DEVICES", "4,6"),
                ("HIP_VISIBLE_DEVICES", "1"),
            ])
            .succeeds()
    };
    let grant: Value = serde_json::from_str(&command(&["ledger", "admit"])).unwrap();
    let told = &grant["environments"][0];
    assert_eq!(
        [&told["HIP_VISIBLE_DEVICES"], &told["ROCR_VISIBLE_DEVICES"]],
        ["6", "0,1,2,3,4,5,6,7"]
    );
    assert!(
        command(&["plan", "--format", "taskset"])
            .starts_with("env -u ROCR_VISIBLE_DEVICES CUDA_VISIBLE_DEVICES=6 ")
    );

    let export = || pinfold(["plan", "-t", SWITCHED, "--nics", "1", "--format", "numactl"]);
    assert!(export().succeeds().contains(" UCX_NET_DEVICES="));
    assert!(
        !export()
            .env("UCX_NET_DEVICES", "all")
            .succeeds()
            .contains("UCX_NET_DEVICES")
    );
}

#[test]
fn a_tasks_command_has_one_of_amds_lists_and_loses_the_other() {
    let machine = pinfold::load(
        "fixtures/machines/gpu8-crossed.json",
        pinfold::Devices::Read,
    )
    .unwrap();
    let plan = pinfold::plan(&machine, &pinfold::JobSpec::parse("gpus = 1").unwrap()).unwrap();
    let mut command = Command::new("true");
    pinfold::set_environment(&mut command, &machine, &plan, &plan.tasks[0]);
    let mut lists = ["HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"].map(|name| {
        let (_, value) = command.get_envs().find(|(key, _)| *key == name).unwrap();
        value.and_then(|value| value.to_str())
    });
    lists.sort();
    assert_eq!(lists, [None, Some("4")]);
}

#[test]
fn workers_take_whole_cores_first_and_refuse_cpus_that_are_not_there() {
    let sim = Sim::new("core:4 pu:2".parse().unwrap());
    let workers = Workers::new(Arc::new(sim.clone()), &"2-6".parse().unwrap()).unwrap();
    let pin = workers.pin_each();
    let pinned = [0, 1, 2, 3, 4, 5].map(|thread| {
        pin(thread);
        sim.affinity(sim.current_thread()).unwrap().to_string()
    });
    assert_eq!(pinned, ["2", "4", "6", "3", "5", "2"]);
    assert_eq!(workers.check(), Ok(()));
    assert!(Workers::new(Arc::new(sim), &"7-8".parse().unwrap()).is_err());
}

#[test]
fn the_example_pins_rayon_and_tokio_to_their_roles() {
    if std::env::var_os("PINFOLD_ROLE_COMM").is_some() {
        return example::main().unwrap();
    }
    let output = Command::new(std::env::current_exe().unwrap())
        .args([
            "--exact",
            "gpus::the_example_pins_rayon_and_tokio_to_their_roles",
            "--nocapture",
        ])
        .envs([
            ("PINFOLD_BACKEND", "sim"),
            ("PINFOLD_TOPOLOGY", "core:4 pu:1"),
            ("PINFOLD_ROLE_MAIN", "0-1"),
            ("PINFOLD_ROLE_COMM", "2-3"),
        ])
        .succeeds();
    assert!(
        output.contains(
            "a rayon thread runs on CPU 0\na rayon thread runs on CPU 1\ntokio runs on CPUs 2-3\n"
        ),
        "{output}"
    );
}
