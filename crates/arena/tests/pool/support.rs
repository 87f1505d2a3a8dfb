//! Simulated machines, and blocks that know what they should hold.

#![allow(unsafe_code)]

use std::alloc::Layout;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use pinfold_arena::Pool;
use pinfold_arena::allocator_api2::alloc::Allocator;
use pinfold_backend::{Place, Placement};
use pinfold_os_sim::Sim;
use pinfold_placement::ArenaSpec;
use pinfold_topo_model::{CpuId, Description, Topology};

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;

/// Four nodes of 256 MiB. Node `n` has CPUs `2n` and `2n + 1`, and is nearest to node `n ^ 2`, so
/// that the order by distance is not that by id.
pub(crate) fn four_nodes(change: impl FnOnce(&mut Description)) -> Sim {
    let machine: Topology = "pack:1 numa:4(memory=256MiB) core:2 pu:1".parse().unwrap();
    let mut facts = machine.description();
    let row = |from: usize| (0..4).map(|to| [10, 20, 12, 30][from ^ to]).collect();
    facts.distances = Some((0..4).map(row).collect());
    change(&mut facts);
    Sim::new(Topology::new(facts).unwrap())
}

/// A pool on [`four_nodes`], with the caller on CPU 0.
pub(crate) fn simulated(spec: impl Into<ArenaSpec>) -> (Sim, Pool) {
    let sim = four_nodes(|_| ());
    let pool = Pool::new(Arc::new(sim.clone()), spec).unwrap();
    (sim, pool)
}

pub(crate) fn move_to(sim: &Sim, cpu: u32) {
    sim.place_thread(Placement::new().cpus(CpuId(cpu).into()))
        .unwrap();
}

/// A block filled with one byte, which it checks when it is resized or freed.
pub(crate) struct Block<'a> {
    pool: &'a Pool,
    start: NonNull<u8>,
    layout: Layout,
    stamp: u8,
}

// SAFETY: it owns its bytes, and a pool frees on any thread.
unsafe impl Send for Block<'_> {}

impl<'a> Block<'a> {
    pub(crate) fn new(pool: &'a Pool, size: usize, align: usize, stamp: u8) -> Option<Self> {
        let layout = Layout::from_size_align(size, align).unwrap();
        let start = pool.allocate(layout).ok()?.cast();
        let mut block = Self {
            pool,
            start,
            layout,
            stamp,
        };
        block.fill();
        Some(block)
    }

    /// Says whether there was room.
    pub(crate) fn resize(&mut self, size: usize, align: usize) -> bool {
        let (old, new) = (self.layout, Layout::from_size_align(size, align).unwrap());
        // SAFETY: the block is live, and has the layout `old`.
        let resized = unsafe {
            if size >= old.size() {
                self.pool.grow(self.start, old, new)
            } else {
                self.pool.shrink(self.start, old, new)
            }
        };
        if let Ok(block) = resized {
            (self.start, self.layout) = (block.cast(), new);
            self.verify(size.min(old.size()));
            self.fill();
        }
        resized.is_ok()
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        let start = self.start.addr().get();
        start..start + self.layout.size()
    }

    fn fill(&mut self) {
        assert_eq!(self.start.addr().get() % self.layout.align(), 0);
        // SAFETY: the block is live and this long.
        unsafe { self.start.write_bytes(self.stamp, self.layout.size()) };
    }

    fn verify(&self, len: usize) {
        // SAFETY: the block is live, and at least this much of it has been written.
        let bytes = unsafe { std::slice::from_raw_parts(self.start.as_ptr(), len) };
        if let [first, rest @ ..] = bytes {
            let intact = *first == self.stamp && rest == &bytes[..len - 1];
            assert!(
                intact || std::thread::panicking(),
                "{:?} was overwritten",
                self.layout
            );
        }
    }
}

impl Drop for Block<'_> {
    fn drop(&mut self) {
        self.verify(self.layout.size());
        // SAFETY: this pool allocated the block with this layout.
        unsafe { self.pool.deallocate(self.start, self.layout) };
    }
}

/// A size in a range, each doubling as likely as any other.
pub(crate) fn random_size(random: &mut fastrand::Rng, sizes: &Range<usize>) -> usize {
    let (least, most) = (sizes.start as f64, sizes.end as f64);
    (least * (most / least).powf(random.f64())) as usize
}

/// Requires that nothing is in use, and that each node's arena can be had as one block.
#[track_caller]
pub(crate) fn assert_whole(pool: &Pool) {
    assert_eq!(pool.usage().used, 0);
    for node in &pool.nodes() {
        let bytes = pool.usage_on(node).bytes as usize;
        let whole = Block::new(&pool.on(node).unwrap(), bytes, 1, 0).is_some();
        assert!(whole, "node {node} is still in pieces");
    }
}
