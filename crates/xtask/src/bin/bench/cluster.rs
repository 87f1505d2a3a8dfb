//! Planning large jobs, beside Open MPI 5's mapper where that is the `mpirun` on the path. Both
//! sides are whole processes that read the machine from XML and print every rank's place.

use std::hint::black_box;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use pinfold::{Cluster, Host, JobSpec, Outline, Topology};

use crate::exec::{finish, pinfold};
use crate::measure::{OURS, Report, Subject, medians};

const MACHINE: &str = "pack:2 numa:4 l3:2 core:8 pu:2";
const RANKS_PER_HOST: u32 = 128;
const FLAGS: &str = "--map-by core --bind-to core";

pub(crate) fn run(report: &mut Report) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let xml = scratch.path().join("machine.xml");
    std::fs::write(
        &xml,
        pinfold()?
            .args(["topo", "-t", MACHINE, "--format", "xml"])
            .output()?
            .stdout,
    )?;
    let plan = |hosts: u32, launcher: &str, flags: &str| -> Result<Command> {
        let mut command = pinfold()?;
        command
            .args([
                "plan",
                "--format",
                "json",
                "--hosts",
                &hosts.to_string(),
                "-t",
            ])
            .arg(&xml);
        command.args([launcher, &format!("-n {} {flags}", hosts * RANKS_PER_HOST)]);
        Ok(command)
    };
    let mut commands = [
        (OURS, plan(1_000, "--mpirun", FLAGS)?),
        ("with srun's flags", plan(1_000, "--srun", "-c 2")?),
        ("on 10,000 hosts", plan(10_000, "--mpirun", FLAGS)?),
    ];
    commands
        .iter()
        .try_for_each(|(name, command)| print_peak_memory(name, command))?;
    let mut times = medians(
        commands
            .iter_mut()
            .map(|(name, command)| Subject::new(name, || finish(command))),
    );

    let version = Command::new("mpirun").arg("--version").output();
    if version.is_ok_and(|version| version.stdout.starts_with(b"mpirun (Open MPI) 5")) {
        let mut mpirun = Command::new("mpirun");
        mpirun.args([
            "--allow-run-as-root",
            "--runtime-options",
            "donotlaunch",
            "--display",
            "map",
        ]);
        mpirun.args(["--prtemca", "hwloc_use_topo_file"]).arg(&xml);
        for setting in [
            "prte_do_not_resolve 1",
            "plm_ssh_agent false",
            "ras simulator",
            "ras_simulator_num_nodes 1000",
            "ras_simulator_max_slots 0",
        ] {
            mpirun.arg("--prtemca").args(setting.split(' '));
        }
        mpirun.args(format!("-n {} {FLAGS} true", 1_000 * RANKS_PER_HOST).split(' '));
        // It takes too long to be run twice.
        let start = Instant::now();
        print_peak_memory("mpirun 5", &mpirun)?;
        times.push(("mpirun 5", start.elapsed().as_nanos() as f64));
    } else {
        eprintln!("mpirun is not timed: the one on the path is not Open MPI 5");
    }
    report.record("plan 1,000 hosts x 128 ranks, whole process", &times);
    one_rank(report)
}

fn one_rank(report: &mut Report) -> Result<()> {
    let cluster = Cluster::new(
        vec![Topology::from_synthetic(MACHINE)?],
        Host::numbered(8_192)?,
    )?;
    let job = JobSpec::tasks(1 << 20);
    let one = || {
        Outline::new(black_box(&cluster), &job)
            .ok()?
            .task(black_box(1_000_003))
    };
    let all = || pinfold::plan(black_box(&cluster), &job);
    ensure!(
        one().as_ref() == all()?.tasks.get(1_000_003),
        "the two sides give different tasks"
    );
    report.compare(
        "one rank of 1,048,576",
        [Subject::new(OURS, one), Subject::new("the whole plan", all)],
    );
    Ok(())
}

/// Runs a command once under GNU time, whose own memory is too small to hide the command's.
fn print_peak_memory(name: &str, command: &Command) -> Result<()> {
    let mut time = Command::new("time");
    time.args(["--format", "%M"])
        .arg(command.get_program())
        .args(command.get_args());
    let output = time.stdout(Stdio::null()).output().context("GNU time")?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{name}: {errors}");
    let kib: f64 = errors.lines().last().unwrap_or_default().parse()?;
    eprintln!("peak memory, {name}: {:.1} MiB", kib / 1024.0);
    Ok(())
}
