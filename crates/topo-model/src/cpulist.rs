//! The kernel's list format, such as `0-3,8`: how sets are printed, parsed and stored.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Id, IdSet};

/// Why text is not a set.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ParseSetError {
    /// An entry is neither a number nor a range.
    #[error("{entry:?} is not a number or a range such as 0-3")]
    Malformed {
        /// The text between two commas.
        entry: String,
    },
    /// A range ends before it starts.
    #[error("the range {first}-{last} runs backwards")]
    Backwards {
        /// Its start.
        first: u32,
        /// Its end.
        last: u32,
    },
    /// An id is at or above [`Id::LIMIT`].
    #[error("{noun} {number} is past the limit: ids must be below {limit}")]
    TooLarge {
        /// What the id names.
        noun: &'static str,
        /// The id as it was written.
        number: String,
        /// The limit.
        limit: u32,
    },
}

impl<I: Id> FromStr for IdSet<I> {
    type Err = ParseSetError;

    fn from_str(text: &str) -> Result<Self, ParseSetError> {
        let mut set = Self::new();
        for entry in text
            .split(',')
            .map(str::trim)
            .filter(|entry| !entry.is_empty())
        {
            let (first, last) = entry.split_once('-').unwrap_or((entry, entry));
            let (first, last) = (parse_id::<I>(first, entry)?, parse_id::<I>(last, entry)?);
            if first > last {
                return Err(ParseSetError::Backwards {
                    first: first.get(),
                    last: last.get(),
                });
            }
            set.insert_range(first, last);
        }
        Ok(set)
    }
}

fn parse_id<I: Id>(digits: &str, entry: &str) -> Result<I, ParseSetError> {
    let digits = digits.trim();
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(ParseSetError::Malformed {
            entry: entry.to_owned(),
        });
    }
    match digits.parse() {
        Ok(number) if number < I::LIMIT => Ok(I::new(number)),
        _ => Err(ParseSetError::TooLarge {
            noun: I::NOUN,
            number: digits.to_owned(),
            limit: I::LIMIT,
        }),
    }
}

impl<I: Id> fmt::Display for IdSet<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut ids = self.iter().map(I::get).peekable();
        let mut separator = "";
        while let Some(first) = ids.next() {
            let mut last = first;
            while let Some(next) = ids.next_if(|&next| next - 1 == last) {
                last = next;
            }
            write!(f, "{separator}{first}")?;
            if last > first {
                write!(f, "-{last}")?;
            }
            separator = ",";
        }
        Ok(())
    }
}

impl<I: Id> fmt::Debug for IdSet<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{self}}}")
    }
}

impl<I: Id> Serialize for IdSet<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de, I: Id> Deserialize<'de> for IdSet<I> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Cow::<str>::deserialize(deserializer)?
            .parse()
            .map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use crate::{CpuSet, NodeSet};

    #[test]
    fn typed_lists_are_normalised() {
        let set: CpuSet = " 8, 0 - 2,3,\r\n".parse().unwrap();
        assert_eq!(set.to_string(), "0-3,8");
    }

    #[test]
    fn faults_are_named() {
        let fault = |text: &str| text.parse::<CpuSet>().unwrap_err().to_string();
        assert_eq!(fault("3-1"), "the range 3-1 runs backwards");
        assert_eq!(
            fault("0,1 2"),
            r#""1 2" is not a number or a range such as 0-3"#
        );
        assert_eq!(
            fault("0-4000000000"),
            "CPU 4000000000 is past the limit: ids must be below 65536"
        );
        assert!("1024".parse::<NodeSet>().is_err());
    }
}
