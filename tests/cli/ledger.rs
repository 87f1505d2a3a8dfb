//! Independent launches stay apart.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use pinfold::ledger_file::{LedgerFile, Request};
use pinfold::{Backend, CpuSet, Devices, JobSpec, Linux, Topology};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Finish, Running, eventually, pinfold, send};

const MACHINE: &str = "pack:2 numa:1(memory=16GiB) core:4 pu:1";
/// Prints its CPUs and its process id, and stays.
const STAY: &str = "echo $PINFOLD_TASK_CPUS; echo $$; exec sleep 600";

struct Site(TempDir);

impl Site {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("ledger.json")
    }

    fn pinfold(&self, words: &str) -> Command {
        let mut command = pinfold(words.split(' '));
        command
            .env("PINFOLD_LEDGER", self.path())
            .env("P", env!("CARGO_BIN_EXE_pinfold"));
        command
    }

    fn run(&self, flags: &str, script: &str) -> Command {
        let mut command = self.pinfold(&format!("run {flags} -- sh -c"));
        command.arg(script);
        command
    }

    fn admit(&self, flags: &str) -> Command {
        let mut command = self.pinfold(&format!("ledger admit {flags} -t"));
        command.arg(MACHINE);
        command
    }

    fn jobs(&self) -> Vec<Value> {
        parse(&self.pinfold("ledger show --format json").succeeds())["jobs"]
            .as_array()
            .unwrap()
            .clone()
    }

    fn stored(&self) -> Value {
        parse(&fs::read_to_string(self.path()).unwrap())
    }
}

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

fn own_cpus() -> CpuSet {
    Linux::new()
        .topology(Devices::Skip)
        .unwrap()
        .inherited_cpus()
        .clone()
}

/// The flags of a job that takes every CPU.
fn everything() -> String {
    format!("--cpus {}", own_cpus().len())
}

#[test]
fn a_full_machine_says_who_holds_it_until_that_job_ends() {
    let site = Site::new();
    let mut first = Running::start(&mut site.run(&everything(), STAY));
    first.lines(2);
    for flags in ["--cpus 1", "-n 1"] {
        let message = site.run(flags, "true").fails(125);
        let holder = format!("job-{} (sh, user ", first.pid());
        assert!(
            message.contains(&holder)
                && message.contains(&format!("holds CPUs {}", own_cpus()))
                && message.contains("--wait"),
            "{message}"
        );
    }
    site.run("--cpus 1 --share", "true").succeeds();

    send("TERM", first.pid());
    first.finish();
    assert_eq!(site.stored()["jobs"], json!([]));
    site.run(&everything(), "true").succeeds();
}

#[test]
fn a_job_without_a_size_holds_nothing_and_makes_no_file() {
    let site = Site::new();
    assert_eq!(
        site.run("-n 1", "$P ledger show").succeeds(),
        "no job holds anything\n"
    );
    site.run("--backend sim --cpus 1", "true").succeeds();
    assert_eq!(fs::read_dir(site.0.path()).unwrap().count(), 0);
}

#[test]
fn those_that_wait_are_served_in_turn() {
    let site = Site::new();
    let mut first = Running::start(&mut site.run(&everything(), STAY));
    first.lines(2);
    let order = site.0.path().join("order");
    let waiters =
        [(1, everything()), (2, everything()), (3, "--cpus 1".into())].map(|(place, size)| {
            let waiter = Running::start(&mut site.run(
                &format!("-q --wait {size}"),
                &format!("echo {place} >>{}", order.display()),
            ));
            eventually("it waits", || {
                site.stored()["waiting"].as_array().unwrap().len() == place
            });
            waiter
        });
    let never = site
        .run(&format!("--wait --cpus {}", own_cpus().len() + 1), "true")
        .fails(125);
    assert!(
        never.contains("the job needs") && !never.contains("waiting"),
        "{never}"
    );

    let [one, two, three] = waiters;
    drop(two);
    drop(first);
    assert!(one.finish().0.success() && three.finish().0.success());
    assert_eq!(fs::read_to_string(order).unwrap(), "1\n3\n");
    assert_eq!(site.stored()["waiting"], json!([]));
}

