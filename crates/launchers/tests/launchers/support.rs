//! Plans from launchers' flags, in a few words.

use std::io;

use pinfold_launchers::{FlagError, Launch};
use pinfold_placement::{Cluster, Host, Plan, Task, check, plan};
use pinfold_topo_model::Topology;

/// CPUs 0-7 and 8-15 are the packages, and a core's threads are adjacent.
pub(crate) fn machine() -> Topology {
    Topology::from_synthetic("pack:2 numa:1 core:4 pu:2").unwrap()
}

pub(crate) fn gpu_machine() -> Topology {
    include_str!("../../../../fixtures/machines/gpu8-crossed.json")
        .parse()
        .unwrap()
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
