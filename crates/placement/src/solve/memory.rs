//! Counts the memory that tasks ask for against their nodes.

use pinfold_topo_model::{HugePages, Node, NodeId, NodeSet, Topology};

use super::flow::{self, Flow};
use super::nodes::spill_nodes;
use super::{Context, Log, pools};
use crate::explain::Choice;
use crate::ledger::Bytes;
use crate::{ByteSize, Charge, MemoryPolicy, Note, Reason, Task, layout};

/// A node's place among the topology's.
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

/// What other jobs, and arenas that stay, leave of a node. One of unknown size never runs out.
pub(crate) fn room(context: Context, node: &Node, page_size: Option<ByteSize>) -> u64 {
    let amount = |bytes: &Bytes| bytes.get(&(node.id, page_size)).copied().unwrap_or(0);
    let (whole, unused) = capacity(node, page_size);
    let unused = if context.held.idle { whole } else { unused };
    let whole = context.held.budget.as_ref().map_or(whole, amount);
    let arenas = context
        .kept_arenas
        .iter()
        .filter(|kept| (kept.node, kept.page_size) == (node.id, page_size));
    let left = arenas.fold(whole, |left, kept| left.saturating_sub(kept.bytes));
    // What other jobs hold may or may not be in use yet, so neither count is enough alone.
    unused.min(left.saturating_sub(amount(&context.held.memory)))
}

/// How much a node has in pages of one size, and how much of that nothing uses. Ordinary memory
/// all counts as unused, since what is free changes by the second and a plan must not.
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

/// Node by node, the [`room`] less what the job's own tasks keep in a resize.
pub(super) fn left(context: Context, page_size: Option<ByteSize>) -> Vec<u64> {
    let Context {
        topology,
        job,
        before,
        ..
    } = context;
    let mut left: Vec<u64> = topology
        .nodes()
        .iter()
        .map(|node| room(context, node, page_size))
        .collect();
    for (_, bytes) in job.demands().filter(|demand| demand.0 == page_size) {
        for charge in before.iter().flat_map(|task| kept(task, page_size, bytes)) {
            if let Some(node) = index(topology, charge.node) {
                left[node] = left[node].saturating_sub(charge.bytes);
            }
        }
    }
    left
}

/// The charges that a task keeps if it now asks for `bytes`.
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

/// The refusal of tasks that can have the `nodes` with these indexes, on which so much is `left`.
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
        available: ByteSize(pools::sum(left, nodes)),
        largest: ByteSize(nodes.iter().map(|&node| left[node]).max().unwrap_or(0)),
        page_size,
    }
}

/// Charges the memory of tasks that have their nodes.
pub(super) fn charge(context: Context, tasks: &mut [Task], log: &mut Log) -> Result<(), Reason> {
    let mut total = None;
    for (page_size, bytes) in context.job.demands() {
        // Tasks leave the layout its part of each node, unless they cannot do without.
        let (all, spared) = (
            left(context, page_size),
            layout::least_on_each_node(context, tasks, page_size),
        );
        let sparing = Vec::from_iter(all.iter().map(|left| left.saturating_sub(spared)));
        if spared == 0 || charge_kind(context, tasks, page_size, bytes, &sparing).is_err() {
            charge_kind(context, tasks, page_size, bytes, &all)?;
        }
        total = Some(bytes.saturating_add(total.unwrap_or(0)));
    }
    let Some(total) = total else { return Ok(()) };
    log.choices.push(Choice::Charged(ByteSize(total)));
    for task in tasks {
        let elsewhere = task
            .charges
            .iter()
            .filter(|charge| !task.memory.nodes.contains(charge.node));
        let nodes: NodeSet = elsewhere.clone().map(|charge| charge.node).collect();
        let bytes = ByteSize(
            elsewhere
                .map(|charge| charge.bytes)
                .fold(0, u64::saturating_add),
        );
        // The kernel spills from any other policy by itself, but kills a bound task.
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

/// Divides one kind of memory, in its pages, as evenly over each task's nodes as they allow.
fn charge_kind(
    context: Context,
    tasks: &mut [Task],
    page_size: Option<ByteSize>,
    each: u64,
    left: &[u64],
) -> Result<(), Reason> {
    let (topology, page) = (context.topology, page_size.map_or(1, |size| size.0));
    let mut waiting: Vec<(Vec<usize>, u64, &mut Task)> = Vec::with_capacity(tasks.len());
    for (rank, task) in tasks.iter_mut().enumerate() {
        task.charges.retain(|charge| charge.page_size != page_size);
        let first = task.charges.len();
        task.charges.extend(
            context
                .before
                .get(rank)
                .into_iter()
                .flat_map(|before| kept(before, page_size, each)),
        );
        let kept: u64 = task.charges[first..]
            .iter()
            .map(|charge| charge.bytes)
            .sum();
        waiting.push((
            indexes(topology, &task.memory.nodes),
            (each - kept) / page,
            task,
        ));
    }
    let draw = |left: &mut [u64], nodes: &[usize], pages: u64, task: &mut Task| {
        let mut parts: Vec<(usize, u64)> = nodes.iter().map(|&node| (node, 0)).collect();
        let missing = flow::draw(left, &mut parts, pages, true);
        for (node, pages) in parts.into_iter().filter(|&(_, pages)| pages > 0) {
            let (node, bytes) = (topology.nodes()[node].id, pages * page);
            match task
                .charges
                .iter_mut()
                .find(|charge| (charge.node, charge.page_size) == (node, page_size))
            {
                Some(charge) => charge.bytes += bytes,
                None => task.charges.push(Charge {
                    node,
                    bytes,
                    page_size,
                }),
            }
        }
        missing
    };

    // Tasks with the same nodes make one claim, and those with a choice come after those without.
    waiting.sort_by(|a, b| (a.0.len(), &a.0).cmp(&(b.0.len(), &b.0)));
    let mut flow = Flow::even(left.iter().map(|left| left / page).collect());
    for group in waiting.chunk_by(|a, b| a.0 == b.0) {
        flow.claim(
            &group[0].0,
            group.iter().map(|task| task.1).fold(0, u64::saturating_add),
        );
    }
    let mut claimed = vec![0; left.len()];
    for (claim, group) in waiting.chunk_by_mut(|a, b| a.0 == b.0).enumerate() {
        flow.parts(claim)
            .iter()
            .for_each(|&(node, pages)| claimed[node] = pages);
        for (nodes, missing, task) in group {
            *missing = draw(&mut claimed, nodes, *missing, task);
        }
    }

    let rivals = |waiting: &[(Vec<usize>, _, _)], nodes| {
        waiting.iter().filter(|task| task.0 == nodes).count()
    };
    for short in 0..waiting.len() {
        let (nodes, missing @ 1.., task) = &mut waiting[short] else {
            continue;
        };
        if !context.job.may_spill() {
            let nodes = nodes.clone();
            return Err(too_little(
                context,
                rivals(&waiting, nodes.clone()),
                page_size,
                each,
                &nodes,
                left,
            ));
        }
        let others = spill_nodes(topology, &task.memory.nodes).into_iter();
        for other in others.filter_map(|node| index(topology, node)) {
            *missing = draw(&mut flow.left, &[other], *missing, task);
            nodes.push(other);
        }
        if *missing > 0 {
            let nodes = nodes.clone();
            return Err(too_little(
                context,
                waiting.len(),
                page_size,
                each,
                &nodes,
                left,
            ));
        }
    }
    Ok(())
}
