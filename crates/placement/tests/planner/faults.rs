//! Breaks a valid plan in each way that the checker knows, and expects the matching fault.

use pinfold_placement::{
    Cluster, Fault, Host, HostOrder, JobSpec, Layout, LayoutFault, Ledger, MemoryPolicy, Plan,
    check, plan,
};
use pinfold_topo_model::{Level, NodeId, Topology};
use serde_json::json;

use crate::support::{changed, job, machine, planned, set};

/// Two sockets of 8 cores with siblings n and n+16, and 4 GPUs. CPU 31 is outside the cgroup and 15
/// outside the affinity.
fn restricted() -> Topology {
    changed(&machine("gpu4-switched.json"), |facts| {
        (facts.allowed_cpus, facts.inherited_cpus) = (Some(set("0-30")), Some(set("0-14,16-30")));
        facts.memory_limit = Some(400 << 30);
    })
}

macro_rules! rejects {
    ($($name:ident: $job:expr, $damage:expr => $fault:pat $(if $guard:expr)?,)*) => {$(
        #[test]
        fn $name() {
            let machine = restricted();
            let mut plan = planned(&machine, $job);
            let damage: fn(&mut Plan) = $damage;
            damage(&mut plan);
            let faults = check(&machine, &plan.job, &plan).unwrap_err();
            assert!(faults.0.iter().any(|fault| matches!(fault, $fault $(if $guard)?)), "{faults:?}");
        }
    )*};
}

fn give(plan: &mut Plan, cpus: &str) {
    plan.tasks[1].cpus = Some(set(cpus));
}

