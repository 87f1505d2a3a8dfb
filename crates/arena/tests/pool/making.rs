//! Making a pool: the calls that it takes, and what is refused before any page could kill.

use std::sync::Arc;

use pinfold_arena::{Buffer, Pool, PoolError};
use pinfold_backend::kernel::{Call, Errno, Paging, Region};
use pinfold_backend::{Backend, Outcome, Unsupported};
use pinfold_os_sim::{Sim, SimFault};
use pinfold_placement::{ArenaSpec, ByteSize, HugePageChoice, JobSpec, Layout, plan};
use pinfold_topo_model::{Devices, HugePages, NodeId};

use crate::support::{KIB, MIB, four_nodes, simulated};

fn layout(sim: &Sim, spec: impl Into<ArenaSpec>) -> Layout {
    let machine = sim.topology(Devices::Skip).unwrap();
    plan(&machine, &JobSpec::tasks(1).arenas(spec))
        .unwrap()
        .layouts
        .remove(0)
}

fn make(sim: &Sim, layout: &Layout) -> Result<Pool, PoolError> {
    Pool::with_layout(Arc::new(sim.clone()), layout)
}

fn strict(mib: u64) -> ArenaSpec {
    ArenaSpec::new(ByteSize::mib(mib)).strict()
}

fn huge(mib: u64) -> ArenaSpec {
    ArenaSpec::new(ByteSize::mib(mib)).huge_pages(HugePageChoice::Reserved(ByteSize::mib(2)))
}

fn with_huge_pages(free: [u64; 4]) -> Sim {
    four_nodes(|facts| {
        for (node, free) in facts.nodes.iter_mut().zip(free) {
            node.huge_pages = vec![HugePages {
                page_bytes: 2 << 20,
                total: 8,
                free,
            }];
        }
    })
}

fn ranges(sim: &Sim) -> Vec<String> {
    let state = sim.state();
    let policies = state
        .lines()
        .filter_map(|line| line.strip_prefix("range ")?.split_once(": "));
    policies.map(|(_, policy)| policy.to_owned()).collect()
}

#[test]
fn each_arena_is_one_bound_range_and_allocating_makes_no_call() {
    let (sim, pool) = simulated(ByteSize::mib(64));
    assert_eq!(
        ranges(&sim),
        ["prefer:0", "prefer:1", "prefer:2", "prefer:3"]
    );
    assert_eq!(*pool.binding(), Outcome::Applied);
    assert!(
        sim.take_calls()
            .iter()
            .all(|logged| logged.call != Call::Populate)
    );

    let slabs: Vec<_> = (0..38_912).map(|_| pool.buffer(KIB).unwrap()).collect();
    assert_eq!(sim.take_calls().len(), 0);
    drop((slabs, pool));
    assert_eq!(ranges(&sim), [""; 0]);
}

#[test]
fn a_strict_pool_is_bound_hard_only_once_it_has_its_pages() {
    let (sim, pool) = simulated(strict(4));
    let calls = sim.take_calls();
    let last_fault = calls
        .iter()
        .rposition(|logged| logged.call == Call::Populate);
    let first_bind = calls
        .iter()
        .position(|logged| logged.arguments.contains(" bind:"));
    assert!(last_fault.is_some() && last_fault < first_bind);
    assert_eq!(ranges(&sim), ["bind:0", "bind:1", "bind:2", "bind:3"]);

    let buffer = pool.on(NodeId(2)).unwrap().buffer(MIB).unwrap();
    let pages = sim
        .locate(Region::new(buffer.as_ptr().addr(), MIB))
        .unwrap();
    assert!(pages.iter().all(|&node| node == Some(NodeId(2))));
}

#[test]
fn prefaulting_runs_on_threads_bound_to_each_node() {
    let (sim, _pool) = simulated(ArenaSpec::new(ByteSize::mib(4)).prefault());
    let calls = sim.take_calls();
    let binds = calls
        .iter()
        .filter(|logged| logged.call == Call::SetAffinity);
    let mut cpus: Vec<_> = binds
        .filter_map(|logged| logged.arguments.split(' ').nth(1))
        .collect();
    cpus.sort_unstable();
    assert_eq!(cpus, ["0-1", "2-3", "4-5", "6-7"]);
}

#[test]
fn a_node_that_has_filled_up_since_the_plan_is_an_error() {
    let layout = layout(&four_nodes(|_| ()), strict(64));
    let sim = four_nodes(|facts| facts.nodes[2].free_bytes = Some(16 << 20));
    assert_eq!(
        make(&sim, &layout).unwrap_err().to_string(),
        "the arenas need 16MiB on node 2, which has 14.9MiB to give"
    );
}

