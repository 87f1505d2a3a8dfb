//! Starting and resizing jobs, steps and tasks.

use std::time::Duration;

use pinfold_backend::cgroup::{Ceilings, CgroupError, Hierarchy, Leftovers, Limits, Partition};
use pinfold_backend::kernel::Version;
use pinfold_backend::{BackendError, Outcome, Place, Placement, Shortfall};
use pinfold_placement::MemoryPolicy::Bind;
use pinfold_topo_model::NodeSet;

use super::rig::{NO_CPU, memory, refusal, shortfall};
use super::{Checked, Rig, Stop};

checks! {
    a_task_cannot_leave_its_step,
    a_step_replaces_an_inherited_affinity,
    a_running_process_is_confined_or_left_as_it_was,
    each_task_can_have_a_group,
    a_hierarchy_nests_in_a_step,
    a_user_has_the_union_of_its_jobs,
    a_job_is_shared_until_its_last_holder_ends,
    impossible_limits_leave_nothing_behind,
    names_stay_below_the_root,
    a_live_job_moves_to_other_cpus_and_nodes,
    a_bound_process_takes_its_pages_to_its_new_node,
    a_refused_resize_leaves_policies_alone,
    leaving_a_step_restores_the_callers_policy,
    nothing_starts_in_a_frozen_step,
    a_resize_that_strands_a_step_is_refused,
    a_memory_limit_covers_a_jobs_steps,
    a_partition_takes_its_cpus_and_gives_them_back,
    a_partition_is_refused_on_v1,
}

fn a_task_cannot_leave_its_step(rig: &Rig) -> Checked {
    let limits = rig.limits([1, 2])?;
    let step = rig
        .hierarchy()?
        .start_job("ann", "1", &limits)?
        .start_step("0", &limits)?;
    let child = rig.child(
        Placement::new()
            .cgroup(&step)
            .cpus(rig.cpus([2])?)
            .memory(Bind, limits.nodes.clone()),
    )?;
    expect_eq!(
        child
            .report()
            .parts()
            .map(|(_, outcome)| *outcome == Outcome::Applied),
        [true; 3]
    );
    expect_eq!(
        (step.processes()?, step.granted()?),
        (vec![child.pid()], limits.clone())
    );
    rig.set_affinity(child.pid(), rig.topology.cpus())?;
    expect_eq!(rig.affinity(child.pid())?, limits.cpus);
    let outside = Placement::new().cgroup(&step).cpus(rig.cpus([0, 1])?);
    expect!(shortfall(rig.child(outside)), Some(Shortfall::Cpus { .. }));
    Ok(())
}

fn a_step_replaces_an_inherited_affinity(rig: &Rig) -> Checked {
    let limits = rig.limits([0, 1, 2])?;
    let step = rig
        .hierarchy()?
        .start_job("ann", "1", &limits)?
        .start_step("0", &limits)?;
    rig.set_affinity(rig.current_thread(), &rig.cpus([0])?)?;
    expect_eq!(
        rig.affinity(rig.child(Placement::new().cgroup(&step))?.pid())?,
        limits.cpus
    );
    Ok(())
}

fn a_running_process_is_confined_or_left_as_it_was(rig: &Rig) -> Checked {
    let limits = Limits::new(rig.cpus([1, 2])?, rig.nodes([1])?);
    let step = rig
        .hierarchy()?
        .start_job("ann", "1", &limits)?
        .start_step("0", &limits)?;
    let process = rig.child(Placement::new().cpus(rig.cpus([0])?))?.pid();
    let before = (rig.memberships(process)?, rig.affinity(process)?);
    let placement = Placement::new()
        .cgroup(&step)
        .memory(Bind, limits.nodes.clone());
    expect!(
        shortfall(rig.place_process(process, placement.clone().cpus(rig.cpus([2, 3])?))),
        Some(Shortfall::Cpus { .. })
    );
    expect_eq!((rig.memberships(process)?, rig.affinity(process)?), before);
    let report = rig.place_process(process, placement)?;
    expect_eq!(
        report
            .parts()
            .map(|(_, outcome)| *outcome == Outcome::Applied),
        [true; 3]
    );
    expect_eq!(
        (step.processes()?, rig.affinity(process)?),
        (vec![process], limits.cpus)
    );
    Ok(())
}

