//! Reading stored files: the format version and the errors that jobs, plans and ledgers share.

use pinfold_topo_model::ErrorKind;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
#[cfg(feature = "toml")]
use toml::de::{DeTable, DeValue};

/// Why a job, plan, ledger or trace cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{problem}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct FileError {
    /// The line at fault, from 1, unless the file is wrong as a whole.
    pub line: Option<usize>,
    /// What is wrong.
    pub problem: String,
}

impl FileError {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        ErrorKind::InvalidInput
    }

    fn new(line: Option<usize>, problem: &str) -> Self {
        let plain = || problem.replace("expected u32", "expected a whole number");
        Self {
            line,
            problem: with_nearest_key(problem).unwrap_or_else(plain),
        }
    }
}

/// The text without a byte-order mark. An empty file is an error, since it usually comes from a
/// failed export.
pub(crate) fn content(text: &str) -> Result<&str, FileError> {
    let text = text.trim_start_matches('\u{feff}');
    match text.trim() {
        "" => Err(FileError::new(None, "the file is empty")),
        _ => Ok(text),
    }
}

/// Rewrites serde's message for an unknown key. That lists every known key, which hides the one
/// that was meant.
fn with_nearest_key(message: &str) -> Option<String> {
    let (key, known) = message
        .strip_prefix("unknown field `")?
        .split_once("`, expected ")?;
    let likeness = |known: &str| strsim::jaro_winkler(&key.to_lowercase(), known);
    let nearest = known
        .split('`')
        .skip(1)
        .step_by(2)
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))?;
    Some(match known.matches('`').count() / 2 {
        _ if likeness(nearest) > 0.8 => format!("unknown key {key:?}; the nearest is {nearest:?}"),
        ..=10 => format!("unknown key {key:?}, expected {known}"),
        _ => format!("unknown key {key:?}"),
    })
}

/// The `version` key of a stored file. Reading a newer one fails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "u32", try_from = "u32")]
pub(crate) struct Version;

pub(crate) const CURRENT: u32 = 1;

impl From<Version> for u32 {
    fn from(_: Version) -> Self {
        CURRENT
    }
}

impl TryFrom<u32> for Version {
    type Error = String;

    fn try_from(version: u32) -> Result<Self, String> {
        if version == CURRENT {
            return Ok(Self);
        }
        Err(format!(
            "the file has format version {version}, and this release of pinfold reads version {CURRENT}"
        ))
    }
}

pub(crate) fn from_json<T: DeserializeOwned>(text: &str) -> Result<T, FileError> {
    serde_json::from_str(content(text)?).map_err(|error| {
        let place = format!(" at line {} column {}", error.line(), error.column());
        let line = Some(error.line()).filter(|&line| line > 0);
        let kind = if error.is_data() {
            ""
        } else {
            "not valid JSON: "
        };
        FileError::new(line, format!("{kind}{error}").trim_end_matches(&place))
    })
}

#[cfg(feature = "toml")]
pub(crate) fn from_toml<T: DeserializeOwned>(text: &str) -> Result<T, FileError> {
    let fault = |kind: &str, error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start));
        let line = before.map(|before| before.split('\n').count());
        FileError::new(line, &format!("{kind}{}", error.message()))
    };
    let mut document = DeTable::parse(text).map_err(|error| fault("not valid TOML: ", error))?;
    let values = document.get_mut().iter_mut();
    values.for_each(|(_, value)| quote_masks(value.get_mut()));
    T::deserialize(toml::Deserializer::from(document)).map_err(|error| fault("", error))
}

#[cfg(not(feature = "toml"))]
pub(crate) fn from_toml<T>(_: &str) -> Result<T, FileError> {
    Err(FileError::new(
        None,
        "this is not JSON, and reading TOML takes pinfold's feature `toml`",
    ))
}

/// Turns hexadecimal integers into strings. `within = 0xf` is a mask, and TOML would read it as CPU
/// 15.
#[cfg(feature = "toml")]
fn quote_masks(value: &mut DeValue) {
    match value {
        DeValue::Integer(number) if number.radix() == 16 => {
            *value = DeValue::String(format!("0x{}", number.as_str()).into());
        }
        DeValue::Array(values) => values
            .iter_mut()
            .for_each(|value| quote_masks(value.get_mut())),
        DeValue::Table(table) => table
            .iter_mut()
            .for_each(|(_, value)| quote_masks(value.get_mut())),
        _ => {}
    }
}

/// For `skip_serializing_if`: a stored file holds only what was asked for.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
