//! `run` in the ledger, and how long its grant lasts.

use std::fs;

use super::{STAY, Site, everything, own_cpus, parse};
use crate::support::{Finish, Running, eventually, is_alive, send};

/// Becomes a process in a session of its own with no descriptor left, and prints its id.
const DAEMON: &str =
    "setsid bash -c 'echo $$; for fd in {0..63}; do eval \"exec $fd>&-\"; done; exec sleep 600'";

fn has_closed_its_files(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "sleep\n")
}

#[test]
fn a_full_machine_says_who_holds_it_until_that_job_ends() {
    let site = Site::new();
    let mut first = Running::start(&mut site.run(&everything(), STAY));
    first.lines(2);
    for flags in ["--cpus 1", "-n 1"] {
        let message = site.run(flags, "true").fails(125);
        let holder = format!("job-{} (sh, user ", first.pid());
        assert!(
            message.contains(&holder)
                && message.contains(&format!("holds CPUs {}", own_cpus()))
                && message.contains("--wait"),
            "{message}"
        );
    }
    site.run("--cpus 1 --share", "true").succeeds();

    send("TERM", first.pid());
    first.finish();
    assert!(site.files("").is_empty());
    site.run(&everything(), "true").succeeds();
}

#[test]
fn a_run_inside_a_job_divides_that_jobs_grant() {
    let site = Site::new();
    let all = everything();
    let script = format!(
        "$P run {all} -- sh -c '$P ledger show'; $P ledger admit {all} --name half >/dev/null; $P run --cpus 1 -- true 2>&1; $P ledger release half >/dev/null"
    );
    let output = site.run(&all, &script).succeeds();
    assert!(
        output.contains(", inside job-") && output.contains("\n  half (user "),
        "{output}"
    );

    let outer = parse(&site.admit("--name outer --cpu-list 2-5").succeeds());
    let inner = |flags| {
        site.admit(flags)
            .env(
                "PINFOLD_JOB",
                outer["environments"][0]["PINFOLD_JOB"].as_str().unwrap(),
            )
            .outcome()
    };
    assert_eq!(
        ["--name a -c 2", "--name b -c 2"].map(|flags| parse(&inner(flags).stdout)["cpus"].clone()),
        ["2-3", "4-5"]
    );
    assert_eq!(inner("-c 1").status, Some(1));
    // The inner jobs outlive the outer one, and still keep their CPUs from others.
    site.pinfold("ledger release outer").succeeds();
    assert_eq!(parse(&site.admit("-c 4").succeeds())["cpus"], "0-1,6-7");
}

#[test]
fn a_job_without_a_size_is_listed_and_keeps_a_core_for_each_task() {
    let site = Site::new();
    let shown = site.run("-n 1", "$P ledger show # secret").succeeds();
    assert!(
        shown.starts_with("job-") && shown.ends_with(&format!(") shares CPUs {}\n", own_cpus())),
        "{shown}"
    );
    let stored = site
        .run("-n 1", "cat $PINFOLD_LEDGER.*.job # secret")
        .env("TOKEN", "secret")
        .succeeds();
    assert!(
        stored.contains("\"sh\"") && !stored.contains("secret"),
        "{stored}"
    );

    let mut shared = Running::start(&mut site.run("-n 1", STAY));
    shared.lines(2);
    let refusal = site.run(&everything(), "true").fails(125);
    assert!(refusal.contains("shares CPUs"), "{refusal}");
    site.run("-n 1", "true").succeeds();
}

#[test]
fn only_a_shared_job_runs_where_no_ledger_can_be_had() {
    let site = Site::new();
    let nowhere = "--ledger /proc/no/ledger.json";
    let shared = site.run(nowhere, "echo ran").outcome();
    assert_eq!((shared.status, &*shared.stdout), (Some(0), "ran\n"));
    assert!(shared.stderr.contains("outside the ledger"), "{shared:?}");
    let refusal = site.run(&format!("{nowhere} --cpus 1"), "true").fails(125);
    assert!(refusal.contains("add --share"), "{refusal}");
    site.run("--backend sim --cpus 1", "true").succeeds();
    assert_eq!(fs::read_dir(site.0.path()).unwrap().count(), 0);
}

#[test]
fn what_a_killed_launcher_leaves_running_keeps_the_grant() {
    let site = Site::new();
    let mut launcher =
        Running::start(&mut site.run("--cpus 1", &format!("echo $$; {DAEMON} & wait")));
    let [task, orphan] = launcher.lines(2).try_into().unwrap();
    send("KILL", launcher.pid());
    launcher.finish();
    assert!(!is_alive(task));
    eventually("it has closed everything", || has_closed_its_files(&orphan));
    assert_eq!(site.names().len(), 1);
    send("KILL", orphan);
    eventually("the grant ends", || site.files("").is_empty());
}

#[test]
fn a_daemon_keeps_the_grant_and_the_launcher_does_not_wait_for_it() {
    let site = Site::new();
    let daemon = site.run("--cpus 1", &format!("{DAEMON} &")).succeeds();
    eventually("it has closed everything", || {
        has_closed_its_files(daemon.trim())
    });
    assert_eq!(site.names().len(), 1);
    send("KILL", daemon.trim());
    eventually("the grant ends", || site.files("").is_empty());
}

#[test]
fn a_killed_keeper_takes_the_whole_job_with_it() {
    let site = Site::new();
    let mut launcher =
        Running::start(&mut site.run("--cpus 1", &format!("echo $PPID; {DAEMON} & wait")));
    let [keeper, orphan] = launcher.lines(2).try_into().unwrap();
    send("KILL", keeper);
    assert_eq!(launcher.finish().0.code(), None);
    assert!(!is_alive(orphan) && site.files("").is_empty());
}

#[test]
fn a_newcomer_waits_for_an_entry_that_has_just_been_removed() {
    let site = Site::new();
    let mut job = Running::start(&mut site.run(&everything(), STAY));
    job.lines(2);
    let remove = |ending| {
        let files = site.files(ending);
        files.iter().for_each(|file| _ = fs::remove_file(file));
    };
    // When the entry is back, we know that the keeper has started to watch it.
    remove("");
    eventually("it is back", || site.names().len() == 1);
    for ending in ["", ".bell", ".job"].repeat(3) {
        remove(ending);
        let refusal = site.run("--cpus 1", "true").fails(125);
        assert!(refusal.contains("holds CPUs"), "{refusal}");
    }
}

#[test]
fn a_launcher_writes_its_entry_again_unless_it_was_released() {
    let site = Site::new();
    let mut job = Running::start(&mut site.run("--cpus 1", STAY));
    let task = job.lines(2).remove(1);
    let names = site.names();
    for ending in ["", ".bell", ".job"] {
        site.files(ending)
            .iter()
            .for_each(|file| _ = fs::remove_file(file));
        eventually("it is back", || site.names() == names);
    }
    fs::write(&site.files(".job")[0], "").unwrap();
    eventually("it is mended", || site.names() == names);

    site.pinfold(&format!("ledger release {}", names[0]))
        .succeeds();
    std::thread::sleep(std::time::Duration::from_millis(500));
    assert!(site.files(".job").is_empty() && is_alive(task));
}