fn each_task_can_have_a_group(rig: &Rig) -> Checked {
    let limits = rig.limits([0, 1])?;
    let step = rig
        .hierarchy()?
        .start_job("ann", "1", &limits)?
        .start_step("0", &limits)?;
    for rank in 0..2 {
        let task = step.add_task(&rank.to_string(), &rig.limits([rank])?)?;
        let process = rig.child(Placement::new().cgroup(&task))?.pid();
        rig.set_affinity(process, &limits.cpus)?;
        expect_eq!(rig.affinity(process)?, rig.cpus([rank])?);
    }
    expect!(
        refusal(step.add_task("0", &limits)),
        Some(CgroupError::InUse(_))
    );
    expect!(
        refusal(rig.child(Placement::new().cgroup(&step))),
        Some(CgroupError::Divided(_))
    );
    step.end(Leftovers::Kill)?;
    expect_eq!(rig.has_leftovers()?, false);
    Ok(())
}

fn a_hierarchy_nests_in_a_step(rig: &Rig) -> Checked {
    let (outer, inner) = (rig.limits([1, 2])?, rig.limits([2])?);
    let job = rig.hierarchy()?.start_job("ann", "1", &outer)?;
    let step = job.start_step("0", &outer)?;
    rig.place_thread(Placement::new().cgroup(&step))?;
    let nested = Hierarchy::under(rig.backend.clone(), step.path())?;
    expect!(
        refusal(nested.start_job("ann", "1", &rig.limits([0])?)),
        Some(CgroupError::ExceedsParent { .. })
    );
    let nested_step = nested
        .start_job("ann", "1", &inner)?
        .start_step("0", &inner)?;
    let process = rig.child(Placement::new().cgroup(&nested_step))?.pid();
    expect_eq!(rig.affinity(process)?, inner.cpus);
    expect_eq!(step.processes()?.contains(&process), true);
    nested_step.end(Leftovers::Kill)?;
    step.end(Leftovers::Kill)?;
    job.end()?;
    expect_eq!(rig.has_leftovers()?, false);
    Ok(())
}

fn a_user_has_the_union_of_its_jobs(rig: &Rig) -> Checked {
    let hierarchy = rig.hierarchy()?;
    let user = hierarchy.base().join("pinfold/user-ann");
    let has = || {
        Ok::<_, Stop>([
            rig.get(&user, "cpus.effective")?,
            rig.get(&user, "mems.effective")?,
        ])
    };
    let first = hierarchy.start_job("ann", "1", &rig.limits([0, 1])?)?;
    let second =
        hierarchy.start_job("ann", "2", &Limits::new(rig.cpus([1, 2])?, rig.nodes([1])?))?;
    let others = hierarchy.start_job("bob", "1", &rig.limits([3])?)?;
    expect_eq!(
        has()?,
        [
            rig.cpus([0, 1, 2])?.to_string(),
            rig.nodes([0, 1])?.to_string()
        ]
    );
    first.end()?;
    expect_eq!(
        has()?,
        [rig.cpus([1, 2])?.to_string(), rig.nodes([1])?.to_string()]
    );
    second.end()?;
    expect!(rig.is_marked(&user), Err(_));
    others.end()?;
    expect_eq!(rig.has_leftovers()?, false);
    Ok(())
}

