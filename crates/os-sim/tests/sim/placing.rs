//! Placing children, threads and processes where the kernel gives less, late or not at all.

use std::process::Command;
use std::thread;

use pinfold_backend::kernel::{Call, Errno, Paging, Threads};
use pinfold_backend::{
    Backend, BackendError, Exit, Outcome, Place, Placement, Shortfall, Unsupported,
};
use pinfold_os_sim::{Sim, SimCgroups, SimFault};
use pinfold_placement::MemoryPolicy::{Bind, Interleave, Prefer, Weighted};
use pinfold_topo_model::{CpuId, Devices, NodeId, Topology};

use crate::support::{MIB, machine, on, set, shortfall, sim, sim_of, spawn};

/// A container with CPUs 2-5 and nodes 0-1.
fn container() -> Sim {
    let mut machine = machine().description();
    (machine.allowed_cpus, machine.allowed_nodes) = (Some(set("2-5")), Some(set("0-1")));
    Sim::new(Topology::new(machine).unwrap())
}

#[test]
fn the_log_shows_each_call_of_a_spawn() {
    let sim = sim();
    let mut command = Command::new("solver");
    command.args(["--mesh", "wing tip\n"]);
    let child = sim
        .spawn(
            on("4-7").memory(Bind, set("1")).die_with_parent(true),
            command,
        )
        .unwrap();
    assert_eq!(
        child.report().to_string(),
        "(simulated) cgroup not needed; CPUs applied; memory policy applied"
    );
    assert_eq!(child.wait(), Ok(Exit::Code(0)));
    let log: Vec<_> = sim.take_calls().iter().map(ToString::to_string).collect();
    let expected = [
        "[100] read allowed nodes -> 0-3",
        "[100] fork -> 101",
        "[101] set_pdeathsig signal 9",
        "[101] sched_setaffinity 101 4-7",
        "[101] sched_getaffinity 101 -> 4-7",
        "[101] set_mempolicy bind:1",
        "[101] get_mempolicy -> bind:1",
        r#"[101] exec solver --mesh "wing tip\n""#,
        "[100] wait 101 -> exit status 0",
    ];
    assert_eq!(log, expected);
}

#[test]
fn what_other_tools_narrow_silently_is_refused_with_its_cause() {
    let sim = container();
    let cases = [
        (
            on("0-3"),
            "cannot set the CPUs: asked for CPUs 0-3, but the kernel grants 2-3 (0-1: outside the cpuset)",
        ),
        (
            on("2,99"),
            "cannot set the CPUs: asked for CPUs 2,99, but the kernel grants 2 (99: offline or absent)",
        ),
        (
            on("0,99"),
            "cannot set the CPUs: asked for CPUs 0,99, but the kernel grants none (0: outside the cpuset) (99: offline or absent)",
        ),
        (
            Placement::new().memory(Bind, set("1-2")),
            "cannot set the memory policy: asked for bind:1-2, but of those nodes the kernel grants 1; the others are absent, have no memory or are outside the cpuset",
        ),
    ];
    for (placement, message) in cases {
        assert_eq!(
            spawn(&sim, placement.clone()).unwrap_err().to_string(),
            message
        );
        assert_eq!(
            sim.place_thread(placement).unwrap_err().to_string(),
            message
        );
    }
    assert!(sim.take_calls().iter().all(|call| call.call != Call::Exec));
    assert_eq!(sim.state(), container().state());
}

#[test]
fn a_node_out_of_reach_is_refused() {
    let sim = container();
    assert_eq!(
        sim.bind_to_node(NodeId(2)).unwrap_err(),
        BackendError::NodeOutOfReach(NodeId(2))
    );
    assert_eq!(
        sim.bind_to_node(NodeId(9)).unwrap_err(),
        BackendError::NoSuchNode(NodeId(9))
    );
}

#[test]
fn ids_at_the_edges_of_words_are_placed() {
    let sim = Sim::new(set("numa:128 core:16 pu:1"));
    for node in [0, 63, 64, 127].map(NodeId) {
        sim.bind_to_node(node).unwrap();
        assert_eq!(sim.policy().unwrap().nodes, node.into());
        assert_eq!(sim.current_cpu(), Ok(CpuId(node.0 * 16)));
    }
    sim.place_thread(on("0-2047")).unwrap();
}

