//! Resolves the contradictions in a description and fills in its defaults, for
//! [`Topology::new`](crate::Topology::new).

use std::collections::BTreeMap;

use crate::classify::{is_grace_gpu, mark_accelerators};
use crate::nesting::Nesting;
use crate::{
    CpuSet, Description, DeviceKind, Domain, Id, Level, MemoryKind, Node, NodeId, NodeSet,
    TopologyError,
};

/// Of two domains that overlap without nesting, the one whose level is first here is kept.
const MOST_TRUSTED_FIRST: [Level; 9] = [
    Level::Core,
    Level::Numa,
    Level::Package,
    Level::L1,
    Level::L2,
    Level::L3,
    Level::Die,
    Level::Cluster,
    Level::Board,
];

pub(crate) fn check_limit<I: Id>(id: I) -> Result<(), TopologyError> {
    if id.get() < I::LIMIT {
        return Ok(());
    }
    Err(TopologyError::TooLarge {
        noun: I::NOUN,
        id: id.get(),
        limit: I::LIMIT,
    })
}

/// Sorts the NUMA nodes, removes their offline CPUs, and drops distances of the wrong shape.
pub(crate) fn nodes(facts: &mut Description) -> Result<(), TopologyError> {
    if facts.nodes.is_empty() {
        facts.nodes.push(Node::new(NodeId(0), facts.cpus.clone()));
    }
    facts.nodes.sort_by_key(|node| node.id);
    if let Some(pair) = facts.nodes.windows(2).find(|pair| pair[0].id == pair[1].id) {
        return Err(TopologyError::DuplicateNode(pair[0].id));
    }
    for node in &mut facts.nodes {
        check_limit(node.id)?;
        node.home_cpus &= &facts.cpus;
        node.cpus &= &facts.cpus;
        node.cpus |= &node.home_cpus;
        node.huge_pages.sort_by_key(|pool| pool.page_bytes);
    }
    let count = facts.nodes.len();
    let wrong_shape =
        |rows: &mut Vec<Vec<u32>>| rows.len() != count || rows.iter().any(|row| row.len() != count);
    if facts.distances.take_if(wrong_shape).is_some() {
        facts
            .dropped
            .push(format!("the distances, which are not {count} by {count}"));
    }
    // Distances mean nothing on a machine with one node.
    facts.distances.take_if(|_| count == 1);
    Ok(())
}

/// Gives each CPU a home among its local nodes. Prefers DRAM, then the node with the fewest CPUs,
/// then the lowest id.
fn infer_homes(nodes: &mut [Node]) {
    let mut candidates: Vec<&mut Node> = nodes.iter_mut().collect();
    candidates.sort_by_key(|node| (node.kind.unwrap_or(MemoryKind::Dram), node.cpus.len()));
    let mut with_home = CpuSet::new();
    for node in candidates {
        node.home_cpus = CpuSet::new();
        if node.cpus.is_disjoint(&with_home) {
            node.home_cpus = node.cpus.clone();
            with_home |= &node.cpus;
        }
    }
}

/// Takes the domains out of `facts`, and returns those that nest with the more trusted ones.
pub(crate) fn domains(facts: &mut Description) -> (BTreeMap<Level, Vec<Domain>>, Nesting) {
    let mut given = std::mem::take(&mut facts.domains);
    let mut nesting = Nesting::new(&facts.cpus);
    let mut kept = BTreeMap::new();
    for level in MOST_TRUSTED_FIRST {
        let domains = match level {
            Level::Numa => home_domains(&facts.nodes),
            _ => given.remove(&level).unwrap_or_default(),
        };
        let mut domains = keep_nesting(level, domains, &mut nesting, facts);
        if level == Level::Numa && domains.is_empty() {
            infer_homes(&mut facts.nodes);
            domains = keep_nesting(level, home_domains(&facts.nodes), &mut nesting, facts);
        }
        kept.insert(level, domains);
    }

    let home_nodes: NodeSet = kept[&Level::Numa]
        .iter()
        .filter_map(|domain| domain.os_id)
        .map(NodeId)
        .collect();
    for node in &mut facts.nodes {
        if !home_nodes.contains(node.id) {
            node.home_cpus = CpuSet::new();
        }
        // A node's local CPUs also stay together in the logical order, if they nest with the rest.
        nesting.insert(&node.cpus);
    }
    (kept, nesting)
}

fn home_domains(nodes: &[Node]) -> Vec<Domain> {
    let home = |node: &Node| Domain {
        os_id: Some(node.id.0),
        ..Domain::new(node.home_cpus.clone())
    };
    nodes.iter().map(home).collect()
}

/// Removes offline CPUs from the domains of one level, and keeps the domains that nest. Each of the
/// others is reported in `facts.dropped`.
fn keep_nesting(
    level: Level,
    mut domains: Vec<Domain>,
    nesting: &mut Nesting,
    facts: &mut Description,
) -> Vec<Domain> {
    let mut covered = CpuSet::new();
    domains.retain_mut(|Domain { cpus, .. }| {
        *cpus &= &facts.cpus;
        if cpus.is_empty() {
            return false;
        }
        if cpus.is_disjoint(&covered) && nesting.insert(cpus) {
            covered |= cpus;
            return true;
        }
        // A saved machine has its homes inferred again, and must not report a conflict twice.
        let conflict = format!("{level} with CPUs {cpus}, which overlaps another domain");
        if level != Level::Numa || !facts.dropped.contains(&conflict) {
            facts.dropped.push(conflict);
        }
        false
    });
    domains
}

/// Leaves each CPU only in the slowest kind that lists it. A uniform machine gets a single kind.
pub(crate) fn kinds(facts: &mut Description) {
    let mut unclaimed = facts.cpus.clone();
    facts.cpu_kinds.retain_mut(|kind| {
        *kind &= &unclaimed;
        unclaimed -= kind;
        !kind.is_empty()
    });
    if facts.cpu_kinds.len() < 2 {
        facts.cpu_kinds = vec![facts.cpus.clone()];
    }
}

/// Sorts the devices, decides which compute and which are on the fabric, and removes their
/// offline CPUs. A device that is then local to no CPU is local to all.
pub(crate) fn devices(facts: &mut Description) -> Result<(), TopologyError> {
    let devices = facts.devices.as_deref_mut().unwrap_or_default();
    devices.sort_by_key(|device| device.pci);
    if let Some(pair) = devices.windows(2).find(|pair| pair[0].pci == pair[1].pci) {
        return Err(TopologyError::DuplicateDevice(pair[0].pci));
    }
    mark_accelerators(devices);
    if devices
        .iter()
        .any(|device| is_grace_gpu(device.vendor, device.product))
    {
        mark_grace_gpu_memory(&mut facts.nodes);
    }
    for device in devices.iter_mut() {
        if device.hidden || device.kind == DeviceKind::Nic {
            device.partitions.clear();
        }
        device.normalize_ports();
        device.cpus &= &facts.cpus;
        if device.cpus.is_empty() {
            device.cpus = facts.cpus.clone();
        }
    }
    crate::nic::mark_too_slow_for_fabric(devices);
    Ok(())
}

/// A file that was written without asking NVIDIA's driver shows a Grace GPU's memory as nodes that
/// are home to no CPU, either as HBM or without a kind.
fn mark_grace_gpu_memory(nodes: &mut [Node]) {
    for node in nodes {
        if node.home_cpus.is_empty() && matches!(node.kind, None | Some(MemoryKind::Hbm)) {
            node.kind = Some(MemoryKind::Gpu);
        }
    }
}
