//! The values of job flags that need more than their type's own parser.

use std::fmt::Display;
use std::str::FromStr;

use pinfold::{CpuSet, Location};

/// `KEY=VALUE`.
#[derive(Clone)]
pub(super) struct Pair<K, V>(pub(super) K, pub(super) V);

impl<K: FromStr<Err: Display>, V: FromStr<Err: Display>> FromStr for Pair<K, V> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, value) = text.split_once('=').ok_or("it needs an equals sign")?;
        let key = key.trim().parse().map_err(|error| format!("{error}"))?;
        let value = value.trim().parse().map_err(|error| format!("{error}"))?;
        Ok(Self(key, value))
    }
}

/// A set for each task, with slashes between them.
#[derive(Clone)]
pub(super) struct PerTask<T>(pub(super) Vec<T>);

impl<T: FromStr<Err: Display> + Display> FromStr for PerTask<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let pieces = Vec::from_iter(text.split('/'));
        // A cpulist can have a slash too: `0-15:2/4` is the first 2 of every 4. A set prints its
        // strides as plain lists, so a slash that it still prints was read as part of a name.
        let has_stride = |both: &String| {
            both.parse::<T>()
                .is_ok_and(|set| !set.to_string().contains('/'))
        };
        let mut joined = pieces.windows(2).map(|pair| pair.join("/"));
        if let Some(both) = joined.find(has_stride) {
            let stride = both.split_whitespace().find(|word| word.contains('/'));
            return Err(format!(
                "{} could be one set or two; list the numbers of one set, or repeat the flag for \
                 two",
                stride.unwrap_or(&both)
            ));
        }
        let parse = |piece: &&str| piece.parse().map_err(|error| format!("{error}"));
        pieces.iter().map(parse).collect::<Result<_, _>>().map(Self)
    }
}

/// The value of `--cpus` or `--cores`. Other tools take a cpulist there, so a list gets advice.
#[derive(Clone)]
pub(super) struct CpuCount(pub(super) u32);

impl FromStr for CpuCount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let advice = || {
            let set = text.parse::<Location>().ok().map(|_| text.trim())?;
            let quote = if set.contains([' ', '~']) { "'" } else { "" };
            Some(format!(
                "this flag takes a count per task; to choose the CPUs, use \
                 --within {quote}{set}{quote}"
            ))
        };
        count(text, advice).map(Self)
    }
}

/// The value of `--gpus`. Docker takes a list or `all` there, so those get advice.
#[derive(Clone)]
pub(super) struct GpuCount(pub(super) u32);

impl FromStr for GpuCount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let advice = || {
            let advice = match text.trim().trim_start_matches("device=") {
                "all" => "--gpus 1 without -n starts a task on every GPU".to_owned(),
                list => format!(
                    "to choose the GPUs, set CUDA_VISIBLE_DEVICES={} (HIP_VISIBLE_DEVICES for \
                     AMD's, ZE_AFFINITY_MASK for Intel's)",
                    visible_devices(list)?
                ),
            };
            Some(format!("this flag takes a count per task; {advice}"))
        };
        count(text, advice).map(Self)
    }
}

/// Parses a number. For other text, the error is `advice` if that has any.
fn count(text: &str, advice: impl Fn() -> Option<String>) -> Result<u32, String> {
    let is_number = text.trim().bytes().all(|byte| byte.is_ascii_digit());
    text.parse().map_err(|error| {
        let advice = (!is_number).then(advice).flatten();
        advice.unwrap_or_else(|| format!("{error}"))
    })
}

/// `list` as a GPU runtime reads it: UUIDs, or indexes without ranges.
fn visible_devices(list: &str) -> Option<String> {
    if list.starts_with("GPU-") || list.starts_with("MIG-") {
        return Some(list.to_owned());
    }
    let indexes = list.parse::<CpuSet>().ok().filter(|set| set.len() <= 64)?;
    Some(Vec::from_iter(indexes.iter().map(|index| index.to_string())).join(","))
}
