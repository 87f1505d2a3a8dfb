//! An arena's memory, cut into blocks: slots of slabs, parts of chunks, and runs of pages.

#![allow(unsafe_code)]

use std::alloc::System;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::chunks::{Chunks, LARGEST_CHUNK};
use crate::class::Shape;
use crate::mapping::Mapping;
use crate::pages::{ARENA, PAGE, Pages, Tags};
use crate::slabs::Slabs;
use crate::{Books, Padded, lock};

/// The most pages that a shard borrows at a time: 64 MiB.
const LONGEST_LOAN: usize = 16 << 10;
/// A run is short below this fraction of its arena, or below these many pages at least and at most.
const SHORT_FRACTION: usize = 512;
const SHORT_PAGES: (usize, usize) = (8, 96);
/// Long slabs suit the prefetcher, but each size has one that is partly empty. So a slab should be
/// this fraction of a shard's share of the arena.
const SLAB_FRACTION: usize = 8192;
/// A shard starts runs of `GRID_FROM` pages or more at a multiple of this many. Blocks of which only
/// the start is used then fault in the same few pages, and not a new one each time.
const GRID: usize = 16;
const GRID_FROM: usize = SHORT_PAGES.1;
/// Marks the holder of a shard's short runs. The rest of its name is the shard's.
const OF_SHORT_RUNS: u16 = 0x100;

/// Shards borrow their pages from the arena and give back what they can spare, so a block may be as
/// large as the arena, however many shards there are. A shard's lock is taken before the arena's.
pub(crate) struct Heap {
    mapping: Arc<Mapping>,
    addresses: Range<usize>,
    chunk: usize,
    /// The pages that a shard borrows at a time for long runs, of up to a quarter of that. For short
    /// ones it borrows a chunk's length.
    loan: usize,
    /// Runs of fewer pages than this, slabs and chunks come from the top of the arena. They so crowd
    /// together, and do not split the room for long runs.
    short: usize,
    shards: Box<[Padded<Mutex<Shard>>]>,
    /// A [`Source`] for the first page of each block, which does not change while the block is out.
    /// Whoever reads it has that block, and so comes after the write.
    sources: Box<[AtomicU32]>,
    tags: Tags,
    /// Whether a third of the pages are free in the arena's own hands. If not, runs go straight to
    /// and from it, where they can merge with all their neighbours.
    roomy: AtomicBool,
    runs: Padded<Mutex<Runs>>,
}

struct Shard {
    /// Its index plus one.
    name: u8,
    /// Long and short.
    pages: [Pages; 2],
    lent: isize,
    slabs: Slabs,
    chunks: Chunks,
}

struct Runs {
    pages: Pages,
    /// The footprints of the blocks that went out under this lock, less those that came back under
    /// it. Only the sum over all locks has a meaning.
    lent: isize,
}

/// Where a block was cut: the holder of the lock in the low byte, and what it is part of above it.
#[derive(Clone, Copy)]
struct Source(u32);

impl Source {
    const RUN: usize = 0;
    const CHUNK: usize = 1;
    /// Slab number `n` is this plus `n`.
    const SLAB: usize = 2;
    const MOST_SLABS: usize = (1 << 24) - Self::SLAB;

    fn new(holder: u8, part: usize) -> Self {
        Self((part as u32) << 8 | u32::from(holder))
    }

    fn holder(self) -> u8 {
        self.0 as u8
    }

    fn part(self) -> usize {
        (self.0 >> 8) as usize
    }
}

impl Heap {
    /// A heap with 1 to 254 shards; `None` if there is no memory for its books.
    ///
    /// # Safety
    /// The addresses must be whole pages of `mapping` that nothing else uses.
    pub(crate) unsafe fn new(
        mapping: Arc<Mapping>,
        addresses: Range<usize>,
        shards: u8,
    ) -> Option<Self> {
        let count = addresses.len() / PAGE;
        let eighth = addresses.len() / (8 * usize::from(shards));
        let chunk = 1 << eighth.clamp(4 * PAGE, LARGEST_CHUNK).ilog2();
        let pages = Pages::new(addresses.start / PAGE, count)?;
        let shard = |name| Shard {
            name,
            pages: [0, OF_SHORT_RUNS].map(|kind| pages.for_holder(kind | u16::from(name))),
            lent: 0,
            slabs: Slabs::new(),
            chunks: Chunks::new(chunk),
        };
        Some(Self {
            mapping,
            addresses,
            chunk,
            short: (count / SHORT_FRACTION).clamp(SHORT_PAGES.0, SHORT_PAGES.1),
            loan: (eighth / PAGE).min(LONGEST_LOAN),
            shards: (1..=shards)
                .map(|name| Padded(Mutex::new(shard(name))))
                .collect(),
            sources: bytemuck::try_zeroed_slice_box(count).ok()?,
            tags: pages.tags().clone(),
            roomy: AtomicBool::new(true),
            runs: Padded(Mutex::new(Runs { pages, lent: 0 })),
        })
    }

