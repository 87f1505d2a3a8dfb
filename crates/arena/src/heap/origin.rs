//! Where a block came from, which tells `free` what to lock and where to put it.

/// The owner of the lock in the low byte: a shard's id, or the arena's. Above it, the kind of block.
#[derive(Clone, Copy)]
pub(super) struct Origin(pub(super) u32);

impl Origin {
    pub(super) const RUN: usize = 0;
    pub(super) const CHUNK: usize = 1;
    /// Slab number `n` is `SLAB + n`.
    pub(super) const SLAB: usize = 2;
    pub(super) const MOST_SLABS: usize = (1 << 24) - Self::SLAB;

    pub(super) fn new(owner: u8, kind: usize) -> Self {
        Self((kind as u32) << 8 | u32::from(owner))
    }

    pub(super) fn owner(self) -> u8 {
        self.0 as u8
    }

    pub(super) fn kind(self) -> usize {
        (self.0 >> 8) as usize
    }
}
