//! The sixth pass: charges each task's `memory` and `huge_memory` to its NUMA nodes, using a
//! maximum [`flow`]. Other passes also use this file to learn how much of a node is unallocated.

use pinfold_topo_model::{HugePages, Node, NodeId, NodeSet, Topology};

use super::flow::{self, Flow};
use super::memory_policy::spill_nodes;
use super::{Context, Log, resources};
use crate::explain::Choice;
use crate::ledger::Bytes;
use crate::{ByteSize, Charge, MemoryPolicy, Note, Reason, Task, layout};

/// A node's index in [`Topology::nodes`].
pub(super) fn index(topology: &Topology, node: NodeId) -> Option<usize> {
    topology
        .nodes()
        .binary_search_by_key(&node, |node| node.id)
        .ok()
}

pub(super) fn indexes(topology: &Topology, nodes: &NodeSet) -> Vec<usize> {
    nodes
        .iter()
        .filter_map(|node| index(topology, node))
        .collect()
}

/// The bytes of a node that neither other jobs nor arenas kept in a resize hold. A node of unknown
/// size never runs out.
pub(crate) fn unallocated(context: Context, node: &Node, page_size: Option<ByteSize>) -> u64 {
    let amount = |bytes: &Bytes| bytes.get(&(node.id, page_size)).copied().unwrap_or(0);
    let (whole, unused) = capacity(node, page_size);
    let unused = if context.held.assume_idle {
        whole
    } else {
        unused
    };
    let whole = context.held.budget.as_ref().map_or(whole, amount);
    let is_here = |kept: &&Charge| (kept.node, kept.page_size) == (node.id, page_size);
    let arenas = context.kept_arenas.iter().filter(is_here);
    let left = arenas.fold(whole, |left, kept| left.saturating_sub(kept.bytes));
    // Other jobs may not have touched their pages yet, and programs outside the ledger may use
    // some. So take the lower of the kernel's count and the ledger's.
    unused.min(left.saturating_sub(amount(&context.held.memory)))
}

/// A node's total and unused bytes in pages of one size. Ordinary memory is never limited by what
/// is in use, because that changes by the second and a plan must not.
pub(crate) fn capacity(node: &Node, page_size: Option<ByteSize>) -> (u64, u64) {
    let Some(bytes) = node.bytes else {
        return (u64::MAX, u64::MAX);
    };
    let pools = (node.huge_pages.iter())
        .filter(|pool| page_size.is_none_or(|size| size.0 == pool.page_bytes));
    let sum = |pages: fn(&HugePages) -> u64| {
        let sizes = pools
            .clone()
            .map(|pool| pages(pool).saturating_mul(pool.page_bytes));
        sizes.fold(0, u64::saturating_add)
    };
    match page_size {
        Some(_) => (sum(|pool| pool.total), sum(|pool| pool.free)),
        None => (bytes.saturating_sub(sum(|pool| pool.total)), u64::MAX),
    }
}

/// By node, the [`unallocated`] bytes less those that the job's own tasks keep in a resize.
pub(super) fn unallocated_by_node(context: Context, page_size: Option<ByteSize>) -> Vec<u64> {
    let Context { topology, job, .. } = context;
    let nodes = topology.nodes().iter();
    let mut left = Vec::from_iter(nodes.map(|node| unallocated(context, node, page_size)));
    for (_, bytes) in job.demands().filter(|demand| demand.0 == page_size) {
        let old_tasks = context.old_tasks.iter();
        for charge in old_tasks.flat_map(|task| kept(task, page_size, bytes)) {
            if let Some(node) = index(topology, charge.node) {
                left[node] = left[node].saturating_sub(charge.bytes);
            }
        }
    }
    left
}