    #[inline]
    pub(crate) fn addresses(&self) -> &Range<usize> {
        &self.addresses
    }

    /// Cuts a block where it fits best. `shard` counts modulo their number.
    pub(crate) fn cut(&self, shape: Shape, shard: usize) -> Option<usize> {
        let mut block = None;
        self.cut_some(shape, shard, 1, |cut| block = Some(cut));
        block
    }

    /// As [`cut`](Self::cut), and gives `keep` up to `most` blocks if they are small.
    #[inline]
    pub(crate) fn cut_some(
        &self,
        shape: Shape,
        shard: usize,
        most: usize,
        mut keep: impl FnMut(usize),
    ) {
        // Most arenas have a shard for each CPU, and need no division.
        let shared = || &self.shards[shard % self.shards.len()];
        let Padded(shard) = self.shards.get(shard).unwrap_or_else(shared);
        if !shape.is_slot() && !self.suits_chunks(shape) {
            return self.cut_run(shape, shard).into_iter().for_each(keep);
        }
        let (shard, mut count) = (&mut *lock(shard), 0);
        while count < most {
            let cut = if shape.is_slot() {
                shard.slabs.take(shape.size, most - count, &mut keep)
            } else {
                shard.chunks.carve(shape).map(&mut keep).into_iter().count()
            };
            count += cut;
            let goes_on = cut > 0
                || match shape.is_slot() {
                    true => self.add_slab(shard, shape.size),
                    false => count == 0 && self.add_chunk(shard),
                };
            if !goes_on {
                break;
            }
        }
        shard.lent += (count * shape.footprint()) as isize;
    }

    /// Cuts a block wherever there is room.
    pub(crate) fn cut_anywhere(&self, shape: Shape, shard: usize) -> Option<usize> {
        let in_a_gap = |shard: &Padded<Mutex<Shard>>| {
            let mut shard = lock(&shard.0);
            let slot = shape.is_slot().then(|| shard.slabs.take_any(shape));
            let block = slot.flatten().or_else(|| shard.chunks.carve(shape))?;
            shard.lent += shape.footprint() as isize;
            Some(block)
        };
        let mut shards = self.shards.iter().take_while(|_| shape.size < self.chunk);
        (self.cut(shape, shard))
            .or_else(|| shards.find_map(in_a_gap))
            .or_else(|| self.cut_from_arena(shape))
    }

    /// Takes blocks back.
    ///
    /// # Safety
    /// This heap must have cut each in this shape, and nothing may use them any more.
    pub(crate) unsafe fn free(&self, shape: Shape, blocks: &[usize]) {
        let footprint = shape.footprint() as isize;
        let mut held: Option<(u8, MutexGuard<Shard>)> = None;
        for &block in blocks {
            let page = self.page_of(block);
            let source = Source(self.sources[page].load(Relaxed));
            let holder = source.holder();
            if source.part() == Source::RUN && (holder == ARENA as u8 || !self.roomy.load(Relaxed))
            {
                self.with_arena(|runs| {
                    runs.pages.give(page..page + shape.pages());
                    runs.lent -= footprint;
                });
                continue;
            }
            held.take_if(|(held, _)| *held != holder);
            let (_, shard) = held.get_or_insert_with(|| (holder, self.lock_shard(holder)));
            shard.lent -= footprint;
            match source.part() {
                Source::RUN => self.give_pages(shard, page..page + shape.pages()),
                // SAFETY: the block is in a chunk of this shard, so it was carved there.
                Source::CHUNK => unsafe { shard.chunks.free(&self.mapping, block, shape) },
                part => {
                    if let Some(slab) = shard.slabs.give(part - Source::SLAB, block) {
                        self.give_pages(shard, self.page_of(slab.start)..self.page_of(slab.end));
                    }
                }
            }
        }
    }

