//! Memory policies and where pages land.

use std::thread;

use pinfold_backend::kernel::{Errno, Region, Resident};
use pinfold_backend::{Outcome, Place, Placement, Shortfall};
use pinfold_placement::Memory;
use pinfold_placement::MemoryPolicy::{Bind, FirstTouch, Interleave, Local, Prefer, Weighted};
use pinfold_topo_model::NodeSet;

use super::rig::{NO_NODE, errno, memory, shortfall};
use super::{Checked, Rig, Stop};

checks! {
    every_node_can_be_bound_to,
    every_policy_reads_back_or_is_unsupported,
    absent_nodes_are_dropped_silently,
    a_narrowed_policy_undoes_the_whole_placement,
    a_policy_belongs_to_one_thread,
    binding_to_a_node_can_be_undone,
    a_bind_that_changes_nothing_succeeds,
    pages_land_where_the_policy_says,
    interleaving_shares_pages_equally,
    a_new_policy_moves_pages_only_if_asked,
    a_range_is_placed_with_its_pages,
    an_unaligned_range_is_invalid,
}

fn every_node_can_be_bound_to(rig: &Rig) -> Checked {
    rig.need_policies()?;
    for node in &rig.allowed_nodes()? {
        for policy in [Bind, Prefer] {
            rig.set_policy(&memory(policy, &node.into()))?;
            expect_eq!(rig.policy()?, memory(policy, &node.into()));
        }
    }
    Ok(())
}

fn every_policy_reads_back_or_is_unsupported(rig: &Rig) -> Checked {
    rig.need_policies()?;
    let (can, nodes, region) = (rig.capabilities()?, rig.nodes([0, 1])?, rig.region());
    expect_eq!(rig.policy()?, Memory::default());
    let policies = [
        (Bind, Some(can.bind)),
        (Prefer, can.prefer_many),
        (Interleave, Some(can.interleave)),
        (Weighted, Some(can.weighted)),
        (Local, Some(can.local)),
    ];
    for (policy, probed) in policies {
        let placement = Placement::new().memory(policy, nodes.clone());
        if probed != Some(Ok(())) {
            expect!(
                shortfall(rig.place_thread(placement)),
                Some(Shortfall::Unsupported(_))
            );
            continue;
        }
        let expected = memory(
            policy,
            &if policy == Local {
                NodeSet::new()
            } else {
                nodes.clone()
            },
        );
        expect_eq!(
            rig.place_thread(placement.clone())?.report().memory,
            Outcome::Applied
        );
        expect_eq!(rig.policy()?, expected);
        expect_eq!(rig.place_range(region, placement)?.memory, Outcome::Applied);
        expect_eq!(rig.range_policy(region.address)?, expected);
    }
    rig.set_policy(&memory(FirstTouch, &nodes))?;
    expect_eq!(rig.policy()?, Memory::default());
    Ok(())
}

fn absent_nodes_are_dropped_silently(rig: &Rig) -> Checked {
    rig.need_policies()?;
    let node = rig.nodes([0])?;
    for policy in [Bind, Interleave] {
        rig.set_policy(&memory(policy, &(&node | &NO_NODE.into())))?;
        expect_eq!(rig.policy()?, memory(policy, &node));
    }
    for policy in [Bind, Interleave, Prefer] {
        for nodes in [NO_NODE.into(), NodeSet::new()] {
            expect_eq!(
                errno(rig.set_policy(&memory(policy, &nodes))),
                Some(Errno::EINVAL)
            );
        }
    }
    Ok(())
}

fn a_narrowed_policy_undoes_the_whole_placement(rig: &Rig) -> Checked {
    rig.need_policies()?;
    let (me, node) = (rig.current_thread(), rig.nodes([0])?);
    rig.set_policy(&memory(Interleave, &node))?;
    let before = (rig.affinity(me)?, rig.policy()?);
    let placement = Placement::new()
        .cpus(rig.cpus([0])?)
        .memory(Bind, &node | &NO_NODE.into());
    expect!(shortfall(rig.place_thread(placement)), Some(Shortfall::Nodes { granted, .. }) if *granted == node);
    expect_eq!((rig.affinity(me)?, rig.policy()?), before);
    Ok(())
}

fn a_policy_belongs_to_one_thread(rig: &Rig) -> Checked {
    rig.need_policies()?;
    let (backend, before, bind) = (&rig.backend, rig.policy()?, memory(Bind, &rig.nodes([0])?));
    let sibling = thread::scope(|scope| scope.spawn(|| backend.set_policy(&bind)).join());
    sibling.map_err(|_| Stop::Failed("a sibling panicked".to_owned()))??;
    expect_eq!(rig.policy()?, before);
    Ok(())
}

