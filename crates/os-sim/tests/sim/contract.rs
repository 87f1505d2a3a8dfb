use std::collections::BTreeSet;
use std::sync::Arc;

use pinfold_backend::kernel::{Call, Errno};
use pinfold_contract::{self as contract, Reach, Verdict};
use pinfold_os_sim::{Sim, SimFault};

use crate::support::{kernels, sim};

/// What the checks that could not run needed. None may fail.
fn needs(sim: &Sim, reach: Reach) -> Vec<&'static str> {
    let mut needs = BTreeSet::new();
    for (name, verdict) in contract::run(Arc::new(sim.clone()), reach) {
        match verdict {
            Verdict::Passed => {}
            Verdict::Needs(what) => drop(needs.insert(what)),
            Verdict::Failed(problem) => panic!("{name}: {problem}"),
        }
    }
    needs.into_iter().collect()
}

#[test]
fn every_simulated_kernel_keeps_the_contract() {
    let (v1, v2) = ("cgroup version 1", "cgroup version 2");
    let expected: [&[&str]; 4] = [&[v1], &["Linux 6.7", v1], &[v2], &[v2]];
    for (sim, expected) in kernels().iter().zip(expected) {
        let before = sim.state();
        assert_eq!(needs(sim, Reach::WholeMachine), expected);
        assert_eq!(sim.state(), before);
    }
}

#[test]
fn checks_of_limited_reach_touch_no_cgroup() {
    let sim = sim();
    assert_eq!(needs(&sim, Reach::OwnProcesses), ["cgroups"]);
    assert!(
        sim.take_calls()
            .iter()
            .all(|call| ![Call::Mkdir, Call::Write].contains(&call.call))
    );
}

#[test]
fn a_backend_that_cannot_read_back_fails_the_contract() {
    let sim = sim();
    sim.inject(SimFault::FailEvery(Call::GetAffinity, Errno::EIO));
    let verdicts = contract::run(Arc::new(sim), Reach::OwnProcesses);
    assert!(matches!(
        verdicts[0],
        ("an_affinity_reads_back", Verdict::Failed(_))
    ));
}