    /// Gives a block another shape where it lies, if it is made of whole pages and those that it
    /// needs next are free.
    ///
    /// # Safety
    /// This heap must have cut it in the shape `old`, and nothing may use what it loses.
    pub(crate) unsafe fn reshape(&self, block: usize, old: Shape, new: Shape) -> bool {
        let first = self.page_of(block);
        let source = Source(self.sources[first].load(Relaxed));
        if source.part() != Source::RUN || !block.is_multiple_of(new.align) {
            return false;
        }
        let (old_end, new_end) = (first + old.pages(), first + new.pages());
        let reshape = |pages: &mut Pages, lent: &mut isize| {
            if new_end < old_end {
                pages.give(new_end..old_end);
            } else if new_end > old_end && !pages.take_at(old_end..new_end) {
                return false;
            }
            *lent += new.footprint() as isize - old.footprint() as isize;
            true
        };
        match self.tags.holder(old_end).unwrap_or(ARENA) {
            ARENA => self.with_arena(|runs| reshape(&mut runs.pages, &mut runs.lent)),
            holder => {
                let Shard { pages, lent, .. } = &mut *self.lock_shard(holder as u8);
                reshape(&mut pages[usize::from(holder & OF_SHORT_RUNS != 0)], lent)
            }
        }
    }

    /// Gives the arena every page of the shards that is in no slab and in no chunk with a block.
    pub(crate) fn gather(&self) {
        for shard in &self.shards {
            let shard = &mut *lock(&shard.0);
            while let Some(chunk) = shard.chunks.remove_unused() {
                let first = self.page_of(chunk);
                self.with_arena(|runs| runs.pages.give(first..first + self.chunk / PAGE));
            }
            while let Some(run) = shard.pages.iter_mut().find_map(Pages::take_any) {
                self.with_arena(|runs| runs.pages.give(run));
            }
        }
    }

    /// Gives the system the free pages of the arena and of chunks, and says how many bytes they are.
    pub(crate) fn discard_free_pages(&self) -> usize {
        let mut discarded = Books::new_in(System);
        for shard in &self.shards {
            // Chunks do not list their gaps, so those are carved out, largest first.
            let chunks = &mut lock(&shard.0).chunks;
            let mut gaps = Books::new_in(System);
            for bits in (PAGE.ilog2() + 1..self.chunk.ilog2()).rev() {
                let shape = Shape {
                    size: 1 << bits,
                    align: 1,
                };
                gaps.extend(std::iter::from_fn(|| Some((chunks.carve(shape)?, shape))));
            }
            for (gap, shape) in gaps {
                // SAFETY: it was carved just now, and is ours until it is freed.
                unsafe {
                    discarded.extend(self.mapping.discard(gap..gap + shape.size));
                    chunks.free(&self.mapping, gap, shape);
                }
            }
        }
        for run in lock(&self.runs.0).pages.free_runs() {
            let addresses = self.address_of(run.start)..self.address_of(run.end);
            // SAFETY: the pages are free, and stay so while the lock is held.
            discarded.extend(unsafe { self.mapping.discard(addresses) });
        }
        // Only now that no lock is held, since a backend may allocate.
        let note = |&region| self.mapping.backend.note_discarded(region);
        discarded.iter().for_each(note);
        discarded.iter().map(|region| region.len).sum()
    }

    /// The footprints of the blocks that are out.
    pub(crate) fn lent(&self) -> usize {
        let of_shards = self.shards.iter().map(|shard| lock(&shard.0).lent);
        let sum = of_shards.fold(0, isize::wrapping_add);
        let lent = sum.wrapping_add(lock(&self.runs.0).lent);
        usize::try_from(lent).map_or(0, |lent| lent.min(self.addresses.len()))
    }

    fn suits_chunks(&self, shape: Shape) -> bool {
        shape.is_small() && shape.size <= self.chunk / 4
    }

