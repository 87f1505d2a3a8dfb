//! Sets of OS ids, of any width.

use std::marker::PhantomData;
use std::ops::{
    BitAnd, BitAndAssign, BitOr, BitOrAssign, BitXor, BitXorAssign, Range, Sub, SubAssign,
};

use smallvec::SmallVec;

use crate::{CpuId, Id, NodeId};

/// A set of CPUs.
pub type CpuSet = IdSet<CpuId>;
/// A set of NUMA nodes.
pub type NodeSet = IdSet<NodeId>;

/// A set of OS ids that parses from and prints as a cpulist, such as `0-3,8`.
///
/// Its width never depends on the host. `&`, `|`, `^` and `-` work on references.
#[derive(PartialEq, Eq, Hash)]
pub struct IdSet<I> {
    /// The number of leading zero words that are not stored. This keeps a set of a few high ids,
    /// such as one core of a large machine, small.
    start: usize,
    /// The first and last word are never zero, and an empty set has `start` 0. So equal sets have
    /// equal fields, and `PartialEq` and `Hash` can be derived.
    words: SmallVec<[u64; INLINE]>,
    id: PhantomData<I>,
}

/// The words that a set holds without allocating.
const INLINE: usize = 4;

#[inline]
fn word_and_bit(id: impl Id) -> (usize, u64) {
    (id.get() as usize / 64, 1 << (id.get() % 64))
}

impl<I: Id> IdSet<I> {
    /// The empty set.
    #[inline]
    pub fn new() -> Self {
        Self {
            start: 0,
            words: SmallVec::new(),
            id: PhantomData,
        }
    }

    /// The ids from `64 * index` on, as bits.
    #[inline]
    pub(crate) fn word(&self, index: usize) -> u64 {
        self.words
            .get(index.wrapping_sub(self.start))
            .copied()
            .unwrap_or(0)
    }

    /// The number of ids in the set.
    #[inline]
    pub fn len(&self) -> usize {
        self.words
            .iter()
            .map(|word| word.count_ones() as usize)
            .sum()
    }

    /// Whether the set holds nothing.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    /// Whether the set holds `id`.
    #[inline]
    pub fn contains(&self, id: I) -> bool {
        let (index, bit) = word_and_bit(id);
        self.word(index) & bit != 0
    }

    /// Adds `id`, and says whether it was new.
    #[inline]
    pub fn insert(&mut self, id: I) -> bool {
        let (index, bit) = word_and_bit(id);
        self.widen(index..index + 1);
        let word = &mut self.words[index - self.start];
        let new = *word & bit == 0;
        *word |= bit;
        new
    }

    /// Adds every id from `first` to `last`, both included.
    pub(crate) fn insert_range(&mut self, first: I, last: I) {
        if first > last {
            return;
        }
        let ((low, low_bit), (high, high_bit)) = (word_and_bit(first), word_and_bit(last));
        self.widen(low..high + 1);
        for index in low..=high {
            let from_first = if index == low { !(low_bit - 1) } else { !0 };
            let to_last = if index == high {
                high_bit | (high_bit - 1)
            } else {
                !0
            };
            self.words[index - self.start] |= from_first & to_last;
        }
    }

    /// Takes `id` out, and says whether it was there.
    pub fn remove(&mut self, id: I) -> bool {
        let present = self.contains(id);
        if present {
            let (index, bit) = word_and_bit(id);
            self.words[index - self.start] &= !bit;
            self.trim();
        }
        present
    }

    /// The lowest id.
    #[inline]
    pub fn first(&self) -> Option<I> {
        self.iter().next()
    }

    /// The highest id.
    #[inline]
    pub fn last(&self) -> Option<I> {
        let top = self.words.last()?;
        Some(I::new((self.span().end as u32 - 1) * 64 + top.ilog2()))
    }