rejects! {
    a_job_without_meaning: "tasks=2", |plan| plan.job.smt = Some(0) => Fault::InvalidJob(_),
    a_location_that_is_not_there: "tasks=2", |plan| plan.job.within = "package:7".parse().ok() => Fault::NoSuchLocation(_),
    a_missing_task: "tasks=2", |plan| drop(plan.tasks.pop()) => Fault::TaskCount { asked: 2, planned: 1 },
    a_rank_twice: "tasks=2", |plan| plan.tasks[1].rank = 0 => Fault::Misnumbered { place: 1, .. },
    a_local_rank_twice: "tasks=2", |plan| plan.tasks[1].local_rank = 0 => Fault::Misnumbered { place: 1, .. },
    a_host_that_is_not_there: "tasks=2", |plan| plan.tasks[1].host = 1 => Fault::NoSuchHost { rank: 1, host: 1 },
    an_unbound_task: "tasks=2", |plan| plan.tasks[1].cpus = None => Fault::Unbound { rank: 1 },
    an_empty_set: "tasks=2", |plan| give(plan, "") => Fault::NoCpus { rank: 1 },
    an_offline_cpu: "tasks=2", |plan| give(plan, "8,32") => Fault::Offline { rank: 1, .. },
    a_cpu_outside_the_cgroup: "tasks=2", |plan| give(plan, "8,31") => Fault::OutsideCgroup { rank: 1, .. },
    a_cpu_outside_the_affinity: "tasks=2", |plan| give(plan, "8,15") => Fault::OutsideAffinity { rank: 1, .. },
    a_cpu_outside_within: "tasks=2; within='0-3'", |plan| give(plan, "4") => Fault::OutsideAffinity { rank: 1, .. },
    a_reserved_cpu: "tasks=2; reserve='8'", |plan| give(plan, "8-9") => Fault::Reserved { rank: 1, .. },
    a_shared_cpu: "tasks=2", |plan| give(plan, "7-8") => Fault::Overlap { rank: 1, other: 0, .. },
    a_shared_whole_core: "tasks=2; cpus=1; whole_cores=true", |plan| {
        plan.tasks[0].cpus = Some(set("0"));
        give(plan, "16");
    } => Fault::Overlap { .. },
    too_few_cores: "tasks=2; cores=2", |plan| give(plan, "5,21") => Fault::WrongSize { asked: 2, planned: 1, .. },
    too_many_cpus: "tasks=2; cpus=2", |plan| give(plan, "4-6") => Fault::WrongSize { asked: 2, planned: 3, .. },
    half_a_core: "tasks=2; cores=1", |plan| give(plan, "5") => Fault::PartialCore { rank: 1, .. },
    a_second_thread: "tasks=2; cpus=2; smt=1", |plan| give(plan, "5,21") => Fault::PastSmt { limit: 1, .. },
    a_narrow_binding: "tasks=2; cores=1; bind='numa'", |plan| give(plan, "5,21") => Fault::NotWidened { rank: 1, .. },
    other_cpus_than_listed: "cpu_list=['0', '1']", |plan| give(plan, "2") => Fault::NotAsListed { rank: 1, .. },
    two_nodes_for_one: "tasks=2; cpus=8; require_one='numa'", |plan| give(plan, "8-11,24-27") => Fault::NotInOne { .. },
    a_missing_role: "tasks=2; roles={comm=1}", |plan| drop(plan.tasks[1].roles.remove("comm")) => Fault::WrongRole { problem, .. } if problem == "is missing",
    a_role_outside_its_task: "tasks=2; roles={comm=1}", |plan| drop(plan.tasks[1].roles.insert("comm".into(), set("0"))) => Fault::WrongRole { problem, .. } if problem == "has CPUs that are not the task's",
    roles_that_overlap: "tasks=2; roles={comm=1}", |plan| drop(plan.tasks[1].roles.insert("comm".into(), set("8,24"))) => Fault::WrongRole { problem, .. } if problem == "shares CPUs with another",
    a_role_of_another_size: "tasks=2; roles={comm=1}", |plan| _ = plan.job.roles.insert("comm".into(), 2) => Fault::WrongRole { problem, .. } if problem == "has the wrong size",
    a_role_that_was_not_asked_for: "tasks=2; roles={comm=1}", |plan| plan.job.roles.clear() => Fault::WrongRole { problem, .. } if problem == "is not one of the job's",
    a_missing_gpu: "gpus=1", |plan| plan.tasks[1].devices.clear() => Fault::DeviceCount { asked: 1, planned: 0, .. },
    a_display_for_a_gpu: "gpus=1", |plan| plan.tasks[1].devices[0].pci = "0000:03:00.0".parse().unwrap() => Fault::UnusableDevice { rank: 1, .. },
    a_shared_gpu: "gpus=1", |plan| plan.tasks[1].devices = plan.tasks[0].devices.clone() => Fault::SharedDevice { rank: 1, other: 0, .. },
    gpus_without_a_link: "gpus=2", |plan| plan.job.require_linked = true => Fault::NotLinked { .. },
    another_policy: "tasks=2", |plan| plan.tasks[1].memory.policy = MemoryPolicy::Bind => Fault::WrongPolicy { rank: 1, .. },
    a_policy_without_nodes: "tasks=2; mem_policy='bind'", |plan| plan.tasks[1].memory.nodes = Default::default() => Fault::NoNodes { rank: 1 },
    a_node_that_is_not_there: "tasks=2; mem_policy='bind'", |plan| plan.tasks[1].memory.nodes = NodeId(2).into() => Fault::UnusableNodes { rank: 1, .. },
    a_far_node: "tasks=2; mem_policy='bind'", |plan| plan.tasks[1].memory.nodes = NodeId(0).into() => Fault::WrongNodes { rank: 1, .. },
    memory_that_is_not_counted: "tasks=2; memory='1G'", |plan| plan.tasks[1].charges.clear() => Fault::WrongCharge { rank: 1, .. },
    an_overfull_node: "tasks=2; memory='150G'", |plan| plan.tasks[1].charges[0].node = NodeId(0) => Fault::NodeOverfull { node: NodeId(0), .. },
    memory_past_the_cgroups: "tasks=2; memory='150G'", |plan| plan.job.memory = "250G".parse().ok() => Fault::PastMemoryLimit { .. },
}

/// As `rejects`, for the layout of two tasks, one on each node.
macro_rules! rejects_layout {
    ($($name:ident: $job:literal, $damage:expr => $fault:pat $(if $guard:expr)?,)*) => {
        rejects! {$(
            $name: concat!("tasks=2; ", $job), |plan| {
                let damage: fn(&mut Layout) = $damage;
                damage(&mut plan.layouts[0]);
            } => Fault::Layout { host: 0, fault: $fault } $(if $guard)?,
        )*}
    };
}

