//! The free runs of an arena's pages.
//!
//! They are sorted into bins by length and merged with their neighbours. Their metadata lies
//! outside the arena, so a free page is never touched and can be given back to the system.
//!
//! Each free run has an *owner*: the arena, or a shard's list of long or of short runs. All owners
//! share one table of tags. Each writes only the tags of its own runs, under its own lock.

use std::iter;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::class::{start_of, step_of};
use crate::max_tree::MaxTree;

/// The most pages of an arena: 8 TiB.
pub(crate) const MOST_PAGES: usize = 1 << 31;
/// The owner of the pages that no shard has borrowed.
pub(crate) const ARENA: u16 = 0xff;

const BINS: usize = step_of(MOST_PAGES) + 1;
const NONE: usize = u32::MAX as usize;

/// The fields of a page's tag. Only the first and the last page of a free run have an `OWNER`, and
/// both have the run's `LENGTH`. The first page also links the run into its bin.
const OWNER: usize = 0;
const LENGTH: usize = 1;
const PREVIOUS: usize = 2;
const NEXT: usize = 3;

/// A tag for each page. Only an owner writes or erases its own id, so it can trust a tag with that id.
#[derive(Clone)]
pub(crate) struct Tags(Arc<Box<[[AtomicU32; 4]]>>);

impl Tags {
    /// Who owns the free run that starts or ends at a page.
    pub(crate) fn owner(&self, page: usize) -> Option<u16> {
        Some(self.0.get(page)?[OWNER].load(Relaxed) as u16).filter(|&owner| owner != 0)
    }

    fn get(&self, page: usize, field: usize) -> usize {
        self.0[page][field].load(Relaxed) as usize
    }

    /// It does nothing for [`NONE`].
    fn set(&self, page: usize, field: usize, value: usize) {
        if let Some(tag) = self.0.get(page) {
            tag[field].store(value as u32, Relaxed);
        }
    }
}

/// The free runs of one owner. Pages go by their index in the arena.
pub(crate) struct Pages {
    tags: Tags,
    owner: u16,
    heads: [u32; BINS],
    /// A bit for each bin that has a run.
    filled: [u64; BINS.div_ceil(64)],
    /// For the arena: at the last page of each run, that run's length, capped at `u16::MAX`.
    ends: Option<MaxTree>,
    free: usize,
    /// The arena's address in pages, which alignment counts from.
    origin: usize,
}

impl Pages {
    /// An arena's 1 to [`MOST_PAGES`] free pages; `None` if there is no memory for the metadata.
    pub(crate) fn new(origin: usize, count: usize) -> Option<Self> {
        let tags = Tags(Arc::new(bytemuck::try_zeroed_slice_box(count).ok()?));
        let mut pages = Self::empty(tags, ARENA, origin);
        pages.ends = Some(MaxTree::new(count)?);
        pages.link(0..count);
        Some(pages)
    }

    /// Another owner in the same arena, whose id must not be zero. It has no pages yet.
    pub(crate) fn for_owner(&self, owner: u16) -> Self {
        Self::empty(self.tags.clone(), owner, self.origin)
    }

    fn empty(tags: Tags, owner: u16, origin: usize) -> Self {
        Self {
            tags,
            owner,
            heads: [NONE as u32; BINS],
            filled: [0; BINS.div_ceil(64)],
            ends: None,
            free: 0,
            origin,
        }
    }

    pub(crate) fn tags(&self) -> &Tags {
        &self.tags
    }

    /// How many free pages it has.
    pub(crate) fn free(&self) -> usize {
        self.free
    }

    /// Takes `count` pages at a multiple of `align` pages, from the low end of the run that fits best.
    /// It fails only if no run holds them.
    pub(crate) fn take(&mut self, count: usize, align: usize) -> Option<usize> {
        (count <= self.free).then_some(())?;
        let (run, start) = self.best_fit(count, align)?;
        Some(self.split(run, start..start + count))
    }

    /// Takes the highest `count` pages in a row, if this is the arena and they are under 256 MiB.
    pub(crate) fn take_highest(&mut self, count: usize) -> Option<usize> {
        let end = self.ends.as_ref()?.last_at_least(count.try_into().ok()?)? + 1;
        Some(self.split(end - self.length_at(end - 1)..end, end - count..end))
    }

    /// Takes exactly these pages, if they begin a free run. The page before them must not be in it.
    pub(crate) fn take_at(&mut self, pages: Range<usize>) -> bool {
        let run = pages.start..pages.start + self.length_at(pages.start);
        if run.end < pages.end {
            return false;
        }
        self.split(run, pages);
        true
    }

    /// Takes one whole run.
    pub(crate) fn take_any(&mut self) -> Option<Range<usize>> {
        let run = self.runs_in(self.first_filled(0)?).next()?;
        self.unlink(run.clone());
        Some(run)
    }

