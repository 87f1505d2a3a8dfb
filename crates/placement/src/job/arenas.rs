//! What a job asks of its arenas and payload banks, and how that is written.

use std::fmt;
use std::str::FromStr;

use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{Level, MemoryKind, ParseError};

use crate::job::text::{keyword, stored_as_text};
use crate::stored::is_default;
use crate::{ByteSize, JobError, NodeChoice};

stored_as_text!(Budget, ArenaScope, ArenaMemory, HugePageChoice);

/// A budget of memory for each host, and how to cut it into arenas: a job file's `[arenas]`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(
    deny_unknown_fields,
    expecting = "a table with a budget, such as budget = \"4G\""
)]
#[non_exhaustive]
pub struct ArenaSpec {
    /// What the arenas of a host hold together, at most.
    pub budget: Budget,
    /// Who shares an arena.
    #[serde(default, skip_serializing_if = "is_default")]
    pub per: ArenaScope,
    /// The kind of memory; without it, the nearest that is not a GPU's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub kind: Option<ArenaMemory>,
    /// Huge pages in place of ordinary ones.
    #[serde(default, alias = "huge-pages", skip_serializing_if = "is_default")]
    pub huge_pages: Option<HugePageChoice>,
    /// An arena has a shard for each CPU, but no more than leaves each this much;
    /// [`MIN_SHARD`](Self::MIN_SHARD) without it.
    #[serde(default, alias = "min-shard", skip_serializing_if = "is_default")]
    pub min_shard: Option<ByteSize>,
    /// Never spill to another node: an arena that is full refuses.
    #[serde(default, skip_serializing_if = "is_default")]
    pub strict: bool,
    /// Take every page when the pool is made. Strict arenas and reserved huge pages always do.
    #[serde(default, skip_serializing_if = "is_default")]
    pub prefault: bool,
}

impl ArenaSpec {
    /// The default of [`min_shard`](Self::min_shard).
    pub const MIN_SHARD: ByteSize = ByteSize::mib(32);

    /// An arena on each node that the job runs on.
    pub fn new(budget: impl Into<Budget>) -> Self {
        Self {
            budget: budget.into(),
            per: ArenaScope::default(),
            kind: None,
            huge_pages: None,
            min_shard: None,
            strict: false,
            prefault: false,
        }
    }

    /// Sets who shares an arena.
    #[must_use]
    pub fn per(self, per: ArenaScope) -> Self {
        Self { per, ..self }
    }

    /// Sets the kind of memory.
    #[must_use]
    pub fn kind(self, kind: ArenaMemory) -> Self {
        Self {
            kind: Some(kind),
            ..self
        }
    }

    /// Uses huge pages.
    #[must_use]
    pub fn huge_pages(self, pages: HugePageChoice) -> Self {
        Self {
            huge_pages: Some(pages),
            ..self
        }
    }

    /// Never spills to another node.
    #[must_use]
    pub fn strict(self) -> Self {
        Self {
            strict: true,
            ..self
        }
    }

    /// Takes every page when the pool is made.
    #[must_use]
    pub fn prefault(self) -> Self {
        Self {
            prefault: true,
            ..self
        }
    }

    pub(super) fn validate(&self) -> Result<(), JobError> {
        match (self.budget, self.huge_pages) {
            (Budget::Percent(value @ (0 | 101..)), _) => Err(JobError::OutOfRange {
                key: "arenas.budget".into(),
                value: value.into(),
                limit: 100,
            }),
            (Budget::Bytes(size), _) if size < ByteSize::mib(1) => Err(JobError::TooLittle {
                key: "arenas.budget".into(),
                size,
            }),
            (_, Some(HugePageChoice::Reserved(size)))
                if !size.0.is_power_of_two() || size < ByteSize::kib(64) =>
            {
                Err(JobError::needs(
                    "arenas.huge_pages",
                    "a page size such as 2M or 1G",
                ))
            }
            _ => match self.min_shard {
                Some(size) if size < ByteSize::mib(1) => Err(JobError::TooLittle {
                    key: "arenas.min_shard".into(),
                    size,
                }),
                _ => Ok(()),
            },
        }
    }
}

impl From<ByteSize> for ArenaSpec {
    fn from(budget: ByteSize) -> Self {
        Self::new(budget)
    }
}

/// How much memory arenas get, written `8G` or `50%`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Budget {
    /// So many bytes.
    Bytes(ByteSize),
    /// So many hundredths of what the arenas could have: what is free or reclaimable on their
    /// nodes and fits the cgroup's limit, once tasks, banks and other jobs have theirs.
    Percent(u32),
}

impl From<ByteSize> for Budget {
    fn from(size: ByteSize) -> Self {
        Self::Bytes(size)
    }
}

impl FromStr for Budget {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match text.trim().strip_suffix('%') {
            Some(percent) => percent.trim().parse().map(Self::Percent).ok(),
            None => text.parse().map(Self::Bytes).ok(),
        }
        .ok_or_else(|| {
            ParseError::new(text, "a size such as 8G, or a whole percentage such as 50%")
        })
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bytes(size) => size.fmt(f),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

/// Who shares an arena, written `node`, `task`, a level such as `l3`, `interleave` or `replica`.
///
/// Only an interleaved arena spans nodes: a task or a group on two nodes has an arena on each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ArenaScope {
    /// The CPUs that are nearest to one node. Larger nodes get larger shares.
    #[default]
    Node,
    /// One task. Tasks get equal shares.
    Task,
    /// The CPUs in one domain of a level. Shares follow their number.
    Group(Level),
    /// All CPUs, with pages on each of their nodes in turn.
    Interleave,
    /// As `Node`, for a copy of the same data on each: sizes are equal, and nothing spills.
    Replica,
}

