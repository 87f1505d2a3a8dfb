//! Moving a running job to another grant.

use pinfold_backend::cgroup::{Ceilings, CgroupError, Job, Limits, Step};
use pinfold_backend::kernel::{Call, Errno, Paging, Threads};
use pinfold_backend::{Backend, Pid, Placement};
use pinfold_os_sim::{Sim, SimFault};
use pinfold_placement::{Grant, JobSpec, Ledger, MemoryPolicy};
use pinfold_topo_model::{CpuId, CpuSet, Devices, NodeSet};

use crate::support::{
    KERNELS, MIB, grant, hierarchy, kernels, limits, machine, on, refusal, set, sim_of, spawn,
};

/// Starts each task of a grant, in a cgroup of its own if `divided`.
fn launch(sim: &Sim, grant: &Grant, divided: bool) -> (Job, Step, Vec<Pid>) {
    let whole = Limits::of(&machine(), grant);
    let job = hierarchy(sim).start_job("ann", "1", &whole).unwrap();
    let step = job.start_step("0", &whole).unwrap();
    let processes = grant.plan.tasks.iter().map(|task| {
        let own = Limits::covering(&machine(), &grant.plan, [task]);
        let group = divided.then(|| step.add_task(&task.rank.to_string(), &own).unwrap());
        let placement = Placement::from(task).cgroup(group.as_ref().unwrap_or(&step));
        spawn(sim, placement).unwrap().pid()
    });
    let processes = processes.collect();
    (job, step, processes)
}

fn job(text: &str) -> JobSpec {
    JobSpec::parse(&text.replace("; ", "\n")).unwrap()
}

fn affinities(sim: &Sim, threads: &[Pid]) -> Vec<CpuSet> {
    threads
        .iter()
        .map(|&thread| sim.affinity(thread).unwrap())
        .collect()
}

fn cpus_of(grant: &Grant) -> Vec<CpuSet> {
    grant
        .plan
        .tasks
        .iter()
        .flat_map(|task| task.cpus.clone())
        .collect()
}

fn setups() -> impl Iterator<Item = (Sim, bool)> {
    [true, false]
        .into_iter()
        .flat_map(|divided| kernels().map(|sim| (sim, divided)))
}

/// The oracle is a job that was started with the new grant.
#[test]
fn a_job_ends_up_as_if_started_with_the_new_grant() {
    let jobs = [
        "tasks=2; cores=1; memory='8M'; max_millicpus=500",
        "tasks=2; cores=4; memory='4M'; within='8-15'; max_millicpus=3000",
        "tasks=2; cores=2; memory='4M'; distribute='spread'; max_millicpus=1500",
    ];
    let grants = jobs.map(|text| {
        Ledger::default()
            .admit(&machine(), "a", &job(text))
            .unwrap()
            .clone()
    });
    for (old, new) in grants
        .iter()
        .flat_map(|old| grants.iter().map(move |new| (old, new)))
    {
        for (divided, &(cgroups, release)) in [true, false]
            .into_iter()
            .flat_map(|divided| KERNELS[..3].iter().map(move |kernel| (divided, kernel)))
        {
            let [moved, fresh] = [old, new].map(|first| {
                let sim = sim_of(cgroups, release);
                let (job, step, processes) = launch(&sim, first, divided);
                job.apply(&machine(), first, new).unwrap();
                let groups = step
                    .tasks()
                    .unwrap()
                    .into_iter()
                    .chain([step.clone(), job.clone()]);
                let granted = Vec::from_iter(groups.map(|group| group.granted().unwrap()));
                (affinities(&sim, &processes), granted)
            });
            assert_eq!(moved.0, cpus_of(new));
            assert_eq!(
                moved, fresh,
                "from {:?} to {:?}",
                old.plan.job, new.plan.job
            );
        }
    }
}

#[test]
fn limits_that_the_new_grant_lacks_are_lifted() {
    let [old, new] = ["cores=2; memory='4M'; max_millicpus=500", "cores=2"].map(|text| {
        Ledger::default()
            .admit(&machine(), "a", &job(text))
            .unwrap()
            .clone()
    });
    for (sim, divided) in setups().take(3) {
        let (job, _step, processes) = launch(&sim, &old, divided);
        job.apply(&machine(), &old, &new).unwrap();
        assert_eq!(Ceilings::of(&sim, processes[0]), Ok(Ceilings::default()));
    }
}