    fn lock_shard(&self, holder: u8) -> MutexGuard<'_, Shard> {
        lock(&self.shards[usize::from(holder) - 1].0)
    }

    fn with_arena<T>(&self, change: impl FnOnce(&mut Runs) -> T) -> T {
        let mut runs = lock(&self.runs.0);
        let result = change(&mut runs);
        let roomy = runs.pages.free() > self.sources.len() / 3;
        // Every thread reads its cache line.
        if self.roomy.load(Relaxed) != roomy {
            self.roomy.store(roomy, Relaxed);
        }
        result
    }

    fn cut_run(&self, shape: Shape, shard: &Mutex<Shard>) -> Option<usize> {
        let through_shard = || {
            let shard = &mut *lock(shard);
            let page = self.take_borrowed(shard, shape.pages())?;
            shard.lent += shape.footprint() as isize;
            self.mark(page..page + 1, Source::new(shard.name, Source::RUN));
            Some(self.address_of(page))
        };
        (shape.pages() <= self.loan / 4 && shape.align <= PAGE)
            .then(through_shard)
            .flatten()
            .or_else(|| self.cut_from_arena(shape))
    }

    fn cut_from_arena(&self, shape: Shape) -> Option<usize> {
        let page = self.with_arena(|runs| {
            let page = match (shape.pages(), shape.align.div_ceil(PAGE)) {
                (count, 1) if count < self.short => runs.pages.take_highest(count),
                (count, align) => runs.pages.take(count, align),
            }?;
            runs.lent += shape.footprint() as isize;
            Some(page)
        })?;
        self.mark(page..page + 1, Source::new(ARENA as u8, Source::RUN));
        Some(self.address_of(page))
    }

    /// Takes pages that a shard has borrowed, or can borrow now.
    fn take_borrowed(&self, shard: &mut Shard, count: usize) -> Option<usize> {
        let is_short = count < self.short;
        let align = if count < GRID_FROM { 1 } else { GRID };
        let (pages, loan) = (
            &mut shard.pages[usize::from(is_short)],
            self.loan_for(is_short),
        );
        pages.take(count, align).or_else(|| {
            (self.roomy.load(Relaxed) && count <= loan).then_some(())?;
            let first = self.with_arena(|runs| match is_short {
                true => runs.pages.take_highest(loan),
                false => runs.pages.take(loan, 1),
            })?;
            pages.give(first..first + loan);
            pages.take(count, align)
        })
    }

    /// A shard keeps no run that is twice as long as its longer loan.
    fn give_pages(&self, shard: &mut Shard, mut run: Range<usize>) {
        if self.roomy.load(Relaxed) {
            let pages = &mut shard.pages[usize::from(run.len() < self.short)];
            run = pages.give(run);
            if run.len() < 2 * self.loan || !pages.take_at(run.clone()) {
                return;
            }
        }
        self.with_arena(|runs| runs.pages.give(run));
    }

    fn loan_for(&self, is_short: bool) -> usize {
        if is_short {
            self.chunk / PAGE
        } else {
            self.loan
        }
    }

    fn add_slab(&self, shard: &mut Shard, size: usize) -> bool {
        let number = shard.slabs.next_number();
        let wanted = self.sources.len() / self.shards.len() / SLAB_FRACTION;
        let mut lengths = [Slabs::pages_for(size, wanted), 1]
            .into_iter()
            .filter(|_| number < Source::MOST_SLABS);
        let taken = lengths.find_map(|count| {
            let first = (self.take_borrowed(shard, count))
                .or_else(|| self.with_arena(|runs| runs.pages.take_highest(count)))?;
            Some(first..first + count)
        });
        let Some(pages) = taken else {
            return false;
        };
        shard
            .slabs
            .add(size, self.address_of(pages.start), pages.len());
        self.mark(pages, Source::new(shard.name, Source::SLAB + number));
        true
    }

    fn add_chunk(&self, shard: &mut Shard) -> bool {
        let pages = self.chunk / PAGE;
        let Some(first) = self.with_arena(|runs| runs.pages.take_highest(pages)) else {
            return false;
        };
        self.mark(first..first + pages, Source::new(shard.name, Source::CHUNK));
        // SAFETY: the pages were free, and only `gather` frees them again.
        unsafe { shard.chunks.add(&self.mapping, self.address_of(first)) };
        true
    }

    fn mark(&self, pages: Range<usize>, source: Source) {
        self.sources[pages]
            .iter()
            .for_each(|entry| entry.store(source.0, Relaxed));
    }

    fn page_of(&self, address: usize) -> usize {
        (address - self.addresses.start) / PAGE
    }

    fn address_of(&self, page: usize) -> usize {
        self.addresses.start + page * PAGE
    }
}
