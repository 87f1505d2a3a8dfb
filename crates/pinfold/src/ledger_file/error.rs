//! The errors of a ledger file.

use std::io;
use std::path::{Path, PathBuf};

use pinfold_backend::{BackendError, Pid};
use pinfold_placement::{LedgerError, Refusal};
use pinfold_topo_model::ErrorKind;

use super::Entry;

/// Why a call on a [`LedgerFile`](super::LedgerFile) failed. The ledger is unchanged.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LedgerFileError {
    /// The job would not fit even alone, or its name is taken or unknown.
    #[error(transparent)]
    Ledger(#[from] LedgerError),
    /// The job would fit if the other jobs had ended.
    #[error("{refusal}{}", lines(holders))]
    NoRoom {
        /// What it needs, and what is free.
        refusal: Refusal,
        /// The jobs in its way.
        holders: Vec<Entry>,
    },
    /// The job was started inside a shared job, and needs resources that the shared job keeps. It
    /// would wait for ever.
    #[error(
        "{refusal}{}\nit is started inside that job, so waiting would not help",
        lines(outers)
    )]
    KeptByOuter {
        /// What it needs, and what the outer jobs leave.
        refusal: Refusal,
        /// The shared jobs that it is started in.
        outers: Vec<Entry>,
    },
    /// Other jobs have waited longer.
    #[error("{jobs} ahead in the queue")]
    Queued {
        /// How many.
        jobs: usize,
    },
    /// The request's [`Cancel`](super::Cancel) ended the wait, and the job has left the queue.
    #[error("the job gave up waiting")]
    Cancelled,
    /// The process that was to hold the grant does not exist.
    #[error("there is no process {0}")]
    NoSuchProcess(Pid),
    /// The file given to [`LedgerFile::at`](super::LedgerFile::at) is not a valid ledger.
    #[error("the ledger {} is damaged ({problem}); remove it once its jobs have ended", path.display())]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// A newer release wrote the file.
    #[error("the ledger {} has format version {version}, which is newer than this release of pinfold", path.display())]
    Newer {
        /// The file.
        path: PathBuf,
        /// Its format version.
        version: u64,
    },
    /// The file holds the jobs of another machine.
    #[error("the ledger {} holds jobs of the host {host:?}; each host needs its own, on a local file system", path.display())]
    OtherHost {
        /// The file.
        path: PathBuf,
        /// That machine's name.
        host: String,
    },
    /// The job belongs to another user, and the caller is not root.
    #[error("the job {name:?} is of user {user}, and only that user or root can release it")]
    NotYours {
        /// Its name.
        name: String,
        /// The id of its user.
        user: u32,
    },
    /// Several other users have a job of the name.
    #[error("the users {users:?} each have a job named {name:?}; say whose to release")]
    Ambiguous {
        /// The name.
        name: String,
        /// Their ids.
        users: Vec<u32>,
    },
    /// The name is too long for an entry.
    #[error("the job's name is past the limit of 255 bytes")]
    LongName,
    /// Other processes kept changing the ledger.
    #[error("the ledger is too busy; try again")]
    Contended,
    /// A waiting job could not read the machine again.
    #[error(transparent)]
    Machine(#[from] BackendError),
    /// A file cannot be read or written.
    #[error("cannot use the ledger at {}", path.display())]
    Io {
        /// The file or directory.
        path: PathBuf,
        /// Why not.
        source: io::Error,
    },
}

fn lines(jobs: &[Entry]) -> String {
    jobs.iter().map(|job| format!("\n  {job}")).collect()
}

impl LedgerFileError {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Ledger(error) => error.kind(),
            Self::Machine(error) => error.kind(),
            Self::Io { source, .. } => source.kind().into(),
            Self::NoRoom { .. } | Self::Queued { .. } | Self::Contended => ErrorKind::InUse,
            Self::KeptByOuter { .. } => ErrorKind::DoesNotFit,
            Self::Cancelled => ErrorKind::TimedOut,
            Self::NoSuchProcess(_) => ErrorKind::NotFound,
            Self::Damaged { .. }
            | Self::OtherHost { .. }
            | Self::Ambiguous { .. }
            | Self::LongName => ErrorKind::InvalidInput,
            Self::Newer { .. } => ErrorKind::Unsupported,
            Self::NotYours { .. } => ErrorKind::PermissionDenied,
        }
    }

    /// Whether the ledger cannot be used at all, whatever the job.
    pub fn is_ledger_unusable(&self) -> bool {
        matches!(
            self,
            Self::Io { .. }
                | Self::Damaged { .. }
                | Self::Newer { .. }
                | Self::OtherHost { .. }
                | Self::Contended
        )
    }

    pub(super) fn io(path: &Path, source: io::Error) -> Self {
        Self::Io {
            path: path.to_owned(),
            source,
        }
    }
}
