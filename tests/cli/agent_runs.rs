//! Runs the example agent, for the tests here and in the guest.

#[path = "../../examples/agent.rs"]
pub(crate) mod example;

use std::path::Path;
use std::sync::Arc;

use pinfold::cgroup::Hierarchy;
use pinfold::{Backend, Sim, SimCgroups, SimOptions, Topology};

/// What the first or the second agent logs.
pub(crate) fn life(number: u8, backend: Arc<dyn Backend>, file: &Path) -> String {
    let mut log = Vec::new();
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().build().unwrap();
    match number {
        1 => runtime.block_on(example::first(backend, file, &mut log)),
        _ => runtime.block_on(example::second(backend, file, &mut log)),
    }
    .unwrap();
    String::from_utf8(log).unwrap()
}

/// Each job that runs, with the affinity of each of its processes, as the kernel has them.
pub(crate) fn running(backend: Arc<dyn Backend>) -> String {
    let hierarchy = Hierarchy::find(backend.clone()).unwrap();
    let mut lines = String::new();
    for found in hierarchy.jobs().unwrap() {
        let job = hierarchy.adopt(&found.user, &found.name).unwrap();
        let processes = job.processes().unwrap().into_iter();
        let cpus: Vec<_> = processes
            .map(|pid| backend.affinity(pid).unwrap().to_string())
            .collect();
        let limits = job.granted().unwrap();
        let (quota, memory) = (limits.max_millicpus, limits.memory_bytes);
        lines += &format!(
            "# {} runs on {cpus:?}, within {quota:?} and {memory:?}\n",
            found.name
        );
    }
    lines
}

/// The logs of the first and the second agent, and the jobs that run after each.
pub(crate) fn simulated(machine: Topology, cgroups: SimCgroups) -> String {
    let options = SimOptions::default()
        .lasting_children(true)
        .cgroups(cgroups);
    let (mut sim, mut log) = (Sim::with_options(machine, options), String::new());
    let directory = tempfile::tempdir().unwrap();
    for number in [1, 2] {
        log += &life(
            number,
            Arc::new(sim.clone()),
            &directory.path().join("state.json"),
        );
        sim = sim.restart();
        log += &running(Arc::new(sim.clone()));
    }
    log
}

/// The log with `N` for each amount that a job used. One that is not known stays `null`.
pub(crate) fn without_amounts(log: &str) -> String {
    let line = |line: &str| match line.split_once(" used ") {
        Some((job, usage)) => {
            let usage: serde_json::Value = usage.parse().unwrap();
            let known = |key: &str| if usage[key].is_null() { "null" } else { "N" };
            let (time, peak) = (known("cpu_time"), known("peak_memory_bytes"));
            format!(
                "{job} used {time}, {peak} and {} kills\n",
                usage["oom_kills"]
            )
        }
        None => format!("{line}\n"),
    };
    log.lines().map(line).collect()
}
