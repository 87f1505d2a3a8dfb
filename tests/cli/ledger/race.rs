//! Many processes at once.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::fcntl::{Flock, FlockArg};
use pinfold::ledger_file::{LedgerFile, Request};
use pinfold::{CpuSet, JobSpec, Topology};

use super::{MACHINE, Site, parse};
use crate::support::{Finish, Running, eventually, send};

#[test]
fn jobs_that_come_at_once_and_fit_together_are_all_admitted() {
    let (site, machine): (_, Topology) = (Site::new(), "pack:4 core:8 pu:1".parse().unwrap());
    let (file, gate) = (LedgerFile::at(site.path()), std::sync::Barrier::new(32));
    let admit = || {
        gate.wait();
        file.admit(&machine, &JobSpec::tasks(1).cpus(1), &Request::default())
    };
    let leases: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..32).map(|_| scope.spawn(admit)).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap().unwrap())
            .collect()
    });
    let cpus: CpuSet = leases.iter().map(|lease| &lease.grant().cpus).collect();
    let names: BTreeSet<_> = leases.iter().map(|lease| lease.name()).collect();
    assert_eq!((cpus.len(), names.len()), (32, 32));
}

/// A racer, if the test below starts it as one: it takes and gives back CPUs until it is killed.
/// It locks a file for each CPU that it gets, which fails if another racer has that CPU.
fn race(directory: PathBuf) -> ! {
    let (machine, file): (Topology, _) = (
        MACHINE.parse().unwrap(),
        LedgerFile::at(directory.join("ledger.json")),
    );
    for round in std::process::id().. {
        let job = JobSpec::tasks(1).cores(1 + round % 3);
        let lease = match round % 4 {
            0 => file
                .wait_for(|| Ok(machine.clone()), &job, &Request::default(), |_| ())
                .map(|(lease, _)| lease),
            _ => file.admit(&machine, &job, &Request::default()),
        };
        match lease {
            Ok(lease) => {
                let lock_file = |cpu| {
                    let lock_file = File::options()
                        .create(true)
                        .append(true)
                        .open(directory.join(format!("cpu{cpu}")))
                        .unwrap();
                    // A racer that is being killed may lose its lease an instant before its locks.
                    let lock = (0..100).find_map(|_| {
                        Flock::lock(
                            lock_file.try_clone().unwrap(),
                            FlockArg::LockExclusiveNonblock,
                        )
                        .inspect_err(|_| std::thread::sleep(Duration::from_millis(20)))
                        .ok()
                    });
                    let mut lock = lock.unwrap_or_else(|| panic!("CPU {cpu} was granted twice"));
                    std::io::Write::write_all(&mut *lock, b".").unwrap();
                    lock
                };
                let locks: Vec<_> = lease.grant().cpus.iter().map(lock_file).collect();
                // Some never release their CPUs, so that a second grant of those is always noticed.
                std::thread::sleep(Duration::from_millis(if round % 16 == 1 {
                    600_000
                } else {
                    1
                }));
                drop(locks);
            }
            Err(error) => assert!(error.to_string().contains("held by other jobs"), "{error}"),
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    unreachable!()
}

#[test]
fn racing_stopped_and_killed_processes_get_no_cpu_twice_and_lose_none() {
    const NAME: &str =
        "ledger::race::racing_stopped_and_killed_processes_get_no_cpu_twice_and_lose_none";
    if let Some(directory) = std::env::var_os("RACE_IN") {
        race(directory.into());
    }
    let site = Site::new();
    let start = || {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args(["--exact", NAME, "--nocapture"])
            .env("RACE_IN", site.0.path())
            .stdin(Stdio::null())
            .process_group(0);
        Running::start(&mut command)
    };
    let kill = |racer: Running| {
        send("KILL", racer.pid());
        assert_eq!(racer.finish().0.code(), None, "a racer failed");
    };
    let mut racers: Vec<_> = (0..32).map(|_| start()).collect();
    let grants = |cpu| {
        fs::metadata(site.0.path().join(format!("cpu{cpu}"))).map_or(0, |lock_file| lock_file.len())
    };
    let (mut kills, mut random) = (0, 1_u32);
    eventually("every CPU has changed hands many times", || {
        random = random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        kill(std::mem::replace(
            &mut racers[(random >> 27) as usize],
            start(),
        ));
        kills += 1;
        // It stays stopped, wherever it is, until its turn comes to be killed.
        if kills % 3 == 0 {
            send("STOP", racers[(random >> 22) as usize % 32].pid());
        }
        let held: Vec<_> = LedgerFile::at(site.path())
            .jobs()
            .unwrap()
            .iter()
            .flat_map(|job| &job.grant.cpus)
            .collect();
        assert_eq!(BTreeSet::from_iter(&held).len(), held.len());
        kills >= 150 && (0..8).all(|cpu| grants(cpu) >= 10)
    });
    racers.into_iter().for_each(kill);

    assert_eq!(parse(&site.admit("-c 8").succeeds())["cpus"], "0-7");
    eventually("only that job's entry is left", || {
        site.names().len() == 1
            && [".job", ".bell", ".new"].map(|ending| site.files(ending).len()) == [1, 0, 0]
    });
}
