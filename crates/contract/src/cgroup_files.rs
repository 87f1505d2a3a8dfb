//! What the kernel does with cgroup files.

use std::time::Duration;

use pinfold_backend::cgroup::Limits;
use pinfold_backend::kernel::{Access, Errno, Resident, Version};
use pinfold_backend::{Place, Placement, Shortfall};
use pinfold_placement::MemoryPolicy::{Bind, Prefer};

use super::rig::{NO_CPU, NO_NODE, errno, memory, shortfall};
use super::{Checked, Rig};

checks! {
    a_cpuset_narrows_silently,
    no_narrowing_by_a_cpuset_passes_for_success,
    a_bind_keeps_its_position_when_the_cpuset_changes,
    absent_ids_and_emptied_lists_are_rejected,
    only_an_empty_leaf_can_be_removed,
    a_lock_belongs_to_one_directory,
    v2_replaces_a_list_outside_the_parents,
    v2_enables_from_the_top_and_forgets_on_disabling,
    v2_keeps_processes_in_leaves,
    v2_accepts_an_impossible_partition,
    v1_needs_both_lists_before_a_process,
    v1_keeps_children_within_parents,
}

/// Moves the caller into the second and third CPUs and the first two nodes.
fn confine_caller(rig: &Rig) -> Checked<std::path::PathBuf> {
    let sandbox = rig.sandbox(&Limits::new(rig.cpus([1, 2])?, rig.nodes([0, 1])?))?;
    rig.attach(&sandbox, rig.current_process())?;
    Ok(sandbox)
}

fn a_cpuset_narrows_silently(rig: &Rig) -> Checked {
    let (me, inside, across, outside) = (
        rig.current_thread(),
        rig.nodes([1])?,
        rig.nodes([1, 2])?,
        rig.node(2)?,
    );
    confine_caller(rig)?;
    expect_eq!(rig.affinity(me)?, rig.cpus([1, 2])?);
    rig.set_affinity(me, &rig.cpus([0, 1])?)?;
    expect_eq!(rig.affinity(me)?, rig.cpus([1])?);
    expect_eq!(
        errno(rig.set_affinity(me, &rig.cpus([0])?)),
        Some(Errno::EINVAL)
    );

    let region = rig.region();
    rig.set_policy(&memory(Bind, &across))?;
    rig.bind_range(region, &memory(Bind, &across), Resident::Leave)?;
    expect_eq!(
        [rig.policy()?, rig.range_policy(region.address)?],
        [memory(Bind, &inside), memory(Bind, &inside)]
    );
    expect_eq!(
        errno(rig.set_policy(&memory(Prefer, &outside.into()))),
        Some(Errno::EINVAL)
    );
    Ok(())
}

/// `taskset`, `numactl -a` and `hwloc-bind --strict` all exit with 0 on these.
fn no_narrowing_by_a_cpuset_passes_for_success(rig: &Rig) -> Checked {
    let (cpus, nodes) = (
        Placement::new().cpus(rig.cpus([0, 1])?),
        Placement::new().memory(Bind, rig.nodes([1, 2])?),
    );
    let (cpu, node) = (rig.cpus([1])?, rig.nodes([1])?);
    confine_caller(rig)?;
    let running = rig.child(Placement::new())?.pid();
    for refused in [
        shortfall(rig.place_thread(cpus.clone())),
        shortfall(rig.child(cpus.clone())),
        shortfall(rig.place_process(running, cpus)),
    ] {
        expect!(refused, Some(Shortfall::Cpus { granted, offline, .. }) if *granted == cpu && offline.is_empty());
    }
    for refused in [
        shortfall(rig.place_thread(nodes.clone())),
        shortfall(rig.child(nodes.clone())),
        shortfall(rig.place_range(rig.region(), nodes)),
    ] {
        expect!(refused, Some(Shortfall::Nodes { granted, .. }) if *granted == node);
    }
    Ok(())
}

fn a_bind_keeps_its_position_when_the_cpuset_changes(rig: &Rig) -> Checked {
    let changes = [
        (rig.nodes([1, 2])?, rig.nodes([2])?),
        (rig.nodes([1])?, rig.nodes([1])?),
        (rig.nodes([0, 1])?, rig.nodes([0])?),
    ];
    let (sandbox, region) = (confine_caller(rig)?, rig.region());
    let second = memory(Bind, &rig.nodes([1])?);
    rig.set_policy(&second)?;
    rig.bind_range(region, &second, Resident::Leave)?;
    for (allowed, bound) in changes {
        rig.set(&sandbox, "mems", allowed)?;
        expect_eq!(
            [rig.policy()?, rig.range_policy(region.address)?],
            [memory(Bind, &bound), memory(Bind, &bound)]
        );
    }
    Ok(())
}

