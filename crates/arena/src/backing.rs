//! Binds arenas to their NUMA nodes, so that a lack of memory is an error and not an OOM kill.
//!
//! Linux kills a process that touches a page of a bound range whose node is full, and sends SIGBUS
//! where a huge page is missing. So a range is only bound hard once it has all of its pages; until
//! then it only prefers its node. A range that is not prefaulted keeps that soft policy.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::{panic, thread};

use pinfold_backend::cgroup::memory_headroom;
use pinfold_backend::kernel::{Errno, OsError, PageSize, Resident};
use pinfold_backend::{Backend, BackendError, Outcome, Place, Placement};
use pinfold_placement::{Arena, ByteSize, Layout, Memory, MemoryPolicy};
use pinfold_topo_model::{CpuSet, NodeId, NodeSet, Topology};

use crate::mapping::Mapping;
use crate::{PoolError, lock};

/// A thread prefaults this much at a time.
const PIECE: usize = 32 << 20;
/// More threads than this do not fill one node any faster.
const THREADS_PER_NODE: usize = 8;

/// Whether the pool must keep every page, because taking one again could kill the process.
pub(crate) fn keeps_pages(layout: &Layout) -> bool {
    layout.strict || layout.reserved_page().is_some()
}

pub(crate) fn prefaults(layout: &Layout) -> bool {
    layout.prefault || keeps_pages(layout)
}

/// Fails if a node or the cgroup is known to be too small.
pub(crate) fn require_room(
    backend: &dyn Backend,
    topology: &Topology,
    layout: &Layout,
) -> Result<(), PoolError> {
    let page_size = layout.reserved_page();
    let mut needs: BTreeMap<NodeId, u64> = BTreeMap::new();
    for arena in &layout.arenas {
        for node in &arena.nodes {
            *needs.entry(node).or_default() += arena.bytes / arena.nodes.len() as u64;
        }
    }
    let needed = needs.values().sum();
    let mut limit = topology.memory_limit();
    if prefaults(layout) {
        let headroom = memory_headroom(backend).unwrap_or_default();
        limit = headroom
            .into_iter()
            .chain(limit)
            .min()
            .map(Layout::safe_to_prefault);
    }
    if let Some(limit) = limit.filter(|&limit| needed > limit && page_size.is_none()) {
        return Err(PoolError::PastLimit {
            needed: ByteSize(needed),
            available: ByteSize(limit),
        });
    }
    for (node, needed) in needs {
        // An unreadable node is not refused here. If it does not exist, binding to it will fail.
        let Ok(memory) = backend.node_memory(node) else {
            continue;
        };
        let ordinary = memory.available_bytes.map(|free| {
            if prefaults(layout) {
                Layout::safe_to_prefault(free)
            } else {
                free
            }
        });
        let available = page_size.map_or(ordinary, |ByteSize(size)| {
            let pool = memory
                .huge_pages
                .iter()
                .find(|pool| pool.page_bytes == size);
            Some(pool.map_or(0, |pool| pool.free.saturating_mul(size)))
        });
        if let Some(available) = available.filter(|&available| available < needed) {
            return Err(PoolError::NodeShort {
                node,
                needed: ByteSize(needed),
                available: ByteSize(available),
                page_size,
            });
        }
    }
    Ok(())
}

/// An arena and where it lies.
pub(crate) struct ArenaRange<'a> {
    pub(crate) arena: &'a Arena,
    pub(crate) addresses: Range<usize>,
    /// Where the next arena begins. Binding the gap too saves the kernel a mapping.
    pub(crate) end: usize,
}

/// Binds the arenas, prefaults them if the layout calls for it, and says how binding went.
///
/// # Safety
/// The ranges must lie in `mapping`, and nothing in this process may refer to them yet.
pub(crate) unsafe fn bind_and_prefault(
    mapping: &Mapping,
    topology: &Topology,
    layout: &Layout,
    ranges: &[ArenaRange],
) -> Result<Outcome, PoolError> {
    let backing = Backing { mapping, layout };
    let mut overall = Outcome::NotNeeded;
    let mut bound = Vec::new();
    for range in ranges {
        let outcome = match (backing.set_soft_policy(range), topology.nodes()) {
            // On a machine with one node, a failed bind changes nothing.
            (Err(_) | Ok(Outcome::Dropped(_)), [only]) if range.arena.nodes == only.id.into() => {
                Outcome::NotNeeded
            }
            (outcome, _) => outcome?,
        };
        if matches!(outcome, Outcome::Applied | Outcome::Unverified(_)) {
            bound.push(range);
        }
        overall = std::cmp::max_by_key(overall, outcome, |outcome| match outcome {
            Outcome::NotNeeded => 0,
            Outcome::Applied => 1,
            Outcome::Unverified(_) => 2,
            Outcome::Dropped(_) => 3,
        });
    }
    if prefaults(layout) {
        backing.prefault(ranges)?;
        bound
            .into_iter()
            .try_for_each(|range| backing.move_strays(range))?;
    }
    Ok(overall)
}

