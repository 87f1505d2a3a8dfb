//! `--no-FLAG`, which turns off a job file's switch.

use std::process::Command;

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::support::{Finish, pinfold};

const MACHINE: &str = "fixtures/machines/gpu8-linked.json";

fn with_job(words: &str, text: &str) -> (Command, NamedTempFile) {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let path = file.path().to_str().unwrap();
    let words = words
        .split_whitespace()
        .map(|word| word.replace("FILE", path));
    (pinfold(words), file)
}

#[test]
fn every_switch_of_a_file_can_be_turned_off_alone_and_on_again() {
    let file = json!({
        "version": 1, "tasks": 1, "cpus": 1, "gpus": 2, "whole_cores": true,
        "oversubscribe": true, "require_linked": true, "share_devices": true, "best_effort": true,
        "arenas": {"budget": "64MiB", "strict": true, "prefault": true}, "banks": {"per": "numa"},
    });
    let planned = |flags: &str| {
        let words = format!("plan -t {MACHINE} --format json --job FILE {flags}");
        let (mut plan, _file) = with_job(&words, &file.to_string());
        plan.succeeds().parse::<Value>().unwrap()["job"].take()
    };
    for (flag, table, key) in [
        ("whole-cores", "", "whole_cores"),
        ("oversubscribe", "", "oversubscribe"),
        ("require-linked", "", "require_linked"),
        ("share-devices", "", "share_devices"),
        ("best-effort", "", "best_effort"),
        ("banks", "", "banks"),
        ("arena-strict", "/arenas", "strict"),
        ("arena-prefault", "/arenas", "prefault"),
    ] {
        let mut without = file.clone();
        let table = without.pointer_mut(table).unwrap();
        table.as_object_mut().unwrap().remove(key).unwrap();
        assert_eq!(planned(&format!("--no-{flag}")), without);
        assert_eq!(planned(&format!("--{flag} --no-{flag}")), without);
        assert_eq!(planned(&format!("--no-{flag} --{flag}")), file);
    }
}

#[test]
fn a_switch_does_not_take_the_next_word() {
    for flag in ["--whole-cores", "--no-whole-cores", "--no-arena-strict"] {
        let calls = pinfold([
            "run",
            "--backend",
            "sim",
            "-t",
            "core:2 pu:2",
            flag,
            "false",
        ])
        .succeeds();
        assert!(calls.contains("false"), "{calls}");
    }
}

#[test]
fn a_switch_that_is_turned_off_no_longer_conflicts() {
    let text = "whole_cores = true\ncores = 1";
    let (mut plan, _file) = with_job("plan -t pu:4 --job FILE --cpu-list 0", text);
    assert!(
        plan.fails(2)
            .contains("--cpu-list and whole_cores (set in ")
    );
    plan.arg("--no-whole-cores").succeeds();
}

#[test]
fn only_flags_that_move_no_task_go_with_a_launchers() {
    let plan =
        |launcher: &str, flag: &str| pinfold(["plan", "-t", MACHINE, launcher, "-n 2", flag]);
    for launcher in ["--srun", "--mpirun"] {
        for flag in [
            "--no-oversubscribe",
            "--smt=1",
            "--within=0",
            "--nics=1",
            "--job=x",
            "-n2",
        ] {
            assert!(
                plan(launcher, flag)
                    .fails(2)
                    .contains("cannot be used with"),
                "{flag}"
            );
        }
        for flag in [
            "--no-best-effort",
            "--memory=1G",
            "--share-devices",
            "--banks",
        ] {
            plan(launcher, flag).succeeds();
        }
    }
}

#[test]
fn a_flag_replaces_the_files_nodes_only_if_it_names_nodes_or_takes_none() {
    let policies = |text: &str, flags: &str| {
        let words = format!("plan -t fixtures/machines/xeon-2s.txt -n 2 -c 1 --job FILE {flags}");
        let (mut plan, _file) = with_job(&words, text);
        let table = plan.succeeds();
        let rows = table.lines().skip(1).take(2);
        Vec::from_iter(rows.filter_map(|row| row.split(' ').next_back())).join(" ")
    };
    let listed = "mem_policy = 'bind'\nnode_list = ['1', '0']";
    assert_eq!(policies(listed, "--mem-policy prefer"), "prefer:1 prefer:0");
    assert_eq!(policies(listed, "--mem-policy bind:1"), "bind:1 bind:1");
    assert_eq!(policies(listed, "--mem-policy local"), "local local");
    assert_eq!(
        policies("mem_policy = 'bind:1'", "--node-list 0/1"),
        "bind:0 bind:1"
    );
}

#[test]
fn a_slash_that_could_be_a_stride_is_refused() {
    let plan = |flags| pinfold(format!("plan -t pu:16 --cpu-list {flags}").split(' '));
    for list in [
        "0-15:2/4",
        "0-15:2/4 ~1",
        "all ~0-15:2/4",
        "all X0-15:2/4",
        "all\t0-15:2/4",
    ] {
        let said = pinfold(["plan", "--cpu-list", list]).fails(2);
        assert!(said.contains("0-15:2/4 could be one set or two"), "{said}");
    }
    let said = pinfold(["plan", "--node-list", "0-15:2/ 4"]).fails(2);
    assert!(said.contains("one set or two"), "{said}");
    let said = plan("os=ib0/os=ib1").fails(2);
    assert!(said.contains("os=ib0 does not exist"), "{said}");
    assert_eq!(
        plan("0-6:2/1-7:2").succeeds(),
        plan("0,2,4,6/1,3,5,7").succeeds()
    );
    assert_eq!(
        plan("0-6:2 --cpu-list 7").succeeds(),
        plan("0,2,4,6/7").succeeds()
    );
}