#[test]
fn what_a_killed_launcher_leaves_running_keeps_the_grant() {
    let site = Site::new();
    let mut launcher =
        Running::start(&mut site.run("--cpus 1", "sleep 600 >/dev/null & echo $!; wait"));
    let orphan = launcher.lines(1).remove(0);
    drop(launcher);
    assert_eq!(site.jobs().len(), 1);
    send("KILL", orphan);
    eventually("the grant is reclaimed", || site.jobs().is_empty());
}

#[test]
fn a_run_inside_a_job_divides_that_jobs_grant() {
    let site = Site::new();
    let all = everything();
    let script = format!(
        "$P run {all} -- sh -c '$P ledger show'; $P ledger admit {all} --name half >/dev/null; $P run --cpus 1 -- true 2>&1; $P ledger release half >/dev/null"
    );
    let output = site.run(&all, &script).succeeds();
    assert!(
        output.contains(", inside job-") && output.contains("\n  half (user "),
        "{output}"
    );

    let outer = parse(&site.admit("--name outer --cpu-list 2-5").succeeds());
    let inner = |flags| {
        site.admit(flags)
            .env(
                "PINFOLD_JOB",
                outer["environments"][0]["PINFOLD_JOB"].as_str().unwrap(),
            )
            .outcome()
    };
    assert_eq!(
        ["--name a -c 2", "--name b -c 2"].map(|flags| parse(&inner(flags).stdout)["cpus"].clone()),
        ["2-3", "4-5"]
    );
    assert_eq!(inner("-c 1").status, Some(1));
    // The inner jobs outlive the outer one, and still keep their CPUs from others.
    site.pinfold("ledger release outer").succeeds();
    assert_eq!(parse(&site.admit("-c 4").succeeds())["cpus"], "0-1,6-7");
}

#[test]
fn scripts_admit_and_release_through_json() {
    let site = Site::new();
    let grant = parse(&site.admit("--name a -n 2 -c 2 --memory 4G").succeeds());
    assert_eq!(
        [
            &grant["name"],
            &grant["cpus"],
            &grant["plan"]["tasks"][1]["cpus"],
            &grant["environments"][1]["PINFOLD_RANK"]
        ],
        ["a", "0-3", "2-3", "1"]
    );
    assert!(
        site.admit("--name a -c 1")
            .fails(1)
            .contains("already has a job named \"a\"")
    );
    assert!(
        site.pinfold("ledger show")
            .succeeds()
            .ends_with("holds CPUs 0-3, 8GiB of memory until it is released\n")
    );
    assert_eq!(
        parse(&site.pinfold("ledger release a").succeeds())["cpus"],
        "0-3"
    );
    assert!(
        site.pinfold("ledger release a")
            .fails(1)
            .contains("no job named")
    );
}

