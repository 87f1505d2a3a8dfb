//! The example agent on the simulator. `tests/guest/agent.rs` holds Linux to the same log.

use std::process::Command;

use pinfold::SimCgroups;

use crate::agent_runs::{example, simulated, without_amounts};
use crate::support::Finish;

#[test]
fn its_jobs_outlive_it_and_shared_ones_make_way() {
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
