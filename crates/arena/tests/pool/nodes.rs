//! Which node serves a request.

use std::iter;
use std::sync::Arc;
use std::thread;

use pinfold_arena::{Buffer, Pool, PoolError};
use pinfold_backend::Backend;
use pinfold_backend::kernel::{Paging, Region};
use pinfold_placement::{ArenaScope, ArenaSpec, ByteSize, JobSpec, plan};
use pinfold_topo_model::{Devices, NodeId};

use crate::support::{Block, KIB, MIB, assert_whole, four_nodes, move_to, simulated};

fn node(pool: &Pool, buffer: &Buffer) -> u32 {
    pool.node_of(buffer.as_ptr()).unwrap().0
}

fn fill(pool: &Pool, size: usize) -> Vec<Buffer> {
    iter::from_fn(|| pool.buffer(size).ok()).collect()
}

#[test]
fn a_full_node_spills_by_distance_until_the_budget_is_spent() {
    let (sim, pool) = simulated(ByteSize::mib(8));
    move_to(&sim, 2);
    let buffers = fill(&pool, MIB);
    let nodes: Vec<_> = buffers.iter().map(|buffer| node(&pool, buffer)).collect();
    assert_eq!(nodes, [1, 1, 3, 3, 0, 0, 2, 2]);
    assert!(matches!(
        pool.buffer(1),
        Err(PoolError::Exhausted { bytes: 1 })
    ));
    assert_eq!([0, 1].map(|id| pool.usage_on(NodeId(id)).spills), [0, 6]);
    assert_eq!(pool.usage().free_share(), 0.0);
}

#[test]
fn a_node_serves_again_once_it_has_room() {
    let (_, pool) = simulated(ByteSize::mib(8));
    let mut buffers = fill(&pool.on(NodeId(0)).unwrap(), 512 * KIB);
    drop(
        pool.buffer(64)
            .inspect(|spilled| assert_eq!(node(&pool, spilled), 2))
            .unwrap(),
    );
    buffers.pop();
    assert_eq!(node(&pool, &pool.buffer(64).unwrap()), 0);
}

/// The pool remembers that an arena is full. A handle for that node alone always searches it.
#[test]
fn a_block_spills_only_if_its_own_node_refuses_it() {
    let (_, pool) = simulated(ByteSize::mib(8));
    let (home, mut random) = (pool.on(NodeId(0)).unwrap(), fastrand::Rng::with_seed(1));
    let mut live = Vec::new();
    for _ in 0..20 {
        // Fill the node, and go on until each size has spilled several times.
        let spills = pool.usage().spills;
        while pool.usage().spills < spills + 50 {
            let size = 1 << random.u32(6..18);
            let buffer = pool.buffer(size).unwrap();
            match node(&pool, &buffer) {
                0 => live.push(buffer),
                _ => assert!(home.buffer(size).is_err(), "{size}"),
            }
        }
        random.shuffle(&mut live);
        live.truncate(random.usize(..live.len()));
        // Many calls without a refusal make the caches work again.
        (0..random.usize(..5000)).for_each(|_| drop(pool.buffer(64)));
        live.truncate(live.len() / 2);
        // Refusing a large block must not keep smaller ones out.
        assert!(home.buffer(2 * MIB).is_err() || live.is_empty());
    }
}

#[test]
fn free_slots_are_used_although_a_smaller_block_has_spilled_for_its_alignment() {
    for (slot, smaller) in [(24, 16), (96, 64)] {
        let (_, pool) = simulated(ByteSize::mib(4));
        let home = pool.on(NodeId(0)).unwrap();
        let mut blocks = Vec::from_iter(iter::from_fn(|| Block::new(&home, slot, 8, 1)));
        let mut keep = false;
        blocks.retain(|_| {
            keep = !keep;
            keep
        });
        let _spilled = Block::new(&pool, smaller, 8, 2).unwrap();
        let _more = Vec::from_iter((0..1000).map(|_| Block::new(&pool, slot, 8, 3).unwrap()));
        assert_eq!(pool.usage().spills, 1);
    }
}

