//! The arenas and banks of a host: their types, and the solver's last pass, which lays them out.
//!
//! Before tasks are placed, [`needs`] tells the solver how much memory to leave. Afterwards
//! [`lay_out()`] places the [`banks`] and divides the budget into [`arenas`].

mod arenas;
mod banks;
mod claims;
mod divide;
mod error;
mod free_memory;
mod lay_out;
mod needs;

use std::ops::Range;

use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{CpuSet, NodeId, NodeSet};

pub use self::error::{LayoutError, LayoutFault};
pub(crate) use self::lay_out::lay_out;
pub(crate) use self::needs::{Needs, least_on_each_node};
use crate::stored::is_default;
use crate::{ByteSize, Charge, HugePageChoice, Plan, Task};

/// The arenas and banks of one or more equal hosts. Tasks are named by their local ranks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Layout {
    /// The hosts with this layout, as ascending ranges of their indexes.
    pub hosts: Vec<Range<u32>>,
    /// The arenas. A pool makes one kernel mapping for each.
    #[serde(default, skip_serializing_if = "is_default")]
    pub arenas: Vec<Arena>,
    /// The huge pages that arenas are made of, if any.
    #[serde(default, skip_serializing_if = "is_default")]
    pub huge_pages: Option<HugePageChoice>,
    /// No allocation and no page may spill to another node.
    #[serde(default, skip_serializing_if = "is_default")]
    pub strict: bool,
    /// A pool faults in all its pages when it is created.
    #[serde(default, skip_serializing_if = "is_default")]
    pub prefault: bool,
    /// If the kernel refuses to bind an arena to its nodes, the pool continues without the binding.
    #[serde(default, skip_serializing_if = "is_default")]
    pub best_effort: bool,
    /// One set of banks for each group of neighbouring tasks.
    #[serde(default, skip_serializing_if = "is_default")]
    pub banks: Vec<BankSet>,
}

/// A fixed amount of memory on chosen nodes, and the tasks that allocate from it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Arena {
    /// Its node, or the nodes that its pages are interleaved over.
    pub nodes: NodeSet,
    /// Its size, in whole pages.
    pub bytes: u64,
    /// The CPUs that allocate from it. A CPU with several arenas tries them in the layout's order.
    pub cpus: CpuSet,
    /// The tasks that have those CPUs.
    pub tasks: Vec<u32>,
    /// How many threads can allocate small blocks from it at once, each under its own lock.
    pub shards: u32,
    /// The other nodes whose arenas are used when it is full, nearest first.
    #[serde(default)]
    pub fallback: Vec<NodeId>,
}

/// The banks of one group of neighbouring tasks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct BankSet {
    /// The group's node.
    pub node: NodeId,
    /// The group's tasks, its leader first.
    pub tasks: Vec<u32>,
    /// The number of banks, a power of two.
    pub banks: u32,
    /// The number of buffers in each bank, a power of two.
    pub buffers: u32,
    /// The size of a buffer, in whole cache lines.
    pub buffer_bytes: u64,
}

impl BankSet {
    /// The memory that it takes, in whole pages.
    pub fn bytes(&self) -> u64 {
        let buffers = u64::from(self.banks) * u64::from(self.buffers);
        let bytes = buffers.saturating_mul(self.buffer_bytes);
        bytes
            .checked_next_multiple_of(Layout::BASE_PAGE)
            .unwrap_or(u64::MAX)
    }
}

impl Layout {
    /// Arenas of ordinary pages are a multiple of this size. It is a whole number of pages on any
    /// system, since a plan may be made on one machine and run on another.
    pub const BASE_PAGE: u64 = 64 << 10;
    /// The most arenas on a host, far below the 65,530 mappings that Linux grants a process.
    pub const MAX_ARENAS: usize = 4096;
    /// The most shards of an arena.
    pub const MAX_SHARDS: u32 = 128;

    /// How much of `free` bytes an arena can safely fault in at once. The kernel needs some for
    /// page tables, and kills a process rather than go below its own reserve.
    pub fn safe_to_prefault(free: u64) -> u64 {
        free - free / 128 - (free / 16).min(256 << 20)
    }

