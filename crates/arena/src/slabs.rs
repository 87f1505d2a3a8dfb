//! Slabs: short runs of pages, each cut into slots of one size.
//!
//! A slot has no header, so it is aligned to the largest power of two that divides its size. The
//! metadata lies outside the arena.

use std::alloc::System;
use std::ops::Range;

use crate::PAGE;
use crate::SystemVec;
use crate::class::{Class, Shape};

/// The most pages of a slab.
const LONGEST: usize = 16;
/// A slab of this many pages wastes little, whatever the size of its slots.
const ENOUGH: usize = 4;
/// The words of a slab's bitmap: enough for one page of 8-byte slots.
const WORDS: usize = PAGE / 8 / 64;

struct Slab {
    /// A bit for each free slot.
    free: [u64; WORDS],
    start: usize,
    /// `2^32 / size`, rounded up. It divides any offset in a slab exactly.
    inverse: u32,
    /// Its index in the list of partly filled slabs of its size, while it is in that list.
    partial_index: u32,
    size: u16,
    pages: u16,
    slots: u16,
    taken: u16,
}

/// The slabs of one shard, each of which has a number.
pub(crate) struct Slabs {
    slabs: SystemVec<Slab>,
    /// Numbers that no slab has now.
    vacant: SystemVec<u32>,
    /// By class, the slabs that have a free slot.
    partial: [SystemVec<u32>; Class::SLOT_SIZES],
}

impl Slabs {
    pub(crate) fn new() -> Self {
        Self {
            slabs: SystemVec::new_in(System),
            vacant: SystemVec::new_in(System),
            partial: [const { SystemVec::new_in(System) }; Class::SLOT_SIZES],
        }
    }

    /// How many pages a slab of this size gets: `wanted`, as far as the bitmap allows, but at least
    /// so many that no more than 1/32 is left over after the last slot.
    pub(crate) fn pages_for(size: usize, wanted: usize) -> usize {
        let suits = |&pages: &usize| pages * PAGE % size <= pages * PAGE / 32;
        let least = (1..ENOUGH).find(suits).unwrap_or(ENOUGH);
        least.max(wanted.min(LONGEST).min(WORDS * 64 * size / PAGE))
    }

    /// The number that the next slab gets.
    pub(crate) fn next_number(&self) -> usize {
        self.vacant
            .last()
            .map_or(self.slabs.len(), |&number| number as usize)
    }

    /// Makes a slab of no more than [`pages_for`](Self::pages_for) its size.
    pub(crate) fn add(&mut self, size: usize, start: usize, pages: usize) {
        let (number, slots) = (self.next_number(), pages * PAGE / size);
        let partial = &mut self.partial[Class::of_size(size).0];
        let bits = |word: usize| ((1_u128 << slots.saturating_sub(word * 64).min(64)) - 1) as u64;
        let slab = Slab {
            free: std::array::from_fn(bits),
            start,
            inverse: u32::MAX / size as u32 + 1,
            partial_index: partial.len() as u32,
            size: size as u16,
            pages: pages as u16,
            slots: slots as u16,
            taken: 0,
        };
        partial.push(number as u32);
        match self.vacant.pop() {
            Some(_) => self.slabs[number] = slab,
            None => self.slabs.push(slab),
        }
    }

    /// Gives `keep` up to `most` slots of one slab, and says how many.
    #[inline]
    pub(crate) fn take(&mut self, size: usize, most: usize, mut keep: impl FnMut(usize)) -> usize {
        let partial = &mut self.partial[Class::of_size(size).0];
        let Some(&number) = partial.last() else {
            return 0;
        };
        let slab = &mut self.slabs[number as usize];
        let count = most.min(usize::from(slab.slots - slab.taken));
        let mut left = count;
        for (index, word) in slab.free.iter_mut().enumerate() {
            let (first, mut bits) = (slab.start + index * 64 * size, *word);
            while bits != 0 && left > 0 {
                keep(first + bits.trailing_zeros() as usize * size);
                (bits, left) = (bits & (bits - 1), left - 1);
            }
            *word = bits;
        }
        slab.taken += count as u16;
        if slab.taken == slab.slots {
            partial.pop();
        }
        count
    }

    /// The smallest free slot that a shape fits into.
    pub(crate) fn take_any(&mut self, shape: Shape) -> Option<usize> {
        let classes = Class::of_size(shape.size).0..Class::SLOT_SIZES;
        let size = classes
            .filter_map(|class| self.partial[class].last())
            .map(|&number| usize::from(self.slabs[number as usize].size))
            .find(|size| size.is_multiple_of(shape.align))?;
        let mut slot = None;
        self.take(size, 1, |taken| slot = Some(taken));
        slot
    }

    /// Frees a slot of the slab with this number. If the slab is now empty, it is removed and
    /// its addresses are returned.
    #[inline]
    pub(crate) fn give(&mut self, number: usize, block: usize) -> Option<Range<usize>> {
        let slab = &mut self.slabs[number];
        let slot = (((block - slab.start) as u64 * u64::from(slab.inverse)) >> 32) as usize;
        slab.free[slot / 64] |= 1 << (slot % 64);
        slab.taken -= 1;
        if slab.taken + 1 == slab.slots {
            let partial = &mut self.partial[Class::of_size(slab.size.into()).0];
            slab.partial_index = partial.len() as u32;
            partial.push(number as u32);
        }
        (slab.taken == 0).then(|| self.remove(number))
    }

    fn remove(&mut self, number: usize) -> Range<usize> {
        let Slab {
            start,
            partial_index,
            size,
            pages,
            ..
        } = self.slabs[number];
        let partial = &mut self.partial[Class::of_size(size.into()).0];
        partial.swap_remove(partial_index as usize);
        if let Some(&moved) = partial.get(partial_index as usize) {
            self.slabs[moved as usize].partial_index = partial_index;
        }
        self.vacant.push(number as u32);
        start..start + usize::from(pages) * PAGE
    }
}
