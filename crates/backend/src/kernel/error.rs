//! The error of a raw call: the call, its subject and the errno.

use std::fmt;

use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{ErrorKind, ParseError};

/// The result of a raw call.
pub type OsResult<T> = Result<T, OsError>;

/// A call that the kernel refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{call}{}{subject}: {errno}", if subject.is_empty() { "" } else { " " })]
#[non_exhaustive]
pub struct OsError {
    /// The call.
    pub call: Call,
    /// The call's subject: a thread, a path, a policy or a program.
    pub subject: String,
    /// The kernel's answer.
    pub errno: Errno,
}

impl OsError {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        self.errno.kind()
    }

    /// The failure of `call` on `subject`.
    pub fn new(call: Call, subject: impl fmt::Display, errno: Errno) -> Self {
        Self {
            call,
            subject: subject.to_string(),
            errno,
        }
    }
}

pub(super) fn unsupported<T>(call: Call) -> OsResult<T> {
    Err(OsError::new(call, "", Errno::ENOSYS))
}

/// Turns `ESRCH`, the error for a process or a thread that has ended, into `None`.
pub(crate) fn unless_gone<T>(result: OsResult<T>) -> OsResult<Option<T>> {
    match result {
        Err(error) if error.errno == Errno::ESRCH => Ok(None),
        result => result.map(Some),
    }
}

macro_rules! calls {
    ($($variant:ident $name:literal $changes:literal,)*) => {
        /// A kind of raw call, named as on Linux.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        #[non_exhaustive]
        pub enum Call {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl Call {
            /// False for a call that only reads, waits or locks.
            pub fn changes_state(self) -> bool {
                match self { $(Self::$variant => $changes,)* }
            }
        }

        impl fmt::Display for Call {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $name,)* })
            }
        }
    };
}

calls! {
    GetAffinity "sched_getaffinity" false,
    SetAffinity "sched_setaffinity" true,
    GetCpu "getcpu" false,
    GetPolicy "get_mempolicy" false,
    SetPolicy "set_mempolicy" true,
    BindRange "mbind" true,
    Populate "populate" true,
    Locate "move_pages" false,
    MigratePages "migrate_pages" true,
    Fork "fork" true,
    DieWithParent "set_pdeathsig" true,
    Exec "exec" true,
    Wait "wait" false,
    Watch "pidfd_open" false,
    Kill "kill" true,
    Read "read" false,
    Write "write" true,
    List "list" false,
    Mkdir "mkdir" true,
    Chmod "chmod" true,
    Rmdir "rmdir" true,
    Lock "flock" false,
    Delegate "delegate" true,
}

macro_rules! errnos {
    ($($name:ident $meaning:literal,)*) => {
        /// Why a call failed. Errors go by name, because their numbers differ between systems.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(into = "String", try_from = "String")]
        #[non_exhaustive]
        pub enum Errno {
            $(#[doc = $meaning] $name,)*
            /// Any other, by the system's own number.
            Other(i32),
        }

        impl std::error::Error for Errno {}

        /// Its name, such as `EPERM`, or else its number.
        impl From<Errno> for String {
            fn from(errno: Errno) -> Self {
                match errno {
                    $(Errno::$name => stringify!($name).to_owned(),)*
                    Errno::Other(number) => number.to_string(),
                }
            }
        }

        impl TryFrom<String> for Errno {
            type Error = ParseError;

            fn try_from(text: String) -> Result<Self, ParseError> {
                match text.as_str() {
                    $(stringify!($name) => Ok(Self::$name),)*
                    _ => text.parse().map(Self::Other).map_err(|_| ParseError::new(&text, "an errno")),
                }
            }
        }

        impl fmt::Display for Errno {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$name => f.write_str(concat!($meaning, " (", stringify!($name), ")")),)*
                    Self::Other(number) => std::io::Error::from_raw_os_error(*number).fmt(f),
                }
            }
        }
    };
}

errnos! {
    EACCES "permission denied",
    EAGAIN "temporarily unavailable",
    EBUSY "busy",
    EEXIST "already exists",
    EFAULT "bad address",
    EINVAL "invalid argument",
    EIO "input/output error",
    ENODEV "no such device",
    ENOENT "no such file or directory",
    ENOMEM "out of memory",
    ENOSPC "no space left",
    ENOSYS "not supported on this system",
    EOPNOTSUPP "operation not supported",
    EPERM "operation not permitted",
    ERANGE "out of range",
    EROFS "read-only file system",
    ESRCH "no such process",
}

impl Errno {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::EACCES | Self::EPERM | Self::EROFS => ErrorKind::PermissionDenied,
            Self::EBUSY => ErrorKind::InUse,
            Self::EEXIST => ErrorKind::AlreadyExists,
            Self::EINVAL | Self::ERANGE => ErrorKind::InvalidInput,
            Self::ENODEV | Self::ENOENT | Self::ESRCH => ErrorKind::NotFound,
            Self::ENOMEM => ErrorKind::DoesNotFit,
            Self::ENOSYS | Self::EOPNOTSUPP => ErrorKind::Unsupported,
            _ => ErrorKind::System,
        }
    }
}
