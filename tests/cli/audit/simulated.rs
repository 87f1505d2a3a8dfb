//! Each finding on the simulator, beside a similar case that is no finding.

use std::process::Command;

use pinfold::audit::{AuditError, audit};
use pinfold::kernel::Threads;
use pinfold::{
    Backend, Devices, JobSpec, MemoryPolicy, Pid, Place, Placement, Plan, Sim, Topology,
};

const MIB: u64 = 1 << 20;

/// Node `n` has CPUs `4n` to `4n + 3`.
fn machine() -> Sim {
    Sim::new("pack:2 numa:2 core:4 pu:1".parse().unwrap())
}

fn on(cpus: &str) -> Placement {
    Placement::new().cpus(cpus.parse().unwrap())
}

fn start(sim: &Sim, placement: impl Into<Placement>, variables: &[(&str, &str)]) -> Pid {
    let mut command = Command::new("solver");
    command.envs(variables.iter().copied());
    sim.spawn(placement, command).unwrap().pid()
}

fn add_threads(sim: &Sim, process: Pid, count: usize, busy: bool) -> Vec<Pid> {
    let threads: Vec<_> = (0..count)
        .map(|_| sim.start_thread(process).unwrap())
        .collect();
    threads
        .iter()
        .for_each(|&thread| sim.set_busy(thread, busy).unwrap());
    threads
}

fn bind(sim: &Sim, thread: Pid, cpus: &str) {
    sim.set_affinity(thread, &cpus.parse().unwrap()).unwrap();
}

fn findings(sim: &Sim, named: &[Pid], plan: Option<&Plan>) -> Vec<String> {
    let audit = audit(sim, named, plan, drop).unwrap();
    audit.findings.iter().map(ToString::to_string).collect()
}

fn planned(sim: &Sim, job: &JobSpec) -> Plan {
    pinfold::plan(&sim.topology(Devices::Skip).unwrap(), job).unwrap()
}

fn launch(sim: &Sim, plan: &Plan) -> Vec<Pid> {
    let start =
        |task: &pinfold::Task| start(sim, task, &[("PINFOLD_RANK", &task.rank.to_string())]);
    plan.tasks.iter().map(start).collect()
}

const NONE: [&str; 0] = [];

#[test]
fn a_job_that_runs_as_planned_has_no_finding() {
    for policy in [
        MemoryPolicy::FirstTouch,
        MemoryPolicy::Bind,
        MemoryPolicy::Prefer,
        MemoryPolicy::Interleave,
    ] {
        let sim = machine();
        let plan = planned(&sim, &JobSpec::tasks(2).mem_policy(policy));
        for task in launch(&sim, &plan) {
            add_threads(&sim, task, 8, true);
            add_threads(&sim, task, 30, false);
            sim.touch(task, 64 * MIB).unwrap();
            sim.fork(task).unwrap();
        }
        assert_eq!(findings(&sim, &[], Some(&plan)), NONE, "{policy}");
        assert_eq!(findings(&sim, &[], None), NONE, "{policy}");
    }
}

#[test]
fn busy_threads_pinned_to_one_cpu_are_stacked() {
    let sim = machine();
    let task = start(&sim, on("0-3"), &[]);
    let threads = add_threads(&sim, task, 3, true);
    threads[..2]
        .iter()
        .for_each(|&thread| bind(&sim, thread, "1"));
    assert_eq!(
        findings(&sim, &[task], None),
        ["stacked: busy threads 102, 103 take turns on CPU 1"]
    );
    sim.set_busy(threads[0], false).unwrap();
    assert_eq!(findings(&sim, &[task], None), NONE);
}

#[test]
fn unpinned_busy_threads_on_isolated_cpus_are_stacked() {
    let mut facts = Topology::from_synthetic("core:8 pu:1")
        .unwrap()
        .description();
    facts.isolated_cpus = "4-7".parse().unwrap();
    let sim = Sim::new(Topology::new(facts).unwrap());
    add_threads(&sim, start(&sim, on("4-7"), &[]), 2, true);
    assert_eq!(
        findings(&sim, &[], None),
        ["stacked: busy threads 102, 103 take turns on CPU 4"]
    );
}

