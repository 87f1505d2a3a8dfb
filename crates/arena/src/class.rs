//! Size classes: the shapes of block that caches keep.

use std::alloc::Layout;

use crate::pages::PAGE;

/// The largest block that a shard carves.
pub(crate) const LARGEST_CARVED: usize = 64 << 10;
/// The most pages of a block that has a class.
const LONGEST_RUN: usize = 64;
/// Each size up to [`LARGEST_CARVED`] has a class in both of these alignments.
const ALIGNMENTS: [usize; 2] = [16, 64];
const SIZES: usize = step_of((LARGEST_CARVED - 1) >> 4) + 1;

/// Counts 0 to 31 one by one, and from there in 16 steps to each doubling.
#[inline]
pub(crate) const fn step_of(number: usize) -> usize {
    let shift = (number | 16).ilog2() as usize - 4;
    shift * 16 + (number >> shift)
}

/// The least number of a step.
pub(crate) const fn start_of(step: usize) -> usize {
    if step < 16 {
        step
    } else {
        (16 + step % 16) << (step / 16 - 1)
    }
}

/// Blocks that can stand in for each other. Rounding up to a class wastes a sixteenth at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Class(pub(crate) usize);

impl Class {
    pub(crate) const COUNT: usize = 2 * SIZES + LONGEST_RUN;

    /// The class of a request, unless it is empty, very large or oddly aligned.
    #[inline]
    pub(crate) fn of(layout: Layout) -> Option<Self> {
        let (last, align) = (layout.size().wrapping_sub(1), layout.align());
        if last < LARGEST_CARVED && align <= ALIGNMENTS[1] {
            let tier = if align <= ALIGNMENTS[0] { 0 } else { SIZES };
            return Some(Self(tier + step_of(last >> 4)));
        }
        let in_pages = align == PAGE || (align < PAGE && last >= LARGEST_CARVED);
        (in_pages && last < LONGEST_RUN * PAGE).then(|| Self(2 * SIZES + last / PAGE))
    }

    pub(crate) fn shape(self) -> Shape {
        match self.0.checked_sub(2 * SIZES) {
            Some(run) => Shape {
                size: (run + 1) * PAGE,
                align: PAGE,
            },
            None => Shape {
                size: start_of(self.0 % SIZES + 1) << 4,
                align: ALIGNMENTS[self.0 / SIZES],
            },
        }
    }
}

/// The size and alignment of the block that serves a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub(crate) size: usize,
    pub(crate) align: usize,
}

impl Shape {
    pub(crate) fn of(layout: Layout) -> Self {
        let exact = Self {
            size: layout.size(),
            align: layout.align(),
        };
        Class::of(layout).map_or(exact, Class::shape)
    }

    /// Whether a shard wastes less on it than whole pages would.
    pub(crate) fn is_small(self) -> bool {
        self.size <= LARGEST_CARVED && self.align < PAGE
    }

    pub(crate) fn pages(self) -> usize {
        self.size.div_ceil(PAGE)
    }

    /// What it takes of an arena, with a shard's header and padding.
    pub(crate) fn footprint(self) -> usize {
        if self.is_small() {
            (self.size + self.align.max(16)).next_multiple_of(32)
        } else {
            self.pages() * PAGE
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_request_fits_its_class_closely() {
        for align in (0..14).map(|bits| 1 << bits) {
            for size in 1..=LONGEST_RUN * PAGE + 1 {
                let layout = Layout::from_size_align(size, align).unwrap();
                let shape = Shape::of(layout);
                assert!(shape.size >= size && shape.align >= align, "{layout:?}");
                assert!(
                    shape.size - size < (size / 16).max(shape.align),
                    "{layout:?}"
                );
                assert!(Class::of(layout).is_none_or(|class| class.0 < Class::COUNT));
            }
        }
    }

    #[test]
    fn an_empty_request_has_no_class() {
        for align in [1, 64, PAGE] {
            assert_eq!(Class::of(Layout::from_size_align(0, align).unwrap()), None);
        }
    }
}