#[test]
fn pages_that_land_elsewhere_are_an_error_and_are_given_back() {
    let sim = four_nodes(|facts| facts.nodes[2].free_bytes = Some(1 << 20));
    let layout = layout(&four_nodes(|_| ()), strict(16));
    sim.inject(SimFault::FailEvery(Call::Read, Errno::EACCES));
    let error = make(&sim, &layout).unwrap_err();
    assert!(
        matches!(&error, PoolError::PagesRefused { nodes, .. } if nodes.to_string() == "2"),
        "{error}"
    );
    sim.heal();
    assert_eq!(
        sim.node_memory(NodeId(0)).unwrap().available_bytes,
        Some(256 << 20)
    );
}

#[test]
fn a_short_pool_of_huge_pages_is_an_error() {
    let layout = layout(&with_huge_pages([8; 4]), huge(64));
    assert_eq!(
        make(&with_huge_pages([8; 4]), &layout)
            .unwrap()
            .usage()
            .bytes,
        64 << 20
    );
    assert_eq!(
        make(&with_huge_pages([8, 7, 8, 8]), &layout)
            .unwrap_err()
            .to_string(),
        "the arenas need 16MiB in pages of 2MiB on node 1, which has 14MiB to give"
    );
}

#[test]
fn huge_pages_that_a_cgroup_withholds_are_an_error() {
    let sim = with_huge_pages([8; 4]);
    sim.inject(SimFault::FailEvery(Call::Populate, Errno::EFAULT));
    let error = make(&sim, &layout(&sim, huge(64))).unwrap_err();
    assert!(
        matches!(
            error,
            PoolError::PagesRefused {
                page_size: Some(_),
                ..
            }
        ),
        "{error}"
    );
}

#[test]
fn a_pool_past_the_cgroups_limit_is_an_error() {
    let layout = layout(&four_nodes(|_| ()), ByteSize::mib(64));
    let sim = four_nodes(|facts| facts.memory_limit = Some(32 << 20));
    assert_eq!(
        make(&sim, &layout).unwrap_err().to_string(),
        "the arenas need 64MiB, and the cgroup leaves them 32MiB"
    );
}

#[test]
fn a_denied_bind_is_an_error_unless_best_effort_drops_it() {
    let sim = four_nodes(|_| ());
    let mut layout = layout(&sim, strict(4));
    sim.inject(SimFault::Docker);
    let error = make(&sim, &layout).unwrap_err();
    assert!(
        matches!(error, PoolError::Backend(_)) && error.to_string().contains("mbind"),
        "{error}"
    );

    layout.best_effort = true;
    let pool = make(&sim, &layout).unwrap();
    assert!(matches!(pool.binding(), Outcome::Dropped(_)));
    assert_eq!(pool.buffer(MIB).unwrap().len(), MIB);
}

#[test]
fn on_one_node_it_works_whatever_the_kernel_lacks() {
    let faulty = |fault| -> Arc<dyn Backend> {
        let sim = Sim::new("core:4 pu:1".parse().unwrap());
        sim.inject(fault);
        Arc::new(sim)
    };
    let no_numa = SimFault::FailEvery(Call::BindRange, Errno::ENOSYS);
    for backend in [
        faulty(SimFault::Docker),
        faulty(no_numa),
        Arc::new(Unsupported::new(4)),
    ] {
        let pool = Pool::new(backend, strict(2)).unwrap();
        assert_eq!(*pool.binding(), Outcome::NotNeeded);
        assert_eq!(
            pool.node_of(pool.buffer(9).unwrap().as_ptr()),
            Some(NodeId(0))
        );
    }
}

#[test]
fn a_layout_that_makes_no_sense_is_an_error() {
    let sim = four_nodes(|_| ());
    let damages: [fn(&mut Layout); 7] = [
        |layout| layout.arenas.clear(),
        |layout| layout.arenas[0].bytes = 0,
        |layout| layout.arenas[0].bytes += 1,
        |layout| layout.arenas[0].bytes = 1 << 63,
        |layout| layout.arenas[0].nodes = "".parse().unwrap(),
        |layout| layout.arenas = vec![layout.arenas[0].clone(); 4097],
        |layout| layout.huge_pages = Some(HugePageChoice::Reserved(ByteSize::mib(3))),
    ];
    for damage in damages {
        let mut layout = layout(&sim, ByteSize::mib(4));
        damage(&mut layout);
        assert!(matches!(make(&sim, &layout), Err(PoolError::Invalid(_))));
    }
}

#[test]
fn one_call_gives_a_buffer_on_a_node() {
    let sim = four_nodes(|_| ());
    let on = |node, len| Buffer::on_node(Arc::new(sim.clone()), NodeId(node), len);
    let buffer = on(3, 100 * KIB).unwrap();
    let pages = sim
        .locate(Region::new(buffer.as_ptr().addr(), buffer.len()))
        .unwrap();
    assert_eq!(pages, [Some(NodeId(3)); 25]);
    assert!(on(0, 0).unwrap().is_empty());
    assert!(matches!(on(4, 1), Err(PoolError::Backend(_))));
    assert!(matches!(on(0, 300 * MIB), Err(PoolError::NodeShort { .. })));
    assert!(on(0, usize::MAX).is_err());
}
