//! Enums that users write as words.

/// Reads and prints each value as its first word.
macro_rules! words {
    ($type:ty: $($value:ident = $word:literal $(| $also:literal)*),*) => {
        impl std::str::FromStr for $type {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                match text.trim().to_ascii_lowercase().as_str() {
                    $($word $(| $also)* => Ok(Self::$value),)*
                    _ => Err(format!("{text:?} is none of {}", [$($word $(, $also)*),*].join(", "))),
                }
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self { $(Self::$value => $word,)* })
            }
        }
    };
}

pub(crate) use words;
