//! Jobs given as `--srun` or `--mpirun`: beside others in a ledger, and explained.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Finish, pinfold};

const MACHINE: &str = "pack:2 numa:1 core:4 pu:1";

fn ledger(site: &TempDir, words: &[&str]) -> Command {
    let mut command = pinfold([&["ledger"], words].concat());
    command.env("PINFOLD_LEDGER", site.path().join("ledger"));
    command
}

fn admit(site: &TempDir, name: &str, flags: &[&str]) -> Command {
    let mut command = ledger(
        site,
        &["admit", "-t", MACHINE, "--format", "json", "--name", name],
    );
    command.args(flags);
    command
}

fn held(admitted: &[u8]) -> Value {
    serde_json::from_slice::<Value>(admitted).unwrap()["cpus"].take()
}

#[test]
fn a_second_job_moves_to_free_cpus() {
    for (flags, first, second) in [
        (["--srun", "-n2 -c2"], "0-1,4-5", "2-3,6-7"),
        (["--mpirun", "-n 3"], "0-2", "3-5"),
        (["--mpirun", "-n 1 --map-by socket"], "0-3", "4-7"),
    ] {
        let site = TempDir::new().unwrap();
        assert_eq!(held(admit(&site, "a", &flags).succeeds().as_bytes()), first);
        assert_eq!(
            held(admit(&site, "b", &flags).succeeds().as_bytes()),
            second
        );
        let third = admit(&site, "c", &flags).output().unwrap();
        assert_eq!(third.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&third.stderr).contains(&format!("holds CPUs {second}")));
    }
}

#[test]
fn a_job_that_waits_is_translated_again() {
    let site = TempDir::new().unwrap();
    admit(&site, "a", &["--cpu-list", "0-4"]).succeeds();
    admit(&site, "b", &["--cpu-list", "5-7"]).succeeds();
    let mut waiter = admit(&site, "c", &["--wait", "--mpirun", "-n 2"]);
    let mut waiter = waiter
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut said = BufReader::new(waiter.stderr.take().unwrap()).lines();
    assert!(said.next().unwrap().unwrap().contains("waiting"));

    ledger(&site, &["release", "b"]).succeeds();
    assert_eq!(held(&waiter.wait_with_output().unwrap().stdout), "5-6");
}

#[test]
fn the_launchers_reasons_come_first() {
    let why = |launcher, flags| {
        let text = pinfold(["plan", "-t", MACHINE, "--explain", launcher, flags]).succeeds();
        Vec::from_iter(text[text.find("why:").unwrap()..].split_whitespace()).join(" ")
    };
    assert!(
        why("--srun", "-n2 -c2")
            .contains("4 of the host's 8 CPUs why: srun binds tasks to cores, since")
    );
    assert!(why("--srun", "-n3").contains("Each task may run on the whole step"));
    assert!(
        why("--mpirun", "-n 4 --map-by socket:PE=2")
            .contains("maps by package:PE=2, binds to core and ranks by fill")
    );
}

const FRONTIER: &str = "fixtures/launchers/topologies/slurm-frontier.xml";

#[test]
fn a_sites_files_come_from_flags_or_settings_and_sruns_variables_from_the_environment() {
    let step = "-N1 -n8 -c7 --gpus-per-task=1 --gpu-bind=closest";
    let plan = || pinfold(["plan", "-t", FRONTIER, "--format", "json", "--srun", step]);
    let (slurm_conf, gres_conf) = ("fixtures/slurm/slurm.conf", "fixtures/slurm/gres.conf");
    let (mut by_flags, mut by_settings) = (plan(), plan());
    by_flags.args(["--slurm-conf", slurm_conf, "--gres-conf", gres_conf]);
    by_flags.env("PINFOLD_SLURM_CONF", "no-such-file");
    by_settings.envs([
        ("PINFOLD_SLURM_CONF", slurm_conf),
        ("PINFOLD_GRES_CONF", gres_conf),
    ]);
    for mut command in [by_flags, by_settings] {
        let plan = command.env("SLURM_THREADS_PER_CORE", "1").succeeds();
        let first = &serde_json::from_str::<Value>(&plan).unwrap()["tasks"][0];
        assert_eq!(first["cpus"], "1-7");
        assert_eq!(first["devices"].as_array().unwrap().len(), 1);
        assert_eq!(first["devices"][0]["pci"], "0000:30:00.0");
    }
    let elsewhere = [
        "plan",
        "-t",
        MACHINE,
        "--srun",
        "-n1",
        "--slurm-conf",
        slurm_conf,
    ];
    assert!(pinfold(elsewhere).fails(2).contains("no node of the site"));
}

#[test]
fn a_step_holds_its_gpus_and_the_next_gets_others() {
    let site = TempDir::new().unwrap();
    let step = |name, flags| {
        let words = ["admit", "-t", FRONTIER, "--format", "json", "--name", name];
        ledger(&site, &[&words[..], &["--srun", flags]].concat())
    };
    let visible = |mut command: Command| {
        let admitted: Value = command.succeeds().parse().unwrap();
        admitted["environments"][0]["CUDA_VISIBLE_DEVICES"].clone()
    };
    assert_eq!(
        visible(step("a", "-n2 -c2 --gpus=5 --gpu-bind=map_gpu:0")),
        "0"
    );
    assert_eq!(visible(step("b", "-n1 -c2 --gres=gpu:2")), "5,6");
    assert!(step("c", "-n1 -c2 --gpus=2").fails(1).contains("2 GPUs"));
    ledger(&site, &["release", "a"]).succeeds();
    let mut narrowed = step("c", "-n1 -c2 --gpus=2");
    narrowed.env("CUDA_VISIBLE_DEVICES", "4,5,6,7");
    assert_eq!(visible(narrowed), "4,7");
}
