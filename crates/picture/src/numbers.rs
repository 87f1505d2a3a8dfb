//! Compact printing of long lists of ranks or ids.

use std::fmt;

use pinfold_topo_model::{Id, IdSet};

/// Ascending numbers, such as ranks. They print as a cpulist with strides: `0-15:4` is every
/// fourth number, and `0-15:2/4` the first two of every four.
///
/// A precision, as in `{:.24}`, limits the width: `...` then replaces entries in the middle.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct NumberList(Vec<u32>);

impl NumberList {
    /// The numbers, each once.
    pub(crate) fn as_slice(&self) -> &[u32] {
        &self.0
    }

    fn entries(&self) -> Vec<String> {
        /// Fewer evenly spaced ranges than this are easier to read without a stride.
        const MIN_STRIDED: usize = 4;

        let ranges: Vec<&[u32]> = self.0.chunk_by(|a, b| b - a == 1).collect();
        let (mut rest, mut entries) = (&ranges[..], Vec::new());
        while let [range, later @ ..] = rest {
            let (first, used) = (range[0], range.len());
            let step = later.first().map_or(0, |next| next[0] - first);
            let in_step =
                |pair: &&[&[u32]]| pair[1].len() == used && pair[1][0] - pair[0][0] == step;
            let count = 1 + rest.windows(2).take_while(in_step).count();
            let count = if count < MIN_STRIDED { 1 } else { count };
            let last = rest[count - 1][used - 1];
            entries.push(match (count, used) {
                (1, 1) => first.to_string(),
                (1, _) => format!("{first}-{last}"),
                (_, 1) => format!("{first}-{last}:{step}"),
                _ => format!("{first}-{last}:{used}/{step}"),
            });
            rest = &rest[count..];
        }
        entries
    }
}

impl FromIterator<u32> for NumberList {
    fn from_iter<I: IntoIterator<Item = u32>>(numbers: I) -> Self {
        let mut numbers = Vec::from_iter(numbers);
        numbers.sort_unstable();
        numbers.dedup();
        Self(numbers)
    }
}

impl<I: Id> From<&IdSet<I>> for NumberList {
    fn from(set: &IdSet<I>) -> Self {
        Self(set.iter().map(I::get).collect())
    }
}

impl fmt::Display for NumberList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = self.entries();
        let whole = entries.join(",");
        match (f.precision(), &entries[..]) {
            (Some(limit), [first, between @ .., last])
                if whole.len() > limit && !between.is_empty() =>
            {
                let (mut start, end) = (first.clone(), format!(",...,{last}"));
                for entry in between {
                    if start.len() + 1 + entry.len() + end.len() > limit {
                        break;
                    }
                    start = format!("{start},{entry}");
                }
                write!(f, "{start}{end}")
            }
            _ => f.write_str(&whole),
        }
    }
}

#[cfg(test)]
mod tests {
    use pinfold_topo_model::{CpuId, CpuSet};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn regular_lists_fold() {
        for list in ["", "7", "0,2,4", "0-6:2", "0-13:2/4,20", "1,8-32:8,40-42"] {
            let set: CpuSet = list.parse().unwrap();
            assert_eq!(NumberList::from(&set).to_string(), list);
        }
    }

    #[test]
    fn a_precision_leaves_out_the_middle() {
        let squares: NumberList = (2..20).map(|root| root * root).collect();
        assert_eq!(format!("{squares:.16}"), "4,9,16,...,361");
    }

    proptest! {
        #[test]
        fn what_is_printed_reads_back_as_a_cpulist(ids in prop::collection::vec(0..48_u32, 0..60)) {
            let printed = NumberList::from_iter(ids.iter().copied()).to_string();
            prop_assert_eq!(printed.parse(), Ok(ids.into_iter().map(CpuId).collect::<CpuSet>()));
        }
    }
}