rejects_layout! {
    a_layout_for_no_host: "arenas={budget='1G'}", |layout| layout.hosts.clear() => LayoutFault::Count(0),
    arenas_that_are_strict_unasked: "arenas={budget='1G'}", |layout| layout.strict = true => LayoutFault::NotAsAsked(what) if what == "strictness",
    arenas_that_prefault_unasked: "arenas={budget='1G'}", |layout| layout.prefault = true => LayoutFault::NotAsAsked(what) if what == "prefaulting",
    arenas_under_best_effort_unasked: "arenas={budget='1G'}", |layout| layout.best_effort = true => LayoutFault::NotAsAsked(what) if what == "best effort",
    arenas_without_their_huge_pages: "arenas={budget='1G', huge_pages='thp'}", |layout| layout.huge_pages = None => LayoutFault::NotAsAsked(what) if what == "huge pages",
    an_arena_that_was_not_asked_for: "banks={}", |layout| layout.arenas.push(Default::default()) => LayoutFault::NotAsAsked(what) if what == "arenas",
    unequal_replicas: "arenas={budget='1G', per='replica'}", |layout| layout.arenas[1].bytes /= 2 => LayoutFault::NotAsAsked(what) if what == "equal replicas",
    too_many_arenas: "arenas={budget='1G'}", |layout| layout.arenas.resize(Layout::MAX_ARENAS + 1, Default::default()) => LayoutFault::TooManyArenas(4097),
    arenas_past_their_budget: "arenas={budget='1G'}", |layout| layout.arenas[1].bytes += Layout::BASE_PAGE => LayoutFault::WrongTotal { .. },
    arenas_short_of_their_budget: "arenas={budget='1G'}", |layout| layout.arenas[1].bytes /= 2 => LayoutFault::WrongTotal { .. },
    arenas_past_their_percentage: "arenas={budget='10%'}", |layout| layout.arenas[1].bytes *= 4 => LayoutFault::WrongTotal { .. },
    an_arena_that_ends_within_a_page: "arenas={budget='1G'}", |layout| layout.arenas[1].bytes -= 4096 => LayoutFault::Misaligned { arena: 1, .. },
    an_arena_on_a_node_that_is_not_there: "arenas={budget='1G'}", |layout| layout.arenas[1].nodes = NodeId(2).into() => LayoutFault::WrongNodes { arena: 1, .. },
    an_arena_on_two_nodes: "arenas={budget='1G'}", |layout| _ = layout.arenas[1].nodes.insert(NodeId(0)) => LayoutFault::WrongNodes { arena: 1, .. },
    an_arena_for_a_task_on_other_cpus: "arenas={budget='1G'}", |layout| layout.arenas[1].tasks = vec![0, 1] => LayoutFault::WrongSharers { arena: 1 },
    an_arena_on_a_far_node: "arenas={budget='1G'}", |layout| layout.arenas[1].nodes = NodeId(0).into() => LayoutFault::Remote { arena: 1, home: NodeId(1) },
    an_arena_without_shards: "arenas={budget='1G'}", |layout| layout.arenas[1].shards = 0 => LayoutFault::WrongShards { arena: 1, .. },
    shards_that_are_too_small: "arenas={budget='1G', min_shard='200M'}", |layout| layout.arenas[1].shards = 3 => LayoutFault::WrongShards { shards: 3, most: 2, .. },
    an_arena_without_its_fallback: "arenas={budget='1G'}", |layout| layout.arenas[1].fallback.clear() => LayoutFault::WrongFallback { arena: 1 },
    a_strict_arena_with_a_fallback: "arenas={budget='1G', strict=true}", |layout| layout.arenas[1].fallback.push(NodeId(0)) => LayoutFault::WrongFallback { arena: 1 },
    a_task_without_an_arena: "arenas={budget='1G'}", |layout| drop(layout.arenas.pop()) => LayoutFault::Unserved { local_rank: 1 },
    too_few_banks: "banks={count=4}", |layout| layout.banks[1].banks = 2 => LayoutFault::WrongBanks { set: 1 },
    buffers_that_share_a_cache_line: "banks={buffer_size=100}", |layout| layout.banks[1].buffer_bytes = 100 => LayoutFault::WrongBanks { set: 1 },
    banks_on_a_far_node: "banks={}", |layout| layout.banks[1].node = NodeId(0) => LayoutFault::MisplacedBanks { set: 1, node: NodeId(0) },
    a_task_without_banks: "banks={}", |layout| drop(layout.banks.pop()) => LayoutFault::WrongGroup { local_rank: 1 },
    a_task_in_two_sets_of_banks: "banks={}", |layout| layout.banks[0].tasks.push(1) => LayoutFault::WrongGroup { local_rank: 1 },
    an_arena_that_overfills_its_node: "memory='150G'; arenas={budget='1G'}", |layout| layout.arenas[1].bytes = 150 << 30 => LayoutFault::NodeOverfull { node: NodeId(1), .. },
    an_arena_past_the_cgroups_limit: "memory='190G'; arenas={budget='1G'}", |layout| layout.arenas[1].bytes = 30 << 30 => LayoutFault::PastLimit { .. },
}

