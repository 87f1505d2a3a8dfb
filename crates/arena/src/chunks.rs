//! Blocks that are too large for slabs, allocated in chunks of up to 1 MiB by `rlsf`.

#![allow(unsafe_code)]

use std::alloc::Layout;
use std::ptr::NonNull;

use rlsf::{GRANULARITY, Tlsf};

use crate::class::Shape;
use crate::mapping::Mapping;

/// The largest chunk.
pub(crate) const LARGEST_CHUNK: usize = 1 << 20;

/// `rlsf` sorts free blocks into this many lists for each doubling of their size.
const LISTS: usize = 64;
const DOUBLINGS: usize = (LARGEST_CHUNK / GRANULARITY).ilog2() as usize;
/// What `rlsf` keeps in front of a block.
const HEADER: usize = GRANULARITY / 2;

/// A heap of chunks that all have one size. It must not be used once their mapping is gone.
pub(crate) struct Chunks {
    heap: Tlsf<'static, u32, u64, DOUBLINGS, LISTS>,
    /// The size of the one free block of an unused chunk. It is the smallest size of one of `rlsf`'s
    /// lists, so a request for it finds an unused chunk whenever there is one.
    whole: usize,
}

impl Chunks {
    /// `chunk` is a power of two from a page to [`LARGEST_CHUNK`].
    pub(crate) fn new(chunk: usize) -> Self {
        Self {
            heap: Tlsf::new(),
            whole: chunk - chunk / (2 * LISTS),
        }
    }

    /// Takes over a chunk.
    ///
    /// # Safety
    /// The chunk must be page-aligned, in `mapping`, and unused by anything else until
    /// [`remove_unused`](Self::remove_unused) returns it.
    pub(crate) unsafe fn add(&mut self, mapping: &Mapping, address: usize) {
        let chunk =
            NonNull::slice_from_raw_parts(mapping.pointer(address), self.whole + GRANULARITY);
        // SAFETY: the block and the sentinel after it lie within the chunk, which is ours.
        unsafe { self.heap.insert_free_block_ptr(chunk) };
    }

    /// Gives up a chunk that holds no block, by allocating all of it and never freeing that.
    pub(crate) fn remove_unused(&mut self) -> Option<usize> {
        let all = Layout::from_size_align(self.whole - HEADER, 1).ok()?;
        Some(self.heap.allocate(all)?.addr().get() - HEADER)
    }

    pub(crate) fn allocate(&mut self, shape: Shape) -> Option<usize> {
        let block = self
            .heap
            .allocate(Layout::from_size_align(shape.size, shape.align).ok()?)?;
        Some(block.addr().get())
    }

    /// # Safety
    /// The block must have been allocated here in this shape, and nothing may use it any more.
    pub(crate) unsafe fn free(&mut self, mapping: &Mapping, address: usize, shape: Shape) {
        // SAFETY: the block is this heap's, and has this alignment.
        unsafe { self.heap.deallocate(mapping.pointer(address), shape.align) };
    }
}
