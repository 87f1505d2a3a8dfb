//! Several users in the machine's own ledger, which only the guest's tests may touch.

mod lifetime;
mod pin;
mod pool;
mod queue;
mod users;

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use pinfold::CpuSet;
use serde_json::Value;

use crate::support::{Finish, Running, eventually};

const ROOT: u32 = 0;
const ANN: u32 = 1001;
const BOB: u32 = 1002;

/// A copy of the binary that every user can run.
const PINFOLD: &str = "/run/pinfold-for-all";
const SHOW: &str = "grep Cpus_allowed_list /proc/self/status | cut -f2";
/// Prints its process id, and sleeps.
const STAY: &str = "echo $$; exec sleep 600";

/// A shell script that runs as this user, with default settings. `$P` is pinfold.
fn shell(user: u32, script: &str) -> Command {
    if !fs::exists(PINFOLD).unwrap() {
        fs::copy(env!("CARGO_BIN_EXE_pinfold"), PINFOLD).unwrap();
    }
    let mut command = Command::new("sh");
    command
        .args(["-c", script])
        .uid(user)
        .gid(user)
        .current_dir("/");
    command
        .env_clear()
        .env("PATH", "/usr/bin:/bin:/usr/sbin")
        .env("P", PINFOLD);
    command
}

fn pinfold(user: u32, words: &str) -> Command {
    shell(user, &format!("exec $P {words}"))
}

fn run(user: u32, flags: &str, script: &str) -> Command {
    let mut command = pinfold(user, &format!("run {flags} -- sh -c \"$SCRIPT\""));
    command.env("SCRIPT", script);
    command
}

/// Starts a job, and gives its first line.
fn start(command: &mut Command) -> (Running, String) {
    let mut running = Running::start(command);
    let line = running.lines(1).remove(0);
    (running, line)
}

fn set(cpus: &str) -> CpuSet {
    cpus.parse().unwrap()
}

/// The CPUs of all threads of a process.
fn cpus_of(process: &str) -> CpuSet {
    let threads = fs::read_dir(format!("/proc/{process}/task")).unwrap();
    let of_thread = |thread: std::io::Result<fs::DirEntry>| {
        let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
        let list = status
            .lines()
            .find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
        set(list.unwrap().trim())
    };
    threads.map(of_thread).collect::<Vec<_>>().iter().collect()
}

/// One of the lists of `ledger show`.
fn shown(user: u32, list: &str) -> Vec<Value> {
    let all: Value = pinfold(user, "ledger show --format json")
        .succeeds()
        .parse()
        .unwrap();
    all[list].as_array().unwrap().clone()
}

/// When dropped, asserts that the test's jobs have left nothing behind.
struct Tidy;

impl Drop for Tidy {
    fn drop(&mut self) {
        if std::thread::panicking() {
            shell(
                ROOT,
                "for job in $($P ledger show | cut -d' ' -f1); do $P ledger release $job; done",
            )
            .outcome();
            return;
        }
        eventually("the ledger is empty", || {
            pinfold(ROOT, "ledger show").succeeds() == "no job holds anything\n"
                && shell(ROOT, "ls /dev/shm/pinfold*")
                    .outcome()
                    .stdout
                    .is_empty()
        });
    }
}
