//! Short ways to say a machine, a job and a plan.

use std::path::{Path, PathBuf};

use pinfold_placement::{JobSpec, Plan, Refusal, check, plan};
use pinfold_topo_model::{CpuSet, Description, Topology};

pub(crate) fn fixtures(directory: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../fixtures")
        .join(directory)
}

/// A fixture's file name, or a synthetic description.
pub(crate) fn machine(source: &str) -> Topology {
    let text = if source.contains(':') {
        source.to_owned()
    } else {
        std::fs::read_to_string(fixtures("machines").join(source)).unwrap()
    };
    text.parse().unwrap()
}

pub(crate) fn changed(machine: &Topology, change: impl FnOnce(&mut Description)) -> Topology {
    let mut description = machine.description();
    change(&mut description);
    Topology::new(description).unwrap()
}

pub(crate) fn set(cpus: &str) -> CpuSet {
    cpus.parse().unwrap()
}

/// A job file on one line, with `;` between its keys.
pub(crate) fn job(keys: &str) -> JobSpec {
    JobSpec::parse(&keys.replace(';', "\n")).unwrap()
}

/// A plan that has passed the checker.
#[track_caller]
pub(crate) fn planned(machine: &Topology, keys: &str) -> Plan {
    let job = job(keys);
    let plan = plan(machine, &job).unwrap_or_else(|refusal| panic!("{refusal}"));
    check(machine, &job, &plan).unwrap_or_else(|faults| panic!("{faults}"));
    plan
}

#[track_caller]
pub(crate) fn refused(machine: &Topology, keys: &str) -> Refusal {
    plan(machine, &job(keys)).unwrap_err()
}

/// Each task's CPUs, with a space between tasks.
pub(crate) fn shares(plan: &Plan) -> String {
    let shares = plan.tasks.iter().map(|task| {
        task.cpus
            .as_ref()
            .map_or("unbound".into(), ToString::to_string)
    });
    shares.collect::<Vec<_>>().join(" ")
}

/// Each task's PCI buses and partitions, as in `13+14 02/1`.
pub(crate) fn buses(plan: &Plan) -> String {
    let of_task = |task: &pinfold_placement::Task| {
        let name = |device: &pinfold_placement::AssignedDevice| {
            let partition = device.partition.map(|partition| format!("/{partition}"));
            format!("{:02x}{}", device.pci.bus, partition.unwrap_or_default())
        };
        task.devices.iter().map(name).collect::<Vec<_>>().join("+")
    };
    plan.tasks.iter().map(of_task).collect::<Vec<_>>().join(" ")
}
