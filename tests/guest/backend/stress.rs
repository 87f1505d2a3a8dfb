//! Eight processes start and end steps of shared jobs, and are killed at random.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, Stdio};
use std::thread;
use std::time::Duration;

use pinfold::cgroup::Leftovers;
use pinfold::{Linux, Place, Placement};

use super::{command, cpuset_root, hierarchy, limits, rerun, role};
use crate::support::eventually;

const STEPS: u64 = 1000;
/// Grows by a byte for each step that has started and ended.
const COUNTER: &str = "/run/pinfold-stress";
/// The argument of `sleep` that tells our tasks from any other process.
const SECONDS: &str = "86411";

fn work(mut random: fastrand::Rng) -> ! {
    let (linux, hierarchy) = (Linux::new(), hierarchy());
    let mut counter = File::options().append(true).open(COUNTER).unwrap();
    for round in 0.. {
        let node = random.usize(..4);
        // Joining other nodes moves pages, which is slow under emulation, so one job has few.
        let nodes = if node == 0 { "0" } else { "0-3" };
        let mut limits = limits(&format!("{}-{}", 4 * node, 4 * node + 3), nodes);
        limits.memory_bytes = (node == 0).then_some(256 << 20);
        let job = hierarchy
            .start_job(["ann", "bob"][node % 2], &node.to_string(), &limits)
            .unwrap();
        let step = job
            .start_step(&format!("{}.{round}", process::id()), &limits)
            .unwrap();
        let placement = Placement::new().cgroup(&step);
        if random.u8(..8) == 0 {
            let daemon = linux.spawn(
                placement.clone(),
                command(&["setsid", "--fork", "sleep", SECONDS]),
            );
            assert!(daemon.unwrap().wait().unwrap().success());
        }
        let task = linux
            .spawn(placement, command(&["sleep", SECONDS]))
            .unwrap();
        if random.u8(..16) == 0 {
            assert_eq!(hierarchy.collect().unwrap().kept, []);
        }
        assert!(
            step.processes().unwrap().contains(&task.pid()),
            "a live step was collected"
        );
        assert_eq!(step.granted().unwrap(), limits);
        step.end(Leftovers::Kill).unwrap();
        job.end().unwrap();
        task.wait().unwrap();
        counter.write_all(b".").unwrap();
    }
    unreachable!("a worker runs until it is killed")
}

fn kill(worker: &mut process::Child) {
    worker.kill().unwrap();
    assert_eq!(worker.wait().unwrap().signal(), Some(9), "a worker failed");
}

fn tasks_left() -> usize {
    let command_lines = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| fs::read_to_string(entry.unwrap().path().join("cmdline")).ok());
    command_lines.filter(|line| line.contains(SECONDS)).count()
}

#[test]
fn nothing_is_left_after_owners_are_killed() {
    if let Some(seed) = role() {
        work(fastrand::Rng::with_seed(seed.parse().unwrap()));
    }
    fs::write(COUNTER, "").unwrap();
    let steps = || fs::metadata(COUNTER).unwrap().len();
    let start = |seed: u64| {
        rerun(&[], &seed.to_string())
            .stdout(Stdio::null())
            .spawn()
            .unwrap()
    };
    let mut random = fastrand::Rng::with_seed(5);
    let mut workers: Vec<_> = (0..8).map(start).collect();
    let mut kills = 0;
    while steps() < STEPS {
        thread::sleep(Duration::from_millis(random.u64(..200)));
        for worker in &mut workers {
            assert_eq!(worker.try_wait().unwrap(), None, "a worker failed");
        }
        if steps() > kills * 15 {
            let victim = &mut workers[random.usize(..8)];
            kill(victim);
            kills += 1;
            *victim = start(8 + kills);
        }
    }
    workers.iter_mut().for_each(kill);
    assert!(kills > 50);

    // A child that has not exec'd yet still holds its dead parent's locks.
    eventually("everything is collected", || {
        assert_eq!(hierarchy().collect().unwrap().kept, []);
        !cpuset_root().join("pinfold").exists()
    });
    assert!(!fs::exists("/sys/fs/cgroup/memory/pinfold").unwrap());
    assert_eq!(tasks_left(), 0);
}
