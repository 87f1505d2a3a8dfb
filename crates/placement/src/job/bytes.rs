//! Amounts of memory.

use std::fmt;
use std::str::FromStr;

use pinfold_topo_model::ParseError;

use crate::job::text::{keyword, stored_as_text};

/// A number of bytes. Units are binary, as in Slurm and cgroups: `4G`, `4GB`, `4GiB` and `4096M`
/// are the same.
///
/// It prints exactly, in the largest unit that divides it; `{:#}` rounds for people.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ByteSize(pub u64);

const PREFIXES: [char; 5] = ['K', 'M', 'G', 'T', 'P'];

impl ByteSize {
    /// `count` KiB.
    pub const fn kib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 10))
    }

    /// `count` MiB.
    pub const fn mib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 20))
    }

    /// `count` GiB.
    pub const fn gib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 30))
    }
}

/// Each unit's prefix and size, largest first.
fn units() -> impl Iterator<Item = (char, u64)> {
    PREFIXES
        .into_iter()
        .enumerate()
        .rev()
        .map(|(index, prefix)| (prefix, 1024 << (10 * index)))
}

impl FromStr for ByteSize {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let parse = || {
            let word = keyword(text);
            let (number, suffix) =
                word.split_at(word.find(char::is_alphabetic).unwrap_or(word.len()));
            let unit = match suffix {
                "" | "b" => 1,
                _ => units().find_map(|(prefix, unit)| {
                    let rest = suffix.strip_prefix(prefix.to_ascii_lowercase())?;
                    matches!(rest, "" | "i" | "b" | "ib").then_some(unit)
                })?,
            };
            let (whole, fraction) = number.trim().split_once('.').unwrap_or((number.trim(), ""));
            let digits: u64 = format!("{whole}{fraction}").parse().ok()?;
            let scale = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
            (u128::from(digits) * u128::from(unit) / scale)
                .try_into()
                .ok()
        };
        parse()
            .map(Self)
            .ok_or_else(|| ParseError::new(text, "a size such as 512M or 1.5G"))
    }
}

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(bytes) = *self;
        let rounded = f.alternate();
        match units().find(|&(_, unit)| bytes >= unit && (rounded || bytes % unit == 0)) {
            Some((prefix, unit)) if bytes % unit == 0 => write!(f, "{}{prefix}iB", bytes / unit),
            Some((prefix, unit)) => write!(f, "{:.1}{prefix}iB", bytes as f64 / unit as f64),
            None => write!(f, "{bytes}B"),
        }
    }
}

stored_as_text!(ByteSize);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_is_binary() {
        for text in [
            "4G",
            "4g",
            "4GB",
            "4GiB",
            "4Gi",
            "4096M",
            " 4 gib ",
            "4.0G",
            "4294967296",
            "0.00390625T",
        ] {
            assert_eq!(text.parse(), Ok(ByteSize::gib(4)), "{text}");
        }
    }

    #[test]
    fn ambiguous_and_oversized_text_is_refused() {
        for text in [
            "",
            "G",
            "1,5G",
            "-1G",
            "4X",
            "1e3",
            "4GG",
            "99999999P",
            "1.2.3M",
        ] {
            assert!(text.parse::<ByteSize>().is_err(), "{text}");
        }
    }

    #[test]
    fn printing_is_exact_unless_asked_to_round() {
        let size = ByteSize::mib(1536);
        assert_eq!(
            format!("{size} {size:#} {}", ByteSize(1025)),
            "1536MiB 1.5GiB 1025B"
        );
    }
}
