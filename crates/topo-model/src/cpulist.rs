//! The kernel's list format, such as `0-3,8`: how sets are printed, parsed and stored.

use std::fmt;
use std::str::FromStr;

use crate::{Id, IdSet, ParseError};

/// Takes the kernel's strides (`0-15:2/4`) and taskset's (`0-15:4`) too.
impl<I: Id> FromStr for IdSet<I> {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let mut set = Self::new();
        let mut steps = 0;
        for entry in text
            .split(',')
            .map(str::trim)
            .filter(|entry| !entry.is_empty())
        {
            let (range, stride) = entry.split_once(':').unzip();
            let range = range.unwrap_or(entry);
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last) = (parse_id::<I>(first, entry)?, parse_id::<I>(last, entry)?);
            if first > last {
                return Err(ParseError::with_message(format!(
                    "the range {first}-{last} runs backwards"
                )));
            }
            let Some(stride) = stride else {
                set.insert_range(first, last);
                continue;
            };
            let (used, group) = parse_stride(stride).ok_or_else(|| {
                ParseError::with_message(format!(
                    "{entry:?} has no valid stride: 0-15:2/4 takes 2 of every 4, and 0-15:4 every 4th"
                ))
            })?;
            steps += (last.get() - first.get()) / group + 1;
            if steps > I::LIMIT {
                return Err(ParseError::with_message(format!(
                    "the list's strides are past the limit of {} steps",
                    I::LIMIT
                )));
            }
            for start in (first.get()..=last.get()).step_by(group as usize) {
                let end = start.saturating_add(used - 1).min(last.get());
                set.insert_range(I::new(start), I::new(end));
            }
        }
        Ok(set)
    }
}

/// Parses the kernel's `2/8` (the first 2 ids of every 8), or taskset's `8`, which means `1/8`.
fn parse_stride(stride: &str) -> Option<(u32, u32)> {
    let (used, group) = stride.split_once('/').unwrap_or(("1", stride));
    let (used, group) = (used.trim().parse().ok()?, group.trim().parse().ok()?);
    (1..=group).contains(&used).then_some((used, group))
}

fn parse_id<I: Id>(digits: &str, entry: &str) -> Result<I, ParseError> {
    let digits = digits.trim();
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(ParseError::new(entry, "a number or a range such as 0-3"));
    }
    match digits.parse() {
        Ok(number) if number < I::LIMIT => Ok(I::new(number)),
        _ => Err(ParseError::past_limit::<I>(digits)),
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

crate::wire::serde_as_text!(IdSet<I: Id>);

#[cfg(test)]
mod tests {
    use crate::{CpuSet, NodeSet};

    #[test]
    fn typed_lists_are_normalised() {
        let set: CpuSet = " 8, 0 - 2,3,\r\n".parse().unwrap();
        assert_eq!(set.to_string(), "0-3,8");
    }

    #[test]
    fn strides_take_the_start_of_each_group() {
        let list = |text: &str| text.parse::<CpuSet>().map(|set| set.to_string());
        assert_eq!(list("0-1023:2/256").unwrap(), "0-1,256-257,512-513,768-769");
        assert_eq!(list("1-9:3/4,20").unwrap(), "1-3,5-7,9,20");
        assert_eq!(list("0-10:4").unwrap(), "0,4,8");
        for bad in ["0-7:0", "0-7:3/2", "0-7:1/0", "0-7:"] {
            assert!(list(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn errors_name_their_cause() {
        let error = |text: &str| text.parse::<CpuSet>().unwrap_err().to_string();
        assert_eq!(error("3-1"), "the range 3-1 runs backwards");
        assert_eq!(
            error("0,1 2"),
            r#""1 2" is not a number or a range such as 0-3"#
        );
        assert_eq!(
            error("0-4000000000"),
            "CPU 4000000000 is past the limit: ids must be below 65536"
        );
        assert_eq!(
            error(&"0-65535:2,".repeat(3)),
            "the list's strides are past the limit of 65536 steps"
        );
        assert!("1024".parse::<NodeSet>().is_err());
    }
}