    /// An empty layout with these huge pages.
    fn of_pages(huge_pages: Option<HugePageChoice>) -> Self {
        Self {
            huge_pages,
            ..Self::default()
        }
    }

    /// The size of every arena is a multiple of this.
    pub fn page_bytes(&self) -> u64 {
        match self.huge_pages {
            None => Self::BASE_PAGE,
            Some(HugePageChoice::Transparent) => 2 << 20,
            Some(HugePageChoice::Reserved(size)) => size.0.max(Self::BASE_PAGE),
        }
    }

    /// The size of the arenas' pages, if they come out of the nodes' huge-page pools.
    pub fn reserved_page(&self) -> Option<ByteSize> {
        match self.huge_pages {
            Some(HugePageChoice::Reserved(size)) => Some(size),
            _ => None,
        }
    }

    /// The memory that the arenas and banks take, by node. A node can appear more than once.
    pub fn charges(&self) -> impl Iterator<Item = Charge> {
        self.arena_charges()
            .chain(self.banks.iter().map(|set| Charge {
                node: set.node,
                bytes: set.bytes(),
                page_size: None,
            }))
    }

    pub(crate) fn arena_charges(&self) -> impl Iterator<Item = Charge> {
        let page_size = self.reserved_page();
        self.arenas.iter().flat_map(move |arena| {
            let bytes = arena.bytes.div_ceil(arena.nodes.len().max(1) as u64);
            arena.nodes.iter().map(move |node| Charge {
                node,
                bytes,
                page_size,
            })
        })
    }

    /// Whether the host with this index has the layout.
    pub fn is_on(&self, host: u32) -> bool {
        let run = self.hosts.partition_point(|run| run.end <= host);
        self.hosts.get(run).is_some_and(|run| run.contains(&host))
    }

    /// Adds a host, whose index must be above all that are listed.
    pub(crate) fn add_host(&mut self, host: u32) {
        match self.hosts.last_mut() {
            Some(run) if run.end == host => run.end += 1,
            _ => self.hosts.push(host..host.saturating_add(1)),
        }
    }

    /// One task's part of the layout, for a task that is a separate process. Processes do not share
    /// arenas, so each of an arena's tasks gets an equal part of it. Together they stay within the
    /// budget.
    #[must_use]
    pub fn part_of(&self, task: &Task) -> Self {
        let rank = task.local_rank;
        let mut part = Self {
            hosts: Vec::new(),
            arenas: Vec::new(),
            banks: self
                .banks
                .iter()
                .filter(|set| set.tasks.contains(&rank))
                .cloned()
                .collect(),
            ..*self
        };
        part.add_host(task.host);
        for arena in &self.arenas {
            let Some(place) = arena.tasks.iter().position(|&sharer| sharer == rank) else {
                continue;
            };
            let step = self
                .page_bytes()
                .saturating_mul(arena.nodes.len().max(1) as u64);
            let (steps, sharers) = (arena.bytes / step, arena.tasks.len() as u64);
            let own = steps / sharers + u64::from((place as u64) < steps % sharers);
            part.arenas.extend((own > 0).then(|| {
                Arena {
                    bytes: own * step,
                    cpus: task
                        .cpus
                        .as_ref()
                        .map_or_else(|| arena.cpus.clone(), |cpus| cpus & &arena.cpus),
                    tasks: vec![rank],
                    shards: arena.shards.div_ceil(sharers as u32),
                    ..arena.clone()
                }
            }));
        }
        let nodes: NodeSet = part.arenas.iter().flat_map(|arena| &arena.nodes).collect();
        for arena in &mut part.arenas {
            arena.fallback.retain(|&node| nodes.contains(node));
        }
        part
    }
}

impl Plan {
    /// The nodes of the arenas and banks that a task uses.
    pub fn pool_nodes(&self, task: &Task) -> NodeSet {
        let part = self.layout(task.host).map(|layout| layout.part_of(task));
        part.iter()
            .flat_map(Layout::charges)
            .map(|charge| charge.node)
            .collect()
    }

    /// The layout of a host, for one process whose threads are the host's tasks.
    pub fn layout(&self, host: u32) -> Option<&Layout> {
        self.layouts.iter().find(|layout| layout.is_on(host))
    }
}
