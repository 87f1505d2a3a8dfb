//! Puts arenas on their nodes, in the one order in which a shortage is an error and not a kill.
//!
//! Linux kills a process that touches a page of a bound range whose node is full, and sends SIGBUS
//! where a huge page is missing. So a range is only bound hard once it has all of its pages; until
//! then, and for good if its pages come lazily, it prefers its node.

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

fn prefaults(layout: &Layout) -> bool {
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
        // What cannot be read refuses nothing; binding finds a node that is absent.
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
pub(crate) struct Site<'a> {
    pub(crate) arena: &'a Arena,
    pub(crate) addresses: Range<usize>,
    /// Where the next begins. Binding the gap too saves the kernel a mapping.
    pub(crate) end: usize,
}

/// Binds the arenas, prefaults them if the layout calls for it, and says how binding went.
///
/// # Safety
/// The sites must lie in `mapping`, and nothing in this process may refer to them yet.
pub(crate) unsafe fn realise(
    mapping: &Mapping,
    topology: &Topology,
    layout: &Layout,
    sites: &[Site],
) -> Result<Outcome, PoolError> {
    let backing = Backing { mapping, layout };
    let mut overall = Outcome::NotNeeded;
    let mut bound = Vec::new();
    for site in sites {
        let outcome = match (backing.attract(site), topology.nodes()) {
            // Whatever stood in the way, the pages can go nowhere else.
            (Err(_) | Ok(Outcome::Dropped(_)), [only]) if site.arena.nodes == only.id.into() => {
                Outcome::NotNeeded
            }
            (outcome, _) => outcome?,
        };
        if matches!(outcome, Outcome::Applied | Outcome::Unverified(_)) {
            bound.push(site);
        }
        overall = std::cmp::max_by_key(overall, outcome, |outcome| match outcome {
            Outcome::NotNeeded => 0,
            Outcome::Applied => 1,
            Outcome::Unverified(_) => 2,
            Outcome::Dropped(_) => 3,
        });
    }
    if prefaults(layout) {
        backing.prefault(sites)?;
        bound
            .into_iter()
            .try_for_each(|site| backing.confirm(site))?;
    }
    Ok(overall)
}

/// Only [`realise`] makes one, so its promise holds for every site that a method is given.
#[derive(Clone, Copy)]
struct Backing<'a> {
    mapping: &'a Mapping,
    layout: &'a Layout,
}

impl Backing<'_> {
    /// The policy under which a full node costs locality and nothing worse.
    fn soft_policy(site: &Site) -> MemoryPolicy {
        if site.arena.nodes.len() == 1 {
            MemoryPolicy::Prefer
        } else {
            MemoryPolicy::Interleave
        }
    }

    fn bind(self, site: &Site, policy: MemoryPolicy, resident: Resident) -> Result<(), OsError> {
        let memory = Memory {
            policy,
            nodes: site.arena.nodes.clone(),
        };
        self.mapping.backend.bind_range(
            self.mapping.region(site.addresses.start..site.end),
            &memory,
            resident,
        )
    }

    /// Sets the soft policy before the first touch.
    fn attract(self, site: &Site) -> Result<Outcome, BackendError> {
        let policy = Self::soft_policy(site);
        let placement = Placement::new()
            .memory(policy, site.arena.nodes.clone())
            .best_effort(self.layout.best_effort);
        // Verifying a range visits each of its pages, and one tells as much as a terabyte.
        let first = site.addresses.start..site.addresses.start + self.layout.page_bytes() as usize;
        let outcome = self
            .mapping
            .backend
            .place_range(self.mapping.region(first), placement)?
            .memory;
        if matches!(outcome, Outcome::Applied | Outcome::Unverified(_)) {
            self.bind(site, policy, Resident::Leave)?;
        }
        Ok(outcome)
    }

    /// Takes every page, with several threads on each node.
    fn prefault(self, sites: &[Site]) -> Result<(), PoolError> {
        let piece = PIECE.max(self.layout.page_bytes() as usize);
        let mut work: BTreeMap<Vec<NodeId>, (CpuSet, Mutex<Vec<_>>)> = BTreeMap::new();
        for site in sites {
            let (cpus, pieces) = work.entry(site.arena.nodes.iter().collect()).or_default();
            *cpus |= &site.arena.cpus;
            let Range { start, end } = site.addresses;
            lock(pieces).extend(
                (start..end)
                    .step_by(piece)
                    .map(|from| (site, from..end.min(from + piece))),
            );
        }
        let drain = |pieces: &Mutex<Vec<(&Site, Range<usize>)>>| {
            std::iter::from_fn(|| lock(pieces).pop())
                .try_for_each(|(site, piece)| self.populate(site, piece))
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
        // Something is left only where no thread could be started.
        work.values().try_for_each(|(_, pieces)| drain(pieces))
    }

    fn populate(self, site: &Site, piece: Range<usize>) -> Result<(), PoolError> {
        match self
            .mapping
            .backend
            .populate(self.mapping.region(piece.clone()))
        {
            Err(error)
                if error.errno == Errno::ENOSYS
                    && !matches!(self.mapping.pages, PageSize::Huge(_)) =>
            {
                // SAFETY: the piece is part of a site.
                unsafe { self.mapping.touch(piece) };
                Ok(())
            }
            result => result.map_err(|error| self.shortage(site, error)),
        }
    }

    /// Makes sure that every page is on the arena's nodes. Those that went elsewhere because a node
    /// was full of file cache are moved, which evicts that cache.
    fn confirm(self, site: &Site) -> Result<(), PoolError> {
        self.bind(site, MemoryPolicy::Bind, Resident::MoveOrFail)
            .map_err(|error| self.shortage(site, error))?;
        let soft = Self::soft_policy(site);
        if !keeps_pages(self.layout) || soft == MemoryPolicy::Interleave {
            self.bind(site, soft, Resident::Leave)
                .map_err(BackendError::from)?;
        }
        Ok(())
    }

    fn shortage(self, site: &Site, error: OsError) -> PoolError {
        match error.errno {
            Errno::EFAULT | Errno::EIO | Errno::ENOMEM => PoolError::PagesRefused {
                nodes: NodeSet::clone(&site.arena.nodes),
                needed: ByteSize(site.arena.bytes),
                page_size: self.layout.reserved_page(),
            },
            _ => BackendError::from(error).into(),
        }
    }
}
