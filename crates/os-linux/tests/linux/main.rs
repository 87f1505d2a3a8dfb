//! The Linux backend on whatever machine runs the tests, without root and without cgroups.

#![cfg(target_os = "linux")]

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, fs, thread};

use pinfold_backend::kernel::{Call, Errno, Threads};
use pinfold_backend::{BackendError, Exit, Outcome, Pid, Place, Placement, Signal};
use pinfold_contract::{self as contract, Reach, Verdict};
use pinfold_os_linux::Linux;
use pinfold_topo_model::CpuSet;

const ROLE: &str = "PINFOLD_TEST_ROLE";

fn last_cpu() -> CpuSet {
    let linux = Linux::new();
    linux
        .affinity(linux.current_thread())
        .unwrap()
        .last()
        .unwrap()
        .into()
}

fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command
        .args(["-c", script])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    command
}

/// Runs the current test in another process, with [`ROLE`] set. Returns that process and the text
/// that it prints after `ready`.
fn rerun() -> (std::process::Child, String) {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]);
    let mut other = command
        .env(ROLE, "other")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(other.stdout.as_mut().unwrap())
        .lines()
        .map(Result::unwrap);
    let line = lines
        .find_map(|line| Some(line.split_once("ready ")?.1.to_owned()))
        .unwrap();
    (other, line)
}

#[test]
fn this_machine_keeps_the_contract() {
    let verdicts = contract::run(Arc::new(Linux::new()), Reach::OwnProcesses);
    let failed: Vec<_> = verdicts
        .iter()
        .filter(|(_, verdict)| {
            matches!(
                verdict,
                Verdict::Failed(_) | Verdict::Needs("lasting children")
            )
        })
        .collect();
    assert!(failed.is_empty(), "{failed:#?}");
    assert!(
        verdicts
            .iter()
            .filter(|(_, verdict)| *verdict == Verdict::Passed)
            .count()
            >= 12
    );
}

#[test]
fn a_program_finds_itself_in_place_and_talks_through_pipes() {
    let script = "read word; echo $word; grep Cpus_allowed_list /proc/self/status; exit 3";
    let mut child = Linux::new()
        .spawn(Placement::new().cpus(last_cpu()), shell(script))
        .unwrap();
    child.take_stdin().unwrap().write_all(b"hello\n").unwrap();
    let mut output = String::new();
    child
        .take_stdout()
        .unwrap()
        .read_to_string(&mut output)
        .unwrap();
    assert_eq!(
        output,
        format!("hello\nCpus_allowed_list:\t{}\n", last_cpu())
    );
    assert_eq!(child.wait(), Ok(Exit::Code(3)));
}

#[test]
fn a_refused_child_runs_nothing() {
    let cpus = &last_cpu() | &"65535".parse().unwrap();
    let (mut output, writer) = std::io::pipe().unwrap();
    let mut command = shell("echo ran");
    command.stdout(writer);
    assert!(matches!(
        Linux::new().spawn(Placement::new().cpus(cpus), command),
        Err(BackendError::NotGranted { .. })
    ));
    assert_eq!(output.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_program_that_cannot_run_is_told_from_a_placement_that_failed() {
    for placement in [
        Placement::new(),
        Placement::new().cpus(last_cpu()).die_with_parent(true),
    ] {
        for (program, errno) in [("/no/such/program", Errno::ENOENT), ("/", Errno::EACCES)] {
            let error = Linux::new()
                .spawn(placement.clone(), Command::new(program))
                .unwrap_err();
            assert!(
                matches!(&error, BackendError::Os(error) if (error.call, error.errno) == (Call::Exec, errno)),
                "{error}"
            );
        }
    }
}

#[test]
fn one_thread_signals_while_others_wait() {
    let child = Linux::new()
        .spawn(Placement::new(), shell("read never"))
        .unwrap();
    thread::scope(|scope| {
        let waiters = [(); 2].map(|()| scope.spawn(|| child.wait()));
        thread::sleep(Duration::from_millis(20));
        child.signal(Signal::KILL).unwrap();
        for waiter in waiters {
            assert_eq!(waiter.join().unwrap(), Ok(Exit::Signal(Signal::KILL)));
        }
    });
}

#[test]
fn a_real_time_signal_is_sent_and_reported() {
    let child = Linux::new()
        .spawn(Placement::new(), shell("read never"))
        .unwrap();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| child.wait());
        thread::sleep(Duration::from_millis(20));
        child.signal(Signal(40)).unwrap();
        assert_eq!(waiter.join().unwrap(), Ok(Exit::Signal(Signal(40))));
    });
}

#[test]
fn a_child_outlives_the_thread_that_started_it() {
    let start = || {
        Linux::new().spawn(
            Placement::new().die_with_parent(true),
            shell("read word; exit 7"),
        )
    };
    let mut child = thread::spawn(start).join().unwrap().unwrap();
    thread::sleep(Duration::from_millis(50));
    drop(child.take_stdin());
    assert_eq!(child.wait(), Ok(Exit::Code(7)));
}

#[test]
fn a_child_dies_when_its_parent_is_killed() {
    if env::var_os(ROLE).is_some() {
        let mut sleep = Command::new("sleep");
        sleep.arg("60");
        let child = Linux::new()
            .spawn(Placement::new().die_with_parent(true), sleep)
            .unwrap();
        println!("ready {}", child.pid());
        child.wait().unwrap();
        panic!("the parent was not killed");
    }
    let (mut parent, child) = rerun();
    let is_running = || {
        fs::read_to_string(format!("/proc/{child}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
    };
    assert!(is_running());
    parent.kill().unwrap();
    parent.wait().unwrap();
    assert!((0..3000).any(|_| {
        thread::sleep(Duration::from_millis(10));
        !is_running()
    }));
}

#[test]
fn every_thread_is_bound_while_more_keep_starting() {
    if env::var_os(ROLE).is_some() {
        static ANNOUNCED: AtomicBool = AtomicBool::new(false);
        fn chain(left: u32) {
            if left == 250 && !ANNOUNCED.swap(true, Ordering::Relaxed) {
                println!("ready now");
            }
            if left > 0 {
                thread::spawn(move || chain(left - 1));
            }
            thread::sleep(Duration::from_secs(60));
        }
        return chain(300);
    }
    let (mut other, _) = rerun();
    let (linux, process) = (Linux::new(), Pid(other.id()));
    let report = linux.place_process(process, Placement::new().cpus(last_cpu()));
    while linux.threads(process).unwrap().len() <= 300 {
        thread::sleep(Duration::from_millis(10));
    }
    let unbound = linux
        .threads(process)
        .unwrap()
        .into_iter()
        .filter(|&thread| linux.affinity(thread) != Ok(last_cpu()))
        .count();
    other.kill().unwrap();
    other.wait().unwrap();
    assert_eq!((report.unwrap().cpus, unbound), (Outcome::Applied, 0));
}
