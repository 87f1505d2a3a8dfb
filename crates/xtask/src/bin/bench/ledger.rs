//! Admission through a ledger: on traces of jobs, as the machine grows, and through files.

use std::collections::VecDeque;
use std::fs;
use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use pinfold::ledger_file::{LedgerFile, Request};
use pinfold::{Devices, JobSpec, Ledger, Topology};
use serde::Deserialize;

use crate::measure::{OURS, Report, Subject};

/// Each machine that has a trace, and the CPUs that it reserves.
const MACHINES: [(&str, &str); 3] = [
    ("xeon", "0,64"),
    ("epyc-nps1", "0,128"),
    ("epyc-nps4", "0,128"),
];

#[derive(Deserialize)]
#[serde(untagged)]
enum Event {
    Admit { admit: String, cpus: u32 },
    Release { release: String },
}

pub(crate) fn run(report: &mut Report) -> Result<()> {
    let traced = MACHINES
        .into_iter()
        .filter(|_| is_there("../shared/reference/ledger"));
    for (name, reserved) in traced {
        let topology = pinfold::load(
            format!("../shared/reference/topologies/ledger-{name}.xml"),
            Devices::Skip,
        )?;
        let trace = fs::read_to_string(format!("../shared/reference/ledger/{name}.jsonl"))?;
        let events: Vec<Event> = trace
            .lines()
            .map(serde_json::from_str)
            .collect::<Result<_, _>>()?;
        let mut rules = JobSpec::tasks(1);
        rules.reserve = Some(reserved.parse()?);
        let ours = median_admission(&topology, &rules, &events)?;
        report.record(&format!("median admission on {name}"), &[(OURS, ours)]);
    }
    for nodes in [8, 16, 32, 64] {
        let topology = Topology::from_synthetic(&format!("pack:{} numa:4 core:8 pu:2", nodes / 4))?;
        let ours = median_admission(&topology, &JobSpec::tasks(1), &churn(16 * nodes))?;
        report.record(
            &format!("median admission on {nodes} nodes of 16 CPUs"),
            &[(OURS, ours)],
        );
    }
    through_files(report)?;
    queue(report)
}

/// One more job beside others that hold a CPU each, in files beside the machine's own ledger.
fn through_files(report: &mut Report) -> Result<()> {
    let topology = Topology::from_synthetic("pack:2 numa:1 l3:8 core:8 pu:2")?;
    let (job, request) = (JobSpec::tasks(1).cpus(1), Request::default());
    for others in [0, 100] {
        let directory = tempfile::tempdir_in("/dev/shm")?;
        let file = LedgerFile::at(directory.path().join("ledger"));
        let (mut ledger, mut leases) = (Ledger::default(), Vec::new());
        for name in 0..others {
            ledger.admit(&topology, &name.to_string(), &job)?;
            leases.push(file.admit(&topology, &job, &request)?);
        }
        drop(file.admit(&topology, &job, &request)?);
        let in_files = Subject::timed("through files", |count| {
            (0..count)
                .map(|_| time(|| file.admit(&topology, &job, &request)))
                .sum()
        });
        let in_memory = Subject::timed("in memory", |count| {
            let mut once = || {
                let took = time(|| ledger.admit(&topology, "new", &job).is_ok());
                ledger.release("new");
                took
            };
            (0..count).map(|_| once()).sum()
        });
        report.compare(
            &format!("an admission beside {others} jobs"),
            [in_files, in_memory],
        );
    }
    Ok(())
}

