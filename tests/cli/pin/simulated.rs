//! Pinning on the simulator, where anything can happen between any two calls.

use std::process::Command;
use std::sync::Arc;

use pinfold::cgroup::{Hierarchy, Limits};
use pinfold::kernel::{Errno, Inspect, Threads};
use pinfold::pin::{Options, Pinned, pin};
use pinfold::{
    CpuSet, ErrorKind, JobSpec, MemoryPolicy, NodeId, Pid, Place, Placement, Sim, SimCgroups,
    SimFault, SimOptions,
};

pub(super) const MIB: u64 = 1 << 20;
/// Node `n` has CPUs `4n` to `4n + 3`.
pub(super) const MACHINE: &str = "pack:2 numa:2(memory=64MiB) core:4 pu:1";

fn machine() -> Sim {
    Sim::new(MACHINE.parse().unwrap())
}

fn on(cpus: &str) -> Placement {
    Placement::new().cpus(cpus.parse().unwrap())
}

fn start(sim: &Sim, placement: Placement) -> Pid {
    sim.spawn(placement, Command::new("solver")).unwrap().pid()
}

fn cpus(sim: &Sim, thread: Pid) -> String {
    sim.affinity(thread).unwrap().to_string()
}

fn options(change: impl FnOnce(&mut Options)) -> Options {
    let mut options = Options::default();
    change(&mut options);
    options
}

fn try_pin(
    sim: &Sim,
    pids: &[Pid],
    job: &str,
    options: &Options,
) -> Result<Pinned, pinfold::Error> {
    let job = JobSpec::parse(&format!("version = 1\n{job}")).unwrap();
    pin(sim, pids, job, options)
}

/// Two processes on CPU 3, each with a thread and a child.
fn two_process_trees(sim: &Sim) -> [[Pid; 3]; 2] {
    [(); 2].map(|()| {
        let process = start(sim, on("3"));
        [
            process,
            sim.start_thread(process).unwrap(),
            sim.fork(process).unwrap(),
        ]
    })
}

#[test]
fn ranks_follow_the_order_of_the_pids_and_old_affinities_are_ignored() {
    let sim = machine();
    let [a, b] = two_process_trees(&sim);
    sim.place_thread(on("0")).unwrap();
    try_pin(&sim, &[b[0], a[0]], "", &Options::default()).unwrap();
    assert_eq!(b.map(|id| cpus(&sim, id)), ["0-7", "0-7", "3"]);
    assert_eq!(a.map(|id| cpus(&sim, id)), ["8-15", "8-15", "3"]);

    try_pin(&sim, &[a[0]], "bind = 'none'", &Options::default()).unwrap();
    assert_eq!(cpus(&sim, a[1]), "0-15");
}

#[test]
fn a_descendant_goes_with_the_nearest_process_that_is_named() {
    let sim = machine();
    let [process, _, child] = two_process_trees(&sim)[0];
    let (sibling, grandchild) = (sim.fork(process).unwrap(), sim.fork(child).unwrap());
    let all = options(|it| it.descendants = true);
    try_pin(&sim, &[child, process], "", &all).unwrap();
    assert_eq!(
        [child, grandchild, process, sibling].map(|id| cpus(&sim, id)),
        ["0-7", "0-7", "8-15", "8-15"]
    );
}

#[test]
fn the_plan_keeps_to_the_cpusets_of_the_processes() {
    for cgroups in [SimCgroups::V1, SimCgroups::V2] {
        let kernel = SimOptions::default().cgroups(cgroups);
        let sim = Sim::with_options(MACHINE.parse().unwrap(), kernel);
        let hierarchy = Hierarchy::find(Arc::new(sim.clone())).unwrap();
        let groups = [("a", "4-7", "1"), ("b", "12-15", "3")].map(|(name, cpus, nodes)| {
            let limits = Limits::new(cpus.parse().unwrap(), nodes.parse().unwrap());
            let job = hierarchy.start_job("ann", name, &limits).unwrap();
            (job.start_step("0", &limits).unwrap(), job)
        });
        let [a, b, c] = [("4", 0), ("4", 0), ("12", 1)]
            .map(|(cpu, group)| start(&sim, on(cpu).cgroup(&groups[group].0)));
        let plain = Options::default();
        try_pin(&sim, &[a, b], "", &plain).unwrap();
        assert_eq!([a, b].map(|id| cpus(&sim, id)), ["4-5", "6-7"]);

        let refusal = try_pin(&sim, &[a, c], "", &plain).unwrap_err();
        assert!(
            refusal.to_string().contains("no CPU in common"),
            "{refusal}"
        );
        try_pin(&sim, &[a, c], "cpu_list = ['7', '13']", &plain).unwrap();
        let refusal = try_pin(&sim, &[a, c], "cpu_list = ['5', '6']", &plain).unwrap_err();
        assert!(
            refusal.to_string().starts_with(&format!("process {c}: ")),
            "{refusal}"
        );
        assert_eq!([a, c].map(|id| cpus(&sim, id)), ["7", "13"]);
    }
}