#[test]
fn strict_and_replica_arenas_never_spill() {
    let spec = || ArenaSpec::new(ByteSize::mib(8));
    for spec in [spec().strict(), spec().per(ArenaScope::Replica)] {
        let (sim, pool) = simulated(spec);
        move_to(&sim, 7);
        let buffers = fill(&pool, MIB);
        assert_eq!(
            buffers
                .iter()
                .map(|buffer| node(&pool, buffer))
                .collect::<Vec<_>>(),
            [3, 3]
        );
        assert_eq!(pool.usage().spills, 0);
        assert_eq!(pool.usage().free_share(), 0.75);
        assert_eq!(
            [2, 3].map(|id| pool.usage_on(NodeId(id)).free_share()),
            [1.0, 0.0]
        );
    }
}

#[test]
fn a_thread_that_moves_gets_no_block_that_it_cached_before() {
    let (sim, pool) = simulated(ByteSize::mib(64));
    for cpu in [0, 5, 2, 0, 7] {
        let earlier = pool.buffer(64).unwrap();
        move_to(&sim, cpu);
        drop(earlier);
        assert_eq!(node(&pool, &pool.buffer(64).unwrap()), cpu / 2);
    }
}

#[test]
fn a_named_node_serves_any_caller_and_does_not_spill() {
    let (_, pool) = simulated(ByteSize::mib(8));
    drop(pool.buffer(KIB));
    let far = pool.on(NodeId(3)).unwrap();
    let buffers = fill(&far, KIB);
    assert!(buffers.len() > 1900 && buffers.iter().all(|buffer| node(&pool, buffer) == 3));
    assert!(matches!(
        pool.on(NodeId(4)),
        Err(PoolError::NoArena(NodeId(4)))
    ));
    assert_eq!(pool.nodes().to_string(), "0-3");
}

#[test]
fn blocks_cached_by_a_finished_thread_are_not_lost() {
    let (sim, pool) = simulated(ArenaSpec::new(ByteSize::mib(16)).strict());
    thread::scope(|scope| {
        scope.spawn(|| {
            move_to(&sim, 1);
            [48, KIB, 5 * KIB].map(|size| fill(&pool, size).len())
        });
    });
    assert_whole(&pool);
}

#[test]
fn blocks_cached_by_a_sleeping_thread_are_not_lost() {
    let (_, pool) = simulated(ByteSize::mib(16));
    let turn = std::sync::Barrier::new(2);
    thread::scope(|scope| {
        scope.spawn(|| {
            drop([48, KIB, 5 * KIB].map(|size| pool.buffer(size).unwrap()));
            turn.wait();
            turn.wait();
        });
        turn.wait();
        let whole = pool.on(NodeId(0)).unwrap().buffer(4 * MIB);
        turn.wait();
        assert!(whole.is_ok());
    });
}

#[test]
fn a_block_may_be_larger_than_a_shard_but_not_than_an_arena() {
    let mut spec = ArenaSpec::new(ByteSize::mib(16));
    spec.min_shard = Some(ByteSize::mib(1));
    let (_, pool) = simulated(spec);
    assert_eq!(node(&pool, &pool.buffer(4 * MIB).unwrap()), 0);
    for size in [4 * MIB + 1, isize::MAX as usize, usize::MAX] {
        assert!(matches!(
            pool.buffer(size),
            Err(PoolError::Exhausted { .. })
        ));
    }
}

#[test]
fn a_task_has_its_own_arena_and_a_stray_thread_the_nearest() {
    let sim = four_nodes(|_| ());
    let mut job = JobSpec::tasks(4)
        .cpus(1)
        .arenas(ArenaSpec::new(ByteSize::mib(4)).per(ArenaScope::Task));
    job.within = Some("0-3".parse().unwrap());
    let plan = plan(&sim.topology(Devices::Skip).unwrap(), &job).unwrap();
    let pool = Pool::with_layout(Arc::new(sim.clone()), &plan.layouts[0]).unwrap();
    let arenas_from = |cpu| {
        move_to(&sim, cpu);
        let buffers = fill(&pool, MIB);
        buffers
            .iter()
            .map(|buffer| pool.arena_of(buffer.as_ptr()).unwrap())
            .collect::<Vec<_>>()
    };
    assert_eq!(arenas_from(3), [3, 2, 0, 1]);
    assert_eq!(arenas_from(4), [0, 1, 2, 3]);
    assert_eq!(arenas_from(6), [2, 3, 0, 1]);
}