#[test]
fn under_docker_the_default_works_and_a_policy_names_the_cause() {
    let sim = sim();
    sim.inject(SimFault::Docker);
    assert_eq!(
        spawn(&sim, on("0-3")).unwrap().report().warnings().count(),
        0
    );
    assert!(sim.take_calls().iter().all(|call| call.result.is_ok()));

    let bound = on("0-3").memory(Bind, set("0"));
    let message = spawn(&sim, bound.clone()).unwrap_err().to_string();
    assert!(
        message.contains("set_mempolicy bind:0: operation not permitted")
            && message.contains("CAP_SYS_NICE"),
        "{message}"
    );
    let child = spawn(&sim, bound.best_effort(true)).unwrap();
    assert_eq!(child.report().cpus, Outcome::Applied);
    assert!(
        matches!(&child.report().memory, Outcome::Dropped(why) if matches!(**why, Shortfall::Denied(_)))
    );
}

#[test]
fn under_docker_a_bind_to_the_only_node_succeeds() {
    let sim = Sim::new(set("core:8 pu:1"));
    sim.inject(SimFault::Docker);
    assert_eq!(
        sim.bind_to_node(NodeId(0)).unwrap().report().memory,
        Outcome::NotNeeded
    );
    for policy in [Bind, Prefer, Interleave] {
        let placement = on("1").memory(policy, set("0"));
        let child = spawn(&sim, placement.clone()).unwrap();
        assert_eq!(child.report().memory, Outcome::NotNeeded);
        assert_eq!(
            sim.place_process(child.pid(), placement).unwrap().memory,
            Outcome::NotNeeded
        );
    }
}

#[test]
fn capabilities_come_from_the_real_calls() {
    let sim = sim_of(SimCgroups::V2, (5, 10));
    let before = sim.state();
    let can = sim.capabilities().unwrap();
    assert!(
        can.bind.is_ok()
            && can.prefer.is_ok()
            && can.move_pages.is_ok()
            && can.migrate_pages.is_ok()
    );
    assert!(can.weighted.is_err() && can.prefer_many.unwrap().is_err());
    assert_eq!(sim.state(), before);

    sim.inject(SimFault::FailEvery(Call::SetPolicy, Errno::EPERM));
    let can = sim.capabilities().unwrap();
    assert!(can.read_policy.is_ok() && can.affinity.is_ok() && can.bind.is_err());
}

#[test]
fn a_policy_that_the_kernel_lacks_is_never_substituted() {
    let sim = sim_of(SimCgroups::V2, (5, 10));
    for policy in [Prefer, Weighted] {
        assert!(matches!(
            shortfall(spawn(&sim, Placement::new().memory(policy, set("0-1")))),
            Shortfall::Unsupported(_)
        ));
    }
}

#[test]
fn what_cannot_be_read_back_is_unverified() {
    let sim = sim();
    sim.inject(SimFault::FailEvery(Call::GetPolicy, Errno::EPERM));
    let child = spawn(&sim, on("0").memory(Bind, set("0"))).unwrap();
    assert!(matches!(child.report().memory, Outcome::Unverified(_)));
    assert_eq!(child.report().warnings().count(), 1);
}

#[test]
fn without_a_backend_only_best_effort_goes_on() {
    let (backend, placement) = (Unsupported::new(4), on("0").memory(Bind, set("0")));
    assert!(matches!(
        shortfall(backend.place_thread(placement.clone())),
        Shortfall::Unsupported(_)
    ));
    assert_eq!(
        backend
            .place_thread(placement.best_effort(true))
            .unwrap()
            .report()
            .warnings()
            .count(),
        2
    );
    assert_eq!(
        backend.capabilities().unwrap().affinity.unwrap_err().errno,
        Errno::ENOSYS
    );
}

#[test]
fn threads_that_start_at_any_moment_are_bound_too() {
    for moment in 0..12 {
        let sim = sim();
        let process = spawn(&sim, Placement::new()).unwrap().pid();
        let worker = sim.start_thread(process).unwrap();
        sim.inject_after(moment, SimFault::StartsThread(worker));
        sim.place_process(process, on("5")).unwrap();
        for thread in sim.threads(process).unwrap() {
            assert_eq!(
                sim.affinity(thread),
                Ok(set("5")),
                "a thread started at call {moment}"
            );
        }
    }
}