#[test]
fn a_pin_stays_or_moves_to_the_corresponding_cpu_and_is_reported() {
    for (sim, divided) in setups() {
        let (old, new) = (grant(&["0-2", "4-6"]), grant(&["1,8-9", "0,2,10"]));
        let (job, _step, processes) = launch(&sim, &old, divided);
        let pins = [(0, "0"), (0, "1"), (0, "1-2"), (1, "4"), (1, "6")];
        let threads = pins.map(|(rank, cpus)| {
            let thread = sim.start_thread(processes[rank]).unwrap();
            sim.set_affinity(thread, &set(cpus)).unwrap();
            thread
        });
        let report = job.apply(&machine(), &old, &new).unwrap();
        assert_eq!(affinities(&sim, &processes), cpus_of(&new));
        assert_eq!(
            affinities(&sim, &threads),
            ["8", "1", "1,9", "0", "10"].map(set)
        );
        let pinned = report
            .repinned
            .iter()
            .filter(|moved| threads.contains(&moved.thread));
        assert_eq!(
            Vec::from_iter(pinned.map(|moved| format!("{} to {}", moved.from, moved.to))),
            ["0 to 8", "1-2 to 1,9", "4 to 0", "6 to 10"]
        );
        assert_eq!(report.repinned.len(), if divided { 4 } else { 6 });
    }
}

#[test]
fn a_resize_and_its_reverse_restore_each_pin() {
    for sim in kernels() {
        let job = hierarchy(&sim)
            .start_job("ann", "1", &limits("0-3", "0"))
            .unwrap();
        let step = job.start_step("0", &limits("0-3", "0")).unwrap();
        let pins = ["0", "1-2", "3", "0-3"];
        let threads = pins.map(|cpus| spawn(&sim, on(cpus).cgroup(&step)).unwrap().pid());
        for (cpus, expected, moved) in [
            ("2-5", ["4", "2,5", "3", "2-5"], 2),
            ("0-3", pins, 2),
            ("8-9", ["8", "9", "9", "8-9"], 3),
        ] {
            let report = job.resize(&limits(cpus, "0")).unwrap();
            assert_eq!(
                (affinities(&sim, &threads), report.repinned.len()),
                (expected.map(set).to_vec(), moved)
            );
        }
    }
}

#[test]
fn a_thread_that_starts_at_any_moment_moves_with_its_task() {
    for (cgroups, release) in KERNELS {
        let (old, new) = (grant(&["0-1", "2-3"]), grant(&["1,4", "5-6"]));
        for call in 0.. {
            let sim = sim_of(cgroups, release);
            let (job, _step, processes) = launch(&sim, &old, false);
            sim.inject_after(call, SimFault::StartsThread(processes[0]));
            job.apply(&machine(), &old, &new).unwrap();
            sim.heal();
            let threads = sim.threads(processes[0]).unwrap();
            if threads.len() == 1 {
                break;
            }
            assert_eq!(
                affinities(&sim, &threads),
                ["1,4"; 2].map(set),
                "call {call} on {release:?}"
            );
        }
    }
}

#[test]
fn pages_move_when_the_ledger_moves_them_and_are_counted_if_they_cannot() {
    for (sim, divided) in setups() {
        let (mut ledger, first) = (Ledger::default(), job("cores=2; memory='8M'; within='0-3'"));
        let mut old = ledger.admit(&machine(), "a", &first).unwrap().clone();
        let (running, _step, processes) = launch(&sim, &old, divided);
        sim.touch(processes[0], MIB).unwrap();
        let mut apply = |new: &Grant| {
            let report = running.apply(&machine(), &std::mem::replace(&mut old, new.clone()), new);
            let strays = Vec::from_iter(
                report
                    .unwrap()
                    .migrated
                    .iter()
                    .map(|moved| moved.stray_bytes),
            );
            let nodes: NodeSet = sim
                .resident_bytes(processes[0])
                .unwrap()
                .into_keys()
                .collect();
            (nodes.to_string(), strays)
        };
        let on = |cpus: &str| job(&format!("cores=2; memory='8M'; within='{cpus}'"));
        assert_eq!(
            apply(ledger.resize(&machine(), "a", &on("4-7")).unwrap()),
            ("0".into(), vec![])
        );
        assert_eq!(
            apply(ledger.migrate(&machine(), "a", &on("8-11")).unwrap()),
            ("2".into(), vec![Some(0)])
        );
        sim.inject(SimFault::FailEvery(Call::MigratePages, Errno::EPERM));
        assert_eq!(
            apply(ledger.migrate(&machine(), "a", &on("12-15")).unwrap()),
            ("2".into(), vec![Some(MIB)])
        );
    }
}

