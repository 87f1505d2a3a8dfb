//! How much of a budget stays usable under churn, beside a bare `rlsf` heap of the same size.

#![allow(unsafe_code)]

use std::alloc::Layout;
use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::ops::Range;

use pinfold_arena::allocator_api2::vec::Vec as VecIn;
use pinfold_placement::{ArenaSpec, ByteSize};
use pinfold_topo_model::NodeId;

use crate::support::{Block, KIB, MIB, move_to, random_size, simulated};

/// The share of the budget that live blocks had asked for whenever a new request was refused.
struct Usable {
    mean: f64,
    least: f64,
}

/// Keeps a heap full for ten times its size in allocations: a refused request frees blocks at
/// random until it fits.
fn churn<B>(
    seed: u64,
    budget: usize,
    sizes: &Range<usize>,
    mut allocate: impl FnMut(usize) -> Option<B>,
    mut free: impl FnMut(B),
) -> Usable {
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut live, mut shares) = (Vec::new(), Vec::new());
    let (mut held, mut turnover) = (0, 0);
    while turnover < 10 * budget {
        let size = random_size(&mut random, sizes);
        let mut block = allocate(size);
        if block.is_none() {
            shares.push(held as f64 / budget as f64);
        }
        while block.is_none() {
            let (victim, freed) = live.swap_remove(random.usize(..live.len()));
            free(victim);
            held -= freed;
            block = allocate(size);
        }
        live.extend(block.map(|block| (block, size)));
        (held, turnover) = (held + size, turnover + size);
    }
    Usable {
        mean: shares.iter().sum::<f64>() / shares.len() as f64,
        least: shares.into_iter().fold(1.0, f64::min),
    }
}

/// One arena, used from both of its CPUs.
fn of_the_pool(seed: u64, budget: usize, sizes: &Range<usize>) -> Usable {
    let mut spec = ArenaSpec::new(ByteSize(4 * budget as u64));
    spec.min_shard = Some(ByteSize::mib(1));
    let (sim, pool) = simulated(spec);
    let (pool, mut calls) = (pool.on(NodeId(0)).unwrap(), 0);
    let allocate = |size| {
        calls += 1;
        if calls % 256 == 0 {
            move_to(&sim, calls / 256 % 2);
        }
        let mut block: VecIn<u8, _> = VecIn::new_in(&pool);
        block.try_reserve_exact(size).ok().map(|()| block)
    };
    churn(seed, budget, sizes, allocate, drop)
}

fn of_rlsf(seed: u64, budget: usize, sizes: &Range<usize>) -> Usable {
    let mut memory: Box<[MaybeUninit<u8>]> = Box::new_uninit_slice(budget);
    let heap = RefCell::new(rlsf::Tlsf::<u32, u32, 28, 32>::new());
    heap.borrow_mut().insert_free_block(&mut memory);
    let allocate = |size| {
        heap.borrow_mut()
            .allocate(Layout::from_size_align(size, 1).unwrap())
    };
    // SAFETY: each block is this heap's, has this alignment and is freed once.
    churn(seed, budget, sizes, allocate, |block| unsafe {
        heap.borrow_mut().deallocate(block, 1)
    })
}

/// With `--nocapture` it prints the figures of docs/performance.md.
#[test]
fn most_of_the_budget_stays_usable() {
    for (sizes, mib) in [(64..4 * KIB, 16), (4 * KIB..4 * MIB, 250), (64..MIB, 64)] {
        let (pool, bare) = (
            of_the_pool(1, mib * MIB, &sizes),
            of_rlsf(1, mib * MIB, &sizes),
        );
        println!(
            "{sizes:?} in {mib} MiB: the pool {:.3} (least {:.3}), rlsf {:.3} (least {:.3})",
            pool.mean, pool.least, bare.mean, bare.least
        );
        assert!(pool.mean >= 0.85, "{sizes:?}");
    }
}

/// The worst refusal is a matter of luck. About one sequence in twenty has one below 70%.
#[test]
fn large_blocks_are_seldom_refused_below_seven_tenths() {
    let sizes = 4 * KIB..4 * MIB;
    let worsts = |of: fn(u64, usize, &Range<usize>) -> Usable| {
        let mut worsts = Vec::from_iter((1..=20).map(|seed| of(seed, 250 * MIB, &sizes).least));
        worsts.sort_by(f64::total_cmp);
        worsts
    };
    let (pool, bare) = (worsts(of_the_pool), worsts(of_rlsf));
    println!("the worst of each of 20 sequences: the pool {pool:.3?}, rlsf {bare:.3?}");
    assert!(pool[0] >= 0.65 && pool[3] >= 0.7);
}

#[test]
fn blocks_aligned_to_their_own_size_fill_an_arena() {
    let pool = simulated(ByteSize::mib(1)).1.on(NodeId(0)).unwrap();
    let bytes = pool.usage_on(NodeId(0)).bytes as usize;
    for size in (3..=16).map(|bits| 1 << bits) {
        let blocks = Vec::from_iter(std::iter::from_fn(|| Block::new(&pool, size, size, 1)));
        assert_eq!(blocks.len() * size, bytes, "{size}");
    }
}
