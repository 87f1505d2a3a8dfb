use std::collections::BTreeSet;
use std::sync::Arc;

use pinfold_backend::kernel::{Call, Errno};
use pinfold_contract::{self as contract, Reach, Verdict};
use pinfold_os_sim::{Sim, SimFault, SimOptions};

use crate::support::{KERNELS, machine, sim};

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
    for ((cgroups, (major, minor)), expected) in KERNELS.into_iter().zip(expected) {
        let options = SimOptions::default().cgroups(cgroups).release(major, minor);
        let sim = &Sim::with_options(machine(), options.lasting_children(true));
        let before = sim.state();
        assert_eq!(needs(sim, Reach::WholeMachine), expected);
        assert_eq!(sim.state(), before);
    }
}

#[test]
fn checks_of_limited_reach_touch_no_cgroup() {
    let sim = sim();
    assert_eq!(
        needs(&sim, Reach::OwnProcesses),
        ["cgroups", "lasting children"]
    );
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
