//! Helpers for values that have one text form, in flags and in files alike.

use std::fmt::Display;

use pinfold_topo_model::ParseError;

/// Normalizes a keyword for matching: `First_Touch` becomes `first-touch`.
pub(crate) fn keyword(text: &str) -> String {
    text.trim().to_ascii_lowercase().replace('_', "-")
}

/// The one of `choices` that prints as the keyword `text`. The error lists the choices.
pub(crate) fn one_of<T: Copy + Display>(text: &str, choices: &[T]) -> Result<T, ParseError> {
    let mut names = Vec::from_iter(choices.iter().map(|choice| keyword(&choice.to_string())));
    let word = keyword(text);
    match names.iter().position(|name| *name == word) {
        Some(index) => Ok(choices[index]),
        None => {
            let last = names.pop().unwrap_or_default();
            Err(ParseError::new(
                text,
                &format!("{} or {last}", names.join(", ")),
            ))
        }
    }
}

/// Stores each type as its `Display` text and reads it through `FromStr`.
macro_rules! stored_as_text {
    ($($name:ty),*) => {$(
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                $crate::job::text::deserialize(deserializer)
            }
        }
    )*};
}
pub(crate) use stored_as_text;

/// Parses a string, or a number that was typed without quotes.
pub(crate) fn deserialize<'de, T, D>(deserializer: D) -> Result<T, D::Error>
where
    T: std::str::FromStr<Err: Display>,
    D: serde::Deserializer<'de>,
{
    #[derive(serde::Deserialize)]
    #[serde(untagged, expecting = "expected a string")]
    enum Written {
        Text(String),
        Number(u64),
    }

    let written = match deserializer.is_human_readable() {
        true => serde::Deserialize::deserialize(deserializer)?,
        false => Written::Text(serde::Deserialize::deserialize(deserializer)?),
    };
    match written {
        Written::Text(text) => text.parse(),
        Written::Number(number) => number.to_string().parse(),
    }
    .map_err(serde::de::Error::custom)
}
