//! `pinfold-nri` as a process, beside a mock runtime with 250 containers on 384 CPUs.

#[allow(dead_code)]
#[path = "../../../../nri/tests/nri/mock.rs"]
mod mock;

use std::fs;
use std::os::unix::net::UnixListener;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use pinfold_nri::api;

use crate::measure::{OURS, Report};
use mock::Runtime;

const MACHINE: &str = "pack:2 numa:4(memory=96GiB) l3:3 core:8 pu:2";
const CONTAINERS: usize = 250;
/// The CPU counts of every fifth container, used in turn. Together they hold 310 CPUs.
const SIZES: [i64; 10] = [1, 4, 2, 8, 1, 2, 4, 16, 8, 16];
const ROUNDS: usize = 1000;

pub(crate) fn run(report: &mut Report) -> Result<()> {
    let build = ["build", "--release", "--package=pinfold-nri"];
    let built = Command::new(env!("CARGO")).args(build).status()?;
    ensure!(built.success(), "pinfold-nri does not build");
    let program = std::env::current_exe()?.with_file_name("pinfold-nri");
    let directory = tempfile::tempdir()?;
    let listener = UnixListener::bind(directory.path().join("nri.sock"))?;
    let mut plugin = mock::plugin(&program, directory.path(), MACHINE);
    let mut plugin = plugin.stderr(Stdio::null()).spawn()?;
    let timed = time_answers(report, &mut Runtime::accept(&listener));
    let status = fs::read_to_string(format!("/proc/{}/status", plugin.id()));
    plugin.kill()?;
    plugin.wait()?;
    let status = status?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    eprintln!("peak memory: {}", peak.context("no VmHWM")?.trim());
    timed
}

/// With ids as long as containerd's, and a usual number of variables.
fn pod(number: usize, millicpus: i64) -> api::ContainerRequest {
    let pod = mock::pod(&format!("{number:059}"), millicpus);
    let mut container = mock::container(&pod, "main", millicpus, 1024);
    let variable = |index| format!("SERVICE_{index}_PORT=tcp://10.0.0.1:443").into_bytes();
    container.env = (0..30).map(variable).collect();
    mock::subject(&pod, &container)
}

/// Each time is a round trip over the socket, with the mock's own encoding and decoding.
fn time_answers(report: &mut Report, runtime: &mut Runtime) -> Result<()> {
    let failed = |(_, message): (i32, String)| anyhow!(message);
    let mut listing = api::SynchronizeRequest::default();
    runtime
        .call::<()>("Synchronize", &listing)
        .map_err(failed)?;
    for number in 0..CONTAINERS {
        let millicpus = match number % 5 {
            0 => SIZES[number / 5 % SIZES.len()] * 1000,
            _ => 100,
        };
        let api::ContainerRequest {
            pod, mut container, ..
        } = pod(number, millicpus);
        let created = runtime.create(&pod, &container).map_err(failed)?;
        let set = created
            .adjustment
            .linux
            .and_then(|linux| linux.resources?.cpu);
        let (set, cpu) = (
            set.context("no CPUs")?,
            container.linux.resources.cpu.get_or_insert_default(),
        );
        (cpu.cpus, cpu.mems, cpu.quota) = (set.cpus, set.mems, set.quota.or(cpu.quota));
        listing.pods.push(pod);
        listing.containers.push(container);
    }

    let costly = "require_one = 'core'\nprefer_one = 'thread'";
    for (case, millicpus, job, updates) in [
        ("a shared container", 100, "", Some(0)),
        ("a grant, with 200 updates", 4000, "", Some(200)),
        ("the same in one L3", 4000, "require_one = 'l3'", Some(200)),
        ("a refusal", 100_000, "", None),
        ("a refusal after trying every CPU", 64_000, costly, None),
    ] {
        let (mut subject, mut times) = (pod(CONTAINERS, millicpus), Vec::new());
        let annotations = &mut subject.pod.annotations;
        annotations.insert("pinfold/job".into(), job.into());
        for _ in 0..ROUNDS {
            let start = Instant::now();
            let created = runtime.call::<api::CreateContainerResponse>("CreateContainer", &subject);
            times.push(start.elapsed());
            ensure!(created.ok().map(|created| created.updates.len()) == updates);
            runtime.stop_pod(&subject.pod);
            runtime
                .call::<()>("StopContainer", &subject)
                .map_err(failed)?;
        }
        record(report, case, times);
    }
    let mut times = Vec::new();
    for _ in 0..ROUNDS / 10 {
        let start = Instant::now();
        runtime
            .call::<()>("Synchronize", &listing)
            .map_err(failed)?;
        times.push(start.elapsed());
    }
    record(report, "rebuilding the ledger from 250 containers", times);
    Ok(())
}

fn record(report: &mut Report, case: &str, mut times: Vec<Duration>) {
    times.sort_unstable();
    let percentile = |percent: usize| times[(times.len() - 1) * percent / 100].as_nanos() as f64;
    report.record(
        case,
        &[
            (OURS, percentile(50)),
            ("its 99th percentile", percentile(99)),
        ],
    );
}
