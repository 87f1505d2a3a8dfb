//! Sets as hexadecimal masks.

use crate::{Id, IdSet, ParseError};

/// A way of writing a set as a mask, shown here for `0,64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MaskStyle {
    /// As in sysfs and `/proc`: `00000001,00000000,00000001`.
    Kernel,
    /// As `taskset` and `srun` take it: `0x10000000000000001`.
    Taskset,
    /// As an hwloc bitmap: `0x00000001,,0x00000001`.
    Hwloc,
}

impl<I: Id> IdSet<I> {
    /// Parses a mask in any [`MaskStyle`]. hwloc's leading `0xf...f` sets every higher id.
    ///
    /// # Errors
    /// If the text is not a mask, or sets an id at or above [`Id::LIMIT`].
    pub fn from_mask(text: &str) -> Result<Self, ParseError> {
        let text = text.trim();
        // Only a mask without commas has a word of more than 32 bits.
        let has_words = text.contains(',');
        let (infinite, text) = match text.strip_prefix("0xf...f") {
            Some(rest) => (true, rest.strip_prefix(',').unwrap_or(rest)),
            None => (false, text),
        };
        let mut set = Self::new();
        let mut offset = 0;
        for word in text.as_bytes().rsplit(|&byte| byte == b',') {
            let malformed = || {
                ParseError::new(
                    &String::from_utf8_lossy(word),
                    "a word of a hexadecimal mask",
                )
            };
            let digits = match word.trim_ascii() {
                [b'0', b'x' | b'X', digits @ ..] if !digits.is_empty() => digits,
                digits => digits,
            };
            if digits.len() > 8 && has_words || text.is_empty() && !infinite {
                return Err(malformed());
            }
            for (index, chunk) in digits.rchunks(8).enumerate() {
                let bits = hexadecimal(chunk).ok_or_else(malformed)?;
                set.insert_bits(offset + 32 * index, bits)?;
            }
            offset += if has_words { 32 } else { 4 * digits.len() };
        }
        if infinite && offset < I::LIMIT as usize {
            set.insert_range(I::new(offset as u32), I::new(I::LIMIT - 1));
        }
        Ok(set)
    }

    fn insert_bits(&mut self, offset: usize, mut bits: u32) -> Result<(), ParseError> {
        while bits != 0 {
            let start = bits.trailing_zeros();
            let run = (bits >> start).trailing_ones();
            let first = offset + start as usize;
            if first >= I::LIMIT as usize {
                return Err(ParseError::past_limit::<I>(first));
            }
            self.insert_range(I::new(first as u32), I::new(first as u32 + run - 1));
            bits &= u32::MAX.checked_shl(start + run).unwrap_or(0);
        }
        Ok(())
    }

    /// The set as a mask.
    pub fn to_mask(&self, style: MaskStyle) -> String {
        let count = self.last().map_or(1, |last| last.get() as usize / 32 + 1);
        let words = (0..count).rev().map(|index| {
            let bits = (self.word(index / 2) >> (32 * (index % 2))) as u32;
            match style {
                MaskStyle::Taskset if index + 1 == count => format!("{bits:#x}"),
                MaskStyle::Taskset | MaskStyle::Kernel => format!("{bits:08x}"),
                MaskStyle::Hwloc if bits != 0 => format!("{bits:#010x}"),
                MaskStyle::Hwloc if index == 0 => "0x0".to_owned(),
                MaskStyle::Hwloc => String::new(),
            }
        });
        let separator = if style == MaskStyle::Taskset { "" } else { "," };
        words.collect::<Vec<_>>().join(separator)
    }
}

fn hexadecimal(digits: &[u8]) -> Option<u32> {
    digits.iter().try_fold(0, |bits, &digit| {
        Some(bits << 4 | char::from(digit).to_digit(16)?)
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{CpuId, CpuSet, NodeSet};

    const STYLES: [MaskStyle; 3] = [MaskStyle::Kernel, MaskStyle::Taskset, MaskStyle::Hwloc];

    #[test]
    fn each_style_prints_as_its_tool_does() {
        let masks = |list: &str| STYLES.map(|style| list.parse::<CpuSet>().unwrap().to_mask(style));
        assert_eq!(
            masks("0,64"),
            [
                "00000001,00000000,00000001",
                "0x10000000000000001",
                "0x00000001,,0x00000001"
            ]
        );
        assert_eq!(
            masks("32"),
            ["00000001,00000000", "0x100000000", "0x00000001,0x0"]
        );
        assert_eq!(masks(""), ["00000000", "0x0", "0x0"]);
    }

    #[test]
    fn short_and_infinite_masks_parse() {
        let list = |mask| NodeSet::from_mask(mask).unwrap().to_string();
        assert_eq!(list("3,0000000F\n"), "0-3,32-33");
        assert_eq!(list("0xf...f"), "0-1023");
        assert_eq!(list("0xf...f,,0x00000001"), "0,64-1023");
        assert_eq!(list("0xf...f00000001"), "0,32-1023");
    }

    #[test]
    fn malformed_masks_are_refused() {
        for bad in [
            "",
            "0x",
            "0xg",
            "1,100000000",
            "é",
            &format!("1{}", ",".repeat(32)),
        ] {
            assert!(NodeSet::from_mask(bad).is_err(), "{bad}");
        }
    }

    proptest! {
        #[test]
        fn a_printed_mask_parses_back(ids in proptest::collection::vec(0..200u32, 0..150)) {
            let set: CpuSet = ids.into_iter().map(CpuId).collect();
            for style in STYLES {
                prop_assert_eq!(CpuSet::from_mask(&set.to_mask(style)), Ok(set.clone()));
            }
        }
    }
}
