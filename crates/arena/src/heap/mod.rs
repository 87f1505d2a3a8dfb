//! An arena's memory, divided into blocks: slots of slabs, parts of chunks, and runs of pages.

#![allow(unsafe_code)]

mod origin;
mod runs;
mod trim;

use std::alloc::System;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, MutexGuard};

use self::origin::Origin;
use crate::chunks::{Chunks, LARGEST_CHUNK};
use crate::class::Shape;
use crate::mapping::Mapping;
use crate::pages::{ARENA, Pages, Tags};
use crate::slabs::Slabs;
use crate::{PAGE, Padded, SystemVec, lock};

/// The most pages that a shard borrows at a time: 64 MiB.
const LONGEST_LOAN: usize = 16 << 10;
/// A run counts as short below 1/512 of its arena. That limit is kept between 8 and 96 pages.
const SHORT_FRACTION: usize = 512;
const SHORT_PAGES: (usize, usize) = (8, 96);
/// Long slabs suit the prefetcher, but each size has one that is partly empty. So a slab should be
/// this fraction of a shard's share of the arena.
const SLAB_FRACTION: usize = 8192;
/// Added to a shard's id, this names the owner of that shard's short runs.
const OF_SHORT_RUNS: u16 = 0x100;

/// Freed runs, each as its first page and its shape.
type FreedRuns = SystemVec<(usize, Shape)>;

/// A shard's runs that were freed on other CPUs. Freeing them directly would move the shard's lock
/// and free lists between two CPUs' caches for every block.
struct RemoteFrees {
    runs: FreedRuns,
    pages: usize,
}

/// Shards borrow their pages from the arena and give back what they can spare, so a block may be as
/// large as the arena, however many shards there are. A shard's lock is taken before any other.
pub(crate) struct Heap {
    mapping: Arc<Mapping>,
    addresses: Range<usize>,
    chunk_bytes: usize,
    /// How many pages a shard borrows at a time for long runs. It serves runs of up to a quarter of
    /// that. For short runs it borrows the length of a chunk.
    loan_pages: usize,
    /// Runs of fewer pages than this, slabs and chunks come from the top of the arena. That keeps
    /// them together, so they do not fragment the room for long runs.
    short_pages: usize,
    shards: Box<[Padded<Mutex<Shard>>]>,
    /// One for each shard.
    remote_frees: Box<[Padded<Mutex<RemoteFrees>>]>,
    /// The [`Origin`] of the block that starts in each page. It does not change while the block is
    /// allocated, and only the block's owner reads it, so relaxed ordering is enough.
    origins: Box<[AtomicU32]>,
    tags: Tags,
    /// Whether a third of the pages are free and not lent to shards. If not, runs are taken from
    /// and freed to the arena directly, where they can merge with all their neighbours.
    has_spare_pages: AtomicBool,
    arena: Padded<Mutex<ArenaPages>>,
}

struct Shard {
    /// Its index plus one.
    id: u8,
    /// Its free long runs, and its free short runs.
    pages: [Pages; 2],
    /// See [`ArenaPages::allocated`].
    allocated: isize,
    slabs: Slabs,
    chunks: Chunks,
    runs_since_collection: u32,
    /// Empty, except while remote frees are collected.
    collected: FreedRuns,
}

/// The free pages that no shard has borrowed.
struct ArenaPages {
    pages: Pages,
    /// The bytes allocated under this lock, less those freed under it. A block can be freed under
    /// another lock, so only the sum over the arena and all shards has a meaning.
    allocated: isize,
}

