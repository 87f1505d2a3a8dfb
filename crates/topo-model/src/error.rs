//! The kinds of all errors, and the error of the small parsers.

use std::{fmt, io};

use crate::Id;
use crate::wire::{Deserialize, Serialize};

/// What a caller can do about an error. Every error of pinfold has a `kind()`.
///
/// Messages change between releases, and the names of kinds do not. A kind that a later release
/// adds is read as [`System`](Self::System).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "&str", from = "String")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request is invalid, or a file or text that it names is. Correct it.
    InvalidInput,
    /// There are too few CPUs or devices, or too little memory. Ask for less, elsewhere or later.
    DoesNotFit,
    /// A job, process, cgroup or file is not there.
    NotFound,
    /// The name is taken.
    AlreadyExists,
    /// Another job or process holds the resource for now.
    InUse,
    /// The caller lacks a permission.
    PermissionDenied,
    /// This kernel, machine or build cannot do it.
    Unsupported,
    /// The kernel granted less than was asked for, or a plan does not match its job.
    NotGranted,
    /// A wait or a search reached its limit.
    TimedOut,
    /// Any other failure of the system.
    System,
}

impl ErrorKind {
    /// Every kind of this release.
    pub const ALL: &[Self] = &[
        Self::InvalidInput,
        Self::DoesNotFit,
        Self::NotFound,
        Self::AlreadyExists,
        Self::InUse,
        Self::PermissionDenied,
        Self::Unsupported,
        Self::NotGranted,
        Self::TimedOut,
        Self::System,
    ];

    /// Its stable name, such as `does_not_fit`.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::InvalidInput => "invalid_input",
            Self::DoesNotFit => "does_not_fit",
            Self::NotFound => "not_found",
            Self::AlreadyExists => "already_exists",
            Self::InUse => "in_use",
            Self::PermissionDenied => "permission_denied",
            Self::Unsupported => "unsupported",
            Self::NotGranted => "not_granted",
            Self::TimedOut => "timed_out",
            Self::System => "system",
        }
    }
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl From<ErrorKind> for &'static str {
    fn from(kind: ErrorKind) -> Self {
        kind.as_str()
    }
}

impl From<String> for ErrorKind {
    fn from(name: String) -> Self {
        let known = Self::ALL.iter().find(|kind| kind.as_str() == name);
        known.copied().unwrap_or(Self::System)
    }
}

impl From<io::ErrorKind> for ErrorKind {
    fn from(kind: io::ErrorKind) -> Self {
        use io::ErrorKind as Io;
        match kind {
            Io::InvalidInput
            | Io::InvalidData
            | Io::InvalidFilename
            | Io::IsADirectory
            | Io::NotADirectory
            | Io::FileTooLarge
            | Io::UnexpectedEof => Self::InvalidInput,
            Io::OutOfMemory => Self::DoesNotFit,
            Io::NotFound => Self::NotFound,
            Io::AlreadyExists => Self::AlreadyExists,
            Io::ResourceBusy | Io::ExecutableFileBusy | Io::AddrInUse => Self::InUse,
            Io::PermissionDenied | Io::ReadOnlyFilesystem => Self::PermissionDenied,
            Io::Unsupported => Self::Unsupported,
            Io::TimedOut => Self::TimedOut,
            _ => Self::System,
        }
    }
}

/// Text that is not the set, level, address, size or keyword that it should be.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct ParseError {
    message: String,
    past_limit: bool,
}

impl ParseError {
    /// Says that `text` is not what was `expected`, such as `a size`.
    pub fn new(text: &str, expected: &str) -> Self {
        Self::with_message(format!("{:?} is not {expected}", text.trim()))
    }

    pub(crate) fn with_message(message: String) -> Self {
        Self {
            message,
            past_limit: false,
        }
    }

    pub(crate) fn past_limit<I: Id>(number: impl fmt::Display) -> Self {
        let (noun, limit) = (I::NOUN, I::LIMIT);
        Self {
            message: format!("{noun} {number} is past the limit: ids must be below {limit}"),
            past_limit: true,
        }
    }

    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        ErrorKind::InvalidInput
    }

    /// Whether the text names an id at or above [`Id::LIMIT`].
    pub fn is_past_limit(&self) -> bool {
        self.past_limit
    }
}
