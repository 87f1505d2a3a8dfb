//! Estimates what arenas and banks will need of the tasks' nodes, so that the solver can treat it
//! as one more kind of memory. Only totals are estimated, so the layout itself can still fail.

use pinfold_topo_model::{CpuSet, Node, NodeSet};

use super::free_memory::FreeMemory;
use crate::solve::Context;
use crate::solve::memory_policy::{NearestNodes, usable_nodes};
use crate::{ArenaMemory, ArenaScope, ArenaSpec, Budget, ByteSize, Layout, NodeChoice, Task};

pub(crate) struct Needs<'a> {
    /// The bytes that a task needs on its own nodes: one page of an arena, a set of banks, and its
    /// own memory if that is of the same kind.
    pub(crate) per_task: u64,
    /// The bytes that the nodes of all tasks must have together.
    pub(crate) total: u64,
    /// By node index, the bytes that arenas can have.
    pub(crate) free_by_node: Vec<u64>,
    /// Finds the nodes of each kind of memory that the arenas may use.
    kinds: Vec<NearestNodes<'a>>,
    /// The nodes of the memory policy, if it lists them. Arenas stay on those.
    listed: Option<&'a NodeSet>,
}

impl<'a> Needs<'a> {
    /// `None` where the tasks' CPUs make no difference to whether the layout fits.
    pub(crate) fn new(context: Context<'a>, tasks: usize) -> Option<Self> {
        let Context { topology, job, .. } = context;
        let spec = job.arenas.as_ref();
        let exists =
            |memory: &ArenaMemory| usable_nodes(topology, Some(memory.kind())).next().is_some();
        let memory = spec.and_then(|spec| spec.kind).filter(exists);
        let kind = memory.map(ArenaMemory::kind);
        let is_even = spec.is_some_and(|spec| spec.per.is_even());
        let spills = job.best_effort && !is_even && spec.is_some_and(|spec| !spec.strict);
        let policy = job.mem_policy.as_ref().filter(|_| kind.is_none());
        let policy = policy.map_or(&NodeChoice::Own, |request| &request.nodes);
        let interleaves = spec.is_some_and(|spec| spec.per == ArenaScope::Interleave);
        let (nearest_kind, listed) = match policy {
            _ if kind.is_none() && !job.node_list.is_empty() => return None,
            NodeChoice::All | NodeChoice::Listed(_) if interleaves => return None,
            NodeChoice::Listed(nodes) => (None, Some(nodes)),
            &NodeChoice::Kind(kind) => (Some(kind), None),
            _ => (kind, None),
        };
        let layout = Layout::of_pages(spec.and_then(|spec| spec.huge_pages));
        let (reserved, free) = (layout.reserved_page(), FreeMemory::new(context, &[]));

        // The tasks' own memory and the banks count only if they come from the arenas' nodes and
        // pages.
        let same_memory = kind.is_none() && context.kept_arenas.is_empty();
        let demand = job
            .demands()
            .find(|demand| same_memory && demand.0 == reserved);
        let banks = job
            .banks
            .as_ref()
            .filter(|_| same_memory && reserved.is_none());
        let (own, banks) = (
            demand.map_or(0, |demand| demand.1),
            banks.map_or(0, |spec| super::banks::set(spec).bytes()),
        );
        let budget = match spec.map(|spec| free.budget(spec.budget)) {
            Some(Budget::Bytes(size)) if !spills => size.0 - size.0 % layout.page_bytes(),
            _ => 0,
        };

        let on = |node: &Node| free.for_arenas(node.id, reserved).unwrap_or(u64::MAX);
        let mut free: Vec<u64> = topology.nodes().iter().map(on).collect();
        if is_even {
            exclude_small_nodes(&mut free, budget, own);
        }
        let ordinary = (matches!(memory, Some(ArenaMemory::First(_))) && !is_even).then_some(None);
        Some(Self {
            per_task: own
                .saturating_add(banks)
                .saturating_add(spec.map_or(0, |_| layout.page_bytes())),
            total: own
                .saturating_mul(tasks as u64)
                .saturating_add(banks)
                .saturating_add(budget),
            free_by_node: free,
            listed,
            kinds: [nearest_kind]
                .into_iter()
                .chain(ordinary)
                .map(|kind| NearestNodes::new(topology, kind))
                .collect(),
        })
    }

    /// The nodes on which these CPUs would have their arenas.
    pub(crate) fn nodes_for(&self, cpus: &CpuSet) -> NodeSet {
        let mut nodes = NodeSet::new();
        self.kinds
            .iter()
            .for_each(|kind| nodes |= &kind.to_cpus(cpus));
        match self.listed {
            Some(listed) if !nodes.is_subset(listed) => listed.clone(),
            _ => nodes,
        }
    }
}

/// Replicas and interleaved arenas take the same amount of every node, so one small node limits
/// them all. This divides the budget over as few nodes as could hold it. It then zeroes each node
/// that is too small for one such part plus a task's `own` memory.
fn exclude_small_nodes(free_by_node: &mut [u64], budget: u64, own: u64) {
    let largest = free_by_node
        .iter()
        .max()
        .map_or(0, |most| most.saturating_sub(own));
    let part = budget / budget.div_ceil(largest.max(1)).max(1);
    for free in free_by_node {
        if free.saturating_sub(own) < part {
            *free = 0;
        }
    }
}

/// The bytes that the tasks' own memory should leave on each of their nodes for the layout, in
/// pages of one size.
pub(crate) fn least_on_each_node(
    context: Context,
    tasks: &[Task],
    page_size: Option<ByteSize>,
) -> u64 {
    let job = context.job;
    let banks = job.banks.as_ref().filter(|_| page_size.is_none());
    let banks = banks.map_or(0, |spec| super::banks::set(spec).bytes());
    let uses_these_pages = |spec: &&ArenaSpec| {
        spec.kind.is_none() && Layout::of_pages(spec.huge_pages).reserved_page() == page_size
    };
    let spec = job.arenas.as_ref().filter(uses_these_pages);
    let Some(spec) = spec.filter(|_| context.kept_arenas.is_empty()) else {
        return banks;
    };
    let page = Layout::of_pages(spec.huge_pages).page_bytes();
    let nodes: NodeSet = tasks.iter().map(|task| &task.memory.nodes).collect();
    let sharers = |node| {
        tasks
            .iter()
            .filter(|task| task.memory.nodes.contains(node))
            .count()
    };
    let pages = match spec.budget {
        Budget::Bytes(size) if spec.per.is_even() => {
            (size.0 / page).div_ceil(nodes.len().max(1) as u64)
        }
        _ => nodes.iter().map(sharers).max().unwrap_or(0) as u64,
    };
    banks.saturating_add(pages.saturating_mul(page))
}
