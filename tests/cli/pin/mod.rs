//! `pinfold pin` on real processes, with one CPU. The guest tests have more, and several users.

mod remedy;
mod simulated;

use std::process::Command;

use pinfold::kernel::Threads;
use pinfold::{Backend, CpuSet, Devices, Linux, Pid};
use serde_json::{Value, json};

use crate::support::{Finish, Running, eventually, pinfold};

fn sleeper() -> Running {
    let mut running = Running::start(Command::new("sh").args(["-c", "echo; exec sleep 600"]));
    running.lines(1);
    running
}

fn cpus_of(process: &Running) -> CpuSet {
    Linux::new().affinity(Pid(process.pid())).unwrap()
}

fn some_cpu() -> CpuSet {
    let machine = Linux::new().topology(Devices::Skip).unwrap();
    machine.inherited_cpus().last().unwrap().into()
}

struct Ledger(tempfile::TempDir);

impl Ledger {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn command(&self, words: &str) -> Command {
        let mut command = pinfold(words.split_whitespace());
        command.env("PINFOLD_LEDGER", self.0.path().join("ledger"));
        command
    }

    /// The processes that hold each grant.
    fn holders(&self) -> Value {
        let shown: Value = (self.command("ledger show --format json").succeeds().parse()).unwrap();
        let of_job = |job: &Value| {
            let processes = job["holder"]["processes"].as_array().unwrap();
            Value::from_iter(processes.iter().map(|process| process["pid"].clone()))
        };
        shown["jobs"]
            .as_array()
            .unwrap()
            .iter()
            .map(of_job)
            .collect()
    }
}

#[test]
fn a_grant_is_replaced_by_the_next_pin_and_outlasts_one_that_fails() {
    let (ledger, cpu, process, other) = (Ledger::new(), some_cpu(), sleeper(), sleeper());
    let pid = process.pid();
    let pin = |flags: &str| ledger.command(&format!("pin {pid} --cpus 1 --within {cpu} {flags}"));
    for _ in 0..2 {
        let pinned: Value = pin("--format json").succeeds().parse().unwrap();
        assert_eq!(pinned["processes"][0]["threads"], json!([pid]));
        assert_eq!(pinned["processes"][0]["cpus"], json!(cpu));
        assert_eq!(cpus_of(&process), cpu);
        assert_eq!(ledger.holders(), json!([[pid]]));
    }
    let words = format!("pin {} --cpus 1 --within {cpu}", other.pid());
    let refusal = ledger.command(&words).fails(1);
    assert!(
        refusal.contains(&format!("while process {pid} lives")),
        "{refusal}"
    );

    pin("--threads nothing").fails(2);
    ledger.command(&format!("pin {pid} --cpus 9999")).fails(1);
    assert_eq!(ledger.holders(), json!([[pid]]));

    ledger.command(&format!("pin {pid}")).succeeds();
    assert_eq!(ledger.holders(), json!([]));
    assert!(cpus_of(&other).is_subset(&cpus_of(&process)));
}

#[test]
fn a_grant_lasts_as_long_as_any_of_its_processes() {
    let (ledger, cpu) = (Ledger::new(), some_cpu());
    let [first, second, third] = [(); 3].map(|()| sleeper());
    let [a, b, c] = [&first, &second, &third].map(Running::pid);
    let pin = |pids: String| ledger.command(&format!("pin {pids} --cpu-list {cpu}"));
    pin(format!("{a} {b},{c}")).succeeds();
    drop(first);
    assert_eq!(ledger.holders(), json!([[a, b, c]]));

    // The CPU is still the third's, so the second can only leave.
    pin(b.to_string()).fails(1);
    pin(b.to_string()).arg("--share").succeeds();
    assert_eq!(ledger.holders(), json!([[c]]));

    let mut waiter = Running::start(pin(b.to_string()).arg("--wait"));
    eventually("it waits", || {
        ledger
            .command("ledger show")
            .succeeds()
            .contains("waits for")
    });
    drop(third);
    waiter.lines(2);
    assert!(waiter.finish().0.success());
    assert_eq!(ledger.holders(), json!([[b]]));
    drop(second);
    eventually("only the ledger's own file is left", || {
        std::fs::read_dir(&ledger.0).unwrap().count() == 1
    });
}

