//! How the values of settings are read, shown and bounded.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use pinfold_placement::{Binding, ByteSize, MemoryRequest};
use pinfold_topo_model::Location;

pub use crate::backend::BackendChoice;
use crate::words::words;

/// How much the command says on standard error, besides errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verbosity {
    /// Only what a job asked for and does not get.
    Quiet,
    /// Also what it waits for, and what may slow it down.
    Normal,
    /// Also where each task is placed.
    Verbose,
}

words!(Verbosity: Quiet = "quiet", Normal = "normal", Verbose = "verbose");

pub(super) trait Value: Sized {
    fn read(text: &str) -> Result<Self, String>;
    /// `None` for a setting that is not set.
    fn show(&self) -> Option<String>;
}

macro_rules! as_text {
    ($($type:ty),*) => {$(
        impl Value for $type {
            fn read(text: &str) -> Result<Self, String> {
                text.trim().parse().map_err(|error| format!("{error}"))
            }

            fn show(&self) -> Option<String> {
                Some(self.to_string())
            }
        }
    )*};
}

as_text!(
    String,
    u32,
    ByteSize,
    Location,
    Binding,
    MemoryRequest,
    BackendChoice,
    Verbosity
);

impl Value for PathBuf {
    fn read(text: &str) -> Result<Self, String> {
        if text.contains(char::REPLACEMENT_CHARACTER) {
            return Err(format!("{text:?} is not UTF-8"));
        }
        Ok(text.into())
    }

    fn show(&self) -> Option<String> {
        Some(self.display().to_string())
    }
}

/// Empty text takes back what an earlier layer has set.
impl<T: Value> Value for Option<T> {
    fn read(text: &str) -> Result<Self, String> {
        (!text.trim().is_empty()).then(|| T::read(text)).transpose()
    }

    fn show(&self) -> Option<String> {
        self.as_ref()?.show()
    }
}

/// The values of a type that a setting takes.
pub(super) trait Valid<T: Value> {
    fn describe(&self) -> String;

    fn read(&self, text: &str) -> Result<T, String> {
        T::read(text)
    }
}

/// Whatever parses, in words.
impl<T: Value> Valid<T> for &str {
    fn describe(&self) -> String {
        (*self).to_owned()
    }
}

/// Whatever parses, of which these are the usual spellings.
impl<T: Value, const N: usize> Valid<T> for [&str; N] {
    fn describe(&self) -> String {
        self.join(", ")
    }

    fn read(&self, text: &str) -> Result<T, String> {
        T::read(text)
            .map_err(|problem| format!("{problem}; the nearest is {}", nearest(text, self)))
    }
}

impl<T: Value + Ord + Display> Valid<T> for RangeInclusive<T> {
    fn describe(&self) -> String {
        format!("{} to {}", self.start(), self.end())
    }

    fn read(&self, text: &str) -> Result<T, String> {
        let value = T::read(text).ok().filter(|value| self.contains(value));
        value.ok_or_else(|| format!("{text:?} is not from {}", self.describe()))
    }
}

pub(super) fn nearest<'a>(text: &str, words: &[&'a str]) -> &'a str {
    let text = text.trim().to_lowercase();
    let likeness = |word: &&str| strsim::jaro_winkler(&text, word);
    words
        .iter()
        .copied()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
        .unwrap_or_default()
}
