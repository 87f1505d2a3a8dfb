//! Each call of each scenario fails in turn.

use std::sync::Arc;

use pinfold_backend::cgroup::{Hierarchy, Job, Leftovers, Partition, Step};
use pinfold_backend::kernel::{CgroupFs, Errno, Paging, Processes, Region};
use pinfold_backend::{BackendError, Pid, Place, Placement, Signal};
use pinfold_os_sim::{Sim, SimCgroups, SimFault};
use pinfold_placement::MemoryPolicy::{Bind, Interleave};
use pinfold_topo_model::NodeId;

use crate::support::{KERNELS, MIB, grant, hierarchy, limits, machine, on, sim_of, spawn};

type Outcome = Result<(), BackendError>;

/// A machine with a job running, and a process of three threads outside it.
struct Fixture {
    sim: Sim,
    hierarchy: Hierarchy,
    job: Job,
    step: Step,
    outsider: Pid,
}

fn fixture(sim: Sim) -> Fixture {
    let hierarchy = hierarchy(&sim);
    let job = hierarchy
        .start_job("ann", "1", &limits("0-7", "0-1").with_memory(32 * MIB))
        .unwrap();
    let step = job.start_step("0", &limits("2-5", "0-1")).unwrap();
    spawn(&sim, on("3").cgroup(&step)).unwrap();
    spawn(&sim, Placement::new().cgroup(&step)).unwrap();
    let outsider = spawn(&sim, on("8-9")).unwrap().pid();
    sim.start_thread(sim.start_thread(outsider).unwrap())
        .unwrap();
    sim.place_thread(on("1-14").memory(Interleave, crate::support::set("2-3")))
        .unwrap();
    Fixture {
        sim,
        hierarchy,
        job,
        step,
        outsider,
    }
}

fn v2() -> Sim {
    sim_of(SimCgroups::V2, (6, 12))
}

/// Runs `scenario` once for each of its calls with that call failing. It must then fail and leave
/// the machine as it was, unless the call only served to verify.
fn is_atomic_on<T>(
    new_sim: impl Fn() -> Sim,
    scenario: impl Fn(&Fixture) -> Result<T, BackendError>,
) {
    let dry_run = fixture(new_sim());
    dry_run.sim.take_calls();
    let kept = scenario(&dry_run).unwrap();
    let (calls, done) = (dry_run.sim.take_calls(), dry_run.sim.state());
    drop(kept);
    assert!(calls.len() > 2);
    for (index, call) in calls.iter().enumerate() {
        let fixture = fixture(new_sim());
        let before = fixture.sim.state();
        fixture
            .sim
            .inject_after(index as u64, SimFault::FailNext(Errno::EIO));
        match scenario(&fixture) {
            Err(error) => assert_eq!(
                fixture.sim.state(),
                before,
                "{call} failed, and so: {error}"
            ),
            Ok(_kept) => {
                assert!(
                    !call.call.changes_state(),
                    "the failure of {call} was ignored"
                );
                assert_eq!(fixture.sim.state(), done, "{call} failed");
            }
        }
    }
}

fn is_atomic<T>(scenario: impl Fn(&Fixture) -> Result<T, BackendError>) {
    for (cgroups, release) in KERNELS {
        is_atomic_on(|| sim_of(cgroups, release), &scenario);
    }
}

fn full_placement(fixture: &Fixture) -> Placement {
    on("4-5")
        .memory(Bind, NodeId(1).into())
        .cgroup(&fixture.step)
}

#[test]
fn spawning() {
    is_atomic(|fixture| spawn(&fixture.sim, full_placement(fixture).die_with_parent(true)));
}

#[test]
fn placing_the_caller() {
    is_atomic(|fixture| fixture.sim.place_thread(full_placement(fixture)).map(drop));
    is_atomic(|fixture| fixture.sim.bind_to_node(NodeId(2)).map(drop));
}

#[test]
fn placing_a_running_process() {
    is_atomic(|fixture| fixture.sim.place_process(fixture.outsider, on("10")));
    is_atomic(|fixture| {
        fixture
            .sim
            .place_process(fixture.outsider, on("4-5").cgroup(&fixture.step))
    });
}

#[test]
fn placing_a_range() {
    is_atomic(|fixture| {
        let region = Region::new(1 << 30, 1 << 16);
        fixture.sim.populate(region)?;
        fixture
            .sim
            .place_range(region, Placement::new().memory(Bind, NodeId(1).into()))
    });
}

#[test]
fn starting_a_job() {
    for user in ["ann", "bob"] {
        is_atomic(|fixture| {
            fixture
                .hierarchy
                .start_job(user, "2", &limits("6-11", "1-2").with_memory(MIB))
        });
        is_atomic_on(v2, |fixture| {
            fixture.hierarchy.start_job(
                user,
                "2",
                &limits("10-11", "2").with_partition(Partition::Isolated),
            )
        });
    }
}

#[test]
fn starting_a_step() {
    is_atomic(|fixture| {
        fixture
            .job
            .start_step("1", &limits("6-7", "1").with_memory(MIB))
    });
}

#[test]
fn resizing() {
    is_atomic(|fixture| {
        fixture
            .job
            .resize(&limits("3-4,12-15", "1,3").with_memory(16 * MIB))
    });
    is_atomic(|fixture| fixture.step.resize(&limits("0-3", "0")));
    is_atomic_on(v2, |fixture| {
        fixture
            .job
            .resize(&limits("2-8", "0-1").with_partition(Partition::Exclusive))
    });
}

