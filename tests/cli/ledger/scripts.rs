//! `ledger admit`, `release` and `replay`.

use std::fs::{self, File};
use std::process::Command;

use serde_json::json;

use super::{MACHINE, Site, parse};
use crate::support::{Finish, Running, eventually, pinfold};

#[test]
fn the_table_lists_a_grants_devices() {
    let site = Site::new();
    let table = |words| {
        site.pinfold(&format!("ledger {words} --format table"))
            .succeeds()
    };
    assert_eq!(
        table("admit --name a -t fixtures/machines/gpu4-switched.json -n 1 --gpus 1"),
        "a holds CPUs 0-3,16-19, GPU 0 (NVIDIA, 0000:13:00.0)\n"
    );
    assert_eq!(
        table("release a"),
        "released CPUs 0-3,16-19, 0000:13:00.0\n"
    );
}

#[test]
fn scripts_admit_and_release_through_json() {
    let site = Site::new();
    let grant = parse(&site.admit("--name a -n 2 -c 2 --memory 4G").succeeds());
    assert_eq!(
        [
            &grant["name"],
            &grant["cpus"],
            &grant["plan"]["tasks"][1]["cpus"],
            &grant["environments"][1]["PINFOLD_RANK"]
        ],
        ["a", "0-3", "2-3", "1"]
    );
    assert!(
        site.admit("--name a -c 1")
            .fails(1)
            .contains("already has a job named \"a\"")
    );
    assert!(
        site.pinfold("ledger show")
            .succeeds()
            .ends_with("holds CPUs 0-3, 8GiB of memory until it is released\n")
    );
    assert_eq!(
        parse(&site.pinfold("ledger release a").succeeds())["cpus"],
        "0-3"
    );
    assert!(
        site.pinfold("ledger release a")
            .fails(1)
            .contains("no job named")
    );
}

/// A script starts its own processes, so nothing would move them off a later job's CPUs.
#[test]
fn a_scripts_fractional_job_keeps_later_grants_off_its_cpus() {
    for lifetime in [String::new(), format!(" --pid {}", std::process::id())] {
        let site = Site::new();
        let web = format!("--name web --millicpus 300 --within 0-3 --format table{lifetime}");
        assert_eq!(site.admit(&web).succeeds(), "web shares CPUs 0-3\n");
        site.admit("--name cron --millicpus 300 --within 2-3")
            .succeeds();
        site.admit("--name large -c 5").fails(1);
        let grant = parse(&site.admit("--name db -c 2").succeeds());
        assert_eq!(grant["cpus"], "4-5");
        site.pinfold("ledger release web").succeeds();
    }
}

#[test]
fn a_grant_that_cannot_be_printed_is_taken_back() {
    let site = Site::new();
    site.admit("-c 1")
        .stdout(File::create("/dev/full").unwrap())
        .fails(2);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    // Another test's child may hold the reader for an instant, between its fork and its exec.
    eventually("nothing reads", || {
        std::io::Write::write(&mut &writer, b".").is_err()
    });
    site.admit("-c 1").stdout(writer).fails(2);
    assert!(site.files("").is_empty());
}

#[test]
fn a_grant_ends_with_its_process_even_if_the_pid_is_reused() {
    let site = Site::new();
    let holder = Running::start(Command::new("sleep").arg("600"));
    for name in ["live", "reused", "foreign"] {
        site.admit(&format!("--name {name} -c 1 --pid {}", holder.pid()))
            .succeeds();
    }
    // The entries keep their lengths, so that their keepers leave them as they are.
    let forge = |index: usize, key: &str| {
        let file = &site.files(".job")[index];
        let mut text = fs::read_to_string(file).unwrap();
        let digit = text.find(key).unwrap() + key.len();
        let other = if &text[digit..=digit] == "1" {
            "2"
        } else {
            "1"
        };
        text.replace_range(digit..=digit, other);
        std::io::Write::write_all(
            &mut File::options().write(true).open(file).unwrap(),
            text.as_bytes(),
        )
        .unwrap();
    };
    forge(2, "\"namespace\":");
    forge(1, "\"started\":");
    assert_eq!(site.names(), ["live", "foreign"]);
    drop(holder);
    assert!(!site.names().contains(&"live".into()));
    eventually("the keepers end", || site.files("").is_empty());
}

#[test]
fn the_memory_of_a_nested_job_counts_for_the_whole_machine() {
    let site = Site::new();
    let inside = |outer, flags| site.admit(flags).env("PINFOLD_JOB", outer).outcome().status;
    site.admit("--name outer --cpu-list 0-1").succeeds();
    assert_eq!(inside("outer", "--name inner -c 1 --memory 12G"), Some(0));
    site.admit("--cpu-list 2 --memory 5G").fails(1);
    site.admit("--name beside --cpu-list 2 --memory 3G")
        .succeeds();
    assert_eq!(inside("outer", "-c 1 --memory 2G"), Some(1));

    // Under a job with memory of its own, it is a part of that.
    site.admit("--name payer --cpu-list 4-6 --memory 8G")
        .succeeds();
    assert_eq!(inside("payer", "--name middle -c 2"), Some(0));
    assert_eq!(inside("middle", "-c 1 --memory 6G"), Some(0));
    assert_eq!(inside("payer", "-c 1 --memory 3G"), Some(1));
    site.admit("--cpu-list 7 --memory 8G").succeeds();
}

#[test]
fn another_machine_is_kept_out_of_the_machines_ledger() {
    let described = pinfold(["ledger", "admit", "-t", MACHINE, "-c", "1"])
        .env_remove("PINFOLD_LEDGER")
        .fails(2);
    let simulated = pinfold(["ledger", "show"])
        .env_remove("PINFOLD_LEDGER")
        .env("PINFOLD_BACKEND", "sim")
        .fails(2);
    assert!(described.contains("--ledger") && simulated.contains("--ledger"));
}

#[test]
fn a_trace_is_replayed() {
    let replay = |format| {
        pinfold([
            "ledger",
            "replay",
            "-t",
            MACHINE,
            "--reserve",
            "0",
            "fixtures/traces/small.jsonl",
            "--format",
            format,
        ])
        .succeeds()
    };
    assert_eq!(
        parse(&replay("json"))["grants"][0],
        json!({"job": "j1", "cpus": "1-2"})
    );
    assert!(replay("table").starts_with("6 admitted, 0 refused\n"));
}

#[test]
fn a_replay_says_that_it_ignores_a_size() {
    let words = "ledger replay -t pu:16 fixtures/traces/small.jsonl -c 4";
    let said = pinfold(words.split(' ')).outcome().stderr;
    assert!(said.starts_with("pinfold: --cores has no effect"), "{said}");
}