impl Heap {
    /// A heap with 1 to 254 shards; `None` if there is no memory for its metadata.
    ///
    /// # Safety
    /// The addresses must be whole pages of `mapping` that nothing else uses.
    pub(crate) unsafe fn new(
        mapping: Arc<Mapping>,
        addresses: Range<usize>,
        shards: u8,
    ) -> Option<Self> {
        let count = addresses.len() / PAGE;
        let eighth_of_share = addresses.len() / (8 * usize::from(shards));
        let chunk_bytes = 1 << eighth_of_share.clamp(4 * PAGE, LARGEST_CHUNK).ilog2();
        let pages = Pages::new(addresses.start / PAGE, count)?;
        let shard = |id| Shard {
            id,
            pages: [0, OF_SHORT_RUNS].map(|kind| pages.for_owner(kind | u16::from(id))),
            allocated: 0,
            slabs: Slabs::new(),
            chunks: Chunks::new(chunk_bytes),
            runs_since_collection: 0,
            collected: FreedRuns::new_in(System),
        };
        let no_frees = |_| {
            let runs = FreedRuns::new_in(System);
            Padded(Mutex::new(RemoteFrees { runs, pages: 0 }))
        };
        Some(Self {
            mapping,
            addresses,
            chunk_bytes,
            short_pages: (count / SHORT_FRACTION).clamp(SHORT_PAGES.0, SHORT_PAGES.1),
            loan_pages: (eighth_of_share / PAGE).min(LONGEST_LOAN),
            shards: (1..=shards)
                .map(|id| Padded(Mutex::new(shard(id))))
                .collect(),
            remote_frees: (1..=shards).map(no_frees).collect(),
            origins: bytemuck::try_zeroed_slice_box(count).ok()?,
            tags: pages.tags().clone(),
            has_spare_pages: AtomicBool::new(true),
            arena: Padded(Mutex::new(ArenaPages {
                pages,
                allocated: 0,
            })),
        })
    }

    #[inline]
    pub(crate) fn addresses(&self) -> &Range<usize> {
        &self.addresses
    }

    /// Whether a third of its pages are free, apart from those that shards have borrowed.
    pub(crate) fn has_spare_pages(&self) -> bool {
        self.has_spare_pages.load(Relaxed)
    }

    /// Allocates a block where it fits best. `shard` counts modulo the number of shards.
    pub(crate) fn allocate(&self, shape: Shape, shard: usize) -> Option<usize> {
        let mut block = None;
        self.allocate_batch(shape, shard, 1, |address| block = Some(address));
        block
    }

    /// As [`allocate`](Self::allocate), but passes `keep` up to `most` blocks if they are small.
    #[inline]
    pub(crate) fn allocate_batch(
        &self,
        shape: Shape,
        shard: usize,
        most: usize,
        mut keep: impl FnMut(usize),
    ) {
        let Padded(shard) = &self.shards[self.shard_index(shard)];
        if !shape.is_slot() && !self.suits_chunks(shape) {
            return self.allocate_run(shape, shard).into_iter().for_each(keep);
        }
        let (shard, mut count) = (&mut *lock(shard), 0);
        while count < most {
            let taken = if shape.is_slot() {
                shard.slabs.take(shape.size, most - count, &mut keep)
            } else {
                let block = shard.chunks.allocate(shape);
                block.map(&mut keep).into_iter().count()
            };
            count += taken;
            let may_have_more = taken > 0
                || match shape.is_slot() {
                    true => self.add_slab(shard, shape.size),
                    false => count == 0 && self.add_chunk(shard),
                };
            if !may_have_more {
                break;
            }
        }
        shard.allocated += (count * shape.footprint()) as isize;
    }

    /// Allocates a block wherever there is room: also in other shards, and in a larger slot.
    pub(crate) fn allocate_anywhere(&self, shape: Shape, shard: usize) -> Option<usize> {
        let in_a_gap = |shard: &Padded<Mutex<Shard>>| {
            let mut shard = lock(&shard.0);
            let slot = shape.is_slot().then(|| shard.slabs.take_any(shape));
            let block = slot.flatten().or_else(|| shard.chunks.allocate(shape))?;
            shard.allocated += shape.footprint() as isize;
            Some(block)
        };
        let fits_a_chunk = shape.size < self.chunk_bytes;
        let mut shards = self.shards.iter().take_while(|_| fits_a_chunk);
        (self.allocate(shape, shard))
            .or_else(|| shards.find_map(in_a_gap))
            .or_else(|| self.allocate_from_arena(shape))
    }

    /// Frees blocks. `own_shard` is the caller's shard, if this is its CPU's home arena. Runs of
    /// other shards are queued.
    ///
    /// # Safety
    /// This heap must have allocated each block in this shape, and nothing may use them any more.
    pub(crate) unsafe fn free(&self, shape: Shape, blocks: &[usize], own_shard: Option<usize>) {
        let footprint = shape.footprint() as isize;
        let own_id = own_shard.map(|shard| self.shard_index(shard) as u8 + 1);
        let mut locked: Option<MutexGuard<Shard>> = None;
        for &block in blocks {
            let page = self.page_of(block);
            let (origin, run) = (self.origin(page), page..page + shape.pages());
            let owner = origin.owner();
            if origin.kind() == Origin::RUN {
                if owner == ARENA as u8 || !self.has_spare_pages() {
                    self.with_arena(|arena| {
                        arena.pages.give(run);
                        arena.allocated -= footprint;
                    });
                    continue;
                } else if Some(owner) != own_id {
                    locked = None;
                    self.queue_remote_free(owner, page, shape);
                    continue;
                }
            }
            locked.take_if(|shard| shard.id != owner);
            let shard = locked.get_or_insert_with(|| self.lock_shard(owner));
            shard.allocated -= footprint;
            match origin.kind() {
                Origin::RUN => self.give_pages(shard, run),
                // SAFETY: the block is in a chunk of this shard, so it was allocated there.
                Origin::CHUNK => unsafe { shard.chunks.free(&self.mapping, block, shape) },
                kind => {
                    if let Some(slab) = shard.slabs.give(kind - Origin::SLAB, block) {
                        self.give_pages(shard, self.page_of(slab.start)..self.page_of(slab.end));
                    }
                }
            }
        }
    }