fn a_job_is_shared_until_its_last_holder_ends(rig: &Rig) -> Checked {
    let (limits, mine, theirs) = (rig.limits([0, 1])?, rig.hierarchy()?, rig.hierarchy()?);
    expect!(
        refusal(theirs.join_job("ann", "1")),
        Some(CgroupError::NoSuchJob(_))
    );
    let first = mine.start_job("ann", "1", &limits)?;
    expect!(
        refusal(theirs.start_job("ann", "1", &rig.limits([0])?)),
        Some(CgroupError::OtherLimits { .. })
    );
    let step = theirs
        .start_job("ann", "1", &limits)?
        .start_step("0", &limits)?;
    expect!(
        refusal(first.start_step("0", &limits)),
        Some(CgroupError::InUse(_))
    );
    first.end()?;
    expect_eq!(mine.join_job("ann", "1")?.granted()?, limits);
    step.end(Leftovers::Kill)?;
    expect_eq!(rig.has_leftovers()?, false);
    Ok(())
}

fn impossible_limits_leave_nothing_behind(rig: &Rig) -> Checked {
    let (hierarchy, limits) = (rig.hierarchy()?, rig.limits([0, 1])?);
    let absent = Limits::new(&limits.cpus | &NO_CPU.into(), limits.nodes.clone());
    expect!(
        refusal(hierarchy.start_job("ann", "1", &absent)),
        Some(CgroupError::ExceedsParent { .. })
    );
    expect!(
        hierarchy.start_job("ann", "1", &rig.limits([])?),
        Err(BackendError::Empty(_))
    );
    expect_eq!(rig.has_leftovers()?, false);
    let job = hierarchy.start_job("ann", "1", &limits)?;
    for outside in [
        rig.limits([1, 2])?,
        rig.limits([2, 3])?,
        Limits::new(limits.cpus.clone(), rig.nodes([1])?),
    ] {
        expect!(
            refusal(job.start_step("0", &outside)),
            Some(CgroupError::ExceedsParent { .. })
        );
    }
    expect!(job.resize(&rig.limits([])?), Err(BackendError::Empty(_)));
    expect_eq!(
        (rig.child_cgroups(job.path())?, job.granted()?),
        (Vec::new(), limits)
    );
    Ok(())
}

fn names_stay_below_the_root(rig: &Rig) -> Checked {
    let (hierarchy, limits) = (rig.hierarchy()?, rig.limits([0])?);
    for name in ["", "a/b", "../..", "/", "a\nb", "a\0b", &"x".repeat(300)] {
        expect!(
            refusal(hierarchy.start_job(name, "1", &limits)),
            Some(CgroupError::BadName(_))
        );
        expect!(
            refusal(hierarchy.start_job("ann", name, &limits)),
            Some(CgroupError::BadName(_))
        );
    }
    for name in ["..", "cgroup.procs", "DOMAIN\\zoë b:1"] {
        let step = hierarchy
            .start_job(name, name, &limits)?
            .start_step(name, &limits)?;
        expect_eq!(
            step.path(),
            hierarchy
                .base()
                .join(format!("pinfold/user-{name}/job-{name}/step-{name}"))
        );
        expect_eq!(
            rig.place_process(
                rig.child(Placement::new())?.pid(),
                Placement::new().cgroup(&step)
            )?
            .cgroup,
            Outcome::Applied
        );
    }
    Ok(())
}

fn a_live_job_moves_to_other_cpus_and_nodes(rig: &Rig) -> Checked {
    let (old, new) = (
        rig.limits([0, 1])?,
        Limits::new(rig.cpus([1, 2, 3])?, rig.nodes([1])?),
    );
    let job = rig.hierarchy()?.start_job("ann", "1", &old)?;
    let (whole, part) = (
        job.start_step("whole", &old)?,
        job.start_step("part", &rig.limits([1])?)?,
    );
    let free = rig.child(Placement::new().cgroup(&whole))?.pid();
    let pinned = rig
        .child(Placement::new().cgroup(&whole).cpus(rig.cpus([1])?))?
        .pid();
    job.resize(&new)?;
    expect_eq!(
        [job.granted()?, whole.granted()?, part.granted()?],
        [
            new.clone(),
            new.clone(),
            Limits::new(rig.cpus([1])?, new.nodes.clone())
        ]
    );
    expect_eq!(
        [rig.affinity(free)?, rig.affinity(pinned)?],
        [new.cpus.clone(), rig.cpus([1])?]
    );
    expect_eq!(
        rig.get(&job.path().with_file_name(""), "cpus")?,
        new.cpus.to_string()
    );
    part.resize(&new)?;
    expect_eq!(part.granted()?, new);
    Ok(())
}

