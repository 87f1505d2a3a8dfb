//! Shared jobs move off the CPUs that other jobs are granted, as their own /proc files show.

use super::*;

/// Starts a shared job whose tasks print their rank and process ids, and gives those by rank.
fn shared(user: u32, tasks: usize, flags: &str, script: &str) -> (Running, Vec<Vec<String>>) {
    let mut job = Running::start(&mut run(user, &format!("-n {tasks} {flags}"), script));
    let mut lines = job.lines(tasks);
    lines.sort();
    let processes = |line: &String| line.split(' ').skip(1).map(String::from).collect();
    (job, lines.iter().map(processes).collect())
}

const ALONE: &str = "echo $PINFOLD_RANK $$; exec sleep 600";

#[track_caller]
fn assert_placed(tasks: &[Vec<String>], expected: &[&str]) {
    for (processes, expected) in tasks.iter().zip(expected) {
        for process in processes {
            eventually(&format!("{process} is on {expected}"), || {
                cpus_of(process) == set(expected)
            });
        }
    }
}

#[test]
fn every_thread_and_descendant_leaves_granted_cpus_and_returns() {
    let _tidy = Tidy;
    // A child, an orphan and a process of several threads. All end when the task does.
    let family = "tail --pid $$ -f /dev/null & child=$!
        orphan=$(setsid tail --pid $$ -f /dev/null >/dev/null & echo $!)
        echo $PINFOLD_RANK $$ $child $orphan
        exec perl -Mthreads -e 'threads->create(sub { sleep 600 }) for 1..3; sleep 600'";
    let (_job, tasks) = shared(ANN, 2, "", family);
    assert_placed(&tasks, &["0-7", "8-15"]);
    let (holder, _) = start(&mut run(BOB, "--cpu-list 0-7", STAY));
    assert_placed(&tasks, &["8-11", "12-15"]);

    assert!(
        run(BOB, "-c 3", SHOW)
            .fails(125)
            .contains(&format!("user {ANN}) shares CPUs 8-15"))
    );
    pinfold(BOB, "ledger admit --name rest").succeeds();
    assert_placed(&tasks, &["12-13", "14-15"]);
    pinfold(BOB, "ledger release rest").succeeds();
    drop(holder);
    assert_placed(&tasks, &["0-7", "8-15"]);
}

#[test]
fn a_thread_keeps_its_own_pin_while_that_is_in_the_share() {
    let _tidy = Tidy;
    let pinned =
        "for cpu in 2 9; do taskset -c $cpu tail --pid $$ -f /dev/null & pids=\"$pids $!\"; done
        sleep 1; echo 0$pids; exec sleep 600";
    let (_job, tasks) = shared(ANN, 1, "", pinned);
    let (_holder, _) = start(&mut run(BOB, "--cpu-list 0-3", STAY));
    assert_placed(
        &[tasks[0][..1].into(), tasks[0][1..].into()],
        &["4-15", "9"],
    );
}

#[test]
fn a_confined_job_takes_its_cpusets_along() {
    let _tidy = Tidy;
    let (_job, tasks) = shared(ROOT, 2, "--cgroup --memory-limit 64M", ALONE);
    let cpuset = |task: &str| {
        shell(
            ROOT,
            &format!("cat /sys/fs/cgroup$(cat /proc/{task}/cpuset)/cpuset.cpus"),
        )
        .succeeds()
    };
    let (holder, _) = start(&mut run(ROOT, "--cpu-list 0-7", STAY));
    assert_placed(&tasks, &["8-11", "12-15"]);
    assert_eq!(cpuset(&tasks[0][0]), "8-11\n");
    drop(holder);
    assert_placed(&tasks, &["0-7", "8-15"]);
}

#[test]
fn bound_memory_pinned_threads_and_roots_jobs_are_not_moved() {
    let _tidy = Tidy;
    for (user, flags, openmp) in [
        (ANN, "--mem-policy bind", "false"),
        (ANN, "", "true"),
        (ROOT, "", "false"),
    ] {
        let mut command = run(user, &format!("--within 0-7 {flags}"), STAY);
        let (job, task) = start(command.env("OMP_PROC_BIND", openmp));
        run(BOB, "-c 5", SHOW).fails(125);
        assert_eq!(run(BOB, "-c 4", SHOW).succeeds(), "8-15\n");
        assert_eq!(cpus_of(&task), set("0-7"));
        drop(job);
        eventually("it has gone", || shown(BOB, "shared").is_empty());
    }
}

#[test]
fn a_forged_entry_does_not_move_a_job_of_roots() {
    let _tidy = Tidy;
    let (_job, tasks) = shared(ROOT, 1, "--within 0-7", ALONE);
    let forge = "$P ledger admit --name forged --cpu-list 8-9
        for file in $(find /dev/shm -name 'pinfold.*.job' -user $(id -u)); do sed -i 's/8-9/0-3/g' $file; done";
    shell(BOB, forge).succeeds();
    assert_eq!(shown(ROOT, "jobs")[0]["cpus"], "0-3");
    let (_holder, _) = start(&mut run(ROOT, "--cpu-list 6-7", STAY));
    assert_placed(&tasks, &["0-5"]);
    pinfold(ROOT, "ledger release forged").succeeds();
}

#[test]
fn a_job_that_is_started_inside_a_shared_one_keeps_what_it_holds() {
    let _tidy = Tidy;
    let nested = "exec $P run --cpu-list 0-3 -- sh -c 'echo 0 $$; exec sleep 600'";
    let (_job, inner) = shared(ANN, 1, "", nested);
    let (_holder, _) = start(&mut run(BOB, "--cpu-list 4-7", STAY));
    eventually("the outer job has moved", || {
        shown(BOB, "shared")[0]["cpus"] == "8-15"
    });
    assert_eq!(cpus_of(&inner[0][0]), set("0-3"));
}

#[test]
fn an_unbound_job_stays_on_what_it_holds_or_on_the_pool() {
    let _tidy = Tidy;
    let (_job, tasks) = shared(ANN, 2, "--bind none", ALONE);
    let (_holder, task) = start(&mut run(
        BOB,
        "-n 2 -c 1 --bind none --within 0-3,8-15",
        STAY,
    ));
    let held = set(shown(BOB, "jobs")[0]["cpus"].as_str().unwrap());
    assert_eq!((cpus_of(&task), held.len()), (held.clone(), 4));
    let pool = (&set("0-15") - &held).to_string();
    assert_placed(&tasks, &[&pool, &pool]);
}

#[test]
fn a_job_that_is_out_of_its_launchers_reach_keeps_its_cpus() {
    let _tidy = Tidy;
    shell(ROOT, "install -m 4755 /usr/bin/setpriv /run/become").succeeds();
    let promoted = format!("exec /run/become --reuid={BOB} sh -c '{STAY}'");
    let (_job, task) = start(&mut run(ANN, "--within 0-7", &promoted));
    fs::remove_file("/run/become").unwrap();
    let refusal = run(BOB, "--cpu-list 0-1", SHOW).outcome().stderr;
    crate::support::send("KILL", task);
    assert!(
        refusal.contains("shares CPUs 0-7 and cannot be moved"),
        "{refusal}"
    );
}