    /// The sum of the footprints of all allocated blocks, including those in caches.
    pub(crate) fn allocated_bytes(&self) -> usize {
        let of_shard = |shard: &Padded<Mutex<Shard>>| {
            let shard = &mut *lock(&shard.0);
            self.collect_remote_frees(shard);
            shard.allocated
        };
        let sum = (self.shards.iter().map(of_shard)).fold(0, isize::wrapping_add);
        let sum = sum.wrapping_add(lock(&self.arena.0).allocated);
        usize::try_from(sum).map_or(0, |sum| sum.min(self.addresses.len()))
    }

    fn suits_chunks(&self, shape: Shape) -> bool {
        shape.is_small() && shape.size <= self.chunk_bytes / 4
    }

    #[inline]
    fn shard_index(&self, shard: usize) -> usize {
        // Most arenas have a shard for each CPU, and need no division.
        if shard < self.shards.len() {
            shard
        } else {
            shard % self.shards.len()
        }
    }

    fn lock_shard(&self, id: u8) -> MutexGuard<'_, Shard> {
        lock(&self.shards[usize::from(id) - 1].0)
    }

    fn remote_frees(&self, id: u8) -> &Mutex<RemoteFrees> {
        &self.remote_frees[usize::from(id) - 1].0
    }

    fn with_arena<T>(&self, change: impl FnOnce(&mut ArenaPages) -> T) -> T {
        let mut arena = lock(&self.arena.0);
        let result = change(&mut arena);
        let has_spare_pages = arena.pages.free() > self.origins.len() / 3;
        // Every thread reads this flag, so a needless write would cost each a cache miss.
        if self.has_spare_pages() != has_spare_pages {
            self.has_spare_pages.store(has_spare_pages, Relaxed);
        }
        result
    }

    fn add_slab(&self, shard: &mut Shard, size: usize) -> bool {
        let number = shard.slabs.next_number();
        let wanted = self.origins.len() / self.shards.len() / SLAB_FRACTION;
        let mut lengths = [Slabs::pages_for(size, wanted), 1]
            .into_iter()
            .filter(|_| number < Origin::MOST_SLABS);
        let taken = lengths.find_map(|count| {
            let first = (self.take_borrowed(shard, count))
                .or_else(|| self.with_arena(|arena| arena.pages.take_highest(count)))?;
            Some(first..first + count)
        });
        let Some(pages) = taken else {
            return false;
        };
        shard
            .slabs
            .add(size, self.address_of(pages.start), pages.len());
        self.set_origin(pages, Origin::new(shard.id, Origin::SLAB + number));
        true
    }

    fn add_chunk(&self, shard: &mut Shard) -> bool {
        let pages = self.chunk_bytes / PAGE;
        let Some(first) = self.with_arena(|arena| arena.pages.take_highest(pages)) else {
            return false;
        };
        self.set_origin(first..first + pages, Origin::new(shard.id, Origin::CHUNK));
        // SAFETY: the pages were free, and only `reclaim_from_shards` frees them again.
        unsafe { shard.chunks.add(&self.mapping, self.address_of(first)) };
        true
    }

    fn origin(&self, page: usize) -> Origin {
        Origin(self.origins[page].load(Relaxed))
    }

    fn set_origin(&self, pages: Range<usize>, origin: Origin) {
        self.origins[pages]
            .iter()
            .for_each(|entry| entry.store(origin.0, Relaxed));
    }

    fn page_of(&self, address: usize) -> usize {
        (address - self.addresses.start) / PAGE
    }

    fn address_of(&self, page: usize) -> usize {
        self.addresses.start + page * PAGE
    }
}
