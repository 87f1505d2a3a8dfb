//! Threads that free each other's blocks in a pool that keeps running full. CI also runs these
//! under valgrind.

use std::sync::{Arc, Mutex};
use std::thread;

use pinfold_arena::Pool;
use pinfold_os_linux::Linux;
use pinfold_placement::{ArenaSpec, ByteSize};

use crate::support::{Block, KIB, assert_whole, move_to, random_size, simulated};

const THREADS: u64 = 6;
const STEPS: usize = 5000;

/// Each thread swaps new blocks into shared slots, and resizes or frees what it finds there.
fn stress(pool: &Pool, wander: impl Fn(u32) + Sync) {
    let slots: Vec<Mutex<Option<Block>>> = (0..2048).map(|_| Mutex::default()).collect();
    let work = |seed| {
        let (mut random, mut refusals) = (fastrand::Rng::with_seed(seed), 0);
        for _ in 0..STEPS {
            let most = if random.u8(..8) == 0 { 512 * KIB } else { KIB };
            let size = random_size(&mut random, &(8..most));
            let align = [1, 16, 64, 4096][random.usize(..16).saturating_sub(12)];
            let block = Block::new(pool, size, align, random.u8(1..));
            refusals += usize::from(block.is_none());
            let slot = &slots[random.usize(..slots.len())];
            let found = std::mem::replace(&mut *slot.lock().unwrap(), block);
            match (random.u16(..1000), found) {
                (0, _) => drop((pool.trim(), pool.usage())),
                (1..10, _) => wander(random.u32(..8)),
                (10..100, Some(mut found)) => drop(found.resize(size, align)),
                _ => {}
            }
        }
        refusals
    };
    let refusals: usize = thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS)
            .map(|seed| scope.spawn(move || work(seed)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .sum()
    });
    assert!((1..STEPS).contains(&refusals), "{refusals} refusals");
    drop(slots);
    assert_whole(pool);
}

fn budget() -> ArenaSpec {
    let mut spec = ArenaSpec::new(ByteSize::mib(8));
    spec.min_shard = Some(ByteSize::mib(1));
    spec
}

#[test]
fn on_this_machine() {
    use pinfold_backend::Backend;

    let machine = Linux::new()
        .topology(pinfold_topo_model::Devices::Skip)
        .unwrap();
    let mut job = pinfold_placement::JobSpec::tasks(1).arenas(budget());
    // A container may deny binding.
    job.best_effort = true;
    let plan = pinfold_placement::plan(&machine, &job).unwrap();
    stress(
        &Pool::with_layout(Arc::new(Linux::new()), &plan.layouts[0]).unwrap(),
        |_| thread::yield_now(),
    );
}

#[test]
fn with_threads_that_move_among_four_nodes() {
    let (sim, pool) = simulated(budget());
    stress(&pool, |cpu| move_to(&sim, cpu));
    assert!(pool.usage().spills > 0);
}