rejects! {
    two_layouts_for_a_host: "banks={}", |plan| plan.layouts.push(plan.layouts[0].clone()) => Fault::Layout { fault: LayoutFault::Count(2), .. },
    banks_that_were_not_asked_for: "banks={}", |plan| plan.job.banks = None => Fault::Layout { fault: LayoutFault::NotAsAsked(what), .. } if what == "banks",
}

/// The faults of a plan whose tasks have these CPUs, on two packages of two nodes of four cores,
/// of which 6 and 7 are isolated.
fn faults_with(keys: &str, shares: &str, change: fn(&mut Plan)) -> Vec<Fault> {
    let machine = changed(
        &machine("pack:2 numa:2(memory=8GiB) l3:1 core:4 pu:1"),
        |facts| facts.isolated_cpus = set("6-7"),
    );
    let tasks = shares
        .split(' ')
        .zip(0..)
        .map(|(cpus, rank)| json!({"rank": rank, "host": 0, "local_rank": rank, "cpus": cpus}));
    let tasks: Vec<_> = tasks.collect();
    let job = job(&format!("tasks={}; {keys}", tasks.len()));
    let mut plan = Plan::from_json(&json!({"version": 1, "tasks": tasks}).to_string()).unwrap();
    change(&mut plan);
    check(&machine, &job, &plan)
        .err()
        .map_or(Vec::new(), |faults| faults.0)
}

/// Each case has a job, CPUs that `check` accepts, and CPUs that it rejects with exactly this
/// fault.
macro_rules! accepts_and_rejects {
    ($($name:ident: $job:literal, $good:literal, $bad:literal => $fault:pat $(if $guard:expr)?,)*) => {$(
        #[test]
        fn $name() {
            assert_eq!(faults_with($job, $good, |_| {}), []);
            let faults = faults_with($job, $bad, |_| {});
            assert!(matches!(faults[..], [$fault]), "{faults:?}");
        }
    )*};
}