/// Waiters that each want the whole machine, as threads of this process.
fn queue(report: &mut Report) -> Result<()> {
    const WAITERS: usize = 200;
    const IDLE_SECONDS: u32 = 5;
    let topology = Topology::from_synthetic("pack:2 numa:1 core:8 pu:2")?;
    let (job, request) = (JobSpec::tasks(1), Request::default());
    let directory = tempfile::tempdir_in("/dev/shm")?;
    let file = LedgerFile::at(directory.path().join("ledger"));
    let released = thread::scope(|scope| {
        let holder = file.admit(&topology, &job, &request)?;
        for _ in 0..WAITERS {
            scope.spawn(|| drop(file.wait_for(|| Ok(topology.clone()), &job, &request, |_| ())));
        }
        // All waiters are asleep a few seconds after the last one has arrived.
        thread::sleep(Duration::from_secs(IDLE_SECONDS.into()));
        ensure!(file.list()?.waiting.len() == WAITERS, "not all are waiting");
        let before = cpu_nanoseconds()?;
        thread::sleep(Duration::from_secs(IDLE_SECONDS.into()));
        let idle = (cpu_nanoseconds()? - before) / f64::from(IDLE_SECONDS);
        report.record(
            &format!("CPU time of {WAITERS} waiters in a second"),
            &[(OURS, idle)],
        );
        drop(holder);
        Ok(Instant::now())
    })?;
    let drained = released.elapsed().as_nanos() as f64;
    report.record(
        &format!("serving {WAITERS} waiters in turn"),
        &[(OURS, drained)],
    );
    Ok(())
}

/// What this process's living threads have used.
fn cpu_nanoseconds() -> Result<f64> {
    let used = |thread: std::io::Result<fs::DirEntry>| {
        let times = fs::read_to_string(thread?.path().join("schedstat"))?;
        Ok(times.split(' ').next().unwrap_or_default().parse::<f64>()?)
    };
    fs::read_dir("/proc/self/task")?.map(used).sum()
}

/// Its result is dropped off the clock.
fn time<T>(operation: impl FnOnce() -> T) -> Duration {
    let start = Instant::now();
    let _result = black_box(operation());
    start.elapsed()
}

pub(crate) fn run_gpus(report: &mut Report) -> Result<()> {
    const TIOGA: &str = "../shared/machines/xml/mi250x-tioga.xml";
    if !is_there(TIOGA) {
        return Ok(());
    }
    let topology = pinfold::load(TIOGA, Devices::Read)?;
    let job = JobSpec::default().gpus(1);
    pinfold::plan(&topology, &job)?;
    let plan = || pinfold::plan(black_box(&topology), black_box(&job));
    report.compare(
        "a task for each of mi250x-tioga's 8 GPUs",
        [Subject::new(OURS, plan)],
    );
    Ok(())
}

/// Says so if an input that is no part of this repository is missing.
fn is_there(path: &str) -> bool {
    fs::metadata(path)
        .inspect_err(|_| eprintln!("a case is not timed: there is no {path}"))
        .is_ok()
}

/// Times every admission of several replays by itself.
fn median_admission(topology: &Topology, rules: &JobSpec, events: &[Event]) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..9 {
        let mut ledger = Ledger::default();
        for event in events {
            match event {
                Event::Admit { admit, cpus } => {
                    let job = rules.clone().cpus(*cpus);
                    let start = Instant::now();
                    black_box(ledger.admit(topology, admit, &job)?);
                    times.push(start.elapsed());
                }
                Event::Release { release } => drop(ledger.release(release)),
            }
        }
    }
    times.sort_unstable();
    Ok(times
        .get(times.len() / 2)
        .context("the trace admits nothing")?
        .as_nanos() as f64)
}

/// Jobs of mixed sizes that keep a machine four fifths full, the oldest ending first.
fn churn(machine_cpus: u32) -> Vec<Event> {
    const SIZES: [u32; 13] = [1, 4, 2, 8, 1, 2, 4, 16, 2, 1, 4, 6, 24];
    let (mut events, mut live, mut used) = (Vec::new(), VecDeque::new(), 0);
    for (job, cpus) in SIZES.into_iter().cycle().take(3000).enumerate() {
        used += cpus;
        live.push_back((job, cpus));
        while used * 5 > machine_cpus * 4
            && let Some((oldest, freed)) = live.pop_front()
        {
            used -= freed;
            events.push(Event::Release {
                release: oldest.to_string(),
            });
        }
        events.push(Event::Admit {
            admit: job.to_string(),
            cpus,
        });
    }
    events
}
