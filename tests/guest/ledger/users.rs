//! Different users' jobs get different CPUs, and no user can disturb another's job through the
//! ledger.

use std::collections::BTreeSet;

use super::*;
use crate::support::send;

#[test]
fn users_stay_apart_whatever_becomes_of_tmp() {
    let _tidy = Tidy;
    let (_ann, first) = start(&mut run(ANN, "-c 2", STAY));
    let private = |mount: &str| {
        let job = format!(
            "exec setpriv --reuid={BOB} --regid={BOB} --clear-groups $P run -c 2 -- sh -c '{STAY}'"
        );
        let mut command = shell(ROOT, "umask 077; exec unshare --mount sh -c \"$INNER\"");
        start(command.env(
            "INNER",
            format!("mount -t tmpfs {mount} none /tmp && {job}"),
        ))
    };
    let ((_bob, second), (_other, third)) = (private(""), private("-o ro"));
    let held = [first, second, third].map(|task| cpus_of(&task));
    let all: CpuSet = held.iter().collect();
    assert_eq!((held.each_ref().map(CpuSet::len), all.len()), ([4; 3], 12));

    shell(ROOT, "rm -f /dev/shm/pinfold*").succeeds();
    eventually("the entries are back", || shown(BOB, "jobs").len() == 3);
    assert_eq!(
        set(run(BOB, "-n 1", SHOW).succeeds().trim()),
        &set("0-15") - &all
    );
    let refusal = run(BOB, "-c 3", SHOW).fails(125);
    assert!(
        refusal.contains(&format!("(sh, user {ANN}) holds CPUs {}", held[0])),
        "{refusal}"
    );
}

#[test]
fn only_its_user_and_root_can_release_or_change_a_grant() {
    let _tidy = Tidy;
    pinfold(ANN, "ledger admit --name build --cpu-list 0-3").succeeds();
    let refusal = pinfold(BOB, "ledger release build").fails(1);
    assert!(refusal.contains("only that user or root"), "{refusal}");
    for change in ["rm -f $f", "true >$f", "mv $f $f.old", "chmod 444 $f"] {
        let outcome = shell(BOB, &format!("f=$(ls /dev/shm/pinfold.*.job); {change}")).outcome();
        assert_ne!(outcome.status, Some(0), "{change}");
    }
    // Naming another user's job in `PINFOLD_JOB` does not give access to its CPUs either.
    let inside = run(BOB, "-c 6", SHOW)
        .env("PINFOLD_JOB", "build")
        .succeeds();
    assert_eq!(inside, "4-15\n");

    pinfold(BOB, "ledger admit --name build -c 1").succeeds();
    assert!(
        pinfold(ROOT, "ledger release build")
            .fails(2)
            .contains("each have a job")
    );
    pinfold(ROOT, &format!("ledger release build --user {BOB}")).succeeds();
    assert_eq!(shown(BOB, "jobs")[0]["user"], ANN);
    pinfold(ANN, "ledger release build").succeeds();
}

#[test]
fn a_users_damaged_entries_are_named_and_stop_nobody() {
    let _tidy = Tidy;
    let plant = "cd /dev/shm; n=pinfold.0000000000000000000000000000000
        echo '{' >${n}1.job; ln -s /etc/hostname ${n}2.job; mkfifo ${n}3.job
        truncate -s 1T ${n}4.job; touch ${n}5.job; chmod 0 ${n}5.job";
    shell(BOB, plant).succeeds();
    for user in [ANN, ROOT] {
        let outcome = run(user, "-c 8", SHOW).outcome();
        assert_eq!(outcome.stdout, "0-15\n");
        let named = outcome
            .stderr
            .matches(&format!("of user {BOB} is damaged"))
            .count();
        assert_eq!(named, 5, "{outcome:?}");
    }
    shell(BOB, "rm -f /dev/shm/pinfold.*").succeeds();
}

#[test]
fn a_job_whose_files_were_removed_comes_back_though_another_user_took_their_names() {
    let _tidy = Tidy;
    let (_ann, task) = start(&mut run(ANN, "-c 2", STAY));
    let keeper = shell(ROOT, &format!("cut -d' ' -f4 /proc/{task}/stat")).succeeds();
    send("STOP", keeper.trim());
    let take = format!(
        "for file in /dev/shm/pinfold.*; do rm $file; install -o {BOB} /dev/null $file; done"
    );
    shell(ROOT, &take).succeeds();
    send("CONT", keeper.trim());
    eventually("it is back", || shown(BOB, "jobs").len() == 1);
    shell(BOB, "find /dev/shm -user $(id -u) -delete").succeeds();
}

#[test]
fn a_shared_job_keeps_off_the_others_where_it_cannot_write() {
    let _tidy = Tidy;
    let (_ann, _) = start(&mut run(ANN, "--cpu-list 0-7", STAY));
    let read_only = |flags: &str| {
        let inner =
            format!("mount -o remount,bind,ro /dev/shm && $P run {flags} -- sh -c '{SHOW}'");
        shell(ROOT, "unshare --mount sh -c \"$INNER\"")
            .env("INNER", inner)
            .outcome()
    };
    assert_eq!(read_only("-n 1").stdout, "8-15\n");
    assert_eq!(read_only("-c 1").status, Some(125));
}

/// Each task creates a lock for each of its cores, which fails if another task has that core.
#[test]
fn users_who_race_and_are_stopped_and_killed_get_no_cpu_twice() {
    let _tidy = Tidy;
    let setup = "mkdir -m 777 /run/race; cd /run/race; touch twice done $(seq 0 15); chmod 666 *";
    shell(ROOT, setup).succeeds();
    let witness = "cpu=${PINFOLD_TASK_CPUS%%-*}; exec 9</run/race/$cpu
        flock -n 9 || echo $cpu >>/run/race/twice; sleep 1; echo $(id -u) >>/run/race/done";
    let racer = |number: usize| {
        let flags = ["-q -c 1 --wait", "-q -c 1", "-q -c 1 --wait"][number % 3];
        let mut command = run([ANN, BOB, ROOT, ANN][number % 4], flags, witness);
        Running::start(command.stderr(std::process::Stdio::null()))
    };
    let mut random = fastrand::Rng::with_seed(1);
    let mut racers: Vec<_> = (0..14).map(racer).collect();
    let done = || fs::read_to_string("/run/race/done").unwrap();
    for round in 0.. {
        if round >= 60 && done().lines().count() >= 30 {
            break;
        }
        assert!(round < 2000, "the jobs make no progress");
        racers[random.usize(..14)] = racer(round);
        if round % 4 == 0 {
            send("STOP", racers[random.usize(..14)].pid());
        }
        std::thread::sleep(std::time::Duration::from_millis(random.u64(..300)));
    }
    drop(racers);
    assert_eq!(run(BOB, "-q --wait -c 8", SHOW).succeeds(), "0-15\n");
    assert_eq!(fs::read_to_string("/run/race/twice").unwrap(), "");
    assert_eq!(BTreeSet::from_iter(done().lines()).len(), 3);
}
