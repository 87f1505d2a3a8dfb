//! `--label`.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;

use super::{run, sorted_lines};
use crate::support::{Finish, eventually, send, within};

#[test]
fn each_stream_keeps_its_destination() {
    let outcome = run(1, &["--label"], "echo out; echo; echo err >&2").outcome();
    assert_eq!(
        (&*outcome.stdout, &*outcome.stderr),
        ("0: out\n0: \n", "0: err\n")
    );
}

#[test]
fn lines_written_in_pieces_stay_whole_and_the_last_is_ended() {
    let output = run(2, &["--label"], "printf a; sleep 0.2; printf 'b\\nc'").succeeds();
    assert_eq!(sorted_lines(&output), ["0: ab", "0: c", "1: ab", "1: c"]);
}

#[test]
fn bytes_pass_whatever_their_encoding() {
    let output = run(1, &["--label"], r"printf '\377\000\r\n'")
        .output()
        .unwrap();
    assert_eq!(output.stdout, b"0: \xff\0\r\n");
}

#[test]
fn a_line_too_long_to_hold_is_split_only_to_let_another_through() {
    let script = "head -c 5000000 /dev/zero | tr '\\0' $PINFOLD_RANK";
    let alone = run(1, &["--label"], script).succeeds();
    assert!(alone == format!("0: {}\n", "0".repeat(5_000_000)));

    let mut totals = [0; 3];
    for line in run(3, &["--label"], script).succeeds().lines() {
        let (rank, text) = line.split_once(": ").unwrap();
        assert!(
            text == rank.repeat(text.len()),
            "a line of rank {rank} has another's bytes"
        );
        totals[rank.parse::<usize>().unwrap()] += text.len();
    }
    assert_eq!(totals, [5_000_000; 3]);
}

#[test]
fn the_last_output_of_a_failed_task_arrives() {
    let outcome = run(1, &["--label"], "printf why >&2; exit 3").outcome();
    assert_eq!(outcome.status, Some(3));
    assert!(outcome.stderr.contains("0: why\n"), "{outcome:?}");
}

#[test]
fn a_background_process_can_write_after_the_launcher_has_exited() {
    let script = "exec 3<&0; (read -r word <&3; echo $word; printf $word >&2) &";
    let mut command = run(1, &["--label"], script);
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut launcher = piped.stderr(Stdio::piped()).spawn().unwrap();
    let mut input = launcher.stdin.take().unwrap();
    assert!(launcher.wait().unwrap().success());
    writeln!(input, "late").unwrap();
    let output = launcher.wait_with_output().unwrap();
    assert_eq!([output.stdout, output.stderr], [b"0: late\n"; 2]);
}

#[test]
fn a_prompt_and_a_progress_bar_are_seen_before_their_line_ends() {
    for (tasks, start) in [(1, "name? "), (2, "name? "), (1, "\r1%\r2%")] {
        let script = format!("[ $PINFOLD_RANK = 1 ] || {{ printf %s '{start}'; head -1; }}");
        let mut command = run(tasks, &["--label"], &script);
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut launcher = piped.spawn().unwrap();
        let (mut seen, output) = (vec![0; 3 + start.len()], launcher.stdout.as_mut().unwrap());
        output.read_exact(&mut seen).unwrap();
        assert_eq!(seen, format!("0: {start}").as_bytes());
        writeln!(launcher.stdin.as_ref().unwrap(), "rest").unwrap();
        assert_eq!(launcher.wait_with_output().unwrap().stdout, b"rest\n");
    }
}

#[test]
fn a_slow_reader_loses_nothing() {
    let script = "seq 20000; sleep 3 &";
    let launcher = run(1, &["--label"], script)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    // Longer than the launcher lingers for the background process.
    std::thread::sleep(std::time::Duration::from_millis(1500));
    let output = String::from_utf8(launcher.wait_with_output().unwrap().stdout).unwrap();
    assert!(output.lines().eq((1..=20_000).map(|n| format!("0: {n}"))));
}

#[test]
fn a_closed_pipe_ends_the_job_quietly() {
    let mut command = run(1, &["--label"], "exec yes");
    let mut launcher = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let first = BufReader::new(launcher.stdout.take().unwrap())
        .lines()
        .next();
    assert_eq!(first.unwrap().unwrap(), "0: y");
    let output = launcher.wait_with_output().unwrap();
    assert_eq!(
        (output.status.code(), &*output.stderr),
        (Some(141), &b""[..])
    );
}

#[test]
fn a_reader_that_never_reads_does_not_hold_off_a_signal() {
    let directory = tempfile::tempdir().unwrap();
    let marker = directory.path().join("started");
    let mut command = run(
        1,
        &["--label", "--grace", "0"],
        r#"seq 15000; touch "$MARKER"; exec yes"#,
    );
    let mut launcher = command
        .env("MARKER", &marker)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    eventually("the task starts", || marker.exists());
    send("TERM", launcher.id());
    let _unread = launcher.stdout.take();
    assert_eq!(launcher.wait().unwrap().code(), Some(143));
}

#[test]
fn output_that_cannot_be_written_is_a_failure() {
    let full = File::options().write(true).open("/dev/full").unwrap();
    let complaint = run(1, &["--label"], "echo lost").stdout(full).fails(125);
    assert!(
        complaint.contains("cannot pass on the tasks' output: No space"),
        "{complaint}"
    );
}

#[test]
fn more_tasks_than_the_soft_limit_has_descriptors_for() {
    let job = run(300, &["--label"], "echo $PINFOLD_RANK");
    let output = within("ulimit -Sn 256", &job).succeeds();
    let expected: String = (0..300).map(|rank| format!("{rank}: {rank}\n")).collect();
    assert_eq!(sorted_lines(&output), sorted_lines(&expected));

    let complaint = within("ulimit -n 256", &job).fails(125);
    assert!(
        complaint.contains("needs 664 open files for 300 tasks"),
        "{complaint}"
    );
}
