//! Checks the memory of one host's tasks.

use std::collections::BTreeMap;

use pinfold_topo_model::{Level, MemoryKind, Node, NodeId, NodeSet};

use super::{Fault, Host};
use crate::{ByteSize, Charge, MemoryPolicy, NodeChoice, Task};

pub(super) fn check(host: Host, faults: &mut Vec<Fault>) {
    let topology = host.topology;
    let with_memory: NodeSet = topology
        .nodes()
        .iter()
        .filter(|node| node.bytes != Some(0))
        .map(|node| node.id)
        .collect();
    let usable = &with_memory & topology.allowed_nodes();
    for (place, task) in host.tasks.iter().enumerate() {
        faults.extend(policy_fault(host, &usable, place, task));
        faults.extend(charge_faults(host, task));
    }
    check_capacity(host, faults);
}

fn policy_fault(host: Host, usable: &NodeSet, place: usize, task: &Task) -> Option<Fault> {
    let job = host.job;
    let request = job.mem_policy.clone().unwrap_or_default();
    let (rank, planned, nodes) = (task.rank, task.memory.policy, &task.memory.nodes);
    let all: NodeSet = nodes
        .iter()
        .chain(task.charges.iter().map(|charge| charge.node))
        .collect();
    if !all.is_subset(usable) {
        return Some(Fault::UnusableNodes {
            rank,
            nodes: &all - usable,
        });
    }
    if planned != request.policy {
        let dropped = job.best_effort && planned == MemoryPolicy::FirstTouch;
        return (!dropped).then_some(Fault::WrongPolicy {
            rank,
            asked: request.policy,
            planned,
        });
    }
    if !planned.takes_nodes() {
        return None;
    }
    if nodes.is_empty() {
        return Some(Fault::NoNodes { rank });
    }

    let listed = job.node_list.get(place % job.node_list.len().max(1));
    let asked = listed.map_or(request.nodes, |nodes| NodeChoice::Listed(nodes.clone()));
    let as_asked = has_nodes_as_asked(host, usable, task, &asked);
    // A resized job's bind follows its pages, and a moved fractional job keeps its first policy.
    let has_old_pages = planned == MemoryPolicy::Bind && !task.charges.is_empty();
    let has_old_nodes = host.plan.resized && (has_old_pages || job.millicpus.is_some());
    (!as_asked && !job.best_effort && !has_old_nodes).then(|| Fault::WrongNodes {
        rank,
        asked,
        planned: nodes.clone(),
    })
}

fn has_nodes_as_asked(host: Host, usable: &NodeSet, task: &Task, asked: &NodeChoice) -> bool {
    let (topology, nodes) = (host.topology, &task.memory.nodes);
    let kind_of = |id: NodeId| {
        let kind = topology.node(id).and_then(|node| node.kind);
        kind.unwrap_or(MemoryKind::Dram)
    };
    let is_ordinary = |&id: &NodeId| kind_of(id) != MemoryKind::Gpu;
    let ordinary: NodeSet = usable.iter().filter(is_ordinary).collect();
    match asked {
        NodeChoice::Listed(listed) => nodes == listed,
        NodeChoice::All => *nodes == ordinary,
        NodeChoice::Kind(kind) => nodes.iter().all(|id| kind_of(id) == *kind),
        NodeChoice::Own => {
            let cpus = host.cpus(task);
            let own_node = |cpu| {
                let id = NodeId(topology.domain_of(Level::Numa, cpu)?.os_id?);
                ordinary.contains(id).then_some(id)
            };
            let own: NodeSet = cpus.iter().filter_map(own_node).collect();
            // A CPU whose own node has no usable memory may use any ordinary node.
            match cpus.iter().all(|cpu| own_node(cpu).is_some()) {
                true => *nodes == own,
                false => own.is_subset(nodes) && nodes.is_subset(&ordinary),
            }
        }
    }
}

fn charge_faults(host: Host, task: &Task) -> impl Iterator<Item = Fault> {
    host.job.demands().filter_map(move |(page_size, asked)| {
        let counted = task.charges.iter().filter(|charge| {
            charge.page_size == page_size
                && (host.job.may_spill()
                    || host.plan.resized
                    || task.memory.nodes.contains(charge.node))
        });
        let planned = counted.fold(0, |sum: u64, charge| sum.saturating_add(charge.bytes));
        (planned != asked).then_some(Fault::WrongCharge {
            rank: task.rank,
            asked: ByteSize(asked),
            planned: ByteSize(planned),
        })
    })
}

fn check_capacity(host: Host, faults: &mut Vec<Fault>) {
    faults.extend(
        overfull(host, &totals(host, [])).map(|(node, charged, capacity)| Fault::NodeOverfull {
            node,
            charged,
            capacity,
        }),
    );
    let charged = host
        .job
        .memory
        .map_or(0, |each| each.0.saturating_mul(host.tasks.len() as u64));
    if let Some(limit) = host
        .topology
        .memory_limit()
        .filter(|&limit| charged > limit)
    {
        faults.push(Fault::PastMemoryLimit {
            charged: ByteSize(charged),
            limit: ByteSize(limit),
        });
    }
}

/// Bytes by node and, for huge pages, page size.
type Totals = BTreeMap<(NodeId, Option<ByteSize>), u64>;

/// The charges of the host's tasks and `more`, added up.
pub(super) fn totals(host: Host, more: impl IntoIterator<Item = Charge>) -> Totals {
    let mut totals = Totals::new();
    for charge in host
        .tasks
        .iter()
        .flat_map(|task| &task.charges)
        .copied()
        .chain(more)
    {
        let total = totals.entry((charge.node, charge.page_size)).or_default();
        *total = total.saturating_add(charge.bytes);
    }
    totals
}

/// Each node that is charged more than it has, with both amounts.
pub(super) fn overfull(
    host: Host,
    totals: &Totals,
) -> impl Iterator<Item = (NodeId, ByteSize, ByteSize)> {
    totals
        .iter()
        .filter_map(move |(&(node, page_size), &taken)| {
            let most = capacity(host.topology.node(node)?, page_size)?;
            (taken > most).then_some((node, ByteSize(taken), ByteSize(most)))
        })
}

/// A node's bytes in pages of one size, or `None` if its size is unknown.
pub(super) fn capacity(node: &Node, page_size: Option<ByteSize>) -> Option<u64> {
    let pools = node
        .huge_pages
        .iter()
        .filter(|pool| page_size.is_none_or(|size| size.0 == pool.page_bytes));
    let pooled = pools
        .map(|pool| pool.total.saturating_mul(pool.page_bytes))
        .fold(0, u64::saturating_add);
    node.bytes.map(|bytes| {
        if page_size.is_some() {
            pooled
        } else {
            bytes.saturating_sub(pooled)
        }
    })
}
