//! NUMA nodes: their memory, their distances, and the CPUs to which they are local.

use super::files::{Files, SetFile};
use super::gpu_memory;
use crate::{CpuSet, Description, HugePages, MemoryKind, Node, NodeId, NodeSet, ReadError};

pub(super) const DIRECTORY: &str = "sys/devices/system/node";

pub(super) fn describe(files: &Files<'_>, facts: &mut Description) {
    let ids: NodeSet = files
        .cpulist(&format!("{DIRECTORY}/online"))
        .or_else(|| files.numbered(DIRECTORY, "node"))
        .unwrap_or_default();
    if ids.is_empty() {
        let mut node = Node::new(NodeId(0), facts.cpus.clone());
        read_memory(files, &mut node, "proc/meminfo", "sys/kernel/mm/hugepages");
        facts.nodes.push(node);
        return;
    }

    let own_cpus = SetFile::new(&["cpumap", "cpulist"]);
    for id in &ids {
        let directory = format!("{DIRECTORY}/node{id}");
        let mut node = Node::new(
            id,
            &own_cpus.read(files, &directory).unwrap_or_default() & &facts.cpus,
        );
        node.home_cpus = node.cpus.clone();
        read_memory(
            files,
            &mut node,
            &format!("{directory}/meminfo"),
            &format!("{directory}/hugepages"),
        );
        facts.nodes.push(node);
    }
    if let [only] = &mut facts.nodes[..] {
        if only.cpus.is_empty() {
            only.cpus = facts.cpus.clone();
        }
        return;
    }
    facts.distances = read_distances(files, &ids, &mut facts.dropped);
    attach_to_initiators(files, &mut facts.nodes);
    if facts.nodes.iter().any(|node| node.home_cpus.is_empty()) {
        mark_dax_memory(files, &mut facts.nodes);
        gpu_memory::mark(files, &mut facts.nodes, facts.distances.as_deref());
        mark_hbm_and_dram(files, &mut facts.nodes);
        if let Some(distances) = &facts.distances {
            attach_to_nearest(&mut facts.nodes, distances);
        }
    }
}

fn read_memory(files: &Files<'_>, node: &mut Node, meminfo: &str, pools: &str) {
    let text = files.text(meminfo).unwrap_or_default();
    let bytes = |key: &str| {
        let value = text[text.find(key)? + key.len()..].lines().next()?;
        let kibibytes = value
            .trim()
            .strip_suffix("kB")
            .and_then(|number| number.trim().parse::<u64>().ok());
        let bytes = kibibytes.and_then(|kibibytes| kibibytes.checked_mul(1024));
        files.check(
            meminfo,
            bytes.ok_or_else(|| format!("{key} is not followed by a size in kB")),
        )
    };
    node.bytes = bytes("MemTotal:");
    node.free_bytes = bytes("MemFree:");
    let caches = ["Active(file):", "Inactive(file):", "SReclaimable:"];
    node.reclaimable_bytes = caches
        .into_iter()
        .filter_map(bytes)
        .reduce(u64::saturating_add);

    for name in files.list(pools).unwrap_or_default() {
        let pool = || {
            let kibibytes: u64 = name
                .strip_prefix("hugepages-")?
                .strip_suffix("kB")?
                .parse()
                .ok()?;
            let count = |file| files.number(&format!("{pools}/{name}/{file}"));
            let total = count("nr_hugepages")?;
            Some(HugePages {
                page_bytes: kibibytes.checked_mul(1024)?,
                total,
                free: if total == 0 {
                    0
                } else {
                    count("free_hugepages").unwrap_or(total)
                },
            })
        };
        node.huge_pages.extend(pool());
    }
}

/// Column `k` of each row is the `k`-th online node, whatever its id.
fn read_distances(
    files: &Files<'_>,
    ids: &NodeSet,
    dropped: &mut Vec<String>,
) -> Option<Vec<Vec<u32>>> {
    let count = ids.len();
    let mut rows = Vec::with_capacity(count);
    for (index, id) in ids.iter().enumerate() {
        let path = format!("{DIRECTORY}/node{id}/distance");
        let row: Result<Vec<u32>, _> = files
            .text(&path)?
            .split_whitespace()
            .take(count + 1)
            .map(str::parse)
            .collect();
        let mut row = row
            .map_err(|_| files.fail(ReadError::invalid(&path, "it is not a row of numbers")))
            .ok()?;
        // Extra columns belong to offline nodes, and can be cut off only if they come last. If they
        // do not, the node's distance to itself, the least of its row, is in the wrong column.
        let shifted = row.len() > count && row.iter().min() != Some(&row[index]);
        if row.len() < count || shifted {
            dropped.push(format!(
                "the distances, as node {id}'s do not match the {count} online nodes"
            ));
            return None;
        }
        row.truncate(count);
        rows.push(row);
    }
    Some(rows)
}