#[test]
fn weighing_and_limiting_cpu_time() {
    let shares = |cpus| {
        limits(cpus, "0-1")
            .with_millicpus(500)
            .with_max_millicpus(1500)
    };
    for (cgroups, release) in &KERNELS[..3] {
        let new_sim = || sim_of(*cgroups, *release);
        is_atomic_on(new_sim, |fixture| {
            fixture.hierarchy.start_job("bob", "2", &shares("9"))
        });
        is_atomic_on(new_sim, |fixture| fixture.job.start_step("1", &shares("1")));
        is_atomic_on(new_sim, |fixture| fixture.job.resize(&shares("0-9")));
    }
}

#[test]
fn applying_a_grant() {
    let [old, new] = [["2-3", "4-5"], ["8-9", "4,6"]].map(|tasks| grant(&tasks));
    is_atomic(|fixture| fixture.job.apply(&machine(), &old, &new));
}

#[test]
fn opening_a_delegated_scope() {
    let open = |fail: Option<u64>| {
        let sim = sim_of(SimCgroups::Systemd, (6, 1));
        sim.seek_delegation("/sys/fs/cgroup".as_ref()).unwrap();
        sim.place_thread(on("3")).unwrap();
        let before = sim.state();
        sim.take_calls();
        fail.into_iter()
            .for_each(|index| sim.inject_after(index, SimFault::FailNext(Errno::EIO)));
        let opened = Hierarchy::find(Arc::new(sim.clone()));
        (sim, before, opened)
    };
    let (sim, _, opened) = open(None);
    opened.unwrap();
    for index in 0..sim.take_calls().len() as u64 {
        let (sim, before, opened) = open(Some(index));
        assert!(opened.is_err(), "call {index}");
        // Once cpusets are enabled they stay so, and the caller stays in its leaf, still bound.
        let after = sim.state();
        assert!(
            after == before
                || after.contains(
                    "CPUs 3, first-touch, in /sys/fs/cgroup/pinfold-100.scope/pinfold-launchers"
                ),
            "call {index}: {after}"
        );
        Hierarchy::find(Arc::new(sim))
            .unwrap()
            .start_job("ann", "1", &limits("0", "0"))
            .unwrap();
    }
}

/// A job from start to end, with tasks, a daemon and a resize.
fn run_whole_job(fixture: &Fixture, partition: Partition) -> Outcome {
    let sim = &fixture.sim;
    let job = fixture.hierarchy.start_job(
        "ann",
        "2",
        &limits("10-13", "2-3").with_partition(partition),
    )?;
    let step = job.start_step("0", &limits("10-13", "2-3").with_memory(8 * MIB))?;
    for cpu in ["10", "11"] {
        let task = step.add_task(cpu, &limits(cpu, "2"))?;
        sim.fork(spawn(sim, Placement::new().cgroup(&task))?.pid())
            .unwrap_or(Pid(0));
    }
    job.resize(&limits("10-12", "2").with_partition(partition))?;
    step.end(Leftovers::Kill)?;
    job.end()
}

/// Injects a fault before each call in turn. One collection must then restore the earlier state.
fn is_collected(fault: impl Fn(Pid) -> SimFault) {
    let shared = KERNELS[1..]
        .iter()
        .map(|&kernel| (kernel, Partition::Shared));
    for ((cgroups, release), partition) in shared.chain([(KERNELS[0], Partition::Exclusive)]) {
        let new_fixture = || fixture(sim_of(cgroups, release));
        let dry_run = new_fixture();
        dry_run.sim.take_calls();
        run_whole_job(&dry_run, partition).unwrap();
        let calls = dry_run.sim.take_calls();
        let first_task = calls
            .iter()
            .find(|call| call.arguments == "solver")
            .unwrap()
            .caller;
        for (index, call) in calls.iter().enumerate() {
            let fixture = new_fixture();
            let before = fixture.sim.state();
            fixture.sim.inject_after(index as u64, fault(first_task));
            let outcome = run_whole_job(&fixture, partition);
            fixture.sim.heal();
            assert_eq!(fixture.hierarchy.collect().unwrap().kept, []);
            let after = fixture.sim.state();
            assert_eq!(after, before, "at {call} on {release:?}: {outcome:?}");
            fixture.sim.signal(fixture.outsider, Signal(0)).unwrap();
        }
    }
}

#[test]
fn a_job_with_one_failed_call_is_collected() {
    is_collected(|_| SimFault::FailNext(Errno::EIO));
}

#[test]
fn a_job_whose_owner_is_killed_at_any_call_is_collected() {
    is_collected(|_| SimFault::FailAll(Errno::EIO));
}

#[test]
fn a_job_whose_task_dies_at_any_call_is_collected() {
    is_collected(SimFault::Dies);
}

#[test]
fn a_failed_undo_is_reported() {
    let fixture = fixture(v2());
    fixture.sim.inject_after(2, SimFault::FailAll(Errno::EIO));
    let placed = fixture
        .sim
        .place_thread(on("4").memory(Bind, NodeId(1).into()));
    assert!(
        matches!(placed, Err(BackendError::NotGranted { .. })),
        "{placed:?}"
    );
    fixture.sim.heal();
    fixture.sim.inject_after(3, SimFault::FailAll(Errno::EIO));
    let placed = fixture
        .sim
        .place_thread(on("4").memory(Bind, NodeId(1).into()));
    assert!(
        matches!(placed, Err(BackendError::NotUndone { .. })),
        "{placed:?}"
    );
}
