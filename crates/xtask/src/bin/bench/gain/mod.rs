//! What placement buys: real programs, unplaced and under pinfold.
//!
//! Each program times itself, so starting it is not counted. "same threads" is unplaced with
//! pinfold's thread count, which shows how much of a gain is owed to the count alone.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pinfold::{Devices, JobSpec};

use crate::exec::pinfold;
use crate::guest;
use crate::measure::{OURS, Report, Subject};

const SOURCES: &str = "crates/xtask/src/bin/bench/gain";
const THREADS: &str = "OMP_NUM_THREADS";
/// Runs of which the share of local pages is the mean.
const PAGE_RUNS: u32 = 5;

pub(crate) fn run(report: &mut Report) -> Result<()> {
    let machine = pinfold::native_backend().topology(Devices::Skip)?;
    let halves = pinfold::plan(&machine, &JobSpec::tasks(2))?;
    let half = |task| pinfold::launchers::thread_count(&machine, &halves.job, task, &halves.tasks);
    let cores = halves.tasks.iter().map(half).min().unwrap_or(1).to_string();

    let loops = std::env::current_exe()?.with_file_name("gain-loops");
    if !guest::is_inside()? {
        compile(&loops)?;
        for (case, name) in [("barriers", "barriers"), ("a memory-bound loop", "triad")] {
            let subjects = pairs(&loops, name, &cores)?.map(|(name, jobs)| timed(name, jobs));
            report.compare(&format!("two OpenMP jobs with {case}"), subjects);
        }
        train(report, &cores)?;
    }

    if machine.nodes().len() == 1 {
        eprint!("in the guest: {}", guest::benchmark("v2", "gain 2>&1")?);
        return Ok(());
    }
    eprintln!("pages of two OpenMP jobs that are on their thread's node");
    for (name, mut jobs) in pairs(&loops, "pages", &cores)? {
        let sum: f64 = (0..PAGE_RUNS).flat_map(|_| together(&mut jobs)).sum();
        eprintln!("  {name:<20}{:>11.1}%", sum / f64::from(2 * PAGE_RUNS));
    }
    Ok(())
}

fn compile(program: &Path) -> Result<()> {
    let mut cc = Command::new("cc");
    cc.args(["-O2", "-fopenmp", &format!("{SOURCES}/loops.c"), "-o"]);
    let status = cc.arg(program).status().context("cannot start cc")?;
    ensure!(status.success(), "cc cannot build loops.c");
    Ok(())
}

/// Two jobs that know nothing of each other, started in each of three ways.
fn pairs(program: &Path, name: &str, cores: &str) -> Result<[(&'static str, Vec<Command>); 3]> {
    let (mut placed, mut unplaced, mut counted) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..2 {
        let mut run = pinfold()?;
        run.args(["run", "-n", "1", "-c", cores, "--openmp", "--"])
            .arg(program);
        placed.push(run);
        unplaced.push(Command::new(program));
        let mut with_count = Command::new(program);
        with_count.env(THREADS, cores);
        counted.push(with_count);
    }
    let mut pairs = [
        (OURS, placed),
        ("unplaced", unplaced),
        ("same threads", counted),
    ];
    for job in pairs.iter_mut().flat_map(|(_, jobs)| jobs) {
        job.arg(name);
    }
    Ok(pairs)
}

fn train(report: &mut Report, cores: &str) -> Result<()> {
    let script = format!("{SOURCES}/train.py");
    let torchrun = || {
        let mut torchrun = Command::new("torchrun");
        torchrun.args(["--master-addr=127.0.0.1", "--nproc-per-node=2", &script]);
        torchrun.stderr(Stdio::null());
        torchrun
    };
    if Command::new("torchrun").arg("--help").output().is_err() {
        eprintln!("PyTorch is not timed: torchrun is not on the PATH");
        return Ok(());
    }
    let mut placed = pinfold()?;
    placed.args(["run", "--torch", "-n", "2", "--", "python3", &script]);
    placed.stderr(Stdio::null());
    let mut counted = torchrun();
    counted.env(THREADS, cores);
    report.compare(
        "20 training steps of two torch ranks",
        [
            timed(OURS, vec![placed]),
            timed("torchrun", vec![torchrun()]),
            timed("same threads", vec![counted]),
        ],
    );
    Ok(())
}

/// One operation runs the jobs side by side, and takes as long as the slowest says.
fn timed(name: &str, mut jobs: Vec<Command>) -> Subject<'_> {
    let mut once = move || together(&mut jobs).into_iter().fold(0.0, f64::max);
    Subject::timed(name, move |count| {
        Duration::from_secs_f64((0..count).map(|_| once()).sum::<f64>() / 1e9)
    })
}

/// The number that each job prints.
fn together(jobs: &mut [Command]) -> Vec<f64> {
    let start = |job: &mut Command| job.stdout(Stdio::piped()).spawn().expect("the job starts");
    let children: Vec<_> = jobs.iter_mut().map(start).collect();
    let number = |(child, job): (std::process::Child, &Command)| {
        let printed = child.wait_with_output().expect("the job ends").stdout;
        let number = String::from_utf8_lossy(&printed).trim().parse();
        number.unwrap_or_else(|_| panic!("{job:?} printed no number"))
    };
    children.into_iter().zip(&*jobs).map(number).collect()
}