#[test]
fn a_grant_for_a_process_ends_with_it_and_not_with_its_number() {
    let site = Site::new();
    let holder = Running::start(Command::new("sleep").arg("600"));
    for name in ["live", "reused", "foreign"] {
        site.admit(&format!("--name {name} -c 1 --pid {}", holder.pid()))
            .succeeds();
    }
    let mut stored = site.stored();
    stored["jobs"][1]["holder"]["started"] = json!(1);
    stored["jobs"][2]["holder"]["namespace"] = json!(1);
    fs::write(site.path(), stored.to_string()).unwrap();
    let names = || {
        site.jobs()
            .iter()
            .map(|job| job["name"].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(names(), ["live", "foreign"]);
    drop(holder);
    assert_eq!(names(), ["foreign"]);
}

#[test]
fn a_reboot_empties_the_ledger_and_another_hosts_is_refused() {
    let site = Site::new();
    site.admit("-c 8").succeeds();
    let mut stored = site.stored();
    stored["boot"] = json!("earlier");
    fs::write(site.path(), stored.to_string()).unwrap();
    site.admit("-c 8").succeeds();

    stored["host"] = json!("elsewhere");
    fs::write(site.path(), stored.to_string()).unwrap();
    assert!(
        site.admit("-c 1")
            .fails(2)
            .contains("holds jobs of the host \"elsewhere\"")
    );
}

#[test]
fn a_damaged_or_newer_file_is_reported_and_left_as_it_is() {
    let site = Site::new();
    fs::write(site.path(), "").unwrap();
    let _lease = LedgerFile::at(site.path())
        .admit(
            &MACHINE.parse().unwrap(),
            &JobSpec::tasks(1).cores(1),
            &Request::default(),
        )
        .unwrap();
    let good = site.stored();
    let mut twice = good.clone();
    twice["jobs"] = json!([good["jobs"][0], good["jobs"][0]]);
    twice["jobs"][1]["name"] = json!("twin");
    let cases = [
        (good.to_string()[..40].to_owned(), "damaged"),
        (String::new(), "damaged"),
        (twice.to_string(), "that another job holds too"),
        (
            json!({"version": 2, "other": []}).to_string(),
            "format version 2, which is newer",
        ),
    ];
    for (text, cause) in cases {
        fs::write(site.path(), &text).unwrap();
        let messages = [
            site.admit("-c 1").fails(2),
            site.pinfold("ledger show").fails(2),
            site.pinfold("ledger release twin").fails(2),
            site.run("--cpus 1", "true").fails(125),
        ];
        assert!(
            messages
                .iter()
                .all(|message| message.contains(cause) && message.contains("ledger.json")),
            "{messages:?}"
        );
        assert_eq!(fs::read_to_string(site.path()).unwrap(), text);
    }
}

#[test]
fn another_machine_is_kept_out_of_the_private_ledger() {
    let described = pinfold(["ledger", "admit", "-t", MACHINE, "-c", "1"])
        .env_remove("PINFOLD_LEDGER")
        .fails(2);
    let simulated = pinfold(["ledger", "show"])
        .env_remove("PINFOLD_LEDGER")
        .env("PINFOLD_BACKEND", "sim")
        .fails(2);
    assert!(described.contains("--ledger") && simulated.contains("--ledger"));
}

#[test]
fn a_trace_is_replayed() {
    let replay = |format| {
        pinfold([
            "ledger",
            "replay",
            "-t",
            MACHINE,
            "--reserve",
            "0",
            "fixtures/traces/small.jsonl",
            "--format",
            format,
        ])
        .succeeds()
    };
    assert_eq!(
        parse(&replay("json"))["grants"][0],
        json!({"job": "j1", "cpus": "1-2"})
    );
    assert!(replay("table").starts_with("6 admitted, 0 refused\n"));
}

/// A racer, if the test below starts it as one: it takes and gives back CPUs until it is killed.
/// Each CPU has a file that it locks as a witness, which fails if another racer has that CPU.
fn race(directory: PathBuf) -> ! {
    let (machine, file): (Topology, _) = (
        MACHINE.parse().unwrap(),
        LedgerFile::at(directory.join("ledger.json")),
    );
    for round in std::process::id().. {
        let job = JobSpec::tasks(1).cores(1 + round % 3);
        let lease = match round % 4 {
            0 => file.wait_for(&machine, &job, &Request::default(), |_| ()),
            _ => file.admit(&machine, &job, &Request::default()),
        };
        match lease {
            Ok(lease) => {
                let witness = |cpu| {
                    let mut witness = File::options()
                        .create(true)
                        .append(true)
                        .open(directory.join(format!("cpu{cpu}")))
                        .unwrap();
                    // A racer that is being killed may lose its lease an instant before its witness.
                    let sole = (0..100).any(|_| {
                        witness.try_lock().is_ok() || {
                            std::thread::sleep(Duration::from_millis(20));
                            false
                        }
                    });
                    assert!(sole, "CPU {cpu} was granted twice");
                    std::io::Write::write_all(&mut witness, b".").unwrap();
                    witness
                };
                let witnesses: Vec<File> = lease.grant().cpus.iter().map(witness).collect();
                // Some never let go, so that a second grant of their CPUs cannot go unseen.
                std::thread::sleep(Duration::from_millis(if round % 16 == 1 {
                    600_000
                } else {
                    1
                }));
                drop(witnesses);
            }
            Err(error) => assert!(error.to_string().contains("held by other jobs"), "{error}"),
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    unreachable!()
}

#[test]
fn racing_and_killed_processes_get_no_cpu_twice_and_lose_none() {
    const NAME: &str = "ledger::racing_and_killed_processes_get_no_cpu_twice_and_lose_none";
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
        fs::metadata(site.0.path().join(format!("cpu{cpu}"))).map_or(0, |witness| witness.len())
    };
    let (mut kills, mut random) = (0, 1_u32);
    eventually("every CPU has changed hands many times", || {
        random = random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        kill(std::mem::replace(
            &mut racers[(random >> 27) as usize],
            start(),
        ));
        kills += 1;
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
    assert_eq!(site.stored()["waiting"], json!([]));
}
