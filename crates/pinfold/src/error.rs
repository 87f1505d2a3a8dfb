//! The error of `run` and `pin`, which plan, admit and place in one call.

use std::io;

use pinfold_backend::BackendError;
use pinfold_placement::{JobError, JobKey, Refusal};
use pinfold_topo_model::ErrorKind;

use crate::ledger_file::LedgerFileError;
use crate::pin::PinError;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a job could not be [run](crate::run) or [pinned](crate::pin).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The job is invalid.
    #[error(transparent)]
    Job(#[from] JobError),
    /// The job does not fit the machine.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The ledger has no room, or cannot be used.
    #[error(transparent)]
    Ledger(#[from] LedgerFileError),
    /// The kernel refused a placement, or a program cannot be run.
    #[error(transparent)]
    Backend(#[from] BackendError),
    /// The banks or replicas that the tasks share cannot be made.
    #[cfg(feature = "pool")]
    #[error(transparent)]
    Pool(#[from] pinfold_arena::PoolError),
    /// The processes or threads to pin are not there, or do not match the job.
    #[error(transparent)]
    Pin(#[from] PinError),
    /// The job has this limit, which only a cgroup enforces, and has no cgroup.
    #[error("{0} needs a cgroup to enforce it")]
    Unconfined(JobKey),
    /// The task belongs to another plan.
    #[error("the job has no task {0}")]
    NoSuchTask(u32),
    /// The command is empty.
    #[error("the command names no program")]
    NoProgram,
    /// A pipe or a thread cannot be made, or the working directory is gone.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    /// What the caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Refused(error) => error.kind(),
            Self::Ledger(error) => error.kind(),
            Self::Backend(error) => error.kind(),
            #[cfg(feature = "pool")]
            Self::Pool(error) => error.kind(),
            Self::Pin(error) => error.kind(),
            Self::Io(error) => error.kind().into(),
            Self::Job(_) | Self::Unconfined(_) | Self::NoSuchTask(_) | Self::NoProgram => {
                ErrorKind::InvalidInput
            }
        }
    }
}
