//! The pool's handle: making one, and querying it.

use std::fmt;
use std::sync::Arc;

use pinfold_backend::kernel::Region;
use pinfold_backend::{Backend, Outcome};
use pinfold_placement::{ArenaSpec, Binding, JobSpec, Layout, plan};
use pinfold_topo_model::{Devices, NodeId, NodeSet};

use crate::inner::PoolInner;
use crate::recent::PoolId;
use crate::route::Route;
use crate::{ArenaUsage, PoolError};

/// A handle to a pool of memory on NUMA nodes. Clones share the pool, which lives until the last
/// is dropped.
///
/// A thread allocates from the arena of the CPU that it is on, and if that is full from the others
/// by distance. Any thread may free any block. Allocate through
/// [`Allocator`](allocator_api2::alloc::Allocator), as in `Vec::new_in(&pool)`, or with
/// [`buffer`](Self::buffer).
#[derive(Clone)]
pub struct Pool {
    pub(crate) inner: Arc<PoolInner>,
    /// The same in all handles of one pool.
    pub(crate) id: PoolId,
    /// The one node that this handle allocates on, and its arenas.
    pub(crate) only: Option<(NodeId, Route)>,
    /// The arena that it tries first, if that is the same on every CPU.
    pub(crate) first: Option<usize>,
    pub(crate) cpu_source: CpuSource,
}

/// How the pool learns which CPU a thread is on.
#[derive(Clone, Copy)]
pub(crate) enum CpuSource {
    Backend,
    #[cfg(target_os = "linux")]
    Kernel,
    /// Every thread counts as running on the first CPU.
    None,
}

impl Pool {
    /// Makes a pool that divides a budget over the NUMA nodes of the process's inherited CPUs.
    ///
    /// # Errors
    /// If the budget does not fit, and as [`with_layout`](Self::with_layout).
    pub fn new(backend: Arc<dyn Backend>, spec: impl Into<ArenaSpec>) -> Result<Self, PoolError> {
        let topology = backend.topology(Devices::Skip)?;
        let mut job = JobSpec::tasks(1).arenas(spec);
        job.bind = Some(Binding::None);
        let layout = plan(&topology, &job)?.layouts.pop().unwrap_or_default();
        Ok(Self::of(PoolInner::new(backend, &topology, &layout)?))
    }

    /// Makes the pool of a planned layout.
    ///
    /// # Errors
    /// If a node, its huge pages or the cgroup's limit are too small, or the kernel will not bind
    /// the arenas and the job is not best-effort. A bind that could change nothing cannot fail.
    pub fn with_layout(backend: Arc<dyn Backend>, layout: &Layout) -> Result<Self, PoolError> {
        let topology = backend.topology(Devices::Skip)?;
        Ok(Self::of(PoolInner::new(backend, &topology, layout)?))
    }

    pub(crate) fn of(inner: PoolInner) -> Self {
        let home = inner.cpu_routes[0].home;
        let is_everywhere = inner.cpu_routes.iter().all(|cpu| cpu.home == home);
        Self {
            inner: Arc::new(inner),
            id: PoolId::new(),
            only: None,
            first: is_everywhere.then_some(home),
            cpu_source: CpuSource::Backend,
        }
    }

    /// Stops this handle from calling the backend. A backend may allocate, which would recurse into a
    /// global allocator.
    pub(crate) fn bypass_backend(&mut self) {
        self.cpu_source = match self.inner.mapping.backend.is_simulated() {
            #[cfg(target_os = "linux")]
            false => CpuSource::Kernel,
            _ => CpuSource::None,
        };
    }

    /// A handle to the same pool that allocates on this node and no other, whoever calls.
    ///
    /// # Errors
    /// If no arena lies on just this node.
    pub fn on(&self, node: NodeId) -> Result<Self, PoolError> {
        let arenas = self
            .inner
            .arenas
            .iter()
            .enumerate()
            .filter(|(_, arena)| arena.node() == Some(node));
        let route: Route = arenas.map(|(index, _)| (index, false)).collect();
        let &(first, _) = route.first().ok_or(PoolError::NoArena(node))?;
        Ok(Self {
            inner: Arc::clone(&self.inner),
            id: self.id,
            only: Some((node, route)),
            first: Some(first),
            cpu_source: self.cpu_source,
        })
    }

    /// The nodes that have arenas.
    pub fn nodes(&self) -> NodeSet {
        self.inner
            .arenas
            .iter()
            .flat_map(|arena| &arena.nodes)
            .collect()
    }

    /// The index in the layout of the arena that a pointer points into, in constant time.
    pub fn arena_of<T: ?Sized>(&self, pointer: *const T) -> Option<usize> {
        self.inner.arena_at(pointer.addr())
    }

    /// The node of the arena that a pointer points into. In an interleaved arena, or where binding
    /// was dropped, it is the node that the kernel gave that page, if it has one and will say.
    pub fn node_of<T: ?Sized>(&self, pointer: *const T) -> Option<NodeId> {
        self.inner.arenas[self.arena_of(pointer)?]
            .node()
            .filter(|_| !matches!(self.binding(), Outcome::Dropped(_)))
            .or_else(|| {
                let page = pointer.addr() - pointer.addr() % crate::mapping::system_page_bytes();
                *self
                    .inner
                    .mapping
                    .backend
                    .locate(Region::new(page, 1))
                    .ok()?
                    .first()?
            })
    }

    /// How full the whole pool is.
    pub fn usage(&self) -> ArenaUsage {
        self.inner
            .arenas
            .iter()
            .map(|arena| ArenaUsage::of(arena, 1))
            .sum()
    }

    /// How full the arenas on one node are. An interleaved one counts equally for each of its nodes.
    pub fn usage_on(&self, node: NodeId) -> ArenaUsage {
        let arenas = self
            .inner
            .arenas
            .iter()
            .filter(|arena| arena.nodes.contains(node));
        arenas
            .map(|arena| ArenaUsage::of(arena, arena.nodes.len() as u64))
            .sum()
    }

    /// Whether the arenas were bound to their nodes. A best-effort job may go without, and
    /// pages then lie where they are first touched.
    pub fn binding(&self) -> &Outcome {
        &self.inner.binding
    }

    /// Gives the system the pages that hold no block, and says how many bytes they span, whether or
    /// not they had been touched. They come back on their node when they are next used.
    ///
    /// A pool that is strict or made of reserved huge pages gives up nothing, since the kernel
    /// would answer a later shortage by killing the process.
    pub fn trim(&self) -> u64 {
        let arenas = self.inner.arenas.iter().filter(|_| !self.inner.keeps_pages);
        arenas
            .map(|arena| {
                arena.reclaim(|| ());
                arena.heap.discard_free_pages() as u64
            })
            .sum()
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("nodes", &self.nodes())
            .field("only", &self.only.as_ref().map(|(node, _)| node))
            .finish_non_exhaustive()
    }
}
