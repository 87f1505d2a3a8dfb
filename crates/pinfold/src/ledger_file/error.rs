//! Why a ledger file gives no grant.

use std::io;
use std::path::{Path, PathBuf};

use pinfold_backend::Pid;
use pinfold_placement::{LedgerError, Refusal};

use super::Entry;

/// Why a call on a [`LedgerFile`](super::LedgerFile) failed. The file is as it was.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LedgerFileError {
    /// The job would not fit even alone, or its name is taken or unknown.
    #[error(transparent)]
    Ledger(#[from] LedgerError),
    /// The job would fit, were it not for the others.
    #[error("{refusal}{}", holders.iter().map(|holder| format!("\n  {holder}")).collect::<String>())]
    NoRoom {
        /// What it needs, and what is free.
        refusal: Refusal,
        /// The jobs in its way.
        holders: Vec<Entry>,
    },
    /// Other jobs have waited longer.
    #[error("{jobs} ahead in the queue")]
    Queued {
        /// How many.
        jobs: usize,
    },
    /// The process that was to hold the grant is not there.
    #[error("there is no process {0}")]
    NoSuchProcess(Pid),
    /// The file is not a ledger, or contradicts itself.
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
    /// The directory of the private ledger is not the user's alone.
    #[error("{} is not a directory of this user's alone; remove it, or name another ledger", .0.display())]
    NotPrivate(PathBuf),
    /// A file cannot be read, locked or written.
    #[error("cannot use the ledger's {}", path.display())]
    Io {
        /// The file or directory.
        path: PathBuf,
        /// Why not.
        source: io::Error,
    },
}

impl LedgerFileError {
    pub(super) fn io(path: &Path, source: io::Error) -> Self {
        Self::Io {
            path: path.to_owned(),
            source,
        }
    }
}
