//! Detects an incomplete copy of `sys/`, which would otherwise be read as a smaller machine.
//!
//! Nearly every file is optional, so a file counts as missing only if another file refers to it.

use super::files::Files;
use super::{cpus, nodes};
use crate::{CpuId, CpuSet, Description, Level, NodeSet, ReadError};

pub(super) fn check(files: &Files<'_>, facts: &Description) {
    if let Some(path) = missing_cpu(files, facts).or_else(|| missing_node(files, facts)) {
        files.fail(ReadError::invalid(
            path,
            "it is missing, so this copy of sys/ is incomplete",
        ));
    }
}

fn missing_cpu(files: &Files<'_>, facts: &Description) -> Option<String> {
    let directory = cpus::DIRECTORY;
    let list = format!("{directory}/online");
    let Some(online): Option<CpuSet> = files.cpulist(&list) else {
        // A kernel whose CPUs have links to nodes also has `cpu/online` and `node/`.
        let lost = !linked_nodes(files, facts.cpus.first()?).is_empty()
            && files.list(nodes::DIRECTORY).is_none();
        return lost.then_some(list);
    };
    if let Some(cpu) = (&online - &facts.cpus).first() {
        return Some(format!("{directory}/cpu{cpu}"));
    }
    let levels = [Level::Core, Level::Package].map(|level| facts.domains.get(&level));
    let domains = levels.into_iter().flatten().flatten();
    let placed: CpuSet = domains.map(|domain| &domain.cpus).collect();
    let cpu = (&online - &placed).first().filter(|_| !placed.is_empty())?;
    Some(format!("{directory}/cpu{cpu}/topology"))
}

fn missing_node(files: &Files<'_>, facts: &Description) -> Option<String> {
    let directory = nodes::DIRECTORY;
    let present: NodeSet = files.numbered(directory, "node").unwrap_or_default();
    let mut expected: NodeSet = facts.nodes.iter().map(|node| node.id).collect();
    if present.is_empty() {
        expected |= &linked_nodes(files, facts.cpus.last()?);
    }
    // A single node need not be there: a machine without `node/` is read as having one.
    let node = (&expected - &present)
        .first()
        .filter(|_| expected.len() > 1)?;
    Some(format!("{directory}/node{node}"))
}

/// The nodes that a CPU's directory has links to.
fn linked_nodes(files: &Files<'_>, cpu: CpuId) -> NodeSet {
    let directory = format!("{}/cpu{cpu}", cpus::DIRECTORY);
    files.numbered(&directory, "node").unwrap_or_default()
}