fn absent_ids_and_emptied_lists_are_rejected(rig: &Rig) -> Checked {
    let sandbox = rig.sandbox(&rig.limits([0])?)?;
    expect_eq!(rig.try_set(&sandbox, "cpus", NO_CPU)?, Some(Errno::ERANGE));
    expect_eq!(rig.try_set(&sandbox, "mems", NO_NODE)?, Some(Errno::EINVAL));
    rig.set(&sandbox, "cpus", "")?;
    expect_eq!(rig.get(&sandbox, "cpus")?, "");
    rig.set(&sandbox, "cpus", rig.cpus([0])?)?;
    rig.attach(&sandbox, rig.child(Placement::new())?.pid())?;
    expect_eq!(rig.try_set(&sandbox, "cpus", "")?, Some(Errno::ENOSPC));
    expect_eq!(
        errno(rig.write_control(&sandbox.join("no.such"), "1")),
        Some(Errno::ENOENT)
    );
    Ok(())
}

fn only_an_empty_leaf_can_be_removed(rig: &Rig) -> Checked {
    let limits = rig.limits([0])?;
    let sandbox = rig.sandbox(&limits)?;
    let leaf = rig.group(sandbox.join("leaf"), &limits, true)?;
    expect_eq!(
        (rig.is_marked(&sandbox)?, rig.is_marked(&leaf)?),
        (false, true)
    );
    expect_eq!(rig.child_cgroups(&sandbox)?, std::slice::from_ref(&leaf));
    expect_eq!(errno(rig.make_cgroup(&leaf, true)), Some(Errno::EEXIST));
    expect_eq!(errno(rig.remove_cgroup(&sandbox)), Some(Errno::EBUSY));
    rig.attach(&leaf, rig.current_process())?;
    expect_eq!(errno(rig.remove_cgroup(&leaf)), Some(Errno::EBUSY));
    rig.attach(&rig.mount()?.point, rig.current_process())?;
    rig.remove_cgroup(&leaf)?;
    expect_eq!(errno(rig.remove_cgroup(&leaf)), Some(Errno::ENOENT));
    Ok(())
}

fn a_lock_belongs_to_one_directory(rig: &Rig) -> Checked {
    let sandbox = rig.sandbox(&rig.limits([0])?)?;
    let lock = |access| rig.lock_cgroup(&sandbox, access, Duration::from_millis(2));
    let shared = (lock(Access::Shared)?, lock(Access::Shared)?);
    expect_eq!(errno(lock(Access::Exclusive)), Some(Errno::EAGAIN));
    drop(shared);
    let _exclusive = lock(Access::Exclusive)?;
    expect_eq!(errno(lock(Access::Shared)), Some(Errno::EAGAIN));
    rig.remove_cgroup(&sandbox)?;
    rig.make_cgroup(&sandbox, false)?;
    expect_eq!(errno(lock(Access::Exclusive)), None);
    Ok(())
}

fn v2_replaces_a_list_outside_the_parents(rig: &Rig) -> Checked {
    rig.need(Version::V2)?;
    let parent = rig.sandbox(&rig.limits([0, 1])?)?;
    let child = rig.group(parent.join("child"), &rig.limits([1, 2])?, false)?;
    expect_eq!(
        rig.get(&child, "cpus.effective")?,
        rig.cpus([1])?.to_string()
    );
    rig.set(&child, "cpus", rig.cpus([2, 3])?)?;
    expect_eq!(
        rig.get(&child, "cpus.effective")?,
        rig.cpus([0, 1])?.to_string()
    );
    rig.set(&child, "cpus", rig.cpus([1])?)?;
    rig.set(&parent, "cpus", rig.cpus([0, 3])?)?;
    expect_eq!(
        rig.get(&child, "cpus.effective")?,
        rig.cpus([0, 3])?.to_string()
    );
    rig.set(&child, "mems", rig.nodes([1])?)?;
    expect_eq!(
        rig.get(&child, "mems.effective")?,
        rig.nodes([0])?.to_string()
    );
    Ok(())
}

