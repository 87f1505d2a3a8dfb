//! Why a transaction failed.

mod cgroup;

use pinfold_topo_model::{ErrorKind, NodeId};

use crate::kernel::OsError;
use crate::{Part, Pid, Shortfall};

pub use cgroup::CgroupError;

pub(crate) type Result<T> = std::result::Result<T, BackendError>;

/// Why a backend did not do what was asked. Nothing has changed, unless the variant says otherwise.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BackendError {
    /// The kernel did not grant a part of a placement. With best effort the part would have been
    /// dropped.
    #[error("cannot set the {part}: {shortfall}")]
    NotGranted {
        /// The part.
        part: Part,
        /// The reason.
        shortfall: Box<Shortfall>,
    },
    /// One of several processes could not be placed.
    #[error("process {process}: {cause}")]
    InProcess {
        /// The process.
        process: Pid,
        /// The reason.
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
    /// An operation on the cgroup hierarchy failed.
    #[error(transparent)]
    Cgroup(Box<CgroupError>),
    /// The backend that the environment names cannot be made.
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
