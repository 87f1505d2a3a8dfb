//! The free runs of an arena's pages.
//!
//! They are sorted into bins by length and merged with their neighbours, both in constant time.
//! The books lie outside the arena, so a free page is never touched and can be given back.

use std::iter;
use std::ops::Range;

use crate::class::{start_of, step_of};

/// The unit of a run, whatever the size of the system's pages.
pub(crate) const PAGE: usize = 4096;
/// The most pages of an arena: 8 TiB.
pub(crate) const MOST_PAGES: usize = 1 << 31;

const BINS: usize = step_of(MOST_PAGES) + 1;
const NONE: u32 = u32::MAX;

/// A page's entry in the books. `LENGTH` is zero but on the first and the last page of a free run;
/// the first also links the runs of a bin.
type Tag = [u32; 3];
const LENGTH: usize = 0;
const PREVIOUS: usize = 1;
const NEXT: usize = 2;

/// Pages go by their index in the arena.
pub(crate) struct Pages {
    tags: Box<[Tag]>,
    heads: [u32; BINS],
    /// A bit for each bin that has a run.
    filled: [u64; BINS.div_ceil(64)],
    /// The arena's address in pages, which alignment counts from.
    origin: usize,
}

impl Pages {
    /// From 1 to [`MOST_PAGES`] free pages; `None` if there is no memory for the books.
    pub(crate) fn new(origin: usize, count: usize) -> Option<Self> {
        let mut pages = Self {
            tags: bytemuck::try_zeroed_slice_box(count).ok()?,
            heads: [NONE; BINS],
            filled: [0; BINS.div_ceil(64)],
            origin,
        };
        pages.link(0..count);
        Some(pages)
    }

    /// Takes `count` pages at a multiple of `align` pages. It fails only if no run holds them.
    pub(crate) fn take(&mut self, count: usize, align: usize) -> Option<usize> {
        if count > self.tags.len() {
            return None;
        }
        let start_in =
            |run: &Range<usize>| (self.origin + run.start).next_multiple_of(align) - self.origin;
        let fits = |run: &Range<usize>| start_in(run) + count <= run.end;
        // Any run from bin `sure` on will do. Those below are searched only as a last resort, but
        // for the first, which is the closest fit.
        let (least, padded) = (step_of(count), count.saturating_add(align - 1));
        let sure = step_of(padded) + usize::from(start_of(step_of(padded)) < padded);
        let run = (self.runs_in(least).next().filter(fits))
            .or_else(|| self.runs_in(self.first_filled(sure)?).next())
            .or_else(|| {
                (least..sure.min(BINS))
                    .flat_map(|bin| self.runs_in(bin))
                    .find(fits)
            })?;

        let start = start_in(&run);
        self.unlink(run.clone());
        self.link(run.start..start);
        self.link(start + count..run.end);
        Some(start)
    }

    /// Takes exactly these pages, if they begin a free run. The page before them must be taken.
    pub(crate) fn take_at(&mut self, pages: Range<usize>) -> bool {
        let run = pages.start..pages.start + self.length_at(pages.start);
        if run.end < pages.end {
            return false;
        }
        self.unlink(run.clone());
        self.link(pages.end..run.end);
        true
    }

    /// Frees pages that were taken.
    pub(crate) fn give(&mut self, pages: Range<usize>) {
        let start = pages.start - self.length_at(pages.start.wrapping_sub(1));
        let end = pages.end + self.length_at(pages.end);
        self.unlink(start..pages.start);
        self.unlink(pages.end..end);
        self.link(start..end);
    }

    pub(crate) fn free_runs(&self) -> impl Iterator<Item = Range<usize>> {
        (0..BINS).flat_map(|bin| self.runs_in(bin))
    }

    fn length_at(&self, page: usize) -> usize {
        self.tags.get(page).map_or(0, |tag| tag[LENGTH] as usize)
    }

    fn runs_in(&self, bin: usize) -> impl Iterator<Item = Range<usize>> {
        let mut next = self.heads[bin] as usize;
        iter::from_fn(move || {
            let (start, tag) = (next, self.tags.get(next)?);
            next = tag[NEXT] as usize;
            Some(start..start + tag[LENGTH] as usize)
        })
    }

    fn first_filled(&self, from: usize) -> Option<usize> {
        let mut wanted = u64::MAX << (from % 64);
        (from / 64..self.filled.len()).find_map(|word| {
            let bits = self.filled[word] & std::mem::replace(&mut wanted, u64::MAX);
            (bits != 0).then(|| word * 64 + bits.trailing_zeros() as usize)
        })
    }

    fn link(&mut self, run: Range<usize>) {
        if run.is_empty() {
            return;
        }
        let (bin, length) = (step_of(run.len()), run.len() as u32);
        let next = std::mem::replace(&mut self.heads[bin], run.start as u32);
        if let Some(tag) = self.tags.get_mut(next as usize) {
            tag[PREVIOUS] = run.start as u32;
        }
        self.tags[run.end - 1][LENGTH] = length;
        self.tags[run.start] = [length, NONE, next];
        self.filled[bin / 64] |= 1 << (bin % 64);
    }

    fn unlink(&mut self, run: Range<usize>) {
        if run.is_empty() {
            return;
        }
        let (bin, [_, previous, next]) = (step_of(run.len()), self.tags[run.start]);
        self.tags[run.start][LENGTH] = 0;
        self.tags[run.end - 1][LENGTH] = 0;
        if let Some(tag) = self.tags.get_mut(next as usize) {
            tag[PREVIOUS] = previous;
        }
        match self.tags.get_mut(previous as usize) {
            Some(tag) => tag[NEXT] = next,
            None => self.heads[bin] = next,
        }
        if self.heads[bin] == NONE {
            self.filled[bin / 64] &= !(1 << (bin % 64));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const ORIGIN: usize = 5;
    const COUNT: usize = 700;

    proptest! {
        #[test]
        fn a_run_is_found_exactly_when_there_is_one(
            steps in prop::collection::vec((1..150_usize, 0..8_u32, any::<Option<prop::sample::Index>>()), 0..120),
        ) {
            let mut pages = Pages::new(ORIGIN, COUNT).unwrap();
            let mut taken = [false; COUNT];
            let mut live: Vec<Range<usize>> = Vec::new();
            for (count, align_bits, victim) in steps {
                if let Some(victim) = victim.filter(|_| !live.is_empty() && count % 2 == 0) {
                    let run = live.swap_remove(victim.index(live.len()));
                    taken[run.clone()].fill(false);
                    pages.give(run);
                }
                let align = 1 << align_bits;
                let would_do = |start: usize| {
                    (ORIGIN + start).is_multiple_of(align)
                        && taken.get(start..start + count).is_some_and(|run| !run.contains(&true))
                };
                match pages.take(count, align) {
                    Some(start) => {
                        prop_assert!(would_do(start));
                        taken[start..start + count].fill(true);
                        live.push(start..start + count);
                    }
                    None => prop_assert!(!(0..COUNT).any(would_do)),
                }
            }
            live.into_iter().for_each(|run| pages.give(run));
            prop_assert_eq!(pages.take(COUNT, 1), Some(0));
        }
    }
}