/// The old charges that a resized task keeps, up to the `bytes` that it now asks for.
pub(super) fn kept(
    before: &Task,
    page_size: Option<ByteSize>,
    mut bytes: u64,
) -> impl Iterator<Item = Charge> {
    let charges = before
        .charges
        .iter()
        .filter(move |charge| charge.page_size == page_size);
    let trimmed = charges.map(move |&charge| {
        let part = charge.bytes.min(bytes);
        bytes -= part;
        Charge {
            bytes: part,
            ..charge
        }
    });
    trimmed.filter(|charge| charge.bytes > 0)
}

pub(super) fn within_cgroup_limit(context: Context, tasks: usize) -> Result<(), Reason> {
    let needed = context
        .job
        .memory
        .map(|each| ByteSize(each.0.saturating_mul(tasks as u64)));
    let available = needed.and_then(|_| context.held.left_in_cgroup(context.topology));
    match needed.zip(available.map(ByteSize)) {
        Some((needed, available)) if needed > available => {
            Err(Reason::MemoryLimit { needed, available })
        }
        _ => Ok(()),
    }
}

/// The refusal for tasks whose `nodes` are too small. `left` has the free bytes, by node index.
pub(super) fn too_little(
    context: Context,
    tasks: usize,
    page_size: Option<ByteSize>,
    each: u64,
    nodes: &[usize],
    left: &[u64],
) -> Reason {
    Reason::TooLittleMemory {
        tasks: tasks as u32,
        each: ByteSize(each),
        nodes: nodes
            .iter()
            .map(|&node| context.topology.nodes()[node].id)
            .collect(),
        available: ByteSize(resources::sum(left, nodes)),
        largest: ByteSize(nodes.iter().map(|&node| left[node]).max().unwrap_or(0)),
        page_size,
    }
}

/// Charges each task's memory to NUMA nodes. The tasks' nodes must be chosen already.
pub(super) fn charge(context: Context, tasks: &mut [Task], log: &mut Log) -> Result<(), Reason> {
    let mut total = None;
    for (page_size, bytes) in context.job.demands() {
        // Try to leave enough of each node for arenas and banks. Use that too only if the tasks
        // need it.
        let all = unallocated_by_node(context, page_size);
        let for_arenas = layout::least_on_each_node(context, tasks, page_size);
        let after_arenas = Vec::from_iter(all.iter().map(|left| left.saturating_sub(for_arenas)));
        if for_arenas == 0 || charge_kind(context, tasks, page_size, bytes, &after_arenas).is_err()
        {
            charge_kind(context, tasks, page_size, bytes, &all)?;
        }
        total = Some(bytes.saturating_add(total.unwrap_or(0)));
    }
    let Some(total) = total else { return Ok(()) };
    log.choices.push(Choice::Charged(ByteSize(total)));
    for task in tasks {
        let is_elsewhere = |charge: &&Charge| !task.memory.nodes.contains(charge.node);
        let elsewhere = task.charges.iter().filter(is_elsewhere);
        let nodes: NodeSet = elsewhere.clone().map(|charge| charge.node).collect();
        let bytes = elsewhere.map(|charge| charge.bytes);
        let bytes = ByteSize(bytes.fold(0, u64::saturating_add));
        // The kernel kills a task that outgrows its bound nodes, so `bind` must include those that
        // it spills to. Other policies spill by themselves.
        if task.memory.policy == MemoryPolicy::Bind {
            task.memory.nodes |= &nodes;
        }
        let local_rank = task.local_rank;
        log.notes.extend((bytes.0 > 0).then_some(Note::Spilled {
            local_rank,
            bytes,
            nodes,
        }));
    }
    Ok(())
}

/// A task while one kind of its memory is being charged.
struct Pending<'t> {
    task: &'t mut Task,
    page_size: Option<ByteSize>,
    /// The indexes of its nodes.
    nodes: Vec<usize>,
    /// The pages that are not charged yet. Ordinary memory is counted in bytes.
    missing: u64,
}