/// Makes each node local to the CPUs of its initiators: the nodes that, according to the firmware's
/// HMAT, reach its memory best.
fn attach_to_initiators(files: &Files<'_>, nodes: &mut [Node]) {
    for index in 0..nodes.len() {
        let id = nodes[index].id;
        let read = |class| {
            files.numbered(
                &format!("{DIRECTORY}/node{id}/access{class}/initiators"),
                "node",
            )
        };
        let initiators: NodeSet = read(1).or_else(|| read(0)).unwrap_or_default();
        let named = nodes.iter().filter(|node| initiators.contains(node.id));
        let cpus: CpuSet = named.map(|node| &node.home_cpus).collect();
        nodes[index].cpus |= &cpus;
    }
}

/// The node with this id, if it is home to no CPU.
pub(super) fn cpuless_node(nodes: &mut [Node], id: Option<u32>) -> Option<&mut Node> {
    nodes
        .iter_mut()
        .find(|node| Some(node.id.0) == id && node.home_cpus.is_empty())
}

/// Marks persistent and CXL memory. The kernel does not report a node's kind of memory, but the
/// path of the DAX device behind the node shows its bus.
fn mark_dax_memory(files: &Files<'_>, nodes: &mut [Node]) {
    const DAX: &str = "sys/bus/dax/devices";
    for name in files.list(DAX).unwrap_or_default() {
        let path = files.follow(DAX, &name);
        if let Some(node) = cpuless_node(nodes, files.number(&format!("{path}/target_node"))) {
            if path.contains("/ndbus") {
                node.kind = Some(MemoryKind::Persistent);
            } else if path.contains("/decoder") {
                node.kind = Some(MemoryKind::Cxl);
            }
        }
    }
}

/// Marks a node without CPUs as HBM if the firmware gives it more bandwidth than its CPUs' home
/// nodes. If any node then has a kind, the home nodes are marked as DRAM.
fn mark_hbm_and_dram(files: &Files<'_>, nodes: &mut [Node]) {
    let bandwidth = |node: &Node| {
        let read = |class| {
            files.number(&format!(
                "{DIRECTORY}/node{}/access{class}/initiators/read_bandwidth",
                node.id
            ))
        };
        read(1)
            .or_else(|| read(0))
            .filter(|&bandwidth: &u64| bandwidth > 0)
    };
    let bandwidths: Vec<_> = nodes.iter().map(bandwidth).collect();
    for (index, own) in bandwidths.iter().enumerate() {
        let node = &nodes[index];
        let beside = nodes
            .iter()
            .zip(&bandwidths)
            .filter(|(other, _)| !other.home_cpus.is_disjoint(&node.cpus));
        let ordinary = beside.filter_map(|(_, bandwidth)| *bandwidth).max();
        if node.kind.is_none()
            && ordinary.is_some_and(|ordinary| *own > Some(ordinary))
            && node.home_cpus.is_empty()
        {
            nodes[index].kind = Some(MemoryKind::Hbm);
        }
    }

    if nodes.iter().any(|node| node.kind.is_some()) {
        let ordinary = nodes
            .iter_mut()
            .filter(|node| !node.home_cpus.is_empty() && node.has_memory());
        ordinary.for_each(|node| node.kind = Some(MemoryKind::Dram));
    }
}

/// Gives a node that is still local to no CPU the CPUs of its nearest nodes, unless all other nodes
/// are equally far.
fn attach_to_nearest(nodes: &mut [Node], distances: &[Vec<u32>]) {
    for (index, row) in distances.iter().enumerate() {
        let others = || (0..row.len()).filter(|&other| other != index);
        let least = others().map(|other| row[other]).min().unwrap_or(0);
        if nodes[index].cpus.is_empty()
            && least > row[index]
            && others().any(|other| row[other] > least)
        {
            nodes[index].cpus = others()
                .filter(|&other| row[other] == least)
                .map(|other| &nodes[other].cpus)
                .collect();
        }
    }
}
