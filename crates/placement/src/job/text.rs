//! Values that are written the same way wherever they are typed.

/// A keyword in the one spelling that parsers match: `First_Touch` is `first-touch`.
pub(crate) fn keyword(text: &str) -> String {
    text.trim().to_ascii_lowercase().replace('_', "-")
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
    T: std::str::FromStr<Err: std::fmt::Display>,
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
