//! Compares what pinfold reads from real machines with what hwloc reports for them.

mod facts;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use pinfold::job::Binding;
use pinfold::{CpuSet, Devices, JobSpec, Level, Location, MemoryPolicy, Topology};
use serde::Deserialize;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The folder that holds machines/{sysfs,xml} and reference/hwloc-calc.jsonl
    shared: PathBuf,
}

impl Args {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let mut machines = Vec::new();
        for (folder, extension) in [("machines/sysfs", "tar.gz"), ("machines/xml", "xml")] {
            let folder = self.shared.join(folder);
            for entry in fs::read_dir(&folder).with_context(|| folder.display().to_string())? {
                let facts = entry?.path();
                if let Some(stem) = facts.to_string_lossy().strip_suffix(".facts.json") {
                    machines.push((format!("{stem}.{extension}"), facts.clone()));
                }
            }
        }
        machines.sort();
        let machines = machines
            .iter()
            .map(|(source, facts)| (source.clone(), check_machine(Path::new(source), facts)));
        let machines_pass = tally("machines", machines);

        let reference = self.shared.join("reference");
        let cases = fs::read_to_string(reference.join("hwloc-calc.jsonl"))?;
        let cases: Vec<Calculation> = cases
            .lines()
            .map(serde_json::from_str)
            .collect::<Result<_, _>>()?;
        let cases_pass = tally(
            "hwloc-calc cases",
            cases
                .iter()
                .map(|case| (case.id.clone(), case.check(&reference))),
        );
        Ok(ExitCode::from(u8::from(!(machines_pass && cases_pass))))
    }
}

/// Prints each failure and the score. Returns true if there were cases and all passed.
fn tally(what: &str, results: impl Iterator<Item = (String, Result<()>)>) -> bool {
    let (mut passed, mut total) = (0, 0);
    for (name, result) in results {
        total += 1;
        match result {
            Ok(()) => passed += 1,
            Err(error) => println!("{name}: {error:#}"),
        }
    }
    println!("{passed} of {total} {what}");
    total > 0 && passed == total
}

fn check_machine(source: &Path, expected: &Path) -> Result<()> {
    let topology = pinfold::load(source, Devices::Read)?;
    facts::compare(
        &facts::of(&topology),
        &serde_json::from_slice(&fs::read(expected)?)?,
    )?;
    ensure!(
        Topology::from_json(&topology.to_json())?.description() == topology.description(),
        "its JSON reads back as another machine"
    );
    check_plans(&topology)?;
    let scratch = tempfile::tempdir()?;
    check_lstopo_round_trip(&topology, scratch.path()).context("as lstopo reads our XML")?;
    if source
        .extension()
        .is_some_and(|extension| extension == "gz")
    {
        check_unpacked_and_captured(source, &topology, scratch.path())?;
    }
    Ok(())
}

/// Jobs that fit any machine must be placed, and every plan must pass the checker.
fn check_plans(topology: &Topology) -> Result<()> {
    let cpus = topology.inherited_cpus().len() as u32;
    let mut jobs = Vec::from([1, 2, 3, 7, cpus].map(|tasks| JobSpec::tasks(tasks.min(cpus))));
    jobs.push(
        JobSpec::tasks(1)
            .cores(1)
            .mem_policy(MemoryPolicy::Interleave),
    );
    jobs.push(
        JobSpec::tasks(cpus.min(4))
            .cpus(cpus / cpus.min(4))
            .mem_policy(MemoryPolicy::Bind),
    );
    let mut spread = JobSpec::tasks(cpus.div_ceil(2)).cpus(1);
    spread.distribute = "spread".parse()?;
    let mut wide = JobSpec::tasks(cpus.min(2));
    wide.bind = Some(Binding::To(Level::Numa));
    let mut oversubscribed = JobSpec::tasks(2 * cpus + 1);
    oversubscribed.oversubscribe = true;
    jobs.extend([spread, wide, oversubscribed]);
    for job in jobs {
        let named = || serde_json::to_string(&job).unwrap_or_default();
        let plan = pinfold::plan(topology, &job).with_context(named)?;
        pinfold::check(topology, &job, &plan).with_context(named)?;
    }
    Ok(())
}

/// Has `lstopo` load our XML and write its own, which must hold the same facts.
fn check_lstopo_round_trip(topology: &Topology, scratch: &Path) -> Result<()> {
    let file = scratch.join("machine.xml");
    fs::write(&file, topology.to_xml())?;
    let output = Command::new("lstopo-no-graphics")
        .args(["--disallowed", "--whole-io", "--of", "xml", "--input"])
        .arg(&file)
        .env("HWLOC_DEBUG_CHECK", "1")
        .output()
        .context("cannot run lstopo-no-graphics")?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success() && stderr.is_empty(), "{stderr}");
    let theirs = Topology::from_xml(str::from_utf8(&output.stdout)?)?;
    let (theirs, mut ours) = (facts::of(&theirs), facts::of(topology));
    // hwloc sorts siblings by their lowest CPU, even where the source had another order.
    let mut unordered = topology.description();
    unordered.order = None;
    ours["logical_order"] = facts::of(&Topology::new(unordered)?)["logical_order"].take();
    // XML cannot say that PCI was looked at and nothing found.
    if topology.devices().is_some_and(<[_]>::is_empty) {
        ours["devices"].take();
    }
    facts::compare(&theirs, &ours)
}

fn check_unpacked_and_captured(archive: &Path, topology: &Topology, scratch: &Path) -> Result<()> {
    let mut tar = Command::new("tar");
    tar.args(["--strip-components=1", "-xzf"])
        .arg(archive)
        .arg("-C")
        .arg(scratch);
    ensure!(tar.status()?.success(), "tar cannot unpack it");
    ensure!(
        pinfold::load(scratch, Devices::Read)?.description() == topology.description(),
        "unpacked, it is another machine"
    );
    let capture = scratch.join("capture.tar.gz");
    fs::write(&capture, pinfold::capture(scratch)?)?;
    ensure!(
        pinfold::load(capture, Devices::Read)?.description() == topology.description(),
        "captured, it is another machine"
    );
    Ok(())
}

/// One recorded run of `hwloc-calc`.
#[derive(Deserialize)]
struct Calculation {
    id: String,
    topology: String,
    args: Vec<String>,
    cpus: CpuSet,
}

impl Calculation {
    fn check(&self, reference: &Path) -> Result<()> {
        let machine = pinfold::load(
            reference.join(format!("topologies/{}.xml", self.topology)),
            Devices::Skip,
        )?;
        let (flags, terms): (Vec<&str>, Vec<&str>) = self
            .args
            .iter()
            .map(String::as_str)
            .partition(|arg| arg.starts_with("--"));
        let location: Location = terms.join(" ").parse()?;
        let mut cpus = if flags.contains(&"--physical-input") {
            location.resolve_physical(&machine)?
        } else {
            location.resolve_logical(&machine)?
        };
        if flags.contains(&"--single") {
            cpus = cpus.first().into_iter().collect();
        }
        ensure!(
            cpus == self.cpus,
            "{location} gives {cpus}, not {}",
            self.cpus
        );
        Ok(())
    }
}
