//! What a job asks of its arenas and payload banks, and how that is written.

use std::fmt;
use std::str::FromStr;

use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{Level, MemoryKind, ParseError};
use strum::Display;

use crate::job::options::memory_kind;
use crate::job::text::{keyword, stored_as_text};
use crate::job::validate::{check_count, check_size};
use crate::stored::is_default;
use crate::{ByteSize, JobError};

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
    /// The most memory that a host's arenas hold in total.
    pub budget: Budget,
    /// Who shares an arena.
    #[serde(default, skip_serializing_if = "is_default")]
    pub per: ArenaScope,
    /// The kind of memory. The default is the nearest memory that is not a GPU's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub kind: Option<ArenaMemory>,
    /// Huge pages in place of ordinary ones.
    #[serde(default, alias = "huge-pages", skip_serializing_if = "is_default")]
    pub huge_pages: Option<HugePageChoice>,
    /// The smallest shard. An arena has one shard per CPU, or fewer if they would be smaller than
    /// this. The default is [`MIN_SHARD`](Self::MIN_SHARD).
    #[serde(default, alias = "min-shard", skip_serializing_if = "is_default")]
    pub min_shard: Option<ByteSize>,
    /// Never spill to another NUMA node: an allocation fails when its arena is full.
    #[serde(default, skip_serializing_if = "is_default")]
    pub strict: bool,
    /// Fault in every page when the pool is created. Strict arenas and reserved huge pages are
    /// always prefaulted.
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

    /// Faults in every page when the pool is created.
    #[must_use]
    pub fn prefault(self) -> Self {
        Self {
            prefault: true,
            ..self
        }
    }

    pub(super) fn validate(&self) -> Result<(), JobError> {
        match self.budget {
            Budget::Percent(percent) => check_count("arenas.budget", percent.into(), 100)?,
            Budget::Bytes(size) => check_size("arenas.budget", Some(size))?,
        }
        if let Some(HugePageChoice::Reserved(size)) = self.huge_pages
            && (!size.0.is_power_of_two() || size < ByteSize::kib(64))
        {
            let expected = "a page size such as 2M or 1G";
            return Err(JobError::needs("arenas.huge_pages", expected));
        }
        check_size("arenas.min_shard", self.min_shard)
    }
}

impl From<ByteSize> for ArenaSpec {
    fn from(budget: ByteSize) -> Self {
        Self::new(budget)
    }
}

/// How much memory arenas get, written `8G` or `50%`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
pub enum Budget {
    /// A fixed size.
    #[strum(transparent)]
    Bytes(ByteSize),
    /// A percentage of the available memory: the free or reclaimable memory of the arenas' nodes,
    /// within the cgroup's limit, less the memory of tasks, banks and other jobs.
    #[strum(to_string = "{0}%")]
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

/// Who shares an arena, written `node`, `task`, a level such as `l3`, `interleave` or `replica`.
///
/// Only an interleaved arena spans nodes: a task or a group on two nodes has an arena on each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum ArenaScope {
    /// The CPUs that are nearest to one node. Larger nodes get larger shares.
    #[default]
    Node,
    /// One task. Tasks get equal shares.
    Task,
    /// The CPUs in one domain of a level. Domains with more CPUs get larger shares.
    #[strum(transparent)]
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

/// The kind of memory that arenas are made of, written `hbm` or `hbm-first`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ArenaMemory {
    /// This kind and no other.
    Only(MemoryKind),
    /// This kind until it runs out, and ordinary memory for the rest.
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
        let memory = match word.strip_suffix("-first") {
            Some(kind) => memory_kind(kind).map(Self::First),
            None => memory_kind(&word).map(Self::Only),
        };
        let expected = "dram, hbm, cxl, persistent or gpu, alone or as in hbm-first";
        memory.map_err(|_| ParseError::new(text, expected))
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
#[strum(serialize_all = "lowercase")]
pub enum HugePageChoice {
    /// Ask the kernel to make huge pages out of ordinary memory where it can.
    Transparent,
    /// Pages of this size out of the pools that an administrator has reserved.
    #[strum(transparent)]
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
    /// Each domain of this level gets one set of banks. The default is `numa`.
    pub per: Level,
    /// The banks in a set, rounded up to a power of two. The default is [`COUNT`](Self::COUNT).
    #[serde(skip_serializing_if = "is_default")]
    pub count: Option<u32>,
    /// The buffers in a bank, rounded up to a power of two. The default is
    /// [`BUFFERS`](Self::BUFFERS).
    #[serde(skip_serializing_if = "is_default")]
    pub buffers: Option<u32>,
    /// The size of a buffer, rounded up to whole cache lines. The default is
    /// [`BUFFER_SIZE`](Self::BUFFER_SIZE).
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
    /// The alignment of buffers. 128 bytes is the longest cache line in common use, and x86
    /// prefetches its 64-byte lines in pairs.
    pub const CACHE_LINE: u64 = 128;

    /// The number of banks, the buffers in each and the bytes in a buffer, before rounding.
    pub(crate) fn shape(&self) -> (u32, u32, u64) {
        (
            self.count.unwrap_or(Self::COUNT),
            self.buffers.unwrap_or(Self::BUFFERS),
            self.buffer_size.unwrap_or(Self::BUFFER_SIZE).0,
        )
    }

    pub(super) fn validate(&self) -> Result<(), JobError> {
        let (count, buffers, bytes) = self.shape();
        check_count("banks.count", count.into(), 1 << 10)?;
        check_count("banks.buffers", buffers.into(), 1 << 20)?;
        check_count("banks.buffer_size", bytes, 1 << 30)
    }
}