#[test]
fn a_process_that_cannot_be_pinned_is_named_with_the_cause() {
    let process = sleeper();
    let pid = process.pid();
    let refusal = |words: String| pinfold(words.split(' ')).fails(2);
    for (words, message) in [
        (
            format!("pin {pid} {pid}"),
            format!("process {pid} is named twice"),
        ),
        (
            format!("pin {pid} 5000000"),
            "there is no process 5000000".into(),
        ),
        ("pin 0".into(), "there is no process 0".into()),
        (format!("pin {pid} -n 2"), "the job has 2 tasks".into()),
        (format!("pin {pid} --threads ["), "is no pattern".into()),
    ] {
        let said = refusal(words);
        assert!(said.contains(&message), "{said}");
    }
    let on_a_thread = move || {
        let (thread, process) = (Linux::new().current_thread(), std::process::id());
        let said = refusal(format!("pin {thread}"));
        assert!(
            said.contains(&format!("is a thread of process {process}")),
            "{said}"
        );
        let said = refusal(format!("pin {process} --threads io-*"));
        assert!(
            said.contains(r#""a-very-long-thr""#) && said.contains("15 bytes"),
            "{said}"
        );
    };
    let named = std::thread::Builder::new().name("a-very-long-thread".into());
    named.spawn(on_a_thread).unwrap().join().unwrap();
}

#[test]
fn pins_of_one_process_at_once_leave_one_grant() {
    let (ledger, process) = (Ledger::new(), sleeper());
    let words = format!("pin {} --cpu-list {}", process.pid(), some_cpu());
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| ledger.command(&words).succeeds());
        }
    });
    assert_eq!(ledger.holders(), json!([[process.pid()]]));
}

#[test]
fn a_task_of_a_running_job_stays_in_what_it_was_given() {
    let ledger = Ledger::new();
    let cpus = Linux::new()
        .topology(Devices::Skip)
        .unwrap()
        .inherited_cpus()
        .len()
        .min(2);
    let mut run = ledger.command(&format!("run -n {cpus} --cpus 1 -- sh -c"));
    let mut job = Running::start(run.arg("echo $$ $PINFOLD_TASK_CPUS; exec sleep 600"));
    for task in job.lines(cpus) {
        let (pid, given) = task.split_once(' ').unwrap();
        let pinned = ledger
            .command(&format!("pin {pid} --format json"))
            .succeeds();
        assert_eq!(
            pinned.parse::<Value>().unwrap()["processes"][0]["cpus"],
            given
        );
    }
    let refusal = ledger
        .command(&format!("pin {} --descendants", job.pid()))
        .fails(1);
    assert!(refusal.contains("belongs to the job"), "{refusal}");
}

#[test]
fn a_quota_is_refused_or_said_to_be_dropped() {
    let (ledger, process) = (Ledger::new(), sleeper());
    let words = format!("pin {} --max-millicpus 200", process.pid());
    assert!(ledger.command(&words).fails(1).contains("--max-millicpus"));
    let outcome = ledger.command(&format!("{words} --best-effort")).outcome();
    assert!(
        outcome.status == Some(0) && outcome.stderr.contains("--max-millicpus"),
        "{outcome:?}"
    );
}

#[test]
fn a_fractional_pin_says_that_it_reserves_nothing() {
    let (ledger, process) = (Ledger::new(), sleeper());
    let words = format!("pin {} --millicpus 200", process.pid());
    let outcome = ledger.command(&words).outcome();
    assert!(outcome.stderr.contains("holds nothing"), "{outcome:?}");
}
