//! Why a layout cannot be made, and how one can be wrong.

use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{ErrorKind, MemoryKind, NodeId, NodeSet};

use crate::{ByteSize, Layout};

/// Why the arenas or banks of a job cannot be laid out on a host.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[serde(tag = "name", content = "details", rename_all = "snake_case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message says what its fields are")]
pub enum LayoutError {
    /// The arenas' nodes cannot hold the budget.
    #[error("the arenas need {needed:#}{} on node {nodes}, where they can have {available:#}",
        page_size.map(|size| format!(" in pages of {size}")).unwrap_or_default())]
    TooLittleMemory {
        needed: ByteSize,
        nodes: NodeSet,
        available: ByteSize,
        page_size: Option<ByteSize>,
    },
    /// The budget is more than the cgroup permits.
    #[error("the arenas need {needed:#}, and the cgroup leaves them {available:#}")]
    PastLimit {
        needed: ByteSize,
        available: ByteSize,
    },
    /// The budget is a percentage of an unknown amount.
    #[error("the size of node {0} is unknown, so the budget of the arenas cannot be a percentage")]
    UnknownSize(NodeId),
    /// No allowed node has the kind of memory that the job asks for.
    #[error("the arenas ask for {0} memory, and no allowed node has any")]
    NoSuchMemory(MemoryKind),
    /// The only allowed memory is GPU memory.
    #[error("no allowed node has ordinary memory")]
    NoMemory,
    /// The budget is too small for the tasks, or a task's nodes are full.
    #[error(
        "a budget of {budget:#} in pages of {page} leaves task {local_rank} no page on its nodes"
    )]
    Unserved {
        local_rank: u32,
        budget: ByteSize,
        page: ByteSize,
    },
    /// More arenas than [`Layout::MAX_ARENAS`].
    #[error("{0} arenas, each a mapping, are past the limit of {max}", max = Layout::MAX_ARENAS)]
    TooManyArenas(usize),
    /// A group's node, or the cgroup, cannot hold its banks.
    #[error("a set of banks needs {needed:#} on node {node}, where it can have {available:#}")]
    NoRoomForBanks {
        needed: ByteSize,
        node: NodeId,
        available: ByteSize,
    },
}

impl LayoutError {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        ErrorKind::DoesNotFit
    }
}

/// One thing that is wrong with a layout. Arenas and sets of banks are named by their indexes in
/// the layout, and tasks by their local ranks.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[serde(tag = "name", content = "details", rename_all = "snake_case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message says what its fields are")]
pub enum LayoutFault {
    /// The host has no layout, or several.
    #[error("the host has {0} layouts instead of one")]
    Count(usize),
    /// The layout has arenas or banks that the job did not ask for, or different options.
    #[error("the layout differs from the job in its {0}")]
    NotAsAsked(String),
    /// More arenas than [`Layout::MAX_ARENAS`].
    #[error("{0} arenas, each a mapping, are past the limit of {max}", max = Layout::MAX_ARENAS)]
    TooManyArenas(usize),
    /// The arenas hold more than the budget, or less than rounding to pages explains.
    #[error("the arenas hold {planned}, and the budget is {budget}")]
    WrongTotal { planned: ByteSize, budget: ByteSize },
    /// An arena is empty, or ends within a page.
    #[error("arena {arena} has {bytes}, which is not one or more pages of {page}")]
    Misaligned {
        arena: usize,
        bytes: ByteSize,
        page: ByteSize,
    },
    /// An arena's nodes are absent, not allowed, without memory, of another kind, or too many.
    #[error("arena {arena} may not be on nodes {{{nodes}}}")]
    WrongNodes { arena: usize, nodes: NodeSet },
    /// An arena's CPUs are not those of its tasks, or do not match the job's `per`.
    #[error("arena {arena} has the wrong CPUs or tasks")]
    WrongSharers { arena: usize },
    /// An arena is on a remote node although its CPUs' own node is usable.
    #[error("arena {arena} serves CPUs of node {home} from another node")]
    Remote { arena: usize, home: NodeId },
    /// An arena has no shard, or more than its CPUs and its size call for.
    #[error("arena {arena} has {shards} shards instead of 1 to {most}")]
    WrongShards {
        arena: usize,
        shards: u32,
        most: u64,
    },
    /// An arena's fallback is not the other nodes sorted by distance, or the job allows no
    /// fallback.
    #[error("arena {arena} has the wrong fallback order")]
    WrongFallback { arena: usize },
    /// A task has no arena.
    #[error("task {local_rank} has no arena")]
    Unserved { local_rank: u32 },
    /// A set of banks has other counts or sizes than the job.
    #[error("bank set {set} does not have the counts and the buffer size that the job asks for")]
    WrongBanks { set: usize },
    /// A set of banks is not on its group's node.
    #[error("bank set {set} may not be on node {node}")]
    MisplacedBanks { set: usize, node: NodeId },
    /// A task is in no set of banks, in several, or in that of another group.
    #[error("task {local_rank} does not share one set of banks with just its group")]
    WrongGroup { local_rank: u32 },
    /// Tasks, arenas and banks together are more than a node has.
    #[error("tasks, arenas and banks take {taken:#} of node {node}, which has {capacity:#}")]
    NodeOverfull {
        node: NodeId,
        taken: ByteSize,
        capacity: ByteSize,
    },
    /// Tasks, arenas and banks together are more than the cgroup permits.
    #[error("tasks, arenas and banks take {taken:#}, and the cgroup permits {limit:#}")]
    PastLimit { taken: ByteSize, limit: ByteSize },
}

impl LayoutFault {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        ErrorKind::NotGranted
    }
}
