//! Tests of the hierarchy that the contract cannot make: hotplug, permissions, systemd and races.

use std::path::Path;
use std::sync::Arc;
use std::thread;

use pinfold_backend::cgroup::{Ceilings, CgroupError, Hierarchy, Leftovers, Limits};
use pinfold_backend::kernel::{Call, CgroupFs, Errno, Paging, Threads};
use pinfold_backend::{Backend, Exit, Place, Placement, Signal, Unsupported};
use pinfold_os_sim::{SimCgroups, SimFault};
use pinfold_placement::{JobSpec, Memory, MemoryPolicy, Task};
use pinfold_topo_model::{CpuId, Devices, NodeId, NodeSet};

use crate::support::{
    KERNELS, MIB, changes, hierarchy, kernels, limits, machine, on, refusal, set, sim, sim_of,
    spawn,
};

#[test]
fn version_1_is_filled_from_the_top_down_before_a_process_joins() {
    let sim = sim_of(SimCgroups::V1NoPrefix, (6, 1));
    let step = hierarchy(&sim)
        .start_job("ann", "7", &limits("4-7", "1"))
        .unwrap()
        .start_step("0", &limits("4-5", "1"))
        .unwrap();
    spawn(&sim, Placement::new().cgroup(&step)).unwrap();
    step.end(Leftovers::Kill).unwrap();
    let expected = r#"[100] mkdir pinfold
[100] write "1" to pinfold/mems
[100] write "4-7" to pinfold/cpus
[100] mkdir pinfold/user-ann
[100] write "1" to pinfold/user-ann/mems
[100] write "4-7" to pinfold/user-ann/cpus
[100] mkdir pinfold/user-ann/job-7
[100] write "1" to pinfold/user-ann/job-7/mems
[100] write "4-7" to pinfold/user-ann/job-7/cpus
[100] write "1" to pinfold/user-ann/job-7/memory_migrate
[100] mkdir pinfold/user-ann/job-7/step-0
[100] write "1" to pinfold/user-ann/job-7/step-0/mems
[100] write "4-5" to pinfold/user-ann/job-7/step-0/cpus
[100] write "1" to pinfold/user-ann/job-7/step-0/memory_migrate
[100] fork -> 101
[101] write "0" to pinfold/user-ann/job-7/step-0/cgroup.procs
[101] sched_setaffinity 101 4-5
[101] exec solver
[100] kill 101 signal 9
[100] rmdir pinfold/user-ann/job-7/step-0
[100] rmdir pinfold/user-ann/job-7
[100] rmdir pinfold/user-ann
[100] rmdir pinfold
"#;
    let changes = changes(&sim);
    let cpusets = changes
        .split_inclusive('\n')
        .filter(|line| !line.contains("/memory/"));
    assert_eq!(
        String::from_iter(cpusets).replace("/sys/fs/cgroup/cpuset/", ""),
        expected
    );
}

#[test]
fn a_resize_grows_parents_first_and_shrinks_children_first() {
    let sim = sim();
    let job = hierarchy(&sim)
        .start_job("ann", "7", &limits("0-3", "0"))
        .unwrap();
    let _step = job.start_step("0", &limits("0-3", "0")).unwrap();
    sim.take_calls();
    job.resize(&limits("4-7", "0")).unwrap();
    let writes = changes(&sim);
    let writes: Vec<_> = writes
        .lines()
        .filter(|line| line.contains("write"))
        .map(|line| {
            (
                line.split('"').nth(1).unwrap(),
                line.rsplit('/').nth(1).unwrap(),
            )
        })
        .collect();
    let groups = ["pinfold", "user-ann", "job-7", "step-0"];
    let expected: Vec<_> = groups
        .map(|group| ("0-7", group))
        .into_iter()
        .chain(groups.map(|group| ("4-7", group)).into_iter().rev())
        .collect();
    assert_eq!(writes, expected);
}

#[test]
fn a_requested_mask_survives_a_cpuset_only_from_linux_6_2() {
    for (release, expected) in [((6, 1), "0-3"), ((6, 2), "1")] {
        let sim = sim_of(SimCgroups::V2, release);
        let step = hierarchy(&sim)
            .start_job("ann", "1", &limits("0-3", "0"))
            .unwrap()
            .start_step("0", &limits("0-3", "0"))
            .unwrap();
        let process = spawn(&sim, on("1,8")).unwrap().pid();
        sim.write_control(&step.path().join("cgroup.procs"), &process.to_string())
            .unwrap();
        assert_eq!(sim.affinity(process), Ok(set(expected)));
    }
}