/// A cpuset that gains node 0 turns a bind to node 1 into a bind to node 0.
#[test]
fn a_bound_task_ends_up_where_the_ledger_counts_its_memory() {
    let first = job("tasks=1; cores=2; memory='8M'; within='numa:1'; mem_policy='bind'");
    let all_cores = machine().domains(pinfold_topo_model::Level::Core).len();
    let changes = [
        format!("cores={all_cores}; mem_policy='bind'"),
        "cores=2".to_owned(),
        "cores=2; mem_policy='interleave'".to_owned(),
        "millicpus=500".to_owned(),
        "cores=2; within='numa:0'".to_owned(),
    ];
    for (index, change) in changes.iter().enumerate() {
        let migrates = index == changes.len() - 1;
        let second = job(&format!("tasks=1; memory='8M'; {change}"));
        // The last kernel has no cpu controller, which a fractional job needs.
        let with_cpu = |divided| kernels().into_iter().take(3).map(move |sim| (sim, divided));
        for (sim, divided) in with_cpu(true).chain(with_cpu(false)) {
            let mut ledger = Ledger::default();
            let old = ledger.admit(&machine(), "a", &first).unwrap().clone();
            let (job, _step, processes) = launch(&sim, &old, divided);
            sim.touch(processes[0], 4 * MIB).unwrap();
            let new = match migrates {
                true => ledger.migrate(&machine(), "a", &second),
                false => ledger.resize(&machine(), "a", &second),
            };
            let new = new.unwrap();
            job.apply(&machine(), &old, new).unwrap();
            sim.touch(processes[0], MIB).unwrap();

            let counted = NodeSet::from_iter(new.charges().map(|charge| charge.node));
            assert_eq!(counted, set(if migrates { "0" } else { "1" }));
            let resident = sim.resident_bytes(processes[0]).unwrap();
            let resident = NodeSet::from_iter(resident.into_keys());
            assert_eq!(resident, counted, "{change}, divided: {divided}");
        }
    }
}

#[test]
fn pages_stay_on_a_node_that_the_remapped_policy_still_has() {
    for sim in kernels() {
        let job = hierarchy(&sim)
            .start_job("ann", "1", &limits("4-11", "1-2"))
            .unwrap();
        let step = job.start_step("0", &limits("4-11", "1-2")).unwrap();
        let bound = Placement::new().memory(MemoryPolicy::Bind, set("1-2"));
        let process = spawn(&sim, bound.cpus(set("4")).cgroup(&step))
            .unwrap()
            .pid();
        sim.touch(process, MIB).unwrap();
        job.resize(&limits("0-7", "0-1")).unwrap();
        assert_eq!(sim.policy_of(process).unwrap().nodes, set("0-1"));
        let resident = sim.resident_bytes(process).unwrap().into_keys();
        assert_eq!(NodeSet::from_iter(resident), set("1"));
    }
}

#[test]
fn pages_that_a_step_cannot_take_along_are_reported() {
    let on = |node, policy| {
        job(&format!(
            "tasks=1; cores=2; memory='8M'; within='numa:{node}'; mem_policy='{policy}'"
        ))
    };
    for (sim, divided) in setups() {
        let mut ledger = Ledger::default();
        let mut old = ledger
            .admit(&machine(), "a", &on(1, "bind"))
            .unwrap()
            .clone();
        let (running, _step, processes) = launch(&sim, &old, divided);
        sim.touch(processes[0], MIB).unwrap();
        for node in [0, 1, 2] {
            let new = ledger.migrate(&machine(), "a", &on(node, "first-touch"));
            let new = new.unwrap().clone();
            let report = running.apply(&machine(), &old, &new).unwrap();
            let resident = sim.resident_bytes(processes[0]).unwrap().into_iter();
            let astray: u64 = resident.filter(|(at, _)| at.0 != node).map(|it| it.1).sum();
            let reported = report.migrated.iter().flat_map(|moved| moved.stray_bytes);
            assert_eq!(reported.sum::<u64>(), astray, "node {node}");
            assert!(astray == 0 || !divided);
            old = new;
        }
    }
}