#[test]
fn too_many_busy_threads_are_one_finding() {
    let sim = machine();
    add_threads(&sim, start(&sim, on("0-3"), &[]), 16, true);
    assert_eq!(
        findings(&sim, &[], None),
        ["more threads than CPUs: process 101 has 16 busy threads for CPUs 0-3"]
    );
}

#[test]
fn bound_tasks_overlap_and_unbound_ones_do_not() {
    let sim = machine();
    for placement in [
        on("0-3"),
        on("2-5"),
        on("8"),
        Placement::new(),
        Placement::new(),
    ] {
        start(&sim, placement, &[]);
    }
    assert_eq!(
        findings(&sim, &[], None),
        ["overlap: processes 101, 102 are all bound to CPUs 2-3"]
    );
}

#[test]
fn a_launcher_does_not_overlap_its_tasks_and_a_pipeline_is_one_task() {
    let sim = machine();
    let launcher = start(&sim, on("0-7"), &[]);
    let [first, second, third] = [(); 3].map(|()| sim.fork(launcher).unwrap());
    assert_eq!(findings(&sim, &[launcher], None), NONE);
    assert_eq!(
        findings(&sim, &[first, second], None),
        ["overlap: processes 102, 103 are all bound to CPUs 0-7"]
    );

    bind(&sim, first, "0-3");
    bind(&sim, second, "4-7");
    assert_eq!(findings(&sim, &[launcher], None), NONE);
    bind(&sim, third, "7");
    assert_eq!(
        findings(&sim, &[launcher], None),
        ["overlap: processes 103, 104 are all bound to CPUs 7"]
    );
}

#[test]
fn logins_that_inherit_a_daemons_affinity_do_not_overlap() {
    let sim = machine();
    sim.place_thread(on("0-1")).unwrap();
    for _ in 0..2 {
        start(&sim, Placement::new(), &[]);
    }
    assert_eq!(findings(&sim, &[], None), NONE);
    for rank in ["0", "1"] {
        start(&sim, Placement::new(), &[("PMI_RANK", rank)]);
    }
    assert_eq!(
        findings(&sim, &[], None),
        ["overlap: processes 103, 104 are all bound to CPUs 0-1"]
    );
}

#[test]
fn sharing_that_the_plan_asks_for_is_no_overlap() {
    let sim = machine();
    let mut job = JobSpec::tasks(2).cores(1);
    job.bind = Some("package".parse().unwrap());
    let plan = planned(&sim, &job);
    launch(&sim, &plan);
    assert_eq!(findings(&sim, &[], Some(&plan)), NONE);
    assert_eq!(
        findings(&sim, &[], None),
        ["overlap: processes 101, 102 are all bound to CPUs 0-7"]
    );
}

#[test]
fn memory_touched_before_a_late_binding_is_far() {
    let sim = machine();
    let task = start(&sim, on("12"), &[]);
    sim.touch(task, 22 * MIB).unwrap();
    bind(&sim, task, "0-3");
    sim.touch(task, 78 * MIB).unwrap();
    let far = "far memory: process 101 has 22 of its 100 MiB on nodes 3, far from its CPUs 0-3";
    assert_eq!(findings(&sim, &[], None), [far]);
    sim.touch(task, 200 * MIB).unwrap();
    assert_eq!(findings(&sim, &[], None), NONE);
}

#[test]
fn the_nearest_memory_is_not_far_from_a_node_without_any() {
    let mut facts = Topology::from_synthetic("numa:3 core:2 pu:1")
        .unwrap()
        .description();
    facts.nodes[0].bytes = Some(0);
    facts.distances = Some(vec![vec![10, 30, 12], vec![30, 10, 30], vec![12, 30, 10]]);
    let sim = Sim::new(Topology::new(facts).unwrap());
    for (cpu, node) in [("0", "2"), ("1", "1")] {
        let task = start(
            &sim,
            on(cpu).memory(MemoryPolicy::Bind, node.parse().unwrap()),
            &[],
        );
        sim.touch(task, 8 * MIB).unwrap();
    }
    let far = "far memory: process 102 has 8 of its 8 MiB on nodes 1, far from its CPUs 1";
    assert_eq!(findings(&sim, &[], None), [far]);
}

