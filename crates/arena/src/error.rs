//! Why a pool cannot be made, or cannot serve.

use std::io;

use pinfold_backend::BackendError;
use pinfold_placement::{ByteSize, Refusal};
use pinfold_topo_model::{ErrorKind, NodeId, NodeSet};

/// Why a pool cannot be made, or cannot serve a request.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PoolError {
    /// No arena that may serve the request has a free range that long.
    #[error("the pool has no room for {bytes} bytes")]
    Exhausted {
        /// What was asked for.
        bytes: usize,
    },
    /// A bank has its maximum of buffers, and all are taken.
    #[error("all {buffers} buffers of the bank are taken")]
    BankEmpty {
        /// The maximum.
        buffers: usize,
    },
    /// A number is not the handle of a buffer that is on its way through this bank.
    #[error(
        "the handle opens no buffer of this bank: it has been used, or the task that it was sent to has ended"
    )]
    StaleHandle,
    /// A replica is larger than the arena that was planned for it.
    #[error("the replica needs {needed:#}, and the job's arena on each node has {available:#}")]
    PastArena {
        /// The replica's length.
        needed: ByteSize,
        /// The arena's size.
        available: ByteSize,
    },
    /// The file behind a shared bank or replica cannot be made, opened or locked.
    #[error("cannot set up the memory that the job's tasks share")]
    Shared(#[source] io::Error),
    /// The pool has no arena that lies on just this node.
    #[error("the pool has no arena on node {0} alone")]
    NoArena(NodeId),
    /// A node, or its pool of huge pages, has less than its arenas need.
    #[error("the arenas need {needed:#}{} on node {node}, which has {available:#} to give", in_pages(*page_size))]
    NodeShort {
        /// The node.
        node: NodeId,
        /// What its arenas need.
        needed: ByteSize,
        /// What is free there or held by caches that the kernel can drop, less a margin if the
        /// pool takes every page at once.
        available: ByteSize,
        /// The size of the pages, if they are reserved huge ones.
        page_size: Option<ByteSize>,
    },
    /// The nodes seemed to have the memory, but the kernel did not hand it over.
    #[error("the kernel did not give an arena its {needed:#}{} on node {nodes}: the memory was taken meanwhile, or a cgroup limits it", in_pages(*page_size))]
    PagesRefused {
        /// The arena's nodes.
        nodes: NodeSet,
        /// The arena's size.
        needed: ByteSize,
        /// The size of the pages, if they are reserved huge ones.
        page_size: Option<ByteSize>,
    },
    /// The arenas are more than the caller's cgroup permits.
    #[error("the arenas need {needed:#}, and the cgroup leaves them {available:#}")]
    PastLimit {
        /// What the arenas need.
        needed: ByteSize,
        /// The limit or, for a pool that takes every page at once, what is left of it.
        available: ByteSize,
    },
    /// The system has no address space for the arenas or for their metadata.
    #[error("cannot map {bytes:#}")]
    Map {
        /// What was asked for.
        bytes: ByteSize,
        /// The system's answer.
        source: io::Error,
    },
    /// A layout, an alignment, a bank's counts or another argument makes no sense.
    #[error("{0}")]
    Invalid(&'static str),
    /// The budget cannot be laid out on this machine.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The machine cannot be read, or the kernel will not bind the arenas.
    #[error(transparent)]
    Backend(#[from] BackendError),
}

impl PoolError {
    pub(crate) fn unmappable(bytes: u64) -> impl Fn(io::Error) -> Self + Copy {
        move |source| Self::Map {
            bytes: ByteSize(bytes),
            source,
        }
    }

    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Refused(refusal) => refusal.kind(),
            Self::Backend(error) => error.kind(),
            Self::Map { source, .. } | Self::Shared(source) => source.kind().into(),
            Self::Exhausted { .. }
            | Self::NodeShort { .. }
            | Self::PastLimit { .. }
            | Self::PastArena { .. } => ErrorKind::DoesNotFit,
            Self::BankEmpty { .. } => ErrorKind::InUse,
            Self::NoArena(_) | Self::StaleHandle => ErrorKind::NotFound,
            Self::PagesRefused { .. } => ErrorKind::NotGranted,
            Self::Invalid(_) => ErrorKind::InvalidInput,
        }
    }
}

fn in_pages(size: Option<ByteSize>) -> String {
    size.map(|size| format!(" in pages of {size}"))
        .unwrap_or_default()
}
