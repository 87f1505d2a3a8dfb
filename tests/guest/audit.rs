//! Jobs misplaced on purpose, in each way that `pinfold audit` knows.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};

use pinfold::Placement;
use serde_json::{Value, json};

use crate::support::{Finish, Running, pinfold, send};

const SLEEP: &str = "echo $$; exec sleep 600";
const SPIN: &str = "echo $$; while :; do :; done";
/// Holds 32 MiB of touched memory: `dd` fills its buffer before it writes, and then blocks on the
/// pipe.
const HOLD_32M: &str =
    "dd if=/dev/zero bs=32M count=1 | { head -c1 >/dev/null; echo $$; exec sleep 600; }";

/// A job whose tasks are ready.
struct Job {
    launcher: Option<Running>,
    tasks: Vec<u32>,
}

impl Job {
    fn start(tasks: usize, flags: &str, script: &str) -> Self {
        let mut command = pinfold(["run", "-n", &tasks.to_string()]);
        let mut launcher = Running::start(
            command
                .args(flags.split_whitespace())
                .args(["--", "sh", "-c", script]),
        );
        let mut tasks: Vec<_> = launcher
            .lines(tasks)
            .iter()
            .map(|pid| pid.parse().unwrap())
            .collect();
        tasks.sort_unstable();
        Self {
            launcher: Some(launcher),
            tasks,
        }
    }

    fn audit(&self) -> Command {
        pinfold(["audit", &self.launcher.as_ref().unwrap().pid().to_string()])
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let launcher = self.launcher.take().unwrap();
        send("TERM", launcher.pid());
        launcher.finish();
    }
}

#[track_caller]
fn findings(audit: &mut Command) -> Vec<Value> {
    let outcome = audit.args(["--format", "json"]).outcome();
    let audit: Value =
        serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome:?}"));
    let findings = audit["findings"].as_array().unwrap().clone();
    assert_eq!(outcome.status, Some(i32::from(!findings.is_empty())));
    findings
}

fn saved_plan(flags: &str) -> &'static str {
    let json = pinfold(["plan", "--format", "json"])
        .args(flags.split(' '))
        .succeeds();
    fs::write("/run/plan.json", json).unwrap();
    "/run/plan.json"
}

#[test]
fn a_well_placed_job_has_no_finding() {
    let job = Job::start(4, "--mem-policy bind", HOLD_32M);
    let table = job
        .audit()
        .args(["--plan", saved_plan("-n 4 --mem-policy bind")])
        .succeeds();
    let rank_3 = ["3", "dd", "1", "0", "12-15", "bind:3", "3:"];
    assert!(
        table
            .lines()
            .any(|line| line.split_whitespace().skip(1).take(7).eq(rank_3)),
        "{table}"
    );
    assert!(table.ends_with("\nnothing is wrong\n"), "{table}");
}

#[test]
fn tasks_that_overlap_and_are_stacked() {
    let job = Job::start(2, "--cpu-list 5/5", SPIN);
    let stacked = json!({"kind": "stacked", "cpu": 5, "threads": job.tasks});
    let overlap = json!({"kind": "overlap", "cpus": "5", "processes": job.tasks});
    assert_eq!(findings(&mut job.audit()), [stacked, overlap.clone()]);
    assert!(findings(&mut pinfold(["audit"])).contains(&overlap));
}

#[test]
fn memory_far_from_its_cpus() {
    let job = Job::start(1, "--within 0-1 --mem-policy bind:3", HOLD_32M);
    let [far] = &findings(&mut job.audit())[..] else {
        panic!("not one finding")
    };
    assert_eq!(
        (&far["kind"], &far["cpus"], &far["nodes"]),
        (&json!("far-memory"), &json!("0-1"), &json!("3"))
    );
    assert!(far["bytes"].as_u64().unwrap() >= 32 << 20);
}

#[test]
fn more_threads_than_cpus() {
    let (ready, done) = (Barrier::new(4), AtomicBool::new(false));
    let outcome = std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                pinfold::place_thread(Placement::new().cpus("2-3".parse().unwrap())).unwrap();
                ready.wait();
                while !done.load(Ordering::Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        ready.wait();
        let outcome = pinfold(["audit", &std::process::id().to_string()]).outcome();
        done.store(true, Ordering::Relaxed);
        outcome
    });
    let finding = format!(
        "\nmore threads than CPUs: process {} has 3 busy threads for CPUs 2-3\n",
        std::process::id()
    );
    assert!(
        outcome.status == Some(1) && outcome.stdout.contains(&finding),
        "{outcome:?}"
    );
    assert!(outcome.stdout.contains("  threads "), "{outcome:?}");
}

#[test]
fn a_quota_that_throttles_and_one_that_does_not() {
    let legacy = Path::new("/sys/fs/cgroup/cpu,cpuacct");
    let (group, settings): (_, &[_]) = if legacy.exists() {
        (
            legacy.join("slow"),
            &[("cpu.cfs_period_us", "20000"), ("cpu.cfs_quota_us", "2000")],
        )
    } else {
        fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+cpu").unwrap();
        ("/sys/fs/cgroup/slow".into(), &[("cpu.max", "2000 20000")])
    };
    fs::create_dir_all(group.join("inner")).unwrap();
    settings
        .iter()
        .for_each(|(file, value)| fs::write(group.join(file), value).unwrap());
    let throttle = |script| {
        let job = Job::start(1, "--within 0", script);
        fs::write(group.join("inner/cgroup.procs"), job.tasks[0].to_string()).unwrap();
        (findings(&mut job.audit()), job.tasks.clone())
    };
    let (found, tasks) = throttle(SPIN);
    assert_eq!(
        found,
        [json!({"kind": "throttled", "quota_cpus": 0.1, "processes": tasks})]
    );
    assert_eq!(
        json!(throttle("{ echo $$; exec sleep 600; } & wait").0),
        json!([])
    );
    [group.join("inner"), group]
        .iter()
        .for_each(|group| fs::remove_dir(group).unwrap());
}

#[test]
fn drift_from_the_plan() {
    let job = Job::start(2, "--mem-policy prefer", SLEEP);
    Command::new("taskset")
        .args(["-pc", "8", &job.tasks[1].to_string()])
        .succeeds();
    let shrunk = json!({"kind": "cpu-drift", "process": job.tasks[1], "rank": 1, "planned": "8-15", "actual": "8"});
    assert_eq!(
        findings(
            job.audit()
                .args(["--plan", saved_plan("-n 2 --mem-policy prefer")])
        ),
        [shrunk]
    );

    let job = Job::start(1, "--within 0-3 --mem-policy interleave:0-1", HOLD_32M);
    let table = job
        .audit()
        .args(["--plan", saved_plan("-n 1 --within 0-3 --mem-policy bind")])
        .outcome()
        .stdout;
    assert!(
        table.contains("has memory policy interleave:0-1, and the plan says bind:0\n"),
        "{table}"
    );
    assert!(
        table.contains(" MiB on nodes 1, and the plan says bind:0\n"),
        "{table}"
    );
}