    /// Frees pages that were taken from any owner, and gives the run that they merge into.
    pub(crate) fn give(&mut self, pages: Range<usize>) -> Range<usize> {
        let start = pages.start - self.length_at(pages.start.wrapping_sub(1));
        let end = pages.end + self.length_at(pages.end);
        self.unlink(start..pages.start);
        self.unlink(pages.end..end);
        self.link(start..end);
        start..end
    }

    pub(crate) fn free_runs(&self) -> impl Iterator<Item = Range<usize>> {
        (0..BINS).flat_map(|bin| self.runs_in(bin))
    }

    /// Takes pages out of a run, and gives the first.
    #[inline]
    fn split(&mut self, run: Range<usize>, taken: Range<usize>) -> usize {
        self.unlink(run.clone());
        self.link(run.start..taken.start);
        self.link(taken.end..run.end);
        taken.start
    }

    /// The best run for `count` aligned pages, and where they start in it.
    fn best_fit(&self, count: usize, align: usize) -> Option<(Range<usize>, usize)> {
        let start_in = |run: &Range<usize>| {
            run.start + ((self.origin + run.start).wrapping_neg() & (align - 1))
        };
        let fits = |run: &Range<usize>| start_in(run) + count <= run.end;
        // Try the first run of the closest bin, then any run from bin `sure` on, which must fit.
        // Walking through the bins between is the last resort.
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
        Some((run, start))
    }

    /// The length of this owner's free run that starts or ends at `page`, or 0.
    fn length_at(&self, page: usize) -> usize {
        if self.tags.owner(page) == Some(self.owner) {
            self.tags.get(page, LENGTH)
        } else {
            0
        }
    }

    fn runs_in(&self, bin: usize) -> impl Iterator<Item = Range<usize>> {
        let mut next = self.heads[bin] as usize;
        iter::from_fn(move || {
            let start = Some(next).filter(|&start| start != NONE)?;
            next = self.tags.get(start, NEXT);
            Some(start..start + self.tags.get(start, LENGTH))
        })
    }

    fn first_filled(&self, from: usize) -> Option<usize> {
        let mut wanted = u64::MAX << (from % 64);
        (from / 64..self.filled.len()).find_map(|word| {
            let bits = self.filled[word] & std::mem::replace(&mut wanted, u64::MAX);
            (bits != 0).then(|| word * 64 + bits.trailing_zeros() as usize)
        })
    }

    #[inline]
    fn link(&mut self, run: Range<usize>) {
        if run.is_empty() {
            return;
        }
        let (bin, tags) = (step_of(run.len()), &self.tags);
        let next = std::mem::replace(&mut self.heads[bin], run.start as u32) as usize;
        tags.set(next, PREVIOUS, run.start);
        tags.set(run.start, PREVIOUS, NONE);
        tags.set(run.start, NEXT, next);
        for page in [run.start, run.end - 1] {
            tags.set(page, OWNER, self.owner.into());
            tags.set(page, LENGTH, run.len());
        }
        self.filled[bin / 64] |= 1 << (bin % 64);
        self.free += run.len();
        if let Some(ends) = &mut self.ends {
            ends.set(run.end - 1, run.len().try_into().unwrap_or(u16::MAX));
        }
    }

    #[inline]
    fn unlink(&mut self, run: Range<usize>) {
        if run.is_empty() {
            return;
        }
        let (bin, tags) = (step_of(run.len()), &self.tags);
        let (previous, next) = (tags.get(run.start, PREVIOUS), tags.get(run.start, NEXT));
        tags.set(run.start, OWNER, 0);
        tags.set(run.end - 1, OWNER, 0);
        tags.set(next, PREVIOUS, previous);
        tags.set(previous, NEXT, next);
        if previous == NONE {
            self.heads[bin] = next as u32;
            if next == NONE {
                self.filled[bin / 64] &= !(1 << (bin % 64));
            }
        }
        self.free -= run.len();
        if let Some(ends) = &mut self.ends {
            ends.set(run.end - 1, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const ORIGIN: usize = 5;
    const COUNT: usize = 1100;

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
                let highest = align == 1;
                match if highest { pages.take_highest(count) } else { pages.take(count, align) } {
                    Some(start) => {
                        prop_assert!(!highest || !(start + 1..COUNT).any(would_do));
                        prop_assert!(would_do(start));
                        taken[start..start + count].fill(true);
                        live.push(start..start + count);
                    }
                    None => prop_assert!(!(0..COUNT).any(would_do)),
                }
            }
            for run in live {
                pages.give(run);
            }
            prop_assert_eq!(pages.take(COUNT, 1), Some(0));
        }
    }
}