fn a_bound_process_takes_its_pages_to_its_new_node(rig: &Rig) -> Checked {
    let on = |nodes| Ok::<_, Stop>(Limits::new(rig.cpus([0])?, rig.nodes(nodes)?));
    let (old, new, bound, remapped) = (on([0, 1])?, on([1, 2])?, rig.nodes([1])?, rig.nodes([2])?);
    let job = rig.hierarchy()?.start_job("ann", "1", &old)?;
    let step = job.start_step("0", &old)?;
    let process = rig.child(Placement::new().cgroup(&step).memory(Bind, bound.clone()))?;
    rig.sleep(Duration::from_millis(200));
    job.resize(&new)?;
    let footprint = rig.footprint(process.pid())?;
    expect_eq!(footprint.policy, memory(Bind, &remapped));
    // A page that the kernel is using at that moment cannot be moved.
    let bytes_on = |nodes: &NodeSet| footprint.bytes.get(&nodes.first()?);
    expect_eq!(bytes_on(&bound) <= bytes_on(&remapped), true);
    Ok(())
}

fn a_refused_resize_leaves_policies_alone(rig: &Rig) -> Checked {
    let (limits, second) = (
        Limits::new(rig.cpus([0])?, rig.nodes([0, 1])?),
        rig.nodes([1])?,
    );
    let hierarchy = rig.hierarchy()?;
    let job = hierarchy.start_job("ann", "1", &limits)?;
    let _on_the_same_cpu = hierarchy.start_job("bob", "1", &limits)?;
    let step = job.start_step("0", &limits)?;
    let process = rig.child(Placement::new().cgroup(&step).memory(Bind, second.clone()))?;
    expect!(
        refusal(job.resize(&rig.limits([0])?.with_partition(Partition::Exclusive))),
        Some(CgroupError::Partition { .. })
    );
    expect_eq!(rig.footprint(process.pid())?.policy, memory(Bind, &second));
    Ok(())
}

fn leaving_a_step_restores_the_callers_policy(rig: &Rig) -> Checked {
    let (limits, before) = (rig.limits([0])?, memory(Bind, &rig.nodes([1])?));
    let job = rig.hierarchy()?.start_job("ann", "1", &limits)?;
    let step = job.start_step("0", &limits)?;
    rig.set_policy(&before)?;
    rig.place_thread(Placement::new().cgroup(&step))?.undo()?;
    expect_eq!(rig.policy()?, before);
    Ok(())
}

fn nothing_starts_in_a_frozen_step(rig: &Rig) -> Checked {
    rig.need(Version::V2)?;
    let limits = rig.limits([0])?;
    let job = rig.hierarchy()?.start_job("ann", "1", &limits)?;
    let step = job.start_step("0", &limits)?;
    let inside = || Placement::new().cgroup(&step).best_effort(true);
    let frozen = Some(CgroupError::Frozen(step.path().to_owned()));
    for cgroup in [job.path(), step.path()] {
        rig.write_control(&cgroup.join("cgroup.freeze"), "1")?;
        expect_eq!(refusal(rig.child(inside())), frozen);
        expect_eq!(refusal(rig.place_thread(inside())), frozen);
        rig.write_control(&cgroup.join("cgroup.freeze"), "0")?;
    }
    expect_eq!(rig.child(inside())?.report().cgroup, Outcome::Applied);
    Ok(())
}

fn a_resize_that_strands_a_step_is_refused(rig: &Rig) -> Checked {
    let limits = rig.limits([0, 1])?;
    let job = rig.hierarchy()?.start_job("ann", "1", &limits)?;
    let step = job.start_step("0", &rig.limits([0])?)?;
    expect!(
        refusal(job.resize(&rig.limits([1, 2])?)),
        Some(CgroupError::Stranded(_))
    );
    expect!(
        refusal(step.resize(&rig.limits([2])?)),
        Some(CgroupError::ExceedsParent { .. })
    );
    expect_eq!(
        [job.granted()?, step.granted()?],
        [limits, rig.limits([0])?]
    );
    Ok(())
}