#[test]
fn pages_follow_a_job_to_its_new_nodes() {
    for sim in kernels() {
        let job = hierarchy(&sim)
            .start_job("ann", "1", &limits("0-3", "0"))
            .unwrap();
        let step = job.start_step("0", &limits("0-3", "0")).unwrap();
        let process = spawn(&sim, Placement::new().cgroup(&step)).unwrap().pid();
        sim.touch(process, MIB).unwrap();
        job.resize(&limits("8-11", "2")).unwrap();
        assert_eq!(sim.resident_bytes(process), Ok([(NodeId(2), MIB)].into()));
    }
}

/// Every pair of node sets, with a bind to each node of the first.
#[test]
fn a_resize_leaves_a_bound_process_with_its_pages_where_its_policy_points() {
    let sets = || {
        (1..16_u32).map(|bits| {
            (0..4)
                .filter(|node| bits >> node & 1 == 1)
                .map(NodeId)
                .collect()
        })
    };
    let on_nodes = |nodes: &NodeSet| Limits::new(set("0"), nodes.clone());
    for (old, new) in sets().flat_map(|old: NodeSet| sets().map(move |new| (old.clone(), new))) {
        for (position, node) in old.iter().enumerate() {
            for (cgroups, release) in [KERNELS[0], KERNELS[2]] {
                let sim = sim_of(cgroups, release);
                let job = hierarchy(&sim)
                    .start_job("ann", "1", &on_nodes(&old))
                    .unwrap();
                let step = job.start_step("0", &on_nodes(&old)).unwrap();
                let bound = Placement::new().memory(MemoryPolicy::Bind, node.into());
                let process = spawn(&sim, bound.cgroup(&step)).unwrap().pid();
                sim.touch(process, MIB).unwrap();
                job.resize(&on_nodes(&new)).unwrap();

                let remapped = new.iter().cycle().nth(position).unwrap();
                let expected = if old.is_subset(&new) { node } else { remapped };
                assert_eq!(
                    (
                        sim.policy_of(process).unwrap().nodes,
                        sim.resident_bytes(process).unwrap()
                    ),
                    (expected.into(), [(expected, MIB)].into()),
                    "bind:{node} from {old} to {new}"
                );
            }
        }
    }
}

#[test]
fn a_step_keeps_a_process_whose_cpus_have_all_gone_offline() {
    for (cgroups, owner_dies) in [SimCgroups::V1, SimCgroups::V2]
        .into_iter()
        .flat_map(|cgroups| [(cgroups, false), (cgroups, true)])
    {
        let sim = sim_of(cgroups, (6, 1));
        let hierarchy = hierarchy(&sim);
        let [(ending, leftover), (_other, survivor)] = ["1", "2"].map(|job| {
            let job = hierarchy.start_job("ann", job, &limits("3", "0")).unwrap();
            let step = job.start_step("0", &limits("3", "0")).unwrap();
            let child = spawn(&sim, Placement::new().cgroup(&step)).unwrap();
            (step, child)
        });
        sim.inject(SimFault::CpuOffline(CpuId(3)));
        assert_eq!(ending.processes().unwrap(), [leftover.pid()]);
        if owner_dies {
            sim.inject(SimFault::FailAll(Errno::EIO));
            drop(ending);
            sim.heal();
            assert_eq!(hierarchy.collect().unwrap().kept, []);
        } else {
            ending.end(Leftovers::Kill).unwrap();
        }
        assert_eq!(
            [leftover, survivor].map(|child| child.try_wait().unwrap()),
            [Some(Exit::Signal(Signal::KILL)), None]
        );
    }
}

#[test]
fn a_memory_limit_kills_but_lowering_it_does_not() {
    for sim in kernels() {
        let roomy = limits("0", "0").with_memory(8 * MIB);
        let job = hierarchy(&sim).start_job("ann", "1", &roomy).unwrap();
        let step = job.start_step("0", &limits("0", "0")).unwrap();
        let child = spawn(&sim, Placement::new().cgroup(&step)).unwrap();
        sim.touch(child.pid(), 6 * MIB).unwrap();
        assert!(matches!(
            refusal(job.resize(&limits("0", "0").with_memory(MIB))),
            CgroupError::BelowUsage { .. }
        ));
        assert_eq!(sim.touch(child.pid(), 3 * MIB), Err(Errno::ENOMEM));
        assert_eq!(child.wait(), Ok(Exit::Signal(Signal::KILL)));
        assert_eq!(job.usage().unwrap().oom_kills, Some(1));
    }
}

#[test]
fn a_running_job_can_be_given_its_first_memory_limit() {
    for sim in kernels() {
        let job = hierarchy(&sim)
            .start_job("ann", "1", &limits("0", "0"))
            .unwrap();
        let step = job.start_step("0", &limits("0", "0")).unwrap();
        let process = spawn(&sim, Placement::new().cgroup(&step)).unwrap().pid();
        job.resize(&limits("0", "0").with_memory(MIB)).unwrap();
        assert_eq!(sim.touch(process, 2 * MIB), Err(Errno::ENOMEM));
    }
}

