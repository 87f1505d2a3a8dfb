//! How full a pool is.

use std::iter::Sum;
use std::sync::atomic::Ordering::Relaxed;

use crate::arena::MappedArena;

/// How full some arenas are. It is exact while no thread allocates or frees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ArenaUsage {
    /// Their size.
    pub bytes: u64,
    /// What live blocks take, with their rounding and headers. Cached blocks count as free.
    pub used: u64,
    /// How many allocations found them full and were served by another arena.
    pub spills: u64,
}

impl ArenaUsage {
    /// One of `parts` equal parts of an arena.
    pub(crate) fn of(arena: &MappedArena, parts: u64) -> Self {
        Self {
            bytes: arena.heap.addresses().len() as u64 / parts,
            used: arena.used() as u64 / parts,
            spills: arena.spills.0.load(Relaxed) / parts,
        }
    }

    /// The share that is free, from 0 to 1; 0 where there is no arena.
    pub fn free_share(&self) -> f64 {
        self.bytes.saturating_sub(self.used) as f64 / self.bytes.max(1) as f64
    }
}

impl Sum for ArenaUsage {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            bytes: sum.bytes + part.bytes,
            used: sum.used + part.used,
            spills: sum.spills + part.spills,
        })
    }
}
