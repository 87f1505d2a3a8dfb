//! Size classes: the shapes of block that caches keep.

use std::alloc::Layout;

use crate::PAGE;

/// The largest block that is allocated in a chunk.
const LARGEST_IN_CHUNK: usize = 64 << 10;
/// Blocks up to this size are slots of a slab, in any alignment.
const LARGEST_SLOT: usize = 1 << 10;
/// A block of this size is a slot too, if it must be aligned to its size.
const HALF_PAGE: usize = PAGE / 2;
/// The most pages of a block that has a class.
const LONGEST_RUN: usize = 64;
/// Each size of block in a chunk has a class in both of these alignments.
const ALIGNMENTS: [usize; 2] = [16, 64];
const SIZES: usize = Class::of_size(LARGEST_IN_CHUNK).0 + 1;
/// Added to the class of such a size in the first alignment, this gives its class in the second.
const ALIGNED: usize = SIZES - Class::of_size(LARGEST_SLOT).0 - 1;
const RUNS: usize = SIZES + ALIGNED;

/// A logarithmic scale: 0 to 31 are steps of their own, and each doubling above has 16 steps.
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

/// The offset of a request's last byte, once its size is rounded up to its alignment. The size of
/// its class is then a multiple of that too, so a slot of that class is aligned.
#[inline]
fn last_byte(layout: Layout) -> usize {
    layout.size().wrapping_sub(1) | (layout.align() - 1)
}

/// Blocks that can stand in for each other. Rounding up to a class wastes a sixteenth at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Class(pub(crate) usize);

impl Class {
    pub(crate) const COUNT: usize = RUNS + LONGEST_RUN;
    /// The size of every slot has a class below this.
    pub(crate) const SLOT_SIZES: usize = Self::of_size(HALF_PAGE).0 + 1;

    /// The class of 1 to [`LARGEST_IN_CHUNK`] bytes without any alignment.
    #[inline]
    pub(crate) const fn of_size(size: usize) -> Self {
        Self(step_of((size - 1) >> 3))
    }

    /// The class of a request, unless it is empty, very large or oddly aligned.
    #[inline]
    pub(crate) fn of(layout: Layout) -> Option<Self> {
        Self::common(layout).or_else(|| {
            let (last, align) = (last_byte(layout), layout.align());
            if last < LARGEST_IN_CHUNK && (align <= ALIGNMENTS[1] || last == HALF_PAGE - 1) {
                return Some(Self(Self::of_size(last + 1).0 + ALIGNED));
            }
            let in_pages = align <= PAGE && (last >= LARGEST_IN_CHUNK || last % PAGE == PAGE - 1);
            (in_pages && last < LONGEST_RUN * PAGE).then(|| Self(RUNS + last / PAGE))
        })
    }

    /// As [`of`](Self::of), for the requests that the fast paths serve.
    #[inline]
    pub(crate) fn common(layout: Layout) -> Option<Self> {
        let last = last_byte(layout);
        // A slot is aligned by its size alone. The size is compared only once, since a branch
        // between slots and larger blocks would often be mispredicted.
        let limit = match layout.align() <= ALIGNMENTS[0] {
            true => LARGEST_IN_CHUNK,
            false => LARGEST_SLOT,
        };
        (last < limit).then(|| Self::of_size(last + 1))
    }

    pub(crate) fn shape(self) -> Shape {
        let size = |step| start_of(step + 1) << 3;
        let (size, align) = match self.0 {
            RUNS.. => ((self.0 - RUNS + 1) * PAGE, PAGE),
            SIZES.. => match size(self.0 - ALIGNED) {
                HALF_PAGE => (HALF_PAGE, HALF_PAGE),
                size => (size, ALIGNMENTS[1]),
            },
            _ => match size(self.0) {
                size @ ..=LARGEST_SLOT => (size, 1 << size.trailing_zeros()),
                size => (size, ALIGNMENTS[0]),
            },
        };
        Shape { size, align }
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
        Class::of(layout).map_or(Self::exactly(layout), Class::shape)
    }

    pub(crate) fn exactly(layout: Layout) -> Self {
        Self {
            size: layout.size(),
            align: layout.align(),
        }
    }

    /// Whether it is a slot of a slab, where there is room for one.
    pub(crate) fn is_slot(self) -> bool {
        self.is_small()
            && (self.size <= LARGEST_SLOT || (self.size, self.align) == (HALF_PAGE, HALF_PAGE))
    }

    /// Whether a slab or a chunk wastes less on it than whole pages would.
    pub(crate) fn is_small(self) -> bool {
        self.size <= LARGEST_IN_CHUNK && self.align < PAGE
    }

    pub(crate) fn pages(self) -> usize {
        self.size.div_ceil(PAGE)
    }

    /// The bytes that it takes of an arena, with a chunk's header and padding.
    pub(crate) fn footprint(self) -> usize {
        if self.is_slot() {
            self.size
        } else if self.is_small() {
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
                assert!(shape.size - size < size / 16 + align.max(8), "{layout:?}");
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