#[test]
fn hotplug_shows_as_drift_and_version_1_needs_a_repair() {
    for (cgroups, after_replug) in [(SimCgroups::V2, "2-3"), (SimCgroups::V1, "2")] {
        let sim = sim_of(cgroups, (6, 12));
        let job = hierarchy(&sim)
            .start_job("ann", "1", &limits("2-3", "0"))
            .unwrap();
        let step = job.start_step("0", &limits("3", "0")).unwrap();
        let process = spawn(&sim, Placement::new().cgroup(&step)).unwrap().pid();
        sim.inject(SimFault::CpuOffline(CpuId(3)));
        assert_eq!(
            (job.granted().unwrap().cpus, sim.affinity(process)),
            (set("2"), Ok(set("2")))
        );
        sim.inject(SimFault::CpuOnline(CpuId(3)));
        assert_eq!(job.granted().unwrap().cpus, set(after_replug));

        job.resize(&limits("2-3", "0")).unwrap();
        step.resize(&limits("3", "0")).unwrap();
        sim.place_process(process, Placement::new().cgroup(&step))
            .unwrap();
        assert_eq!(
            (step.processes().unwrap(), sim.affinity(process)),
            (vec![process], Ok(set("3")))
        );
    }
}

#[test]
fn a_quota_is_reported_beside_the_affinity() {
    let sim = sim();
    sim.write_control(Path::new("/sys/fs/cgroup/cgroup.subtree_control"), "+cpu")
        .unwrap();
    let step = hierarchy(&sim)
        .start_job("ann", "1", &limits("0-7", "0"))
        .unwrap()
        .start_step("0", &limits("0-7", "0"))
        .unwrap();
    let process = spawn(&sim, Placement::new().cgroup(&step)).unwrap().pid();
    assert!(!changes(&sim).contains("cpu.max"));
    assert_eq!(Ceilings::of(&sim, process), Ok(Ceilings::default()));
    sim.write_control(Path::new("/sys/fs/cgroup/pinfold/cpu.max"), "50000 100000")
        .unwrap();
    assert_eq!(
        (
            Ceilings::of(&sim, process).unwrap().cpu_quota,
            sim.affinity(process)
        ),
        (Some(0.5), Ok(set("0-7")))
    );
}

#[test]
fn under_systemd_the_hierarchy_is_in_a_delegated_scope() {
    let sim = sim_of(SimCgroups::Systemd, (6, 1));
    sim.seek_delegation(Path::new("/sys/fs/cgroup")).unwrap();
    sim.place_thread(on("3")).unwrap();
    for _ in 0..2 {
        assert_eq!(
            hierarchy(&sim).base(),
            Path::new("/sys/fs/cgroup/pinfold-100.scope")
        );
        assert_eq!(sim.affinity(sim.current_thread()), Ok(set("3")));
    }
    let refusing = sim_of(SimCgroups::Systemd, (6, 12));
    refusing.inject(SimFault::FailEvery(Call::Delegate, Errno::EACCES));
    assert!(
        refusal(Hierarchy::find(Arc::new(refusing)))
            .to_string()
            .contains("systemd-run --scope -p Delegate=yes")
    );
}

#[test]
fn under_systemd_a_dead_owners_scope_is_collected() {
    let sim = sim_of(SimCgroups::Systemd, (6, 12));
    let (ours, limits) = (hierarchy(&sim), limits("0", "0"));
    let [(dead, orphan), (_live, survivor), (foreign, foreign_task)] =
        ["pinfold-1.scope", "pinfold-2.scope", "other.scope"].map(|scope| {
            let scope = ours.base().with_file_name(scope);
            sim.make_cgroup(&scope, false).unwrap();
            let theirs = Hierarchy::under(Arc::new(sim.clone()), &scope).unwrap();
            let job = theirs.start_job("ann", "1", &limits).unwrap();
            let step = job.start_step("0", &limits).unwrap();
            let task = spawn(&sim, Placement::new().cgroup(&step)).unwrap();
            (step, task)
        });
    sim.inject(SimFault::FailAll(Errno::EIO));
    drop((dead, foreign));
    sim.heal();
    ours.start_job("bob", "1", &limits).unwrap();
    assert_eq!(
        [orphan, survivor, foreign_task].map(|task| task.try_wait().unwrap()),
        [Some(Exit::Signal(Signal::KILL)), None, None]
    );
}

