//! A grant lasts as long as the job's processes.

use super::*;
use crate::support::{is_alive, send};

#[test]
fn the_grant_of_a_pid_namespace_ends_with_it() {
    let _tidy = Tidy;
    let unshared = format!(
        "exec unshare --pid --fork --mount-proc --kill-child $P run -c 4 -- sh -c '{SHOW}; exec sleep 600'"
    );
    let (job, cpus) = start(&mut shell(ROOT, &unshared));
    assert_eq!(
        set(run(ANN, "-c 4", SHOW).succeeds().trim()),
        &set("0-15") - &set(&cpus)
    );
    drop(job);
    eventually("its CPUs are free", || shown(ANN, "jobs").is_empty());
}

#[test]
fn a_grant_for_a_process_ends_with_it_in_any_pid_namespace() {
    let _tidy = Tidy;
    // The process that holds the grant exits when its input closes, and the namespace outlives it.
    let script = "sh -c '$P ledger admit -c 1 --pid $$ --format table; read line'; exec sleep 600";
    for proc in ["--mount-proc", ""] {
        let (input, alive) = std::io::pipe().unwrap();
        let mut command = shell(
            ROOT,
            &format!("exec unshare --pid --fork {proc} --kill-child sh -c \"$INNER\""),
        );
        let (_namespace, _) = start(command.env("INNER", script).stdin(input));
        std::thread::sleep(std::time::Duration::from_millis(500));
        assert_eq!(shown(ANN, "jobs").len(), 1);
        drop(alive);
        eventually("the grant ends", || shown(ANN, "jobs").is_empty());
    }

    let (holder, _) = start(&mut shell(
        ANN,
        "$P ledger admit -c 1 --pid $$ --format table; exec sleep 600",
    ));
    let from_inside = || shell(ROOT, "unshare --pid --fork --mount-proc $P ledger show").succeeds();
    assert!(from_inside().contains("holds CPUs"));
    drop(holder);
    eventually("it ends for a container too", || {
        !from_inside().contains("holds CPUs")
    });
}

#[test]
fn a_task_that_has_changed_its_user_ends_with_the_launcher_or_keeps_the_grant() {
    let _tidy = Tidy;
    let demoted = format!("exec setpriv --reuid={BOB} sh -c '{STAY}'");
    let (launcher, task) = start(&mut run(ROOT, "-c 1", &demoted));
    drop(launcher);
    eventually("root's task dies", || !is_alive(&task));
    eventually("its grant ends", || shown(BOB, "jobs").is_empty());

    // As under sudo, the launcher may not signal the task, and the task has none of its
    // descriptors.
    shell(ROOT, "install -m 4755 /usr/bin/setpriv /run/become").succeeds();
    let promoted = format!(
        "exec /run/become --reuid={BOB} --regid={BOB} --clear-groups perl -MPOSIX -e '$| = 1; POSIX::close($_) for 3..63; print \"$$\\n\"; sleep 600'"
    );
    let (launcher, task) = start(&mut run(ANN, "-c 1", &promoted));
    fs::remove_file("/run/become").unwrap();
    drop(launcher);
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert!(is_alive(&task));
    assert_eq!(shown(BOB, "jobs").len(), 1);
    send("KILL", task);
}

#[test]
fn a_task_that_survives_a_signal_to_its_group_keeps_the_grant() {
    let _tidy = Tidy;
    let daemon = "setsid perl -MPOSIX -e '$| = 1; POSIX::close($_) for 3..63; print \"$$\\n\"; sleep 600' & wait";
    let (launcher, daemon) = start(run(ANN, "-c 1", daemon).process_group(0));
    send("KILL", format!("-{}", launcher.pid()));
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert_eq!(shown(BOB, "jobs").len(), 1);
    send("KILL", daemon);
}
