//! A machine in the form of a `.facts.json` file.

use anyhow::{Context, Result, ensure};
use pinfold::{CpuSet, Level, Topology};
use serde_json::{Value, json};

pub(super) fn of(topology: &Topology) -> Value {
    let sets = |level| {
        let mut sets: Vec<&CpuSet> = topology
            .domains(level)
            .iter()
            .map(|domain| &domain.cpus)
            .collect();
        sets.sort_by_key(|cpus| cpus.first());
        sets
    };
    let nodes = topology.nodes();
    let numa = nodes
        .iter()
        .map(|node| json!({"id": node.id, "cpus": node.cpus, "bytes": node.bytes.unwrap_or(0)}));
    let distances = nodes
        .iter()
        .flat_map(|from| nodes.iter().map(|to| topology.distance(from.id, to.id)));
    let devices = topology.devices().map(|devices| {
        let entries = devices
            .iter()
            .map(|device| json!({"pci": device.pci, "kind": device.kind, "cpus": device.cpus}));
        Value::from_iter(entries)
    });
    json!({
        "cpus": topology.cpus(),
        "allowed_cpus": topology.allowed_cpus(),
        "allowed_nodes": topology.allowed_nodes(),
        "packages": sets(Level::Package),
        "cores": sets(Level::Core),
        "l2": sets(Level::L2),
        "l3": sets(Level::L3),
        "numa": Value::from_iter(numa),
        "distances": distances.collect::<Option<Vec<_>>>(),
        "cpu_kinds": Some(topology.cpu_kinds()).filter(|kinds| kinds.len() > 1),
        "devices": devices,
        "logical_order": topology.order(),
    })
}

/// Compares every key, except those that are null and have a note: these mark quirks of hwloc.
pub(super) fn compare(found: &Value, expected: &Value) -> Result<()> {
    let mut differences = Vec::new();
    for (key, wanted) in expected
        .as_object()
        .context("the facts are not an object")?
    {
        let waived = key == "notes" || wanted.is_null() && !expected["notes"][key].is_null();
        if !waived && found.get(key) != Some(wanted) {
            differences.push(format!(
                "\n  {key} is {}\n  and should be {wanted}",
                found[key]
            ));
        }
    }
    ensure!(differences.is_empty(), "{}", differences.concat());
    Ok(())
}
