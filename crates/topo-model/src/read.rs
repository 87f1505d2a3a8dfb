//! What the readers of machine descriptions have in common.

use std::fmt::Display;
use std::str::FromStr;

use crate::{ErrorKind, Topology, TopologyError, limits, synthetic};

/// Why a description of a machine could not be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ReadError {
    /// Part of it is truncated or unreadable, or contradicts the rest.
    #[error("{place}: {reason}")]
    Invalid {
        /// A line, a key, a word or a file.
        place: String,
        /// What is wrong there.
        reason: String,
    },
    /// It is past one of the [`limits`].
    #[error("{place}: past the limit of {limit} {unit}")]
    TooLarge {
        /// A line, a key, a word or a file.
        place: String,
        /// The limit.
        limit: usize,
        /// What the limit counts.
        unit: &'static str,
    },
    /// It is neither hwloc's XML, our JSON nor a synthetic description.
    #[error("this is neither hwloc's XML, pinfold's JSON nor a synthetic description")]
    UnknownFormat,
    /// It was parsed, but [`Topology::new`] refuses it.
    #[error(transparent)]
    Machine(#[from] TopologyError),
}

impl ReadError {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        ErrorKind::InvalidInput
    }

    pub(crate) fn invalid(place: impl Display, reason: impl Display) -> Self {
        Self::Invalid {
            place: place.to_string(),
            reason: reason.to_string(),
        }
    }

    pub(crate) fn too_large(place: impl Display, limit: usize, unit: &'static str) -> Self {
        Self::TooLarge {
            place: place.to_string(),
            limit,
            unit,
        }
    }
}

/// Checks a description's length against the limit, and strips its byte-order mark.
pub(crate) fn content(text: &str) -> Result<&str, ReadError> {
    if text.len() > limits::DESCRIPTION_BYTES {
        return Err(ReadError::too_large(
            "the description",
            limits::DESCRIPTION_BYTES,
            "bytes",
        ));
    }
    Ok(text.trim_start_matches('\u{feff}'))
}

/// Reads hwloc's XML, our JSON or a synthetic description, whichever the text is.
impl FromStr for Topology {
    type Err = ReadError;

    fn from_str(text: &str) -> Result<Self, ReadError> {
        let content = content(text)?;
        let starts_json_or_xml = |line: &str| line.trim_start().starts_with(['<', '{']);
        match content.trim_start().as_bytes().first() {
            #[cfg(feature = "xml")]
            Some(b'<') => Self::from_xml(text),
            #[cfg(not(feature = "xml"))]
            Some(b'<') => Err(ReadError::invalid(
                "line 1",
                "reading XML takes pinfold's feature `xml`",
            )),
            Some(b'{') => Self::from_json(text),
            _ => match content.lines().position(starts_json_or_xml) {
                Some(index) => Err(ReadError::invalid(
                    format!("line {}", index + 1),
                    "JSON or XML starts here, so remove the lines above",
                )),
                None if synthetic::looks_synthetic(content) => Self::from_synthetic(text),
                None => Err(ReadError::UnknownFormat),
            },
        }
    }
}
