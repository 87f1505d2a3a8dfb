use std::process::Command;
use std::str::FromStr;
use std::sync::Arc;

use pinfold_backend::cgroup::{CgroupError, Hierarchy, Limits};
use pinfold_backend::{BackendError, Child, Place, Placement, Shortfall};
use pinfold_os_sim::{Sim, SimCgroups, SimOptions};
use pinfold_placement::{Grant, JobSpec, Memory, Task};
use pinfold_topo_model::Topology;

pub(crate) const MIB: u64 = 1 << 20;

pub(crate) fn set<T: FromStr<Err: std::fmt::Debug>>(list: &str) -> T {
    list.parse().unwrap()
}

/// Node `n` has CPUs `4n` to `4n + 3` and 64 MiB. Nodes 0 and 1 are near each other, as are 2 and
/// 3.
pub(crate) fn machine() -> Topology {
    let mut machine = set::<Topology>("pack:2 numa:2 core:4 pu:1").description();
    machine
        .nodes
        .iter_mut()
        .for_each(|node| node.bytes = Some(64 * MIB));
    let distance = |from: u32, to: u32| [10, 12, 32, 32][(from ^ to) as usize];
    machine.distances = Some(
        (0..4)
            .map(|from| (0..4).map(|to| distance(from, to)).collect())
            .collect(),
    );
    Topology::new(machine).unwrap()
}

pub(crate) fn sim() -> Sim {
    Sim::new(machine())
}

pub(crate) fn sim_of(cgroups: SimCgroups, (major, minor): (u32, u32)) -> Sim {
    Sim::with_options(
        machine(),
        SimOptions::default().cgroups(cgroups).release(major, minor),
    )
}

/// Each way of mounting cgroups, on old and new kernels.
pub(crate) const KERNELS: [(SimCgroups, (u32, u32)); 4] = [
    (SimCgroups::V2, (6, 12)),
    (SimCgroups::V2, (5, 10)),
    (SimCgroups::V1, (6, 6)),
    (SimCgroups::V1NoPrefix, (4, 18)),
];

pub(crate) fn kernels() -> [Sim; 4] {
    KERNELS.map(|(cgroups, release)| sim_of(cgroups, release))
}

pub(crate) fn hierarchy(sim: &Sim) -> Hierarchy {
    Hierarchy::find(Arc::new(sim.clone())).unwrap()
}

pub(crate) fn limits(cpus: &str, nodes: &str) -> Limits {
    Limits::new(set(cpus), set(nodes))
}

/// A task on each of these lists of CPUs.
pub(crate) fn grant(tasks: &[&str]) -> Grant {
    let task = |(rank, cpus): (u32, &&str)| {
        let mut task = Task::new(Some(set(cpus)), Memory::default());
        task.rank = rank;
        task
    };
    let tasks: Vec<Task> = (0..).zip(tasks).map(task).collect();
    let cpus = tasks.iter().flat_map(|task| &task.cpus).collect();
    Grant::new(cpus, JobSpec::tasks(tasks.len() as u32), tasks)
}

pub(crate) fn on(cpus: &str) -> Placement {
    Placement::new().cpus(set(cpus))
}

pub(crate) fn spawn(sim: &Sim, placement: Placement) -> Result<Child, BackendError> {
    sim.spawn(placement, Command::new("solver"))
}

pub(crate) fn shortfall<T: std::fmt::Debug>(result: Result<T, BackendError>) -> Shortfall {
    match result {
        Err(BackendError::NotGranted { shortfall, .. }) => *shortfall,
        other => panic!("{other:?} is no shortfall"),
    }
}

pub(crate) fn refusal<T: std::fmt::Debug>(result: Result<T, BackendError>) -> CgroupError {
    match result {
        Err(BackendError::Cgroup(error)) => *error,
        other => panic!("{other:?} is no refusal by the hierarchy"),
    }
}

/// The logged calls that changed something since the log was last taken, one on each line.
pub(crate) fn changes(sim: &Sim) -> String {
    let calls = sim
        .take_calls()
        .into_iter()
        .filter(|call| call.call.changes_state());
    calls.map(|call| format!("{call}\n")).collect()
}
