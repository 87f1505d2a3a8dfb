//! `pinfold run` on this machine, whatever its size. What needs a terminal, several nodes or
//! cgroups is in the guest tests.

mod label;
mod lifetime;
mod simulated;

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use pinfold::{CpuSet, Devices};

use crate::support::{Finish, pinfold};

/// `tasks` shells that run `script`, with `flags` for the launcher.
fn run(tasks: u32, flags: &[&str], script: &str) -> Command {
    let mut command = pinfold(["run", "--oversubscribe", "-n", &tasks.to_string()]);
    command.args(flags).args(["--", "sh", "-c", script]);
    command
}

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

#[test]
fn each_task_knows_its_rank_and_has_the_planned_cpus() {
    let machine = pinfold::native_backend().topology(Devices::Skip).unwrap();
    let mut job = pinfold::JobSpec::tasks(3);
    job.oversubscribe = true;
    let plan = pinfold::plan(&machine, &job).unwrap();

    let script = "echo $PINFOLD_RANK/$PINFOLD_TASKS $PINFOLD_TASK_CPUS $(grep Cpus_allowed_list /proc/self/status)";
    let line = |task: &pinfold::Task| {
        let cpus: &CpuSet = task.cpus.as_ref().unwrap();
        format!("{}/3 {cpus} Cpus_allowed_list: {cpus}", task.rank)
    };
    let expected: Vec<_> = plan.tasks.iter().map(line).collect();
    assert_eq!(sorted_lines(&run(3, &[], script).succeeds()), expected);
}

#[test]
fn only_rank_0_reads_standard_input() {
    let mut command = run(3, &["--label"], "cat; echo end");
    let mut launcher = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    launcher.stdin.take().unwrap().write_all(b"a\nb\n").unwrap();
    let output = String::from_utf8(launcher.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(
        sorted_lines(&output),
        ["0: a", "0: b", "0: end", "1: end", "2: end"]
    );
}

#[test]
fn flags_after_the_program_are_its_own() {
    let echo = [
        "run",
        "-n1",
        "sh",
        "-c",
        r#"printf '%s|' "$@""#,
        "sh",
        "-n",
        "2",
        "--label",
        "--help",
        "a  b",
    ];
    assert_eq!(pinfold(echo).succeeds(), "-n|2|--label|--help|a  b|");
}

#[test]
fn a_task_gives_its_status_or_128_plus_its_signal() {
    let complaint = run(2, &[], "exit $((PINFOLD_RANK * 7))").fails(7);
    assert!(
        complaint.ends_with("pinfold: rank 1 ended with exit status 7\n"),
        "{complaint}"
    );
    run(1, &[], "kill -KILL $$").fails(137);
}

#[test]
fn the_launchers_own_failures_are_125_to_127() {
    let directory = tempfile::tempdir().unwrap();
    let data = directory.path().join("data");
    fs::write(&data, "").unwrap();
    let missing = pinfold(["run", "-n1", "--", "./no-such-program"]).fails(127);
    assert!(
        missing.contains("cannot run ./no-such-program: no such file"),
        "{missing}"
    );
    pinfold(["run", "-n1", "--"]).arg(data).fails(126);

    let marker = directory.path().join("started");
    for flags in [
        &["--frobnicate"][..],
        &["--grace", "soon"],
        &["-n1", "--cpus", "65000"],
        &["-t", "core:2 pu:1"],
    ] {
        pinfold(["run"])
            .args(flags)
            .args(["--", "touch"])
            .arg(&marker)
            .fails(125);
        assert!(!marker.exists(), "{flags:?}");
    }
    pinfold(["run", "-n1"]).fails(125);
}

#[test]
fn tasks_inherit_no_descriptor_and_no_signal_setting_of_the_launchers() {
    let script = "ls /proc/self/fd; exec grep -E '^Sig(Blk|Ign)' /proc/self/status";
    let direct = Command::new("sh").args(["-c", script]).succeeds();
    let labelled = run(2, &["--label"], script).succeeds();
    let last: Vec<_> = labelled
        .lines()
        .filter_map(|line| line.strip_prefix("1: "))
        .collect();
    // The C library's own signals, from 32 up, depend on how a process was started.
    let ordinary = |line: &str| {
        line.split_once('\t').map_or(line.into(), |(name, mask)| {
            format!(
                "{name} {:x}",
                u128::from_str_radix(mask, 16).unwrap() & 0x7fff_ffff
            )
        })
    };
    assert!(
        last.into_iter()
            .map(ordinary)
            .eq(direct.lines().map(ordinary)),
        "{labelled}{direct}"
    );
}