fn a_memory_limit_covers_a_jobs_steps(rig: &Rig) -> Checked {
    let limits = rig.limits([0])?;
    let job =
        rig.hierarchy()?
            .start_job("ann", "1", &limits.clone().with_memory((64 << 20) + 1))?;
    let (plain, tighter) = (
        job.start_step("0", &limits)?,
        job.start_step("1", &limits.clone().with_memory(32 << 20))?,
    );
    let processes = [
        rig.child(Placement::new().cgroup(&plain))?.pid(),
        rig.child(Placement::new().cgroup(&tighter))?.pid(),
    ];
    let ceilings = || {
        Ok::<_, Stop>([
            Ceilings::of(&**rig, processes[0])?.memory_bytes,
            Ceilings::of(&**rig, processes[1])?.memory_bytes,
        ])
    };
    expect_eq!(ceilings()?, [Some(64 << 20), Some(32 << 20)]);
    job.resize(&limits)?;
    expect_eq!(ceilings()?, [None, Some(32 << 20)]);
    drop((job, plain, tighter));
    expect_eq!(rig.has_leftovers()?, false);
    Ok(())
}

fn a_partition_takes_its_cpus_and_gives_them_back(rig: &Rig) -> Checked {
    rig.need(Version::V2)?;
    let hierarchy = rig.hierarchy()?;
    let (outsider, all) = (
        rig.child(Placement::new())?.pid(),
        rig.topology.inherited_cpus(),
    );
    let neighbour = hierarchy.start_job("ann", "shared", &rig.limits([0, 1])?)?;
    rig.get(neighbour.path(), "cpus.exclusive")
        .map_err(|_| Stop::Needs("Linux 6.7"))?;
    let overlapping = rig.limits([1, 2])?.with_partition(Partition::Exclusive);
    expect!(
        refusal(hierarchy.start_job("bob", "1", &overlapping)),
        Some(CgroupError::Partition { .. })
    );

    for (user, partition) in [
        ("ann", Partition::Exclusive),
        ("bob", Partition::Isolated),
        ("ann", Partition::Isolated),
    ] {
        let limits = rig.limits([2, 3])?.with_partition(partition);
        let job = hierarchy.start_job(user, "1", &limits)?;
        let step = job.start_step("0", &rig.limits([2, 3])?)?;
        let insider = rig.child(Placement::new().cgroup(&step))?.pid();
        expect_eq!(
            (
                job.granted()?,
                rig.affinity(insider)?,
                rig.affinity(outsider)?
            ),
            (limits.clone(), limits.cpus.clone(), all - &limits.cpus)
        );
        expect!(
            refusal(hierarchy.start_job("eve", "1", &rig.limits([3])?)),
            Some(CgroupError::ExceedsParent { .. })
        );

        let moved = rig.limits([3, 4])?.with_partition(partition);
        job.resize(&moved)?;
        expect_eq!(
            (
                job.granted()?,
                rig.affinity(insider)?,
                rig.affinity(outsider)?
            ),
            (moved.clone(), moved.cpus.clone(), all - &moved.cpus)
        );
        step.end(Leftovers::Kill)?;
        job.end()?;
        expect_eq!(
            (rig.affinity(outsider)?, neighbour.granted()?),
            (all.clone(), rig.limits([0, 1])?)
        );
    }
    Ok(())
}

fn a_partition_is_refused_on_v1(rig: &Rig) -> Checked {
    rig.need(Version::V1)?;
    let limits = rig.limits([1])?.with_partition(Partition::Exclusive);
    expect!(
        refusal(rig.hierarchy()?.start_job("ann", "1", &limits)),
        Some(CgroupError::Partition { .. })
    );
    expect_eq!(rig.has_leftovers()?, false);
    Ok(())
}