/// Pins two trees with `faults` set up, and gives whether that succeeded, and how many calls it
/// took.
fn pin_with_faults(faults: impl FnOnce(&Sim, [[Pid; 3]; 2])) -> (bool, u64) {
    let sim = machine();
    let trees @ [a, b] = two_process_trees(&sim);
    sim.take_calls();
    faults(&sim, trees);
    let pinned = try_pin(
        &sim,
        &[a[0], b[0]],
        "",
        &options(|it| it.descendants = true),
    );
    let calls = sim.take_calls();
    sim.heal();
    for (tree, planned) in [(a, "0-7"), (b, "8-15")] {
        let expected = if pinned.is_ok() { planned } else { "3" };
        let living = [tree[0], tree[2]]
            .into_iter()
            .filter(|&id| sim.activity(id, id).is_ok());
        for thread in living.flat_map(|process| sim.threads(process).unwrap()) {
            assert_eq!(cpus(&sim, thread), expected, "{thread}: {pinned:?}");
        }
    }
    (pinned.is_ok(), calls.len() as u64)
}

#[test]
fn whatever_happens_meanwhile_all_threads_are_pinned_or_none() {
    let (_, calls) = pin_with_faults(|_, _| {});
    let mut failures = 0;
    for moment in 0..calls {
        let (pinned, _) =
            pin_with_faults(|sim, [a, _]| sim.inject_after(moment, SimFault::StartsThread(a[1])));
        assert!(pinned);
        let (pinned, _) =
            pin_with_faults(|sim, [_, b]| sim.inject_after(moment, SimFault::Dies(b[2])));
        assert!(pinned);
        let (pinned, _) = pin_with_faults(|sim, [a, b]| {
            sim.inject(SimFault::OtherUsers(b[2]));
            sim.inject_after(moment, SimFault::StartsThread(a[2]));
        });
        assert!(!pinned);
        let fault = SimFault::FailNext(Errno::EIO);
        failures += u32::from(!pin_with_faults(|sim, _| sim.inject_after(moment, fault)).0);
    }
    assert!(failures > 10);
}

#[test]
fn only_the_threads_of_a_name_move() {
    let sim = machine();
    let [a, b] = two_process_trees(&sim);
    sim.name_thread(a[1], "io-1").unwrap();
    let io = options(|it| it.threads = Some("io-[0-9]".into()));
    let refusal = try_pin(&sim, &[a[0], b[0]], "", &io).unwrap_err();
    let names = r#"is named "io-[0-9]"; their names are "solver""#;
    assert_eq!(
        refusal.to_string(),
        format!("no thread of process {} {names}", b[0])
    );

    let pinned = try_pin(&sim, &[a[0]], "within = '8-9'", &io).unwrap();
    assert_eq!(pinned.processes[0].threads, [a[1]]);
    assert_eq!(a.map(|id| cpus(&sim, id)), ["3", "8-9", "3"]);
}

