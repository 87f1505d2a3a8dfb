//! Runs of pages, and how they move between the arena and its shards.

use std::mem;
use std::ops::Range;
use std::sync::Mutex;

use super::origin::Origin;
use super::{Heap, OF_SHORT_RUNS, SHORT_PAGES, Shard};
use crate::class::Shape;
use crate::pages::{ARENA, Pages};
use crate::{PAGE, lock};

/// A shard aligns runs of `GRID_FROM` pages or more to `GRID` pages. A program that touches only
/// the start of its blocks then reuses the same few pages, and does not fault on each new block.
const GRID: usize = 16;
const GRID_FROM: usize = SHORT_PAGES.1;
/// A shard collects its remote frees after allocating this many runs, or when it has no room.
const RUNS_BETWEEN_COLLECTIONS: u32 = 16;

impl Heap {
    /// Allocates whole pages: from the shard if they are few enough, or else from the arena.
    pub(super) fn allocate_run(&self, shape: Shape, shard: &Mutex<Shard>) -> Option<usize> {
        let from_shard = || {
            let shard = &mut *lock(shard);
            shard.runs_since_collection += 1;
            if shard.runs_since_collection >= RUNS_BETWEEN_COLLECTIONS {
                self.collect_remote_frees(shard);
            }
            let page = self.take_borrowed(shard, shape.pages())?;
            shard.allocated += shape.footprint() as isize;
            self.set_origin(page..page + 1, Origin::new(shard.id, Origin::RUN));
            Some(self.address_of(page))
        };
        (shape.pages() <= self.loan_pages / 4 && shape.align <= PAGE)
            .then(from_shard)
            .flatten()
            .or_else(|| self.allocate_from_arena(shape))
    }

    pub(super) fn allocate_from_arena(&self, shape: Shape) -> Option<usize> {
        let page = self.with_arena(|arena| {
            let page = match (shape.pages(), shape.align.div_ceil(PAGE)) {
                (count, 1) if count < self.short_pages => arena.pages.take_highest(count),
                (count, align) => arena.pages.take(count, align),
            }?;
            arena.allocated += shape.footprint() as isize;
            Some(page)
        })?;
        self.set_origin(page..page + 1, Origin::new(ARENA as u8, Origin::RUN));
        Some(self.address_of(page))
    }

    /// Takes pages that a shard has borrowed from the arena, or can borrow now.
    pub(super) fn take_borrowed(&self, shard: &mut Shard, count: usize) -> Option<usize> {
        let is_short = count < self.short_pages;
        let align = if count < GRID_FROM { 1 } else { GRID };
        let take = |shard: &mut Shard| shard.pages[usize::from(is_short)].take(count, align);
        take(shard)
            .or_else(|| {
                self.collect_remote_frees(shard);
                take(shard)
            })
            .or_else(|| {
                let loan = self.borrow(is_short, count)?;
                shard.pages[usize::from(is_short)].give(loan);
                take(shard)
            })
    }

    /// Takes a loan of at least `count` pages from the arena, if it has pages to spare.
    fn borrow(&self, is_short: bool, count: usize) -> Option<Range<usize>> {
        let loan = match is_short {
            true => self.chunk_bytes / PAGE,
            false => self.loan_pages,
        };
        (self.has_spare_pages() && count <= loan).then_some(())?;
        let first = self.with_arena(|arena| match is_short {
            true => arena.pages.take_highest(loan),
            false => arena.pages.take(loan, 1),
        })?;
        Some(first..first + loan)
    }

    /// Frees pages into a shard. They go on to the arena if that is short of pages, or if they merge
    /// into a run of two loans or more.
    pub(super) fn give_pages(&self, shard: &mut Shard, mut run: Range<usize>) {
        if self.has_spare_pages() {
            let pages = &mut shard.pages[usize::from(run.len() < self.short_pages)];
            run = pages.give(run);
            if run.len() < 2 * self.loan_pages || !pages.take_at(run.clone()) {
                return;
            }
        }
        self.with_arena(|arena| arena.pages.give(run));
    }

    /// Queues a run for its shard. A shard that has stopped allocating never collects its queue, so
    /// the caller does that once the queue holds more than a loan.
    pub(super) fn queue_remote_free(&self, shard: u8, page: usize, shape: Shape) {
        let mut queue = lock(self.remote_frees(shard));
        queue.runs.push((page, shape));
        queue.pages += shape.pages();
        if queue.pages > self.loan_pages {
            drop(queue);
            self.collect_remote_frees(&mut self.lock_shard(shard));
        }
    }

    /// Frees the runs that threads on other CPUs have queued for this shard.
    pub(super) fn collect_remote_frees(&self, shard: &mut Shard) {
        shard.runs_since_collection = 0;
        // The two lists swap, so that the queue is locked only briefly and neither is reallocated.
        let mut queue = lock(self.remote_frees(shard.id));
        mem::swap(&mut shard.collected, &mut queue.runs);
        queue.pages = 0;
        drop(queue);
        while let Some((page, shape)) = shard.collected.pop() {
            shard.allocated -= shape.footprint() as isize;
            self.give_pages(shard, page..page + shape.pages());
        }
    }

    /// Resizes a block without moving it. That works if it is made of whole pages and, to grow, if
    /// the pages after it are free.
    ///
    /// # Safety
    /// This heap must have allocated the block in the shape `old`, and nothing may use the part that
    /// it loses.
    pub(crate) unsafe fn resize_in_place(&self, block: usize, old: Shape, new: Shape) -> bool {
        let first = self.page_of(block);
        if self.origin(first).kind() != Origin::RUN || !block.is_multiple_of(new.align) {
            return false;
        }
        let (old_end, new_end) = (first + old.pages(), first + new.pages());
        let resize = |pages: &mut Pages, allocated: &mut isize| {
            if new_end < old_end {
                pages.give(new_end..old_end);
            } else if new_end > old_end && !pages.take_at(old_end..new_end) {
                return false;
            }
            *allocated += new.footprint() as isize - old.footprint() as isize;
            true
        };
        match self.tags.owner(old_end).unwrap_or(ARENA) {
            ARENA => self.with_arena(|arena| resize(&mut arena.pages, &mut arena.allocated)),
            owner => {
                let shard = &mut *self.lock_shard(owner as u8);
                let is_short = owner & OF_SHORT_RUNS != 0;
                resize(
                    &mut shard.pages[usize::from(is_short)],
                    &mut shard.allocated,
                )
            }
        }
    }
}
