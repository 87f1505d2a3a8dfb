//! Signals, failures, and what is left afterwards.

use super::{run, sorted_lines};
use crate::support::{Finish, Running, eventually, is_alive, send, within};

/// Waits in short steps, since a shell runs its traps only between commands.
const IDLE: &str = "while :; do sleep 0.05; done";

/// Once rank 1, which runs `second`, has printed a line, rank 0 fails with status 9. Gives the
/// status of the job, that line, and the later output.
fn fail_rank_0(flags: &[&str], second: &str) -> (Option<i32>, String, String) {
    let first = format!("trap 'exit 9' USR1; echo first $$; {IDLE}");
    let script = format!("if [ $PINFOLD_RANK = 0 ]; then {first}; else {second}; fi");
    let mut job = Running::start(&mut run(2, flags, &script));
    let mut ready = job.lines(2);
    ready.sort_by_key(|line| !line.starts_with("first"));
    send("USR1", ready[0].strip_prefix("first ").unwrap());
    let (status, rest) = job.finish();
    (status.code(), ready.remove(1), rest)
}

#[test]
fn a_failed_task_ends_the_others_and_gives_the_status() {
    let (status, _, rest) = fail_rank_0(
        &[],
        &format!("trap 'echo bye; exit 1' TERM; echo $$; {IDLE}"),
    );
    assert_eq!((status, &*rest), (Some(9), "bye\n"));
}

#[test]
fn a_task_that_ignores_sigterm_is_killed_after_the_grace() {
    let (status, pid, _) =
        fail_rank_0(&["--grace", "0.2"], "trap '' TERM; echo $$; exec sleep 600");
    assert_eq!(status, Some(9));
    assert!(!is_alive(&pid));
}

#[test]
fn a_failure_also_ends_what_wrapper_scripts_started() {
    let handles_term = format!(r#"sh -c "trap 'echo bye; exit' TERM; echo \$\$; {IDLE}"; true"#);
    assert_eq!(fail_rank_0(&[], &handles_term).2, "bye\n");

    let ignores_term = r#"(sh -c "trap '' TERM; echo \$\$; exec sleep 600"; true); true"#;
    let (status, pid, _) = fail_rank_0(&["--grace", "0.2"], ignores_term);
    assert_eq!(status, Some(9));
    assert!(!is_alive(&pid));
}

#[test]
fn a_failure_spares_a_child_that_the_launcher_inherited() {
    let output = within(
        "sleep 600 >/dev/null 2>&1 & echo $!",
        &run(1, &[], "exit 1"),
    )
    .outcome();
    assert_eq!(output.status, Some(1));
    assert!(is_alive(output.stdout.trim()));
    send("KILL", output.stdout.trim());
}

#[test]
fn a_task_that_succeeds_early_ends_nothing() {
    assert_eq!(
        run(2, &[], "[ $PINFOLD_RANK = 0 ] || { sleep 0.3; echo late; }").succeeds(),
        "late\n"
    );
}

#[test]
fn orphans_that_end_leave_no_zombies() {
    let mut job = Running::start(&mut run(1, &[], "(sleep 0.1 & echo $!); exec sleep 600"));
    let orphan = format!("/proc/{}", job.lines(1)[0]);
    eventually("the orphan is reaped", || {
        !std::fs::exists(&orphan).unwrap()
    });
}

#[test]
fn signals_are_passed_on_to_every_task() {
    for signal in ["TERM", "USR1", "USR2", "ALRM"] {
        let script = format!("trap 'echo $PINFOLD_RANK; exit' {signal}; echo; {IDLE}");
        let mut job = Running::start(&mut run(2, &[], &script));
        job.lines(2);
        send(signal, job.pid());
        let (status, output) = job.finish();
        assert_eq!(
            (status.code(), sorted_lines(&output)),
            (Some(0), vec!["0", "1"]),
            "{signal}"
        );
    }
}

#[test]
fn a_task_that_is_cleaning_up_gets_no_second_sigterm() {
    let slow =
        format!(r#"trap 'trap "echo again" TERM; sleep 0.5; echo saved; exit' TERM; echo; {IDLE}"#);
    let script = format!("if [ $PINFOLD_RANK = 0 ]; then echo; exec sleep 600; else {slow}; fi");
    let mut job = Running::start(&mut run(2, &["--grace", "60"], &script));
    job.lines(2);
    send("TERM", job.pid());
    let (status, output) = job.finish();
    assert_eq!((status.code(), &*output), (Some(143), "saved\n"));
}

#[test]
fn an_ignored_signal_stays_ignored_as_under_nohup() {
    let job = run(1, &[], "kill -HUP $$ $PPID; echo alive");
    assert_eq!(within("trap '' HUP", &job).succeeds(), "alive\n");
}

#[test]
fn tasks_die_with_a_killed_launcher() {
    let mut job = Running::start(&mut run(3, &[], "trap '' TERM; echo $$; exec sleep 600"));
    let tasks = job.lines(3);
    send("KILL", job.pid());
    eventually("the tasks die", || !tasks.iter().any(is_alive));
}