    /// The ids in ascending order.
    #[inline]
    pub fn iter(&self) -> Ids<'_, I> {
        Ids {
            words: self.span().zip(self.words.iter()),
            base: 0,
            bits: 0,
            id: PhantomData,
        }
    }

    /// Whether `other` holds every id of this set.
    #[inline]
    pub fn is_subset(&self, other: &Self) -> bool {
        self.pairs(other).all(|(ours, theirs)| ours & !theirs == 0)
    }

    /// Whether the two sets have no id in common.
    #[inline]
    pub fn is_disjoint(&self, other: &Self) -> bool {
        let (narrow, wide) = if self.words.len() <= other.words.len() {
            (self, other)
        } else {
            (other, self)
        };
        narrow.pairs(wide).all(|(ours, theirs)| ours & theirs == 0)
    }

    /// The indexes of the words that are stored.
    #[inline]
    fn span(&self) -> Range<usize> {
        self.start..self.start + self.words.len()
    }

    /// Pairs each stored word with the word of `other` for the same ids.
    #[inline]
    fn pairs(&self, other: &Self) -> impl Iterator<Item = (u64, u64)> {
        self.words
            .iter()
            .zip(self.span())
            .map(|(&ours, index)| (ours, other.word(index)))
    }

    /// Adds zero words until every word index in `span` is stored.
    #[inline]
    fn widen(&mut self, span: Range<usize>) {
        if span.is_empty() {
            return;
        }
        if self.is_empty() {
            self.start = span.start;
        }
        if span.start < self.start {
            self.words
                .insert_many(0, std::iter::repeat_n(0, self.start - span.start));
            self.start = span.start;
        }
        (self.span().end..span.end).for_each(|_| self.words.push(0));
    }

    /// Removes the zero words at both ends.
    #[inline]
    fn trim(&mut self) {
        let end = self
            .words
            .iter()
            .rposition(|&word| word != 0)
            .map_or(0, |last| last + 1);
        self.words.truncate(end);
        match self.words.iter().position(|&word| word != 0) {
            None => self.start = 0,
            Some(0) => {}
            Some(zeros) => {
                self.words.drain(..zeros);
                self.start += zeros;
            }
        }
    }

    /// Applies `operation` to the words that both sets store, and leaves the other words alone.
    #[inline]
    fn combine(&mut self, other: &Self, operation: impl Fn(u64, u64) -> u64) {
        let ours = self
            .words
            .iter_mut()
            .skip(other.start.saturating_sub(self.start));
        let theirs = other
            .words
            .iter()
            .skip(self.start.saturating_sub(other.start));
        ours.zip(theirs)
            .for_each(|(ours, theirs)| *ours = operation(*ours, *theirs));
        self.trim();
    }
}

impl<I> Clone for IdSet<I> {
    #[inline]
    fn clone(&self) -> Self {
        // This is one memcpy, whereas SmallVec's own clone copies word by word.
        Self {
            start: self.start,
            words: SmallVec::from_slice(&self.words),
            id: PhantomData,
        }
    }
}

impl<I: Id> Default for IdSet<I> {
    fn default() -> Self {
        Self::new()
    }
}

impl<I: Id> BitAndAssign<&Self> for IdSet<I> {
    fn bitand_assign(&mut self, other: &Self) {
        let span = self.span();
        for (ours, index) in self.words.iter_mut().zip(span) {
            *ours &= other.word(index);
        }
        self.trim();
    }
}

impl<I: Id> BitOrAssign<&Self> for IdSet<I> {
    #[inline]
    fn bitor_assign(&mut self, other: &Self) {
        if self.is_empty() {
            self.start = other.start;
            return other.words.iter().for_each(|&word| self.words.push(word));
        }
        self.widen(other.span());
        self.combine(other, |ours, theirs| ours | theirs);
    }
}

impl<I: Id> BitXorAssign<&Self> for IdSet<I> {
    fn bitxor_assign(&mut self, other: &Self) {
        self.widen(other.span());
        self.combine(other, |ours, theirs| ours ^ theirs);
    }
}

impl<I: Id> SubAssign<&Self> for IdSet<I> {
    fn sub_assign(&mut self, other: &Self) {
        self.combine(other, |ours, theirs| ours & !theirs);
    }
}

macro_rules! by_reference {
    ($($operator:ident $method:ident $assign:ident),*) => {$(
        impl<I: Id> $operator for &IdSet<I> {
            type Output = IdSet<I>;

            fn $method(self, other: Self) -> IdSet<I> {
                let mut result = self.clone();
                result.$assign(other);
                result
            }
        }
    )*};
}

