//! Capacity, spill and page sizes.

use pinfold_backend::kernel::{Errno, PageSize, Paging, Region, Resident};
use pinfold_backend::{Backend, Exit, Place, Placement, Shortfall, Signal};
use pinfold_os_sim::{Sim, SimFault};
use pinfold_placement::MemoryPolicy::{Bind, Interleave, Prefer, Weighted};
use pinfold_placement::{Memory, MemoryPolicy};
use pinfold_topo_model::{Devices, HugePages, NodeId, Topology};

use crate::support::{MIB, hierarchy, limits, machine, on, set, shortfall, sim, spawn};

fn policy(policy: MemoryPolicy, nodes: &str) -> Memory {
    Memory {
        policy,
        nodes: set(nodes),
    }
}

/// The `nth` of some regions that do not overlap, with a policy.
fn region(sim: &Sim, nth: usize, mib: usize, pages: PageSize, memory: &Memory) -> Region {
    let region = Region {
        address: (nth + 1) << 30,
        len: mib << 20,
        pages,
    };
    sim.bind_range(region, memory, Resident::Leave).unwrap();
    region
}

fn mib_per_node(sim: &Sim, region: Region) -> [usize; 4] {
    let pages = sim.locate(region).unwrap();
    [0, 1, 2, 3].map(|node| {
        (pages
            .iter()
            .filter(|page| **page == Some(NodeId(node)))
            .count()
            * region.page_bytes(4096))
            >> 20
    })
}

#[test]
fn a_preference_spills_silently_to_the_nearest_node() {
    let sim = sim();
    let region = region(&sim, 0, 70, PageSize::Base, &policy(Prefer, "3"));
    sim.populate(region).unwrap();
    assert_eq!(mib_per_node(&sim, region), [0, 0, 6, 64]);
    assert_eq!(
        sim.bind_range(region, &policy(Bind, "3"), Resident::Refuse)
            .unwrap_err()
            .errno,
        Errno::EIO
    );
    assert_eq!(
        sim.node_memory(NodeId(2)).unwrap().available_bytes,
        Some(58 * MIB)
    );
}

#[test]
fn a_bind_fills_its_nearest_node_first_and_never_spills() {
    let sim = sim();
    sim.place_thread(on("12")).unwrap();
    let region = region(
        &sim,
        0,
        130,
        PageSize::Transparent(2 << 20),
        &policy(Bind, "0,2"),
    );
    sim.populate(Region {
        len: 66 << 20,
        ..region
    })
    .unwrap();
    assert_eq!(mib_per_node(&sim, region), [2, 0, 64, 0]);
    assert_eq!(sim.populate(region).unwrap_err().errno, Errno::ENOMEM);
}

#[test]
fn a_process_that_outgrows_its_bind_is_killed() {
    let sim = sim();
    let child = spawn(&sim, Placement::new().memory(Bind, set("1"))).unwrap();
    assert_eq!(sim.touch(child.pid(), 65 * MIB), Err(Errno::ENOMEM));
    assert_eq!(child.wait(), Ok(Exit::Signal(Signal::KILL)));
    assert_eq!(
        sim.node_memory(NodeId(1)).unwrap().available_bytes,
        Some(64 * MIB)
    );
}

#[test]
fn a_move_to_a_full_node_does_not_pass_for_success() {
    let sim = sim();
    sim.populate(region(&sim, 0, 64, PageSize::Base, &policy(Bind, "1")))
        .unwrap();
    let region = region(&sim, 1, 1, PageSize::Base, &policy(Bind, "0"));
    sim.populate(region).unwrap();
    assert_eq!(
        shortfall(sim.place_range(region, Placement::new().memory(Bind, set("1")))),
        Shortfall::StrayPages { pages: 256 }
    );
    assert_eq!(sim.range_policy(region.address), Ok(policy(Bind, "0")));

    assert_eq!(
        sim.bind_range(region, &policy(Bind, "1"), Resident::MoveOrFail)
            .unwrap_err()
            .errno,
        Errno::EIO
    );
    assert_eq!(sim.range_policy(region.address), Ok(policy(Bind, "1")));
}