fn v2_enables_from_the_top_and_forgets_on_disabling(rig: &Rig) -> Checked {
    rig.need(Version::V2)?;
    let parent = rig.sandbox(&rig.limits([0, 1])?)?;
    let child = rig.group(parent.join("child"), &rig.limits([1])?, false)?;
    let control = |cgroup: &std::path::Path, text| {
        errno(rig.write_control(&cgroup.join("cgroup.subtree_control"), text))
    };
    expect_eq!(control(&child, "+memory"), Some(Errno::ENOENT));
    expect_eq!(
        [control(&child, "+cpuset"), control(&parent, "-cpuset")],
        [None, Some(Errno::EBUSY)]
    );
    expect_eq!(
        [
            control(&child, "-cpuset"),
            control(&parent, "-cpuset"),
            control(&parent, "+cpuset")
        ],
        [None; 3]
    );
    expect_eq!(rig.get(&child, "cpus")?, "");
    Ok(())
}

fn v2_keeps_processes_in_leaves(rig: &Rig) -> Checked {
    rig.need(Version::V2)?;
    let limits = rig.limits([0])?;
    let inner = rig.sandbox(&limits)?;
    let leaf = rig.group(inner.join("leaf"), &limits, false)?;
    let (first, second) = (
        rig.child(Placement::new())?.pid(),
        rig.child(Placement::new())?.pid(),
    );
    rig.attach(&inner, first)?;
    expect_eq!(
        rig.read_control(&leaf.join("cgroup.type"))?,
        "domain invalid"
    );
    expect_eq!(errno(rig.attach(&leaf, second)), Some(Errno::EOPNOTSUPP));
    rig.attach(&rig.mount()?.point, first)?;
    rig.attach(&leaf, second)?;
    expect_eq!(errno(rig.attach(&inner, first)), Some(Errno::EBUSY));
    Ok(())
}

fn v2_accepts_an_impossible_partition(rig: &Rig) -> Checked {
    rig.need(Version::V2)?;
    let parent = rig.sandbox(&rig.limits([1, 2, 3])?)?;
    let child = rig.group(parent.join("child"), &rig.limits([1])?, false)?;
    let state = || rig.get(&child, "cpus.partition");
    rig.set(&child, "cpus.partition", "root")?;
    expect!(state()?, text if text.starts_with("root invalid"));

    rig.set(&child, "cpus.partition", "member")?;
    rig.set(&parent, "cpus.partition", "root")?;
    rig.set(&child, "cpus.partition", "root")?;
    expect_eq!(
        (state()?, rig.get(&parent, "cpus.effective")?),
        ("root".to_owned(), rig.cpus([2, 3])?.to_string())
    );
    let sibling = rig.group(parent.join("sibling"), &rig.limits([1, 2])?, false)?;
    expect!(state()?, text if text.starts_with("root invalid"));
    rig.set(&sibling, "cpus", rig.cpus([2])?)?;
    expect!(state()?, text if text.starts_with("root invalid"));
    rig.set(&child, "cpus.partition", "member")?;
    rig.set(&parent, "cpus.partition", "member")
}

fn v1_needs_both_lists_before_a_process(rig: &Rig) -> Checked {
    rig.need(Version::V1)?;
    let limits = rig.limits([0])?;
    let (parent, process) = (rig.sandbox(&limits)?, rig.child(Placement::new())?.pid());
    let (bare, cloned) = (parent.join("bare"), parent.join("cloned"));
    rig.make_cgroup(&bare, false)?;
    rig.set(&bare, "cpus", &limits.cpus)?;
    expect_eq!(errno(rig.attach(&bare, process)), Some(Errno::ENOSPC));
    expect_eq!(rig.get(&bare, "memory_migrate")?, "0");
    rig.write_control(&parent.join("cgroup.clone_children"), "1")?;
    rig.make_cgroup(&cloned, false)?;
    rig.attach(&cloned, process)?;
    expect_eq!(rig.affinity(process)?, limits.cpus);
    Ok(())
}

fn v1_keeps_children_within_parents(rig: &Rig) -> Checked {
    rig.need(Version::V1)?;
    let parent = rig.sandbox(&rig.limits([0, 1])?)?;
    let child = rig.group(parent.join("child"), &rig.limits([1])?, false)?;
    expect_eq!(
        rig.try_set(&child, "cpus", rig.cpus([1, 2])?)?,
        Some(Errno::EACCES)
    );
    expect_eq!(
        rig.try_set(&parent, "cpus", rig.cpus([0])?)?,
        Some(Errno::EBUSY)
    );
    Ok(())
}