#[test]
fn an_interleaved_arena_takes_its_nodes_in_turn() {
    let spec = ArenaSpec::new(ByteSize::mib(4))
        .per(ArenaScope::Interleave)
        .prefault();
    let (sim, pool) = simulated(spec);
    let buffer = pool.aligned_buffer(MIB, 64 * KIB).unwrap();
    let pages = sim
        .locate(Region::new(buffer.as_ptr().addr(), 32 * KIB))
        .unwrap();
    assert_eq!(pages, [0, 1, 2, 3, 0, 1, 2, 3].map(|id| Some(NodeId(id))));
    assert_eq!(node(&pool, &buffer), 0);
    assert_eq!(pool.usage_on(NodeId(2)).used, MIB as u64 / 4);
}

#[test]
fn a_foreign_pointer_has_no_arena() {
    let (_, pool) = simulated(ByteSize::mib(4));
    let arena = Block::new(&pool, MIB, 1, 0).unwrap().addresses();
    for address in [0, arena.start - 1, arena.end, usize::MAX] {
        assert_eq!(pool.arena_of(address as *const u8), None);
        assert_eq!(pool.node_of(address as *const u8), None);
    }
}

#[test]
fn trimming_returns_free_pages_and_keeps_live_ones() {
    let (sim, pool) = simulated(ArenaSpec::new(ByteSize::mib(32)).prefault());
    let free = || sim.node_memory(NodeId(0)).unwrap().available_bytes.unwrap() as usize;
    let before = free();
    let _live = [100, MIB].map(|size| Block::new(&pool, size, 8, 7).unwrap());
    drop(fill(&pool.on(NodeId(0)).unwrap(), 3 * KIB));
    assert!(pool.trim() as usize > 30 * MIB);
    assert!((6 * MIB..7 * MIB).contains(&(free() - before)));

    let (_, strict) = simulated(ArenaSpec::new(ByteSize::mib(4)).strict());
    assert_eq!(strict.trim(), 0);
}

/// One CPU allocates large blocks and another frees them, as a producer and a consumer do.
#[test]
fn blocks_freed_on_another_cpu_are_soon_reused() {
    for consumer in [1, 2] {
        let mut spec = ArenaSpec::new(ByteSize::mib(512));
        spec.min_shard = Some(ByteSize::mib(1));
        let (sim, pool) = simulated(spec);
        let mut used = std::collections::BTreeSet::new();
        for _ in 0..100 {
            move_to(&sim, 0);
            let block = Block::new(&pool, 260 * KIB, 8, 7).unwrap();
            used.insert(block.addresses().start);
            move_to(&sim, consumer);
        }
        assert!(used.len() <= 20, "{} places", used.len());
        assert_whole(&pool);
    }
}

/// The first CPU allocates most of an arena and then stops. Another frees all of that.
#[test]
fn blocks_of_an_idle_cpu_are_reused_before_fresh_pages() {
    let mut spec = ArenaSpec::new(ByteSize::mib(256));
    spec.min_shard = Some(ByteSize::mib(1));
    let (sim, pool) = simulated(spec);
    let allocate = || Vec::from_iter((0..64).map(|_| Block::new(&pool, MIB / 2, 8, 7).unwrap()));
    let end = |blocks: &[Block]| blocks.iter().map(|block| block.addresses().end).max();
    let produced = allocate();
    let first_end = end(&produced).unwrap();
    move_to(&sim, 1);
    drop(produced);
    assert!(end(&allocate()).unwrap() <= first_end + 16 * MIB);
}