#[test]
fn a_process_that_starts_threads_faster_than_they_are_bound_is_reported() {
    let sim = sim();
    let process = spawn(&sim, Placement::new()).unwrap().pid();
    // Each thread starts the next just after the listing, before it is bound itself.
    for generation in 0..100 {
        sim.inject_after(
            2 + 4 * u64::from(generation),
            SimFault::StartsThread(pinfold_backend::Pid(process.0 + generation)),
        );
    }
    assert!(matches!(
        shortfall(sim.place_process(process, on("5"))),
        Shortfall::ThreadsKeptStarting { .. }
    ));
}

#[test]
fn binding_late_reports_the_pages_left_behind() {
    let sim = sim();
    let process = spawn(&sim, on("0")).unwrap().pid();
    sim.touch(process, 8 * MIB).unwrap();
    let first_touch = on("12-15").memory(Default::default(), set("3"));
    assert_eq!(
        sim.place_process(process, first_touch).unwrap().stray_bytes,
        Some(8 * MIB)
    );

    sim.touch(process, 58 * MIB).unwrap();
    let report = sim
        .place_process(
            process,
            on("12-15").memory(Bind, set("3")).best_effort(true),
        )
        .unwrap();
    assert_eq!(report.stray_bytes, Some(2 * MIB), "node 3 is full");
}

#[test]
fn another_users_process_is_told_from_a_missing_one() {
    let sim = sim();
    let child = spawn(&sim, Placement::new()).unwrap();
    sim.inject(SimFault::OtherUsers(child.pid()));
    assert!(matches!(
        shortfall(sim.place_process(child.pid(), on("1"))),
        Shortfall::Denied(_)
    ));
    sim.exit(child.pid(), 3);
    assert_eq!(child.wait(), Ok(Exit::Code(3)));
    assert!(
        matches!(sim.place_process(child.pid(), on("1")), Err(BackendError::Os(error)) if error.errno == Errno::ESRCH)
    );
}

#[test]
fn descendants_inherit_a_placement() {
    let sim = sim();
    let child = spawn(&sim, on("4-5").memory(Interleave, set("1-2")))
        .unwrap()
        .pid();
    let grandchild = sim.fork(sim.start_thread(child).unwrap()).unwrap();
    assert_eq!(sim.affinity(grandchild), Ok(set("4-5")));
    assert_eq!(
        sim.policy_of(grandchild).unwrap().to_string(),
        "interleave:1-2"
    );
}

#[test]
fn real_threads_come_and_go_as_simulated_ones() {
    let sim = sim();
    sim.place_thread(on("3")).unwrap();
    let clone = sim.clone();
    let seen = thread::spawn(move || {
        (
            clone.affinity(clone.current_thread()),
            clone.threads(clone.current_process()),
        )
    });
    let (inherited, threads) = seen.join().unwrap();
    assert_eq!((inherited, threads.unwrap().len()), (Ok(set("3")), 2));
    assert_eq!(sim.threads(sim.current_process()).unwrap().len(), 1);
}

#[test]
fn a_polling_scheduler_sees_its_child_finish() {
    let sim = sim();
    let child = spawn(&sim, Placement::new()).unwrap();
    assert_eq!(
        [child.try_wait(), child.try_wait()],
        [Ok(None), Ok(Some(Exit::Code(0)))]
    );
}

#[test]
fn an_offline_cpu_empties_a_sleeping_threads_affinity_and_resets_a_running_ones() {
    let sim = sim();
    let sleeper = spawn(&sim, on("3")).unwrap().pid();
    sim.place_thread(on("3")).unwrap();
    sim.inject(SimFault::CpuOffline(CpuId(3)));
    assert_eq!(
        sim.topology(Devices::Skip).unwrap().cpus(),
        &set("0-2,4-15")
    );
    assert_eq!(sim.affinity(sleeper), Ok(set("")));
    sim.inject(SimFault::CpuOnline(CpuId(3)));
    assert_eq!(
        [sim.affinity(sleeper), sim.affinity(sim.current_thread())],
        [Ok(set("3")), Ok(set("0-15"))]
    );
}