accepts_and_rejects! {
    isolated_cpus_unasked: "cores=2", "4-5", "5-6" => Fault::Isolated { rank: 0, .. },
    isolated_cpus_of_a_named_node: "cores=2; within='numa:1 7'", "5,7", "5-6" => Fault::Isolated { .. },
    isolated_cpus_of_a_listed_node: "cpu_list=['numa:1']", "4-5", "4-7" => Fault::Isolated { .. },
    widening_to_isolated_cpus: "cores=1; bind='numa'", "4-5", "4-7" => Fault::Isolated { .. },
    a_job_with_only_isolated_cpus_is_widened: "cores=1; bind='numa'; reserve='0-5,8-15'", "6-7", "6" => Fault::NotWidened { .. },
    cyclic_in_blocks: "cores=1; distribute='package=cyclic'", "0 8 1 9", "0 1 8 9" => Fault::OutOfTurn { rank: 2 },
    cyclic_backwards: "cores=1; distribute='package=cyclic'", "0 8", "8 0" => Fault::OutOfTurn { rank: 1 },
    an_inner_level_out_of_turn: "cores=1; distribute='package=cyclic,numa=cyclic'", "0 8 4 12", "0 12 4 8" => Fault::OutOfTurn { rank: 3 },
    a_job_without_a_size_out_of_turn: "distribute='package=cyclic'", "0-2 8-11 3-5 12-15", "0-2 3-5 8-11 12-15" => Fault::OutOfTurn { rank: 2 },
    cyclic_skips_only_a_full_node: "cores=2; distribute='numa=cyclic'", "0-1 4-5 8-9 12-13 2-3 10-11", "0-1 4-5 8-9 12-13 2-3 14-15" => Fault::PassedOver { rank: 5, .. },
    block_going_back: "cores=2; distribute='numa=block'", "0-1 2-3 4-5", "0-1 4-5 2-3" => Fault::OutOfTurn { rank: 2 },
    block_moving_on_early: "cores=3; distribute='numa=block'", "0-2 8-10", "0-2 12-14" => Fault::PassedOver { rank: 1, .. },
    spread_numbered_out_of_position: "cores=1; distribute='spread'", "0 4 8 12", "0 8 4 12" => Fault::OutOfTurn { rank: 2 },
    spread_in_one_package: "cores=1; distribute='spread'", "0 8", "0 4" => Fault::PassedOver { level: Level::Package, .. },
    spread_in_one_node_of_each: "cores=1; distribute='spread'", "0 4 8 12", "0 1 8 12" => Fault::PassedOver { level: Level::Numa, .. },
    fcyclic_in_one_package: "cores=2; distribute='package=fcyclic'", "0,8 1,9", "0,8 1-2" => Fault::PassedOver { rank: 1, .. },
    fcyclic_inside_cyclic: "cores=2; distribute='package=cyclic,numa=fcyclic'", "0,4 8,12", "0,4 8-9" => Fault::PassedOver { rank: 1, .. },
    an_oversubscribed_order: "cores=4; oversubscribe=true; distribute='numa=cyclic'", "0-3 8-11 12-15 0-3", "8-11 0-3 12-15 8-11" => Fault::OutOfTurn { rank: 1 },
}

#[test]
fn other_jobs_and_a_resize_excuse_an_order() {
    let cyclic = "cores=1; distribute='package=cyclic'";
    assert_ne!(
        faults_with(cyclic, "0 1", |plan| plan.held = set("8-14")),
        []
    );
    assert_eq!(
        faults_with(cyclic, "0 1", |plan| plan.held = set("8-15")),
        []
    );
    assert_eq!(faults_with(cyclic, "8 0", |plan| plan.resized = true), []);
}

#[test]
fn only_what_other_jobs_held_excuses_a_narrow_binding() {
    let machine = machine("numa:2 core:4 pu:1");
    let mut ledger = Ledger::default();
    ledger
        .admit(&machine, "other", &job("cpu_list=['0,4']"))
        .unwrap();
    let mut plan = ledger
        .fit(&machine, &job("cores=1; bind='numa'"))
        .unwrap()
        .grant
        .plan;
    assert_eq!(check(&machine, &plan.job, &plan), Ok(()));

    plan.held = set("");
    let faults = check(&machine, &plan.job, &plan).unwrap_err().0;
    assert!(
        matches!(faults[..], [Fault::NotWidened { .. }]),
        "{faults:?}"
    );
}

#[test]
fn hosts_that_are_crowded_or_out_of_order() {
    let cluster = Cluster::new(vec![machine("core:4 pu:1")], Host::numbered(2).unwrap()).unwrap();
    let good = plan(&cluster, &JobSpec::tasks(4)).unwrap();
    let faults = |job: &JobSpec| check(&cluster, job, &good).unwrap_err().0;

    let crowded = faults(&job("tasks=4; tasks_per_host='1,3'"));
    assert!(
        crowded.contains(&Fault::CrowdedHost {
            host: 0,
            limit: 1,
            planned: 2
        }),
        "{crowded:?}"
    );
    let mut cyclic = JobSpec::tasks(4);
    cyclic.host_order = HostOrder::Plane(1);
    assert!(faults(&cyclic).contains(&Fault::OutOfOrder { rank: 2, host: 1 }));
}
