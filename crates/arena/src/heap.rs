//! An arena's memory, cut into blocks: small ones by shards, large ones from its pages.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use crate::class::Shape;
use crate::mapping::Mapping;
use crate::pages::{PAGE, Pages};
use crate::shard::{LARGEST_CHUNK, Shard};
use crate::{Padded, lock};

/// Shards take their chunks from the pages and give unused ones back, so a block may be as large
/// as the arena, however many shards there are. A shard's lock is taken before that of the pages.
pub(crate) struct Heap {
    mapping: Arc<Mapping>,
    addresses: Range<usize>,
    chunk: usize,
    shards: Box<[Padded<Mutex<Shard>>]>,
    /// For each page, the index of the shard whose chunk it is in, plus one; else zero. A page's
    /// entry does not change while a block on it is out.
    owners: Box<[AtomicU8]>,
    runs: Padded<Mutex<Runs>>,
}

struct Runs {
    pages: Pages,
    /// The footprints of the blocks that are out as whole pages.
    lent: usize,
}

impl Heap {
    /// A heap with 1 to 255 shards; `None` if there is no memory for its books.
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
        Some(Self {
            mapping,
            addresses,
            chunk,
            shards: (0..shards)
                .map(|_| Padded(Mutex::new(Shard::new(chunk))))
                .collect(),
            owners: bytemuck::try_zeroed_slice_box(count).ok()?,
            runs: Padded(Mutex::new(Runs { pages, lent: 0 })),
        })
    }

    #[inline]
    pub(crate) fn addresses(&self) -> &Range<usize> {
        &self.addresses
    }

    /// Cuts a block where it fits best. If it is small, up to `spares` more go into `stack`.
    pub(crate) fn cut(
        &self,
        shape: Shape,
        shard: usize,
        spares: usize,
        stack: &mut Vec<usize>,
    ) -> Option<usize> {
        if !self.suits_shards(shape) {
            return self.cut_pages(shape);
        }
        let index = shard % self.shards.len();
        let mut shard = lock(&self.shards[index].0);
        let block = shard.carve(shape).or_else(|| {
            self.add_chunk(index, &mut shard)?;
            shard.carve(shape)
        })?;
        stack.extend((0..spares).map_while(|_| shard.carve(shape)));
        Some(block)
    }

    /// Cuts a block wherever there is room.
    pub(crate) fn cut_anywhere(&self, shape: Shape, shard: usize) -> Option<usize> {
        let carve = |shard: &Padded<Mutex<Shard>>| lock(&shard.0).carve(shape);
        (self.cut(shape, shard, 0, &mut Vec::new()))
            .or_else(|| {
                self.shards
                    .iter()
                    .take_while(|_| shape.size < self.chunk)
                    .find_map(carve)
            })
            .or_else(|| self.cut_pages(shape))
    }

    /// Takes blocks back.
    ///
    /// # Safety
    /// This heap must have cut each in this shape, and nothing may use them any more.
    pub(crate) unsafe fn free(&self, shape: Shape, blocks: &[usize]) {
        for blocks in blocks.chunk_by(|&one, &next| self.owner(one) == self.owner(next)) {
            if let Some(shard) = self.owner(blocks[0]) {
                let mut shard = lock(&self.shards[shard].0);
                for &block in blocks {
                    // SAFETY: the block is in a chunk of this shard, so the shard carved it.
                    unsafe { shard.free(&self.mapping, block, shape) };
                }
            } else {
                let mut runs = lock(&self.runs.0);
                for page in blocks.iter().map(|&block| self.page_of(block)) {
                    runs.pages.give(page..page + shape.pages());
                    runs.lent -= shape.footprint();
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
        if self.owner(block).is_some() || !block.is_multiple_of(new.align) {
            return false;
        }
        let first = self.page_of(block);
        let (old_end, new_end) = (first + old.pages(), first + new.pages());
        let mut runs = lock(&self.runs.0);
        if new_end < old_end {
            runs.pages.give(new_end..old_end);
        } else if new_end > old_end && !runs.pages.take_at(old_end..new_end) {
            return false;
        }
        runs.lent = runs.lent - old.footprint() + new.footprint();
        true
    }

    /// Makes the chunks that hold no block free pages again.
    pub(crate) fn gather_chunks(&self) {
        for shard in &self.shards {
            let mut shard = lock(&shard.0);
            while let Some(chunk) = shard.remove_unused_chunk() {
                let pages = self.hand_chunk_to(self.page_of(chunk), 0);
                lock(&self.runs.0).pages.give(pages);
            }
        }
    }

    /// Gives the system every page that holds no block, and says how many bytes they are.
    pub(crate) fn discard_free_pages(&self) -> usize {
        let mut bytes = 0;
        for shard in &self.shards {
            // A shard does not list its gaps, so they are carved out, largest first.
            let mut shard = lock(&shard.0);
            let mut gaps = Vec::new();
            for bits in (PAGE.ilog2() + 1..self.chunk.ilog2()).rev() {
                let shape = Shape {
                    size: 1 << bits,
                    align: 1,
                };
                gaps.extend(std::iter::from_fn(|| Some((shard.carve(shape)?, shape))));
            }
            for (gap, shape) in gaps {
                // SAFETY: it was carved just now, and is ours until it is freed.
                unsafe {
                    bytes += self.mapping.discard(gap..gap + shape.size);
                    shard.free(&self.mapping, gap, shape);
                }
            }
        }
        let runs = lock(&self.runs.0);
        for run in runs.pages.free_runs() {
            // SAFETY: the pages are free, and stay so while the lock is held.
            bytes += unsafe {
                self.mapping
                    .discard(self.address_of(run.start)..self.address_of(run.end))
            };
        }
        bytes
    }

    /// The footprints of the blocks that are out.
    pub(crate) fn lent(&self) -> usize {
        let carved: usize = self.shards.iter().map(|shard| lock(&shard.0).lent).sum();
        carved + lock(&self.runs.0).lent
    }

    pub(crate) fn suits_shards(&self, shape: Shape) -> bool {
        shape.is_small() && shape.size <= self.chunk / 4
    }

    fn cut_pages(&self, shape: Shape) -> Option<usize> {
        let mut runs = lock(&self.runs.0);
        let page = runs.pages.take(shape.pages(), shape.align.div_ceil(PAGE))?;
        runs.lent += shape.footprint();
        Some(self.address_of(page))
    }

    fn add_chunk(&self, index: usize, shard: &mut Shard) -> Option<()> {
        let first = lock(&self.runs.0).pages.take(self.chunk / PAGE, 1)?;
        self.hand_chunk_to(first, index as u8 + 1);
        // SAFETY: the pages were free, and only `gather_chunks` frees them again.
        unsafe { shard.add_chunk(&self.mapping, self.address_of(first)) };
        Some(())
    }

    fn hand_chunk_to(&self, first: usize, owner: u8) -> Range<usize> {
        let pages = first..first + self.chunk / PAGE;
        // Whoever reads an entry has a block that was cut after this, under a lock held around it.
        self.owners[pages.clone()]
            .iter()
            .for_each(|entry| entry.store(owner, Relaxed));
        pages
    }

    fn owner(&self, block: usize) -> Option<usize> {
        usize::from(self.owners[self.page_of(block)].load(Relaxed)).checked_sub(1)
    }

    fn page_of(&self, address: usize) -> usize {
        (address - self.addresses.start) / PAGE
    }

    fn address_of(&self, page: usize) -> usize {
        self.addresses.start + page * PAGE
    }
}