impl ArenaScope {
    /// Whether every node holds the same amount.
    pub(crate) fn is_even(self) -> bool {
        matches!(self, Self::Interleave | Self::Replica)
    }
}

impl FromStr for ArenaScope {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match (keyword(text).as_str(), text.parse()) {
            ("task", _) => Ok(Self::Task),
            ("interleave" | "interleaved", _) => Ok(Self::Interleave),
            ("replica", _) => Ok(Self::Replica),
            (_, Ok(Level::Numa)) => Ok(Self::Node),
            (_, Ok(level)) => Ok(Self::Group(level)),
            _ => Err(ParseError::new(
                text,
                "node, task, a level such as l3, interleave or replica",
            )),
        }
    }
}

impl fmt::Display for ArenaScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node => f.pad("node"),
            Self::Task => f.pad("task"),
            Self::Group(level) => level.fmt(f),
            Self::Interleave => f.pad("interleave"),
            Self::Replica => f.pad("replica"),
        }
    }
}

/// The kind of memory that arenas are made of, written `hbm` or `hbm-first`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ArenaMemory {
    /// This kind and no other.
    Only(MemoryKind),
    /// This kind as far as it goes, and ordinary memory for the rest.
    First(MemoryKind),
}

impl ArenaMemory {
    /// The kind that it names.
    pub fn kind(self) -> MemoryKind {
        let (Self::Only(kind) | Self::First(kind)) = self;
        kind
    }
}

impl FromStr for ArenaMemory {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let word = keyword(text);
        let first = word.strip_suffix("-first");
        match first.unwrap_or(&word).parse() {
            Ok(NodeChoice::Kind(kind)) if first.is_some() => Ok(Self::First(kind)),
            Ok(NodeChoice::Kind(kind)) => Ok(Self::Only(kind)),
            _ => Err(ParseError::new(
                text,
                "dram, hbm, cxl, persistent or gpu, alone or as in hbm-first",
            )),
        }
    }
}

impl fmt::Display for ArenaMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = if matches!(self, Self::First(_)) {
            "-first"
        } else {
            ""
        };
        write!(f, "{}{suffix}", keyword(&self.kind().to_string()))
    }
}

/// Huge pages for arenas, written `transparent` or as a page size such as `2M`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HugePageChoice {
    /// Ask the kernel to make huge pages out of ordinary memory where it can.
    Transparent,
    /// Pages of this size out of the pools that an administrator has reserved.
    Reserved(ByteSize),
}

impl FromStr for HugePageChoice {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match (keyword(text).as_str(), text.parse()) {
            ("transparent" | "thp", _) => Ok(Self::Transparent),
            (_, Ok(size)) => Ok(Self::Reserved(size)),
            _ => Err(ParseError::new(
                text,
                "transparent, or a page size such as 2M",
            )),
        }
    }
}

impl fmt::Display for HugePageChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Transparent => f.pad("transparent"),
            Self::Reserved(size) => size.fmt(f),
        }
    }
}

/// Buffers for message passing, one set for each locality group: a job file's `[banks]`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a table, which may be empty"
)]
#[non_exhaustive]
pub struct BankSpec {
    /// The level whose groups each get a set; `numa` by default.
    pub per: Level,
    /// The banks in a set, rounded up to a power of two; [`COUNT`](Self::COUNT) without it.
    #[serde(skip_serializing_if = "is_default")]
    pub count: Option<u32>,
    /// The buffers in a bank, rounded up to a power of two; [`BUFFERS`](Self::BUFFERS) without it.
    #[serde(skip_serializing_if = "is_default")]
    pub buffers: Option<u32>,
    /// The size of a buffer, rounded up to whole cache lines; [`BUFFER_SIZE`](Self::BUFFER_SIZE)
    /// without it.
    #[serde(alias = "buffer-size", skip_serializing_if = "is_default")]
    pub buffer_size: Option<ByteSize>,
}

impl Default for BankSpec {
    fn default() -> Self {
        Self {
            per: Level::Numa,
            count: None,
            buffers: None,
            buffer_size: None,
        }
    }
}

impl BankSpec {
    /// The default of [`count`](Self::count).
    pub const COUNT: u32 = 2;
    /// The default of [`buffers`](Self::buffers).
    pub const BUFFERS: u32 = 16;
    /// The default of [`buffer_size`](Self::buffer_size).
    pub const BUFFER_SIZE: ByteSize = ByteSize::kib(4);
    /// What buffers are aligned to: the longest common cache line, and two of x86's, which its
    /// prefetcher fetches as a pair.
    pub const CACHE_LINE: u64 = 128;

    /// The banks, buffers and bytes that it asks for, before rounding.
    pub(crate) fn shape(&self) -> (u32, u32, u64) {
        (
            self.count.unwrap_or(Self::COUNT),
            self.buffers.unwrap_or(Self::BUFFERS),
            self.buffer_size.unwrap_or(Self::BUFFER_SIZE).0,
        )
    }

    pub(super) fn validate(&self) -> Result<(), JobError> {
        let (count, buffers, bytes) = self.shape();
        let counts = [
            ("banks.count", count.into(), 1_u32 << 10),
            ("banks.buffers", buffers.into(), 1 << 20),
            ("banks.buffer_size", bytes, 1 << 30),
        ];
        match counts
            .into_iter()
            .find(|&(_, value, limit)| !(1..=u64::from(limit)).contains(&value))
        {
            Some((key, value, limit)) => Err(JobError::OutOfRange {
                key: key.into(),
                value,
                limit,
            }),
            None => Ok(()),
        }
    }
}
