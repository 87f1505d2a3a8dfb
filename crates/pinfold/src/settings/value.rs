//! How the value of a setting is parsed, printed and described.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// Parses text. The flag says that the text comes from a file.
type Parse<T> = Box<dyn Fn(&str, bool) -> Result<T, String>>;

/// The values that one setting takes.
pub(super) struct Values<T> {
    pub(super) description: String,
    pub(super) parse: Parse<T>,
    print: fn(T) -> String,
}

impl<T> Values<T> {
    /// The text of a `T` or of an `Option<T>`.
    pub(super) fn print(&self, value: impl Into<Option<T>>) -> Option<String> {
        value.into().map(self.print)
    }
}

pub(super) trait Value: FromStr<Err: Display> + Display + 'static {
    /// Any text that parses.
    fn any(description: &str) -> Values<Self> {
        Values {
            description: description.to_owned(),
            parse: Box::new(|text, _| text.trim().parse().map_err(|error| format!("{error}"))),
            print: |value| value.to_string(),
        }
    }

    /// Any text that parses. An error suggests the nearest of `words`.
    fn one_of(words: Vec<&'static str>) -> Values<Self> {
        let mut values = Self::any(&words.join(", "));
        values.parse = Box::new(move |text, _| {
            let suggest = |error| format!("{error}; the nearest is {}", nearest(text, &words));
            text.trim().parse().map_err(suggest)
        });
        values
    }

    fn between(least: Self, most: Self) -> Values<Self>
    where
        Self: Ord,
    {
        let mut values = Self::any(&format!("{least} to {most}"));
        values.parse = Box::new(move |text, _| match text.trim().parse() {
            Ok(value) if least <= value && value <= most => Ok(value),
            _ => Err(format!("{text:?} is not from {least} to {most}")),
        });
        values
    }
}

impl<T: FromStr<Err: Display> + Display + 'static> Value for T {}

pub(super) fn path() -> Values<PathBuf> {
    let parse = |text: &str, in_file: bool| {
        if text.contains(char::REPLACEMENT_CHARACTER) {
            Err(format!("{text:?} is not UTF-8"))
        } else if in_file && Path::new(text).is_relative() {
            // A relative `ledger`, for one, would give each working directory its own ledger.
            Err("the path must start with /".to_owned())
        } else {
            Ok(text.into())
        }
    };
    Values {
        description: "a path".to_owned(),
        parse: Box::new(parse),
        print: |path| path.display().to_string(),
    }
}

pub(super) fn nearest<'a>(text: &str, words: &[&'a str]) -> &'a str {
    let text = text.trim().to_lowercase();
    let likeness = |word: &str| strsim::jaro_winkler(&text, word);
    let best = words
        .iter()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    best.copied().unwrap_or_default()
}
