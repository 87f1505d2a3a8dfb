//! The nodes that are a GPU's memory.

use super::devices;
use super::files::{Files, field};
use super::gpus::NVIDIA_GPUS;
use super::nodes::DIRECTORY;
use crate::classify::is_grace_gpu;
use crate::{CpuSet, MemoryKind, Node, Vendor};

/// The distance that the kernel reports between nodes when firmware gives none. A node that is
/// nearer than this is memory on the processor's own package, and so not a GPU's.
const REMOTE: u32 = 20;

/// Sets the kind and the local CPUs of the nodes that are a GPU's memory.
pub(super) fn mark(files: &Files<'_>, nodes: &mut [Node], distances: Option<&[Vec<u32>]>) {
    mark_named(files, nodes);

    // The driver's list is incomplete. It has only the first of a GPU's eight nodes, none under
    // MIG, and none for a GPU outside the container. So on a machine whose GPUs have nodes, every
    // remote node without CPUs and without a kind is taken for GPU memory.
    let distance = |from: usize, to: usize| distances.map_or(REMOTE, |rows| rows[from][to]);
    let homes: Vec<usize> = (0..nodes.len())
        .filter(|&index| !nodes[index].home_cpus.is_empty())
        .collect();
    let nearest_home = |index| homes.iter().map(|&home| distance(index, home)).min();
    let unexplained: Vec<usize> = (0..nodes.len())
        .filter(|&index| nodes[index].kind.is_none() && nearest_home(index) >= Some(REMOTE))
        .filter(|index| !homes.contains(index))
        .collect();
    let named_any = nodes.iter().any(|node| node.kind == Some(MemoryKind::Gpu));
    if unexplained.is_empty() || !(named_any || has_grace_gpu(files)) {
        return;
    }
    for index in unexplained {
        // A node whose CPUs are all offline still has links to them, and is ordinary memory.
        let offline: Option<CpuSet> =
            files.numbered(&format!("{DIRECTORY}/node{}", nodes[index].id), "cpu");
        if offline.is_some_and(|cpus| !cpus.is_empty()) {
            nodes[index].kind = Some(MemoryKind::Dram);
            continue;
        }
        nodes[index].kind = Some(MemoryKind::Gpu);
        if nodes[index].cpus.is_empty() {
            let nearest = homes
                .iter()
                .filter(|&&home| Some(distance(index, home)) == nearest_home(index));
            nodes[index].cpus = nearest.map(|&home| &nodes[home].home_cpus).collect();
        }
    }
}

/// Marks the node that NVIDIA's driver names in each GPU's `numa_status`.
fn mark_named(files: &Files<'_>, nodes: &mut [Node]) {
    for gpu in files.list(NVIDIA_GPUS).unwrap_or_default() {
        let status = files
            .text(&format!("{NVIDIA_GPUS}/{gpu}/numa_status"))
            .unwrap_or_default();
        let id = field(&status, "Node").and_then(|id| id.parse().ok());
        if let Some(node) = super::nodes::cpuless_node(nodes, id) {
            node.kind = Some(MemoryKind::Gpu);
            node.cpus = devices::local_cpus(files, &files.follow(devices::DIRECTORY, &gpu))
                .unwrap_or_default();
        }
    }
}

/// Scans the PCI bus itself, since devices are not read for a job that needs none.
fn has_grace_gpu(files: &Files<'_>) -> bool {
    let names = files.list(devices::DIRECTORY).unwrap_or_default();
    names.iter().any(|name| {
        let directory = files.follow(devices::DIRECTORY, name);
        let id = |file| devices::pci_id(files, &directory, file);
        let vendor = id("vendor").map(Vendor);
        vendor == Some(Vendor::NVIDIA) && is_grace_gpu(vendor, id("device"))
    })
}
