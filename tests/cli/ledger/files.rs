//! Files that are damaged, stale, or of an earlier format.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::process::Command;

use nix::fcntl::{Flock, FlockArg};
use serde_json::json;

use super::{Site, parse};
use crate::support::Finish;

#[test]
fn a_damaged_entry_is_reported_and_stops_no_job() {
    let site = Site::new();
    site.admit("--name good -c 2").succeeds();
    let good = site.files(".job").remove(0);
    let text = fs::read_to_string(&good).unwrap();
    let bad = |number: u32| site.path().with_extension(format!("json.{number:032}.job"));
    fs::write(bad(0), &text).unwrap();
    fs::write(bad(1), &text[..40]).unwrap();
    fs::write(bad(2), "{\"version\":\"\\u001b[2J\"}").unwrap();
    File::create(bad(3)).unwrap().set_len(1 << 40).unwrap();
    symlink(&good, bad(4)).unwrap();
    Command::new("mkfifo").arg(bad(5)).succeeds();
    fs::create_dir(bad(6)).unwrap();

    let admitted = site.admit("--name next -c 6").outcome();
    assert_eq!(parse(&admitted.stdout)["cpus"], "2-7");
    for cause in [
        "a copy",
        "unreadable",
        "past the limit",
        "not a file",
        "2 more",
    ] {
        assert!(admitted.stderr.contains(cause), "{admitted:?}");
    }
    assert!(!admitted.stderr.contains("[2J"));
    assert_eq!(site.shown("damaged").len(), 7);
    assert_eq!(site.names(), ["good", "next"]);
    let long = site
        .admit(&format!("--name {} -c 1", "x".repeat(256)))
        .fails(2);
    assert!(long.contains("limit of 255 bytes"), "{long}");
}

#[test]
fn a_reboot_empties_the_ledger_and_another_hosts_is_refused() {
    let site = Site::new();
    let forge = |keys: &[&str]| {
        let file = site.files(".job").remove(0);
        let mut record = parse(fs::read_to_string(&file).unwrap().lines().next().unwrap());
        keys.iter().for_each(|key| record[key] = json!("other"));
        fs::write(file, record.to_string()).unwrap();
    };
    site.admit("-c 8").succeeds();
    forge(&["boot"]);
    site.admit("-c 8").succeeds();
    forge(&["boot", "host"]);
    let refusal = site.admit("-c 1").fails(2);
    assert!(refusal.contains("holds jobs of the host \"other\""));
}

#[test]
fn a_file_that_is_no_ledger_or_a_newer_one_is_reported_and_left_as_it_is() {
    let site = Site::new();
    for (text, cause) in [
        ("{\"version\":1,\"ho", "damaged"),
        ("{\"version\":1}", "damaged"),
        ("[]", "damaged"),
        ("{\"version\":3}", "format version 3, which is newer"),
    ] {
        fs::write(site.path(), text).unwrap();
        let messages = [
            site.admit("-c 1").fails(2),
            site.pinfold("ledger show").fails(2),
            site.pinfold("ledger release twin").fails(2),
            site.run("--cpus 1", "true").fails(125),
        ];
        let says_why =
            |message: &String| message.contains(cause) && message.contains("ledger.json");
        assert!(messages.iter().all(says_why), "{messages:?}");
        assert_eq!(fs::read_to_string(site.path()).unwrap(), text);
    }
    fs::write(site.path(), "").unwrap();
    site.admit("-c 1").succeeds();
}

#[test]
fn the_jobs_of_a_version_1_file_hold_their_cpus_until_they_end() {
    let site = Site::new();
    let job = |name: &str, cpus: &str, holder| {
        let plan =
            json!({"version": 1, "tasks": [{"rank": 0, "host": 0, "local_rank": 0, "cpus": cpus}]});
        let user = nix::unistd::geteuid().as_raw();
        json!({"name": name, "program": null, "user": user, "inside": null, "holder": holder, "cpus": cpus, "plan": plan})
    };
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let jobs = [
        job("script", "0-1", json!({"kind": "nobody"})),
        job("running", "2-3", json!({"kind": "lock", "slot": 0})),
        job("killed", "4-7", json!({"kind": "lock", "slot": 1})),
    ];
    let file = json!({"version": 1, "host": "h", "boot": boot.trim(), "jobs": jobs, "waiting": []});
    fs::write(site.path(), file.to_string()).unwrap();
    let slot = File::create(site.path().with_extension("json.0.lock")).unwrap();
    let slot = Flock::lock(slot, FlockArg::LockExclusive).unwrap();

    assert_eq!(parse(&site.admit("--name new").succeeds())["cpus"], "4-7");
    assert_eq!(site.names(), ["script", "running", "new"]);
    site.pinfold("ledger release script").succeeds();
    assert_eq!(site.names(), ["running", "new"]);
    let waiter = site.queue(1, &mut site.admit("-q --wait -c 4"));
    slot.unlock().unwrap();
    assert_eq!(parse(&waiter.finish().1)["cpus"], "0-3");
    assert_eq!(
        parse(&fs::read_to_string(site.path()).unwrap()),
        json!({"version": 2})
    );
}
