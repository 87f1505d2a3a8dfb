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
