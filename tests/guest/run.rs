//! `pinfold run` on 2 packages and 4 nodes, as each task's own /proc files show it.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};

use pinfold::Plan;

use crate::support::{Finish, pinfold, send, within};

/// Prints the task's CPUs and its memory policy.
const SHOW: &str = r#"exec awk '
    /^Cpus_allowed_list/ { printf "%s", $2 }
    / stack / { sub(/^[^ ]* /, ""); sub(/ stack.*/, ""); print " " $0 }
' /proc/self/status /proc/self/numa_maps"#;

fn run(flags: &str, script: &str) -> Command {
    let mut command = pinfold(["run", "--label"]);
    command
        .args(flags.split(' '))
        .args(["--", "sh", "-c", script]);
    command
}

/// What each task printed, by rank.
pub(crate) fn by_rank(output: &str) -> Vec<String> {
    let labelled = output.lines().map(|line| line.split_once(": ").unwrap());
    let mut lines: Vec<_> = labelled
        .map(|(rank, text)| (rank.parse::<u32>().unwrap(), text.to_owned()))
        .collect();
    lines.sort_by_key(|(rank, _)| *rank);
    lines.into_iter().map(|(_, text)| text).collect()
}

#[test]
fn tasks_have_the_planned_cpus_and_policies() {
    let cases: [(&str, &[&str]); 8] = [
        ("-n 2", &["0-7 default", "8-15 default"]),
        (
            "-n 4 --mem-policy bind",
            &["0-3 bind:0", "4-7 bind:1", "8-11 bind:2", "12-15 bind:3"],
        ),
        (
            "-n 2 --mem-policy interleave",
            &["0-7 interleave:0-1", "8-15 interleave:2-3"],
        ),
        (
            "-n 2 --mem-policy prefer",
            &["0-7 prefer (many):0-1", "8-15 prefer (many):2-3"],
        ),
        (
            "-n 2 -c 1 --distribute spread --mem-policy prefer",
            &["0-1 prefer:0", "8-9 prefer:2"],
        ),
        (
            "-n 1 --within package:1 --smt 1 --mem-policy bind:0,3",
            &["8,10,12,14 bind:0,3"],
        ),
        (
            "-n 1 --reserve 0-5 --mem-policy interleave:0-3",
            &["6-15 interleave:0-3"],
        ),
        ("-n 2 --bind none", &["0-15 default", "0-15 default"]),
    ];
    for (flags, expected) in cases {
        let seen = by_rank(&run(flags, SHOW).succeeds());
        assert_eq!(seen, expected, "{flags}");

        let json = pinfold(["plan", "--format", "json"])
            .args(flags.split(' '))
            .succeeds();
        for (task, seen) in Plan::from_json(&json).unwrap().tasks.iter().zip(seen) {
            let cpus = task
                .cpus
                .as_ref()
                .map_or("0-15".into(), ToString::to_string);
            let nodes = task
                .memory
                .policy
                .takes_nodes()
                .then(|| format!(":{}", task.memory.nodes));
            assert!(seen.starts_with(&format!("{cpus} ")), "{flags}: {seen}");
            assert!(
                seen.ends_with(nodes.as_deref().unwrap_or("default")),
                "{flags}: {seen}"
            );
        }
    }
}

#[test]
fn pages_land_on_the_planned_nodes() {
    let heap_nodes = "grep ' heap ' /proc/$$/numa_maps | grep -o 'N[0-9]*' | sort -u | xargs";
    let nodes = |flags| by_rank(&run(flags, heap_nodes).succeeds());
    assert_eq!(nodes("-n 4"), ["N0", "N1", "N2", "N3"]);
    assert_eq!(nodes("-n 2 -c 1 --mem-policy bind:3"), ["N3", "N3"]);
}

#[test]
fn a_job_stays_within_the_inherited_affinity() {
    let confined = |flags| within("taskset -pc 4-7,12-15 $$ >/dev/null", &run(flags, SHOW));
    assert_eq!(
        by_rank(&confined("-n 2").succeeds()),
        ["4-7 default", "12-15 default"]
    );
    assert_eq!(
        by_rank(&confined("-n 1 --within 0-1").succeeds()),
        ["0-1 default"]
    );
    confined("-n 5 -c 1").fails(125);
}

/// A launcher in the foreground of a terminal of its own.
struct Terminal {
    launcher: Child,
    screen: BufReader<File>,
}

impl Terminal {
    fn start(script: &str) -> Self {
        let pty = nix::pty::openpty(None, None).unwrap();
        let mut command = Command::new("setsid");
        command.args([
            "--ctty",
            env!("CARGO_BIN_EXE_pinfold"),
            "run",
            "-n2",
            "sh",
            "-c",
            script,
        ]);
        command
            .stdin(pty.slave.try_clone().unwrap())
            .stdout(pty.slave);
        Self {
            launcher: command.spawn().unwrap(),
            screen: BufReader::new(pty.master.into()),
        }
    }

    /// The words of the next lines that start with `>`, sorted. Other text is the terminal's echo.
    fn reports(&mut self, count: usize) -> Vec<String> {
        let lines = (&mut self.screen).lines().map(Result::unwrap);
        let mut reports: Vec<_> = lines
            .filter_map(|line| Some(line.split_once('>')?.1.to_owned()))
            .take(count)
            .collect();
        reports.sort();
        reports
    }

    fn type_in(&mut self, keys: &str) {
        self.screen.get_mut().write_all(keys.as_bytes()).unwrap();
    }
}

#[test]
fn ctrl_c_arrives_once_also_at_a_task_that_has_left_the_foreground() {
    // Perl, unlike a shell, can tell who sent a signal.
    let task = r#"use POSIX; $| = 1; setpgrp if $ENV{PINFOLD_RANK};
        sigaction SIGINT, POSIX::SigAction->new(sub { $from .= $_[1]{pid} ? ' launcher' : ' terminal' }, POSIX::SigSet->new, SA_SIGINFO);
        print ">ready\n"; sleep 1 until $from; sleep 1; sleep 1; print ">$ENV{PINFOLD_RANK}$from\n""#;
    let script = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&script, task).unwrap();
    let mut terminal = Terminal::start(&format!("exec perl {}", script.path().display()));
    terminal.reports(2);
    // While the launcher is stopped it cannot forward a signal, so the terminal's signal cannot
    // merge with a forwarded one.
    send("STOP", terminal.launcher.id());
    terminal.type_in("\x03");
    std::thread::sleep(std::time::Duration::from_millis(500));
    send("CONT", terminal.launcher.id());
    assert_eq!(terminal.reports(2), ["0 terminal", "1 launcher"]);
    assert!(terminal.launcher.wait().unwrap().success());
}

#[test]
fn rank_0_reads_the_terminal_and_ctrl_c_kills_the_launcher_as_a_shell_expects() {
    let mut terminal = Terminal::start(r#"read line; echo ">$PINFOLD_RANK:$line"; exec sleep 600"#);
    terminal.type_in("hello\n");
    assert_eq!(terminal.reports(2), ["0:hello", "1:"]);
    terminal.type_in("\x03");
    assert_eq!(terminal.launcher.wait().unwrap().signal(), Some(2));
}