#[test]
fn weights_share_out_interleaved_pages() {
    let sim = sim();
    sim.set_interleave_weight(NodeId(0), 3);
    let region = region(&sim, 0, 8, PageSize::Base, &policy(Weighted, "0,3"));
    sim.populate(region).unwrap();
    assert_eq!(mib_per_node(&sim, region), [6, 0, 0, 2]);
}

#[test]
fn transparent_huge_pages_interleave_and_move_whole() {
    let sim = sim();
    let huge = region(
        &sim,
        0,
        4,
        PageSize::Transparent(2 << 20),
        &policy(Interleave, "0-1"),
    );
    sim.populate(huge).unwrap();
    let first = Region::new(huge.address, 2 << 20);
    assert_eq!(mib_per_node(&sim, first), [2, 0, 0, 0]);
    sim.bind_range(
        Region::new(huge.address + 4096, 4096),
        &policy(Bind, "3"),
        Resident::Move,
    )
    .unwrap();
    assert_eq!(mib_per_node(&sim, first), [0, 0, 0, 2]);
}

#[test]
fn a_short_huge_page_pool_fails_at_populate() {
    let mut machine = machine().description();
    machine.nodes[0].huge_pages = vec![HugePages {
        page_bytes: 2 * MIB,
        total: 4,
        free: 4,
    }];
    let sim = Sim::new(Topology::new(machine).unwrap());
    let pages = PageSize::Huge(2 << 20);
    assert_eq!(
        sim.populate(region(&sim, 0, 2, pages, &policy(Bind, "1")))
            .unwrap_err()
            .errno,
        Errno::EFAULT
    );
    sim.populate(region(&sim, 1, 6, pages, &policy(Bind, "0")))
        .unwrap();
    let left = sim.node_memory(NodeId(0)).unwrap();
    assert_eq!(
        (left.available_bytes, left.huge_pages[0].free),
        (Some(56 * MIB), 1)
    );
}

#[test]
fn discarding_keeps_a_policy_and_unmapping_loses_it() {
    let sim = sim();
    let region = region(&sim, 0, 2, PageSize::Base, &policy(Bind, "2"));
    sim.populate(region).unwrap();
    sim.note_discarded(region);
    assert_eq!(
        (mib_per_node(&sim, region), sim.range_policy(region.address)),
        ([0; 4], Ok(policy(Bind, "2")))
    );
    assert_eq!(
        sim.node_memory(NodeId(2)).unwrap().available_bytes,
        Some(64 * MIB)
    );
    sim.note_unmapped(Region::new(region.address, 1 << 20));
    assert_eq!(sim.range_policy(region.address), Ok(Memory::default()));
    assert_eq!(
        sim.range_policy(region.address + (1 << 20)),
        Ok(policy(Bind, "2"))
    );
}

#[test]
fn a_node_that_goes_offline_gives_up_its_pages() {
    let sim = sim();
    let region = region(&sim, 0, 2, PageSize::Base, &policy(Bind, "2"));
    sim.populate(region).unwrap();
    sim.inject(SimFault::NodeOffline(NodeId(2)));
    assert_eq!(mib_per_node(&sim, region)[2], 0);
    assert!(!sim.topology(Devices::Skip).unwrap().nodes()[2].has_memory());
    assert!(
        matches!(shortfall(sim.bind_to_node(NodeId(2))), Shortfall::Nodes { granted, .. } if granted.is_empty())
    );
}

#[test]
fn a_preference_for_several_nodes_falls_back_to_the_threads_own_even_if_one_was_allowed() {
    let sim = sim();
    let job = hierarchy(&sim)
        .start_job("u", "j", &limits("12-15", "1-3"))
        .unwrap();
    let step = job.start_step("s", &limits("12-15", "1-3")).unwrap();
    let asked = Placement::new()
        .cgroup(&step)
        .memory(Prefer, set("0-1"))
        .best_effort(true);
    let task = spawn(&sim, asked).unwrap();
    sim.touch(task.pid(), 65 * MIB).unwrap();
    let resident = sim.resident_bytes(task.pid()).unwrap();
    assert_eq!(resident, [(NodeId(1), 64 * MIB), (NodeId(3), MIB)].into());
}
