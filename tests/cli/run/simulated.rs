//! `--backend sim`: the calls that jobs make on the fixture machines.

use crate::support::{Finish, pinfold};

fn calls(machine: &str, flags: &str) -> String {
    let machine = format!("fixtures/machines/{machine}");
    let words = ["run", "--backend", "sim", "-t", &machine]
        .into_iter()
        .chain(flags.split(' '));
    let words: Vec<_> = words.chain(["--", "./solver", "input file"]).collect();
    format!(
        "pinfold {}\n\n{}",
        words.join(" "),
        pinfold(&words).succeeds()
    )
}

#[test]
fn calls_on_the_fixture_machines() {
    for (name, machine, flags) in [
        ("shared_out", "xeon-2s.txt", "-n 3"),
        (
            "bound_memory",
            "epyc-nps4.txt",
            "-n 4 -c 8 --distribute spread --mem-policy bind",
        ),
        (
            "interleaved",
            "sparse-nodes.json",
            "-n 2 --mem-policy interleave",
        ),
        ("restricted", "container.json", "-n 2 --mem-policy prefer"),
        ("offline_cpus", "offline-cpus.json", "-n 2"),
        ("wide_masks", "big-2048.txt", "-n 2 --mem-policy bind"),
        ("unbound", "laptop-hybrid.json", "-n 2 --bind none"),
        (
            "cgroups",
            "xeon-2s.txt",
            "-n 2 --mem-policy bind --cgroup --memory-limit 8G",
        ),
    ] {
        insta::assert_snapshot!(name, calls(machine, flags), "");
    }
}

#[test]
fn the_environment_chooses_the_simulator_too_and_nothing_starts() {
    let directory = tempfile::tempdir().unwrap();
    let marker = directory.path().join("started");
    let mut command = pinfold(["run", "-n", "2", "--", "touch"]);
    command
        .arg(&marker)
        .env("PINFOLD_TOPOLOGY", "pack:2 numa:1 core:512 pu:1");
    let output = command.env("PINFOLD_BACKEND", "sim").succeeds();
    assert!(output.starts_with("# simulated"), "{output}");
    assert!(
        output.contains("sched_setaffinity 102 512-1023"),
        "{output}"
    );

    let complaint = command.env("PINFOLD_BACKEND", "smi").fails(125);
    assert!(complaint.contains("PINFOLD_BACKEND"), "{complaint}");
    assert!(!marker.exists());
}

#[test]
fn a_partition_takes_the_idle_threads_of_whole_cores() {
    let partition = |size| {
        let flags = format!("-n 1 {size} --cgroup --partition exclusive");
        let calls = calls("xeon-2s.txt", &flags);
        let write = (calls.lines()).find(|call| call.ends_with("job-ID/cpuset.cpus.exclusive"));
        write.unwrap().split('"').nth(1).unwrap().to_owned()
    };
    assert_eq!(partition("-c 2 --smt 1"), "0-1,32-33");
    assert_eq!(partition("--cpus 1 --whole-cores"), "0,32");
    assert_eq!(partition("--cpus 1"), "0");
    assert_eq!(partition("-c 2 --bind none"), "0-1,32-33");
}

#[test]
fn a_dry_run_leaves_cpus_for_other_gpus_as_the_ledger_does() {
    let calls = |flags| calls("gpu4-switched.json", flags);
    // The GPU's node has two GPUs and eight cores.
    assert!(calls("-n 1 --gpus 1").contains("sched_setaffinity 101 0-3,16-19\n"));
    assert!(calls("-n 1 --gpus 1 --share").contains("sched_setaffinity 101 0-7,16-23\n"));
}

#[test]
fn best_effort_says_once_that_it_drops_a_quota() {
    let words = "run --backend sim -t pu:4 -n 2 --max-millicpus 500 --best-effort true";
    assert_eq!(
        pinfold(words.split(' ')).outcome().stderr,
        "pinfold: dropped --max-millicpus, which needs a cgroup\n"
    );
}
