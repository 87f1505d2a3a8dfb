//! What job, plan and ledger files have in common.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Why a job, plan or ledger file cannot be read. The message gives the line.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FileError {
    /// The text is not the JSON that was expected.
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    /// The text is not the TOML that was expected.
    #[error(transparent)]
    Toml(#[from] toml::de::Error),
}

/// The `version` key of a stored file. Reading a newer one fails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "u32", try_from = "u32")]
pub(crate) struct Version;

const CURRENT: u32 = 1;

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
    Ok(serde_json::from_str(text.trim_start_matches('\u{feff}'))?)
}

/// For `skip_serializing_if`: a stored file holds only what was asked for.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