impl Pending<'_> {
    /// Charges as many missing pages as possible, evenly over `nodes`, and takes them from `free`.
    fn charge(&mut self, topology: &Topology, nodes: &[usize], free: &mut [u64]) {
        let (page_size, charges) = (self.page_size, &mut self.task.charges);
        let mut parts = Vec::from_iter(nodes.iter().map(|&node| (node, 0)));
        self.missing = flow::take(free, &mut parts, self.missing, true);
        for (node, pages) in parts.into_iter().filter(|&(_, pages)| pages > 0) {
            let node = topology.nodes()[node].id;
            let bytes = pages * page_size.map_or(1, |size| size.0);
            let is_same = |old: &&mut Charge| (old.node, old.page_size) == (node, page_size);
            match charges.iter_mut().find(is_same) {
                Some(charge) => charge.bytes += bytes,
                None => charges.push(Charge {
                    node,
                    bytes,
                    page_size,
                }),
            }
        }
    }
}

/// Charges `each` bytes of one kind of memory per task, as evenly over its nodes as they allow.
fn charge_kind(
    context: Context,
    tasks: &mut [Task],
    page_size: Option<ByteSize>,
    each: u64,
    left: &[u64],
) -> Result<(), Reason> {
    let (topology, page) = (context.topology, page_size.map_or(1, |size| size.0));
    let mut pending = Vec::with_capacity(tasks.len());
    for (rank, task) in tasks.iter_mut().enumerate() {
        task.charges.retain(|charge| charge.page_size != page_size);
        let (old, mut missing) = (context.old_tasks.get(rank).into_iter(), each);
        for charge in old.flat_map(|old| kept(old, page_size, each)) {
            missing -= charge.bytes;
            task.charges.push(charge);
        }
        pending.push(Pending {
            nodes: indexes(topology, &task.memory.nodes),
            missing: missing / page,
            task,
            page_size,
        });
    }
    let free = left.iter().map(|left| left / page).collect();
    let mut free = charge_own_nodes(topology, &mut pending, free);

    // What a task's own nodes could not hold spills to the nearest others, if the job allows it.
    for short in 0..pending.len() {
        let (count, task) = (pending.len(), &mut pending[short]);
        if task.missing == 0 {
            continue;
        }
        let mut nodes = task.nodes.clone();
        if !context.job.may_spill() {
            let count = pending.iter().filter(|other| other.nodes == nodes).count();
            return Err(too_little(context, count, page_size, each, &nodes, left));
        }
        let others = spill_nodes(topology, &task.task.memory.nodes).into_iter();
        for other in others.filter_map(|node| index(topology, node)) {
            task.charge(topology, &[other], &mut free);
            nodes.push(other);
        }
        if task.missing > 0 {
            return Err(too_little(context, count, page_size, each, &nodes, left));
        }
    }
    Ok(())
}

/// Charges as much as possible to each task's own nodes. Returns the pages that stay `free`.
fn charge_own_nodes(topology: &Topology, tasks: &mut [Pending], free: Vec<u64>) -> Vec<u64> {
    // Tasks with the same nodes make one claim, and those with fewer nodes claim first.
    tasks.sort_by(|a, b| (a.nodes.len(), &a.nodes).cmp(&(b.nodes.len(), &b.nodes)));
    let (mut claimed, mut flow) = (vec![0; free.len()], Flow::even(free));
    for group in tasks.chunk_by(|a, b| a.nodes == b.nodes) {
        let pages = group.iter().map(|task| task.missing);
        flow.claim(&group[0].nodes, pages.fold(0, u64::saturating_add));
    }
    for (claim, group) in tasks.chunk_by_mut(|a, b| a.nodes == b.nodes).enumerate() {
        for &(node, pages) in flow.parts(claim) {
            claimed[node] = pages;
        }
        let nodes = group[0].nodes.clone();
        for task in group {
            task.charge(topology, &nodes, &mut claimed);
        }
    }
    flow.unclaimed
}