fn binding_to_a_node_can_be_undone(rig: &Rig) -> Checked {
    rig.need_policies()?;
    let (me, node) = (rig.current_thread(), rig.node(1)?);
    let local = rig
        .topology
        .node(node)
        .map(|node| &node.cpus & rig.topology.inherited_cpus());
    let local = local
        .filter(|cpus| !cpus.is_empty())
        .ok_or(Stop::Needs("CPUs on the second node"))?;
    let before = (rig.affinity(me)?, rig.policy()?);
    let placed = rig.bind_to_node(node)?;
    expect_eq!(
        (rig.affinity(me)?, rig.policy()?),
        (local, memory(Bind, &node.into()))
    );
    placed.undo()?;
    expect_eq!((rig.affinity(me)?, rig.policy()?), before);
    Ok(())
}

fn a_bind_that_changes_nothing_succeeds(rig: &Rig) -> Checked {
    let placement = Placement::new().memory(Bind, rig.allowed_nodes()?);
    expect!(
        rig.place_thread(placement.clone())?.report().memory,
        Outcome::Applied | Outcome::NotNeeded
    );
    expect!(
        rig.child(placement)?.report().memory,
        Outcome::Applied | Outcome::NotNeeded
    );
    Ok(())
}

fn pages_land_where_the_policy_says(rig: &Rig) -> Checked {
    rig.need_policies()?;
    let (first, second) = (rig.nodes([0])?, rig.nodes([1])?);
    let (by_thread, by_range) = (rig.region(), rig.region());
    rig.set_policy(&memory(Prefer, &second))?;
    rig.bind_range(by_range, &memory(Bind, &first), Resident::Leave)?;
    for (region, nodes) in [(by_thread, second), (by_range, first)] {
        expect_eq!(rig.nodes_of_pages(region)?, NodeSet::new());
        rig.populate(region)?;
        expect_eq!(
            rig.locate(region)? == vec![nodes.first(); region.len / rig.page_size()],
            true
        );
    }
    expect_eq!(rig.range_policy(by_thread.address)?, Memory::default());
    Ok(())
}

fn interleaving_shares_pages_equally(rig: &Rig) -> Checked {
    rig.need_policies()?;
    let (nodes, region) = (rig.nodes([0, 1])?, rig.region());
    rig.bind_range(region, &memory(Interleave, &nodes), Resident::Leave)?;
    rig.populate(region)?;
    let pages = rig.locate(region)?;
    for node in &nodes {
        expect_eq!(
            pages.iter().filter(|page| **page == Some(node)).count(),
            pages.len() / 2
        );
    }
    Ok(())
}

/// A region that is bound to the first node and has all its pages there.
fn resident_region(rig: &Rig) -> Checked<Region> {
    rig.need_policies()?;
    let region = rig.region();
    rig.bind_range(region, &memory(Bind, &rig.nodes([0])?), Resident::Leave)?;
    rig.populate(region)?;
    Ok(region)
}

fn a_new_policy_moves_pages_only_if_asked(rig: &Rig) -> Checked {
    let (here, there) = (
        memory(Bind, &rig.nodes([0])?),
        memory(Bind, &rig.nodes([1])?),
    );
    let region = resident_region(rig)?;
    expect_eq!(
        errno(rig.bind_range(region, &there, Resident::Refuse)),
        Some(Errno::EIO)
    );
    expect_eq!(rig.range_policy(region.address)?, here);
    rig.bind_range(region, &there, Resident::Leave)?;
    expect_eq!(
        (
            rig.range_policy(region.address)?,
            rig.nodes_of_pages(region)?
        ),
        (there.clone(), here.nodes)
    );
    rig.bind_range(region, &there, Resident::MoveOrFail)?;
    expect_eq!(rig.nodes_of_pages(region)?, there.nodes);
    Ok(())
}

fn a_range_is_placed_with_its_pages(rig: &Rig) -> Checked {
    let (there, region) = (rig.nodes([1])?, resident_region(rig)?);
    let narrowed = Placement::new().memory(Bind, &there | &NO_NODE.into());
    expect!(
        shortfall(rig.place_range(region, narrowed)),
        Some(Shortfall::Nodes { .. })
    );
    expect_eq!(
        rig.range_policy(region.address)?,
        memory(Bind, &rig.nodes([0])?)
    );
    expect_eq!(
        rig.place_range(region, Placement::new().memory(Bind, there.clone()))?
            .memory,
        Outcome::Applied
    );
    expect_eq!(rig.nodes_of_pages(region)?, there);
    let resident = rig.resident_bytes(rig.current_process())?;
    expect!(resident.get(&rig.node(1)?), Some(bytes) if **bytes >= region.len as u64);
    Ok(())
}

fn an_unaligned_range_is_invalid(rig: &Rig) -> Checked {
    rig.need_policies()?;
    let (aligned, bind) = (rig.region(), memory(Bind, &rig.nodes([0])?));
    for region in [
        Region::new(aligned.address + 1, 1),
        Region::new(aligned.address, usize::MAX),
    ] {
        expect_eq!(
            errno(rig.bind_range(region, &bind, Resident::Leave)),
            Some(Errno::EINVAL)
        );
        expect_eq!(errno(rig.populate(region)), Some(Errno::EINVAL));
        expect_eq!(errno(rig.locate(region)), Some(Errno::EINVAL));
    }
    Ok(())
}