#[test]
fn pages_move_on_request_as_far_as_there_is_room() {
    let sim = machine();
    let (process, filler) = (start(&sim, on("0")), start(&sim, on("8")));
    sim.touch(process, 16 * MIB).unwrap();
    sim.touch(filler, 54 * MIB).unwrap();
    let moving = options(|it| it.move_pages = true);
    let data = |job, options: &Options| {
        let pinned = try_pin(&sim, &[process], job, options)
            .unwrap()
            .processes
            .remove(0);
        (pinned.moved_bytes / MIB, pinned.stray_bytes.unwrap() / MIB)
    };
    assert_eq!(data("within = 'numa:2'", &Options::default()), (0, 16));
    assert_eq!(data("within = 'numa:2'", &moving), (10, 6));
    assert_eq!(data("within = 'package:1'", &moving), (6, 0));
    let expected = [(NodeId(2), 10 * MIB), (NodeId(3), 6 * MIB)];
    assert_eq!(sim.footprint(process).unwrap().bytes, expected.into());

    sim.inject(SimFault::Docker);
    let refusal = try_pin(&sim, &[process], "within = '0'", &moving).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::PermissionDenied);
    assert_eq!(cpus(&sim, process), "8-15");
    let pinned = try_pin(
        &sim,
        &[process],
        "within = '0'\nbest_effort = true",
        &moving,
    )
    .unwrap();
    assert!(pinned.notes[0].contains("no page was moved"), "{pinned:?}");
}

#[test]
fn a_policy_is_granted_only_where_it_is_in_force() {
    let sim = machine();
    let process = start(
        &sim,
        on("0").memory(MemoryPolicy::Bind, "3".parse().unwrap()),
    );
    let notes = |job| try_pin(&sim, &[process], job, &Options::default()).map(|it| it.notes);
    let refusal = notes("within = '4'\nmem_policy = 'bind'").unwrap_err();
    assert_eq!(
        (refusal.kind(), cpus(&sim, process)),
        (ErrorKind::Unsupported, "0".into())
    );
    let dropped = notes("within = '4'\nmem_policy = 'bind'\nbest_effort = true").unwrap();
    assert!(dropped[0].contains("memory policy dropped"), "{dropped:?}");
    assert!(notes("within = '4'").unwrap()[0].contains("keeps its memory policy bind:3"));
    assert_eq!(
        notes("within = '12'\nmem_policy = 'bind'").unwrap(),
        [""; 0]
    );
}

#[test]
fn another_users_process_stops_the_pin_unless_it_is_best_effort() {
    let sim = machine();
    let [own, other] = [(); 2].map(|()| start(&sim, on("3")));
    sim.inject(SimFault::OtherUsers(other));
    let refusal = try_pin(&sim, &[own, other], "", &Options::default()).unwrap_err();
    assert!(
        refusal.to_string().contains("is another user's"),
        "{refusal}"
    );
    let pinned = try_pin(
        &sim,
        &[own, other],
        "best_effort = true",
        &Options::default(),
    )
    .unwrap();
    assert!(pinned.notes[0].starts_with(&format!("process {other}: CPUs dropped")));
    assert_eq!([own, other].map(|id| cpus(&sim, id)), ["0-7", "3"]);
}

#[test]
fn each_process_sits_beside_the_gpu_that_it_sees() {
    let path = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/fixtures/machines/gpu4-switched.json"
    );
    let topology = pinfold::load(path, pinfold::Devices::Read).unwrap();
    let sim = Sim::new(topology.clone());
    let gpus: Vec<CpuSet> = (pinfold::machine::DeviceId::gpus(&topology))
        .map(|(id, _)| {
            format!("pci={}", id.pci)
                .parse::<pinfold::Location>()
                .unwrap()
        })
        .map(|location| location.resolve(&topology).unwrap())
        .collect();
    let last = gpus.len() - 1;
    assert!(gpus[0].is_disjoint(&gpus[last]));
    for order in [[0, last], [last, 0]] {
        let processes = order.map(|gpu| {
            let mut command = Command::new("train");
            command.env("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
            command.env("CUDA_VISIBLE_DEVICES", gpu.to_string());
            sim.spawn(Placement::new(), command).unwrap().pid()
        });
        let pinned = try_pin(&sim, &processes, "gpus = 1", &Options::default()).unwrap();
        assert_eq!(pinned.notes, [""; 0]);
        for (process, gpu) in processes.into_iter().zip(order) {
            assert!(sim.affinity(process).unwrap().is_subset(&gpus[gpu]));
        }
    }
    let sees_all = start(&sim, Placement::new());
    let pinned = try_pin(&sim, &[sees_all], "gpus = 1", &Options::default()).unwrap();
    assert!(
        pinned.notes[0].contains("variables of a running process"),
        "{pinned:?}"
    );
}
