//! Which requests a full arena has refused, so that the pool need not search it again for them.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::PAGE;
use crate::class::Shape;

const ALIGNMENTS: usize = PAGE.ilog2() as usize + 1;
const NONE: usize = usize::MAX;

/// For each alignment up to a page: the smallest size that was refused with that alignment or a
/// weaker one. Size alone would not do, since free slots of 24 bytes cannot hold a block of 16
/// that is aligned to 16.
pub(crate) struct Refusals([AtomicUsize; ALIGNMENTS]);

impl Refusals {
    pub(crate) fn new() -> Self {
        Self([const { AtomicUsize::new(NONE) }; ALIGNMENTS])
    }

    pub(crate) fn record(&self, shape: Shape) {
        for smallest in self.0.iter().skip(shape.align.ilog2() as usize) {
            smallest.fetch_min(shape.size, Relaxed);
        }
    }

    /// Whether a request that is no larger and no more aligned has been refused.
    pub(crate) fn imply(&self, shape: Shape) -> bool {
        let index = (shape.align.ilog2() as usize).min(ALIGNMENTS - 1);
        shape.size >= self.0[index].load(Relaxed)
    }

    pub(crate) fn clear(&self) {
        // Every record reaches the last entry, so checking it spares other threads a cache miss.
        // It is cleared first, so that a record that arrives meanwhile sets it again.
        if self.0[ALIGNMENTS - 1].load(Relaxed) != NONE {
            (self.0.iter().rev()).for_each(|smallest| smallest.store(NONE, Relaxed));
        }
    }
}