#[test]
fn an_unfit_base_is_refused_with_what_to_do() {
    let sim = sim();
    let (root, base) = (
        Path::new("/sys/fs/cgroup"),
        Path::new("/sys/fs/cgroup/mine"),
    );
    let open = |base: &Path| refusal(Hierarchy::under(Arc::new(sim.clone()), base));
    assert_eq!(open(base), CgroupError::NotACgroup(base.to_owned()));
    assert_eq!(
        open(Path::new("/tmp")),
        CgroupError::NotACgroup("/tmp".into())
    );
    sim.make_cgroup(base, false).unwrap();
    assert!(open(base).to_string().contains("has no cpuset controller"));

    sim.write_control(&root.join("cgroup.subtree_control"), "+cpuset")
        .unwrap();
    let shell = spawn(&sim, Placement::new()).unwrap();
    sim.write_control(&base.join("cgroup.procs"), &shell.pid().to_string())
        .unwrap();
    assert_eq!(open(base), CgroupError::Occupied(base.to_owned()));

    sim.inject(SimFault::FailEvery(Call::Mkdir, Errno::EROFS));
    let message = refusal(hierarchy(&sim).start_job("ann", "1", &limits("0", "0"))).to_string();
    assert!(
        message.contains("read-only file system") && message.contains("run as root"),
        "{message}"
    );
}

#[test]
fn without_cgroups_there_is_no_hierarchy() {
    assert_eq!(
        refusal(Hierarchy::find(Arc::new(sim_of(
            SimCgroups::Unmounted,
            (6, 12)
        )))),
        CgroupError::NotMounted
    );
    assert_eq!(
        refusal(Hierarchy::find(Arc::new(Unsupported::new(1)))),
        CgroupError::NotMounted
    );
}

#[test]
fn only_bound_tasks_give_up_the_other_nodes() {
    let task = |cpus: Option<&str>, policy| {
        Task::new(
            cpus.map(set),
            Memory {
                policy,
                nodes: set("1"),
            },
        )
    };
    let plan = pinfold_placement::plan(&machine(), &JobSpec::default()).unwrap();
    let covering = |tasks: &[Task]| Limits::covering(&machine(), &plan, tasks);
    assert_eq!(
        covering(&[
            task(Some("4"), MemoryPolicy::Bind),
            task(Some("6"), MemoryPolicy::Bind)
        ]),
        limits("4,6", "1")
    );
    assert_eq!(
        covering(&[task(Some("4"), MemoryPolicy::Prefer)]),
        limits("4", "0-3")
    );
    assert_eq!(
        covering(&[task(None, MemoryPolicy::FirstTouch)]),
        limits("0-15", "0-3")
    );
}

#[test]
fn owners_start_end_and_collect_at_the_same_time() {
    for sim in kernels() {
        hierarchy(&sim);
        let before = sim.state();
        let owners = (0..8).map(|owner| {
            let sim = sim.clone();
            thread::spawn(move || {
                let hierarchy = hierarchy(&sim);
                for round in 0..20 {
                    let job = (owner + round) % 4;
                    let limits = limits(&format!("{}-{}", 4 * job, 4 * job + 3), &job.to_string());
                    let job = hierarchy
                        .start_job(["ann", "bob"][job % 2], &job.to_string(), &limits)
                        .unwrap();
                    let step = job.start_step(&owner.to_string(), &limits).unwrap();
                    let child = spawn(&sim, Placement::new().cgroup(&step)).unwrap();
                    assert_eq!(hierarchy.collect().unwrap().kept, []);
                    assert_eq!(
                        (step.processes().unwrap(), step.granted().unwrap()),
                        (vec![child.pid()], limits)
                    );
                    step.end(Leftovers::Kill).unwrap();
                    job.end().unwrap();
                }
            })
        });
        owners
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|owner| owner.join().unwrap());
        assert_eq!(sim.state(), before);
    }
}

#[test]
fn a_bound_task_keeps_the_nodes_of_its_arenas() {
    let job = "tasks = 2\nmem_policy = 'bind'\n[arenas]\nbudget = '8M'\nper = 'interleave'";
    let plan = pinfold_placement::plan(&machine(), &JobSpec::parse(job).unwrap()).unwrap();
    assert_eq!(
        Limits::covering(&machine(), &plan, &plan.tasks[..1]),
        limits("0-7", "0-3")
    );
}

#[test]
fn a_step_has_no_more_memory_than_its_job_and_discovery_sees_the_limit() {
    for sim in kernels() {
        let with = |mib| limits("0-3", "0").with_memory(mib * MIB);
        let job = hierarchy(&sim).start_job("u", "j", &with(32)).unwrap();
        assert!(matches!(
            refusal(job.start_step("s", &with(64))),
            CgroupError::NotGranted { .. }
        ));
        let step = job.start_step("s", &with(32)).unwrap();
        sim.place_process(sim.current_process(), Placement::new().cgroup(&step))
            .unwrap();

        job.resize(&limits("0-3", "0")).unwrap();
        job.resize(&with(16)).unwrap();
        assert_eq!(step.granted().unwrap(), with(16));
        assert_eq!(
            sim.topology(Devices::Skip).unwrap().memory_limit(),
            Some(16 * MIB)
        );
    }
}