by_reference!(BitAnd bitand bitand_assign, BitOr bitor bitor_assign, BitXor bitxor bitxor_assign, Sub sub sub_assign);

impl<I: Id> From<I> for IdSet<I> {
    #[inline]
    fn from(id: I) -> Self {
        Self::from_iter([id])
    }
}

impl<I: Id> Extend<I> for IdSet<I> {
    #[inline]
    fn extend<T: IntoIterator<Item = I>>(&mut self, ids: T) {
        for id in ids {
            self.insert(id);
        }
    }
}

impl<I: Id> FromIterator<I> for IdSet<I> {
    #[inline]
    fn from_iter<T: IntoIterator<Item = I>>(ids: T) -> Self {
        let mut set = Self::new();
        set.extend(ids);
        set
    }
}

/// Collects the union of sets.
impl<'a, I: Id> FromIterator<&'a Self> for IdSet<I> {
    fn from_iter<T: IntoIterator<Item = &'a Self>>(sets: T) -> Self {
        let mut union = Self::new();
        for set in sets {
            union |= set;
        }
        union
    }
}

impl<'a, I: Id> IntoIterator for &'a IdSet<I> {
    type Item = I;
    type IntoIter = Ids<'a, I>;

    #[inline]
    fn into_iter(self) -> Ids<'a, I> {
        self.iter()
    }
}

/// The ids of an [`IdSet`], in ascending order.
#[derive(Clone, Debug)]
pub struct Ids<'a, I> {
    words: std::iter::Zip<Range<usize>, std::slice::Iter<'a, u64>>,
    base: u32,
    bits: u64,
    id: PhantomData<I>,
}

impl<I: Id> Iterator for Ids<'_, I> {
    type Item = I;

    #[inline]
    fn next(&mut self) -> Option<I> {
        while self.bits == 0 {
            let (index, &word) = self.words.next()?;
            (self.base, self.bits) = (index as u32 * 64, word);
        }
        let lowest = self.bits.trailing_zeros();
        self.bits &= self.bits - 1;
        Some(I::new(self.base + lowest))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    /// Ids that crowd around the edges of words, of the inline storage and of glibc's mask.
    fn ids() -> impl Strategy<Value = BTreeSet<CpuId>> {
        let id = prop_oneof![0..4u32, 61..67u32, 253..259u32, 1021..1027u32];
        proptest::collection::btree_set(id.prop_map(CpuId), 0..10)
    }

    fn set<'a>(ids: impl IntoIterator<Item = &'a CpuId>) -> CpuSet {
        ids.into_iter().copied().collect()
    }

    proptest! {
        #[test]
        fn algebra_agrees_with_a_tree_set(a in ids(), b in ids()) {
            let (x, y) = (set(&a), set(&b));
            prop_assert_eq!(&x & &y, set(a.intersection(&b)));
            prop_assert_eq!(&x | &y, set(a.union(&b)));
            prop_assert_eq!(&x ^ &y, set(a.symmetric_difference(&b)));
            prop_assert_eq!(&x - &y, set(a.difference(&b)));
            prop_assert_eq!(x.is_subset(&y), a.is_subset(&b));
            prop_assert_eq!(x.is_disjoint(&y), a.is_disjoint(&b));
            prop_assert_eq!((x.first(), x.last()), (a.first().copied(), a.last().copied()));
            prop_assert_eq!(x.len(), a.len());
            prop_assert_eq!(&set(a.iter().rev()), &x);
            let mut rest = x.clone();
            y.iter().for_each(|id| _ = rest.remove(id));
            prop_assert_eq!(rest, &x - &y);
            prop_assert_eq!(x.iter().collect::<BTreeSet<_>>(), a);
        }

        #[test]
        fn a_range_holds_both_ends(first in 0..200u32, last in 0..200u32) {
            let mut range = CpuSet::new();
            range.insert_range(CpuId(first), CpuId(last));
            prop_assert_eq!(range, (first..=last).map(CpuId).collect());
        }

        #[test]
        fn a_printed_set_parses_back(a in ids()) {
            prop_assert_eq!(set(&a).to_string().parse(), Ok(set(&a)));
        }
    }
}