/// Only [`bind_and_prefault`] makes one, so its safety condition holds for every range here.
#[derive(Clone, Copy)]
struct Backing<'a> {
    mapping: &'a Mapping,
    layout: &'a Layout,
}

impl Backing<'_> {
    /// The policy under which a full node costs locality and nothing worse.
    fn soft_policy(range: &ArenaRange) -> MemoryPolicy {
        if range.arena.nodes.len() == 1 {
            MemoryPolicy::Prefer
        } else {
            MemoryPolicy::Interleave
        }
    }

    fn bind(
        self,
        range: &ArenaRange,
        policy: MemoryPolicy,
        resident: Resident,
    ) -> Result<(), OsError> {
        let memory = Memory {
            policy,
            nodes: range.arena.nodes.clone(),
        };
        self.mapping.backend.bind_range(
            self.mapping.region(range.addresses.start..range.end),
            &memory,
            resident,
        )
    }

    /// Sets the soft policy before the first touch.
    fn set_soft_policy(self, range: &ArenaRange) -> Result<Outcome, BackendError> {
        let policy = Self::soft_policy(range);
        let placement = Placement::new()
            .memory(policy, range.arena.nodes.clone())
            .best_effort(self.layout.best_effort);
        // Reading a policy back visits every page of the range, so only the first page is verified.
        let first =
            range.addresses.start..range.addresses.start + self.layout.page_bytes() as usize;
        let outcome = self
            .mapping
            .backend
            .place_range(self.mapping.region(first), placement)?
            .memory;
        if matches!(outcome, Outcome::Applied | Outcome::Unverified(_)) {
            self.bind(range, policy, Resident::Leave)?;
        }
        Ok(outcome)
    }

    /// Faults in every page, with several threads on each node.
    fn prefault(self, ranges: &[ArenaRange]) -> Result<(), PoolError> {
        let piece = PIECE.max(self.layout.page_bytes() as usize);
        let mut work: BTreeMap<Vec<NodeId>, (CpuSet, Mutex<Vec<_>>)> = BTreeMap::new();
        for range in ranges {
            let (cpus, pieces) = work.entry(range.arena.nodes.iter().collect()).or_default();
            *cpus |= &range.arena.cpus;
            let Range { start, end } = range.addresses;
            lock(pieces).extend(
                (start..end)
                    .step_by(piece)
                    .map(|from| (range, from..end.min(from + piece))),
            );
        }
        let drain = |pieces: &Mutex<Vec<(&ArenaRange, Range<usize>)>>| {
            std::iter::from_fn(|| lock(pieces).pop())
                .try_for_each(|(range, piece)| self.populate(range, piece))
        };
        thread::scope(|scope| {
            let mut workers = Vec::new();
            for (nodes, (cpus, pieces)) in &work {
                let count = lock(pieces)
                    .len()
                    .min(cpus.len())
                    .min(THREADS_PER_NODE * nodes.len());
                let worker = move || {
                    // The policy places the pages. Running beside them only clears them faster.
                    self.mapping
                        .backend
                        .place_thread(Placement::new().cpus(cpus.clone()).best_effort(true))
                        .ok();
                    drain(pieces)
                };
                workers.extend(
                    (0..count)
                        .map_while(|_| thread::Builder::new().spawn_scoped(scope, worker).ok()),
                );
            }
            workers.into_iter().try_for_each(|worker| {
                worker
                    .join()
                    .unwrap_or_else(|bug| panic::resume_unwind(bug))
            })
        })?;
        // Pieces are left only if no thread could be started for their node.
        work.values().try_for_each(|(_, pieces)| drain(pieces))
    }

    fn populate(self, range: &ArenaRange, piece: Range<usize>) -> Result<(), PoolError> {
        match self
            .mapping
            .backend
            .populate(self.mapping.region(piece.clone()))
        {
            Err(error)
                if error.errno == Errno::ENOSYS
                    && !matches!(self.mapping.pages, PageSize::Huge(_)) =>
            {
                // SAFETY: the piece is part of a range.
                unsafe { self.mapping.touch(piece) };
                Ok(())
            }
            result => result.map_err(|error| self.shortage(range, error)),
        }
    }

    /// Makes sure that every page is on the arena's nodes. Those that went elsewhere because a node
    /// was full of file cache are moved, which evicts that cache.
    fn move_strays(self, range: &ArenaRange) -> Result<(), PoolError> {
        self.bind(range, MemoryPolicy::Bind, Resident::MoveOrFail)
            .map_err(|error| self.shortage(range, error))?;
        let soft = Self::soft_policy(range);
        if !keeps_pages(self.layout) || soft == MemoryPolicy::Interleave {
            self.bind(range, soft, Resident::Leave)
                .map_err(BackendError::from)?;
        }
        Ok(())
    }

    fn shortage(self, range: &ArenaRange, error: OsError) -> PoolError {
        match error.errno {
            Errno::EFAULT | Errno::EIO | Errno::ENOMEM => PoolError::PagesRefused {
                nodes: NodeSet::clone(&range.arena.nodes),
                needed: ByteSize(range.arena.bytes),
                page_size: self.layout.reserved_page(),
            },
            _ => BackendError::from(error).into(),
        }
    }
}
