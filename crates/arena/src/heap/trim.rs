//! Taking unused pages back from the shards, and giving free pages to the system.

use std::alloc::System;

use super::Heap;
use crate::chunks::Chunks;
use crate::class::Shape;
use crate::pages::Pages;
use crate::{PAGE, SystemVec, lock};

impl Heap {
    /// Moves the shards' free runs and empty chunks to the arena, where they can merge.
    pub(crate) fn reclaim_from_shards(&self) {
        for shard in &self.shards {
            let shard = &mut *lock(&shard.0);
            self.collect_remote_frees(shard);
            while let Some(chunk) = shard.chunks.remove_unused() {
                let first = self.page_of(chunk);
                self.with_arena(|arena| arena.pages.give(first..first + self.chunk_bytes / PAGE));
            }
            while let Some(run) = shard.pages.iter_mut().find_map(Pages::take_any) {
                self.with_arena(|arena| arena.pages.give(run));
            }
        }
    }

    /// Gives the system the free pages of the arena and of chunks. Returns their size in bytes.
    pub(crate) fn discard_free_pages(&self) -> usize {
        let mut discarded = SystemVec::new_in(System);
        for shard in &self.shards {
            let chunks = &mut lock(&shard.0).chunks;
            for (gap, shape) in self.allocate_gaps(chunks) {
                // SAFETY: the gap was allocated just now, and is ours until it is freed.
                unsafe {
                    discarded.extend(self.mapping.discard(gap..gap + shape.size));
                    chunks.free(&self.mapping, gap, shape);
                }
            }
        }
        for run in lock(&self.arena.0).pages.free_runs() {
            let addresses = self.address_of(run.start)..self.address_of(run.end);
            // SAFETY: the pages are free, and stay so while the lock is held.
            discarded.extend(unsafe { self.mapping.discard(addresses) });
        }
        // A backend may allocate, so it is told only now that no lock is held.
        let note = |&region| self.mapping.backend.note_discarded(region);
        discarded.iter().for_each(note);
        discarded.iter().map(|region| region.len).sum()
    }

    /// `rlsf` does not list its free blocks, so this finds them by allocating them, largest first.
    fn allocate_gaps(&self, chunks: &mut Chunks) -> SystemVec<(usize, Shape)> {
        let mut gaps = SystemVec::new_in(System);
        for bits in (PAGE.ilog2() + 1..self.chunk_bytes.ilog2()).rev() {
            let shape = Shape {
                size: 1 << bits,
                align: 1,
            };
            let next = || Some((chunks.allocate(shape)?, shape));
            gaps.extend(std::iter::from_fn(next));
        }
        gaps
    }
}