#[test]
fn a_bind_follows_and_a_preference_is_reported_as_stale() {
    for (policy, is_stale) in [("bind", false), ("prefer", true)] {
        for sim in kernels() {
            let [old, new] = ["0-3", "8-11"].map(|cpus| {
                let job = job(&format!("cores=2; mem_policy='{policy}'; within='{cpus}'"));
                Ledger::default()
                    .admit(&machine(), "a", &job)
                    .unwrap()
                    .clone()
            });
            let (job, _step, processes) = launch(&sim, &old, true);
            sim.touch(processes[0], MIB).unwrap();
            let report = job.apply(&machine(), &old, &new).unwrap();
            let [moved] = &report.migrated[..] else {
                panic!("{report:?}")
            };
            assert_eq!(
                (&moved.nodes, moved.stray_bytes, moved.stale_policy),
                (&set("2"), Some(0), is_stale)
            );
            assert_eq!(
                sim.policy_of(processes[0]).unwrap() != new.plan.tasks[0].memory,
                is_stale
            );
        }
    }
}

#[test]
fn an_adopted_job_is_repaired_after_a_task_has_lost_all_its_cpus() {
    for sim in kernels().into_iter().take(3) {
        let (mut ledger, spec) = (Ledger::default(), job("tasks=2; cores=1"));
        let old = ledger.admit(&machine(), "a", &spec).unwrap().clone();
        let (job, step, processes) = launch(&sim, &old, true);
        job.persist().unwrap();
        drop((job, step));
        sim.inject(SimFault::CpuOffline(CpuId(1)));

        let now = sim.topology(Devices::Skip).unwrap();
        let new = ledger.resize(&now, "a", &spec).unwrap();
        let job = hierarchy(&sim).adopt("ann", "1").unwrap();
        job.apply(&now, &old, new).unwrap();
        assert_eq!(affinities(&sim, &processes), cpus_of(new));
        // Its cpuset confines it again.
        sim.set_affinity(processes[1], now.cpus()).unwrap();
        assert_eq!(affinities(&sim, &processes), cpus_of(new));
    }
}

#[test]
fn a_task_without_a_group_is_pinned_again_after_it_has_lost_all_its_cpus() {
    for sim in kernels() {
        let (old, new) = (grant(&["0", "1", "2"]), grant(&["0", "3", "2"]));
        let (job, _step, processes) = launch(&sim, &old, false);
        sim.inject(SimFault::CpuOffline(CpuId(1)));
        // Before 6.2, the kernel has unpinned the others too.
        for rank in [0, 2] {
            sim.set_affinity(processes[rank], &cpus_of(&old)[rank])
                .unwrap();
        }
        let now = sim.topology(Devices::Skip).unwrap();
        let report = job.apply(&now, &old, &new).unwrap();
        assert_eq!(
            (affinities(&sim, &processes), report.repinned.len()),
            (cpus_of(&new), 1)
        );
    }
}

#[test]
fn applying_a_grant_twice_changes_nothing() {
    for (sim, divided) in setups() {
        let (old, new) = (grant(&["0-1", "2-3"]), grant(&["2-3", "4-5"]));
        let (job, _step, processes) = launch(&sim, &old, divided);
        job.apply(&machine(), &old, &new).unwrap();
        assert_eq!(job.apply(&machine(), &old, &new), Ok(Default::default()));
        assert_eq!(affinities(&sim, &processes), cpus_of(&new));
    }
}

#[test]
fn a_task_that_the_new_grant_lacks_must_end_first() {
    for sim in kernels() {
        let (old, new) = (grant(&["0", "1"]), grant(&["4-5"]));
        let (job, _step, processes) = launch(&sim, &old, true);
        assert!(matches!(
            refusal(job.apply(&machine(), &old, &new)),
            CgroupError::Stranded(_)
        ));
        sim.exit(processes[1], 0);
        job.apply(&machine(), &old, &new).unwrap();
        assert_eq!(affinities(&sim, &processes[..1]), cpus_of(&new));
    }
}

#[test]
fn a_second_apply_moves_the_pages_that_the_first_did_not_reach() {
    let [old, new] = ["numa:0", "numa:1"].map(|node| {
        let job = job(&format!("cores=1; memory='8M'; within='{node}'"));
        Ledger::default()
            .admit(&machine(), "a", &job)
            .unwrap()
            .clone()
    });
    let sim = sim_of(KERNELS[0].0, KERNELS[0].1);
    let (job, _step, processes) = launch(&sim, &old, true);
    sim.touch(processes[0], MIB).unwrap();
    job.apply(&machine(), &old, &new).unwrap();
    let migrated = job.apply(&machine(), &old, &new).unwrap().migrated;
    assert_eq!(migrated.len(), 1, "{migrated:?}");
    let resident = sim.resident_bytes(processes[0]).unwrap();
    assert_eq!(
        NodeSet::from_iter(resident.into_keys()),
        new.plan.tasks[0].memory.nodes
    );
}
