//! Creating a step, attaching a process and removing the step, beside the same raw file writes.
//! Cgroups are made only in the guest, so anywhere else this boots one for each version.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use pinfold::cgroup::{Hierarchy, Leftovers, Limits};
use pinfold::{Place, Placement, Signal};

use crate::guest;
use crate::measure::{OURS, Report, Subject};

pub(crate) fn run(report: &mut Report) -> Result<()> {
    if guest::is_inside()? {
        return measure(report);
    }
    ["v2", "v1"]
        .into_iter()
        .try_for_each(|boot| relay(report, boot))
}

fn relay(report: &mut Report, boot: &str) -> Result<()> {
    #[derive(serde::Deserialize)]
    struct Row {
        case: String,
        subject: String,
        ns: f64,
    }
    let log = guest::benchmark(boot, "cgroup --json")?;
    let rows: Vec<Row> = serde_json::from_str(&log).context("the guest printed no results")?;
    for case in rows.chunk_by(|a, b| a.case == b.case) {
        let times: Vec<_> = case
            .iter()
            .map(|row| (row.subject.as_str(), row.ns))
            .collect();
        report.record(&case[0].case, &times);
    }
    Ok(())
}

/// The least that makes a step, moves a process in and out, and removes it. `trees` has the job's
/// directory and the process's own in each tree, that of the cpusets first.
fn raw_step(trees: &[(PathBuf, PathBuf)], is_v2: bool, pid: &str) -> Result<()> {
    let steps: Vec<PathBuf> = trees.iter().map(|(job, _)| job.join("raw")).collect();
    steps.iter().try_for_each(fs::create_dir)?;
    fs::write(steps[0].join("cpuset.mems"), "0-3")?;
    fs::write(steps[0].join("cpuset.cpus"), "4-7")?;
    if !is_v2 {
        fs::write(steps[0].join("cpuset.memory_migrate"), "1")?;
    }
    for group in steps.iter().chain(trees.iter().map(|(_, home)| home)) {
        fs::write(group.join("cgroup.procs"), pid)?;
    }
    Ok(steps.iter().try_for_each(fs::remove_dir)?)
}

/// On version 1 a step is also counted in the trees of memory and CPU time, and can be frozen.
fn other_trees(cpuset: &Path) -> Result<Vec<(PathBuf, PathBuf)>> {
    let top = Path::new("/sys/fs/cgroup");
    let below = cpuset.strip_prefix(top.join("cpuset"))?;
    let twin = |tree| (top.join(tree).join(below), top.join(tree));
    let freezer = fs::read_dir(top.join("freezer"))?.flatten();
    let tracker = freezer.map(|entry| entry.path()).find(|path| path.is_dir());
    let tracker = tracker.context("the job has no group in the freezer's tree")?;
    Ok(vec![
        twin("memory"),
        twin("cpu,cpuacct"),
        (tracker, top.join("freezer")),
    ])
}

fn measure(report: &mut Report) -> Result<()> {
    let backend = pinfold::native_backend();
    let hierarchy = Hierarchy::find(backend.clone())?;
    let is_v2 = hierarchy.base().join("cgroup.controllers").exists();
    let version = if is_v2 { "v2" } else { "v1" };
    // With every node in the step, no pages migrate, which would hide all other costs.
    let limits = Limits::new("4-7".parse()?, "0-3".parse()?);
    let job = hierarchy.start_job("bench", "1", &limits)?;
    let mut sleep = Command::new("sleep");
    sleep.arg("600");
    let process = backend.spawn(Placement::new().die_with_parent(true), sleep)?;
    let pid = process.pid().to_string();

    let ours = || -> Result<()> {
        let step = job.start_step("0", &limits)?;
        backend.place_process(process.pid(), Placement::new().cgroup(&step))?;
        Ok(step.end(Leftovers::MoveOut)?)
    };
    let mut trees = vec![(job.path().to_owned(), hierarchy.base().to_owned())];
    if !is_v2 {
        trees.extend(other_trees(job.path())?);
    }
    let raw = || raw_step(&trees, is_v2, &pid);
    let subjects = [
        Subject::new(OURS, || ours().unwrap()),
        Subject::new("raw writes", || raw().unwrap()),
    ];
    report.compare(
        &format!("cgroup {version}: create a step, attach a process, move it out, remove"),
        subjects,
    );
    process.signal(Signal::KILL)?;
    process.wait()?;
    Ok(job.end()?)
}