#[test]
fn a_rank_that_a_library_shrinks_to_one_cpu_has_drifted() {
    let sim = machine();
    let plan = planned(&sim, &JobSpec::tasks(2));
    bind(&sim, launch(&sim, &plan)[1], "8");
    let drift = "drift: process 102 (rank 1) has CPUs 8, and the plan says 8-15";
    assert_eq!(findings(&sim, &[], Some(&plan)), [drift]);
}

#[test]
fn a_lost_policy_misplaced_pages_and_an_unplanned_rank_are_drift() {
    let sim = machine();
    let plan = planned(&sim, &JobSpec::tasks(4).mem_policy(MemoryPolicy::Bind));
    let task = start(&sim, on("4-7"), &[("PMI_RANK", "0")]);
    sim.touch(task, 8 * MIB).unwrap();
    bind(&sim, task, "0-3");
    start(&sim, on("15"), &[("PMI_RANK", "4")]);
    assert_eq!(
        findings(&sim, &[], Some(&plan))[1..],
        [
            "drift: process 101 (rank 0) has memory policy first-touch, and the plan says bind:0",
            "drift: process 101 (rank 0) has 8 MiB on nodes 1, and the plan says bind:0",
            "drift: process 102 has rank 4, and the plan has no such task",
        ]
    );
}

#[test]
fn the_innermost_launchers_ranks_count() {
    let sim = machine();
    let plan = planned(&sim, &JobSpec::tasks(2));
    start(&sim, Placement::new(), &[("SLURM_PROCID", "0")]);
    start(
        &sim,
        &plan.tasks[1],
        &[("SLURM_PROCID", "0"), ("RANK", "1")],
    );
    assert_eq!(findings(&sim, &[], Some(&plan)), NONE);
}

#[test]
fn without_ranks_the_named_processes_are_the_tasks_in_order() {
    for variables in [&[][..], &[("SLURM_PROCID", "0")]] {
        let sim = machine();
        let plan = planned(&sim, &JobSpec::tasks(2));
        let [first, second] = [0, 1].map(|rank| start(&sim, &plan.tasks[rank], variables));
        assert_eq!(findings(&sim, &[first, second], Some(&plan)), NONE);
        assert_eq!(findings(&sim, &[second, first], Some(&plan)).len(), 2);
    }
    let sim = machine();
    let (plan, task) = (planned(&sim, &JobSpec::tasks(2)), start(&sim, on("0"), &[]));
    assert_eq!(
        audit(&sim, &[task], Some(&plan), drop).unwrap_err(),
        AuditError::NoRanks { tasks: 2 }
    );
}

#[test]
fn a_process_that_exits_meanwhile_is_left_out() {
    let sim = machine();
    let [stays, leaves] = [(); 2].map(|()| start(&sim, on("0"), &[]));
    let audit = audit(&sim, &[stays, leaves], None, |_| sim.exit(leaves, 0)).unwrap();
    assert_eq!(
        (audit.processes.len(), audit.gone, audit.findings),
        (1, vec![leaves], vec![])
    );
}

#[test]
fn pages_in_a_planned_arena_are_no_finding() {
    let sim = machine();
    let far = |job: &str| {
        let plan = planned(&sim, &JobSpec::parse(job).unwrap());
        let placement = on("0-7").memory(MemoryPolicy::Bind, "3".parse().unwrap());
        let task = start(&sim, placement, &[("PINFOLD_RANK", "0")]);
        sim.touch(task, 64 * MIB).unwrap();
        findings(&sim, &[task], Some(&plan))
            .iter()
            .any(|finding| finding.starts_with("far"))
    };
    assert!(far("tasks = 2"));
    assert!(!far(
        "tasks = 2\narenas = { budget = '128M', per = 'interleave' }"
    ));
}
