//! The example agent on the simulator. `tests/guest/agent.rs` expects the same log on Linux.

use std::process::Command;
use std::sync::Arc;

use pinfold::cgroup::Hierarchy;
use pinfold::{Signal, Sim, SimCgroups, SimOptions};

use crate::agent_runs::{example, life, simulated, without_amounts};
use crate::support::Finish;

#[test]
fn jobs_survive_a_restart_and_shared_jobs_shrink_for_others() {
    let expected = r#"web: started on CPUs 0-3
web: moved to CPUs 3
batch: started on CPUs 0-2
idle: no room (Busy)
# batch runs on ["0-2"], within None and None
# web runs on ["3", "3"], within Some(1000) and Some(134217728)
batch: adopted on CPUs 0-2
web: adopted on CPUs 3
batch: preempted by urgent
batch: used N, N and 0 kills
web: moved to CPUs 0-3
web: moved to CPUs 1-3
urgent: started on CPUs 0
urgent: used N, N and 0 kills
web: moved to CPUs 0-3
web: used N, N and 0 kills
"#;
    for cgroups in [SimCgroups::V2, SimCgroups::V1] {
        let log = simulated("core:4 pu:1".parse().unwrap(), cgroups);
        assert_eq!(without_amounts(&log), expected, "{cgroups:?}");
    }
}

#[test]
fn variables_choose_its_backend() {
    if std::env::var_os("PINFOLD_BACKEND").is_some_and(|backend| backend == "sim") {
        return example::main().unwrap();
    }
    let mut again = Command::new(std::env::current_exe().unwrap());
    again.args([
        "--exact",
        "agent::variables_choose_its_backend",
        "--nocapture",
    ]);
    again
        .env("PINFOLD_BACKEND", "sim")
        .env("PINFOLD_TOPOLOGY", "core:8 pu:1");
    let log = again.succeeds();
    assert!(log.contains("batch: adopted on CPUs 0-6\n"), "{log}");
}

#[test]
fn a_job_that_ended_while_no_agent_ran_is_accounted_for_and_frees_its_cpus() {
    let options = SimOptions::default().lasting_children(true);
    let sim = Sim::with_options("core:4 pu:1".parse().unwrap(), options);
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("state.json");
    life(1, Arc::new(sim.clone()), &file);
    let sim = Arc::new(sim.restart());
    let batch = Hierarchy::find(sim.clone())
        .unwrap()
        .adopt("agent", "batch");
    batch.unwrap().signal(Signal::KILL).unwrap();

    let log = life(2, sim, &file);
    assert!(
        log.contains("batch: used") && !log.contains("preempted"),
        "{log}"
    );
}
