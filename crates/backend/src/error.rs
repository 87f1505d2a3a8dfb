//! Why a transaction failed.

use pinfold_topo_model::{ErrorKind, NodeId};

use crate::cgroup::CgroupError;
use crate::kernel::OsError;
use crate::{Part, Pid, Shortfall};

/// Why a backend did not do what was asked. Unless it says otherwise, nothing has changed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BackendError {
    /// A part of a placement could not be had. With best effort it would have been dropped.
    #[error("cannot set the {part}: {shortfall}")]
    NotGranted {
        /// The part.
        part: Part,
        /// Why not.
        shortfall: Box<Shortfall>,
    },
    /// One of several processes could not be placed.
    #[error("process {process}: {cause}")]
    InProcess {
        /// The process.
        process: Pid,
        /// Why not.
        cause: Box<BackendError>,
    },
    /// A process's pages may not be moved at all.
    #[error("cannot move the pages: {0}")]
    Immovable(OsError),
    /// The request has no CPU, or no node.
    #[error("cannot set the {0} to an empty set")]
    Empty(Part),
    /// The node to bind to does not exist.
    #[error("the machine has no node {0}")]
    NoSuchNode(NodeId),
    /// The node to bind to has no CPU that the process started with.
    #[error("node {0} has no CPU in the affinity that this process started with")]
    NodeOutOfReach(NodeId),
    /// The cgroup hierarchy refused.
    #[error(transparent)]
    Cgroup(Box<CgroupError>),
    /// The backend that the environment names cannot be had.
    #[error("{variable}: {problem}")]
    Environment {
        /// The variable at fault.
        variable: &'static str,
        /// What is wrong with it.
        problem: String,
    },
    /// The machine could not be read.
    #[error("cannot read the machine: {0}")]
    Discovery(String),
    /// A call failed. [`Call::Exec`](crate::kernel::Call::Exec) means that a program cannot be run.
    #[error(transparent)]
    Os(#[from] OsError),
    /// A transaction failed, and so did undoing it: part of it is still in force.
    #[error("{cause}; undoing it failed too: {undo}")]
    NotUndone {
        /// Why it failed.
        cause: Box<BackendError>,
        /// The first failure while undoing it.
        undo: OsError,
    },
}

impl BackendError {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::NotGranted { shortfall, .. } => shortfall.kind(),
            Self::Cgroup(error) => error.kind(),
            Self::InProcess { cause, .. } => cause.kind(),
            Self::Os(error) | Self::Immovable(error) => error.kind(),
            Self::Empty(_) | Self::Environment { .. } => ErrorKind::InvalidInput,
            Self::NoSuchNode(_) => ErrorKind::NotFound,
            Self::NodeOutOfReach(_) => ErrorKind::DoesNotFit,
            Self::Discovery(_) | Self::NotUndone { .. } => ErrorKind::System,
        }
    }
}

impl From<CgroupError> for BackendError {
    fn from(error: CgroupError) -> Self {
        Self::Cgroup(Box::new(error))
    }
}
