//! Machines, jobs and plans for the tests.

use std::io;

use pinfold_launchers::{FlagError, Launch, SeeGpus, VisibilityError, resource_variables};
use pinfold_placement::{Cluster, Host, JobSpec, Plan, Task, check, plan};
use pinfold_topo_model::Topology;

/// CPUs 0-7 and 8-15 are the packages, and a core's threads are adjacent.
pub(crate) fn machine() -> Topology {
    Topology::from_synthetic("pack:2 numa:1 core:4 pu:2").unwrap()
}

pub(crate) fn gpu_machine() -> Topology {
    fixture("gpu8-crossed.json")
}

pub(crate) fn cluster(machine: Topology, hosts: u32) -> Cluster {
    Cluster::new(vec![machine], Host::numbered(hosts).unwrap()).unwrap()
}

/// The line starts with its launcher, and any file that it names holds `file`.
pub(crate) fn launch(line: &str, file: &str) -> Result<Launch, FlagError> {
    let read = |_: &str| io::Result::Ok(file.to_owned());
    if line.contains("srun") {
        Launch::srun(line, read)
    } else {
        Launch::mpirun(line, read)
    }
}

/// The checked plan, or why there is none.
pub(crate) fn planned(cluster: &Cluster, line: &str, file: &str) -> Result<Plan, String> {
    let job = launch(line, file)
        .map_err(|error| error.to_string())?
        .job(cluster)
        .map_err(|error| error.to_string())?;
    let plan = plan(cluster, &job).map_err(|error| error.to_string())?;
    assert_eq!(check(cluster, &job, &plan), Ok(()), "{line}");
    Ok(plan)
}

/// Each rank as `HOST:CPUS`.
pub(crate) fn places(plan: &Plan) -> String {
    let place = |task: &Task| {
        format!(
            "{}:{}",
            task.host,
            task.cpus
                .as_ref()
                .map_or("unbound".to_owned(), ToString::to_string)
        )
    };
    plan.tasks.iter().map(place).collect::<Vec<_>>().join(" ")
}

/// A machine of `fixtures/machines`.
pub(crate) fn fixture(name: &str) -> Topology {
    let path = format!(
        "{}/../../fixtures/machines/{name}",
        env!("CARGO_MANIFEST_DIR")
    );
    std::fs::read_to_string(path).unwrap().parse().unwrap()
}

/// A job file on one line, with `;` between its keys.
pub(crate) fn job(keys: &str) -> JobSpec {
    JobSpec::parse(&keys.replace(';', "\n")).unwrap()
}

pub(crate) fn plan_job(machine: &Topology, keys: &str) -> Plan {
    plan_job_in(machine, keys, "").unwrap()
}

/// The checked plan of a [`job`] on the GPUs that an environment leaves visible.
pub(crate) fn plan_job_in(
    machine: &Topology,
    keys: &str,
    environment: &str,
) -> Result<Plan, VisibilityError> {
    let mut job = job(keys);
    job.see_gpus(machine, lookup(environment))?;
    let plan = plan(machine, &job).unwrap();
    check(machine, &job, &plan).unwrap();
    Ok(plan)
}

/// An environment written `A=1 B=2`, in which the first mention counts.
pub(crate) fn lookup(environment: &str) -> impl Fn(&str) -> Option<String> {
    |name| {
        environment
            .split(' ')
            .find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    }
}

pub(crate) fn variables(machine: &Topology, plan: &Plan, rank: usize) -> String {
    variables_in(machine, plan, rank, "")
}

/// A task's variables: `NAME=VALUE` for each that is set, and then `-NAME` for each that is
/// removed.
pub(crate) fn variables_in(
    machine: &Topology,
    plan: &Plan,
    rank: usize,
    environment: &str,
) -> String {
    let variables = resource_variables(
        machine,
        &plan.job,
        &plan.tasks[rank],
        &plan.tasks,
        lookup(environment),
    );
    let set = variables
        .set
        .iter()
        .map(|(name, value)| format!("{name}={value}"));
    let removed = variables.removed.keys().map(|name| format!("-{name}"));
    set.chain(removed).collect::<Vec<_>>().join(" ")
}

/// A machine with these devices. Each is its PCI bus, or `BUS:SLOT`, and the rest of its JSON entry
/// with single quotes.
pub(crate) fn with_devices(devices: &[(&str, &str)]) -> Topology {
    let entry = |(place, more): &(&str, &str)| {
        let slot = if place.contains(':') { "" } else { ":00" };
        format!(
            r#"{{"pci": "0000:{place}{slot}.0", "cpus": "0-7", {}}}"#,
            more.replace('\'', "\"")
        )
    };
    let entries = devices.iter().map(entry).collect::<Vec<_>>().join(",");
    Topology::from_json(&format!(
        r#"{{"version": 1, "cpus": "0-7", "devices": [{entries}]}}"#
    ))
    .unwrap()
}
