//! A machine on one screen.

use std::collections::{BTreeMap, BTreeSet};

use pinfold_topo_model::{Device, DeviceKind, GpuPartition, Node, NodeSet, Topology};

use super::{WIDTH, shape};
use crate::columns::table_lines;
use crate::gpus::{self, Gpus};
use crate::words::{self, address, cpu_list, printable, size, totals, wrap};

const HEADING: usize = 9;
/// On a machine with more NUMA nodes than this, similar nodes share a row.
const LISTED_NODES: usize = 8;

/// A summary of a machine. It fits one screen, because identical parts are shown once.
pub fn machine_text(topology: &Topology) -> String {
    let mut text = String::new();
    let sections = [
        ("Machine", vec![totals(topology)]),
        ("Shape", shape::lines(topology)),
        ("CPUs", cpus(topology)),
        ("Limits", limits(topology)),
        ("Nodes", nodes(topology)),
        ("Devices", devices(topology)),
        ("Links", links(topology)),
        ("Dropped", topology.dropped().to_vec()),
    ];
    for (heading, mut lines) in sections {
        if heading == "Dropped" && lines.len() > 4 {
            let more = lines.split_off(3).len();
            lines.push(format!("and {more} more: see --format json"));
        }
        for (index, line) in lines.iter().enumerate() {
            let heading = if index == 0 { heading } else { "" };
            text += &format!("{heading:HEADING$}{}\n", fit(line, WIDTH - HEADING));
        }
    }
    text
}

/// Cuts a line to `width`, and replaces the control characters that a name from a file may have.
fn fit(line: &str, width: usize) -> String {
    let line = printable(line.trim_end());
    if line.chars().count() <= width {
        return line;
    }
    let kept: String = line.chars().take(width - 3).collect();
    // Cut at a separator, since the first digits of a number would read as another number.
    let end = kept
        .rfind([',', ' '])
        .map_or(kept.len(), |separator| separator + 1);
    format!("{}...", &kept[..end])
}

fn cpus(topology: &Topology) -> Vec<String> {
    let (online, allowed, isolated) = (
        topology.cpus(),
        topology.allowed_cpus(),
        topology.isolated_cpus(),
    );
    let mut lines = vec![format!("online     {}", cpu_list(online))];
    if allowed != online {
        lines.push(format!("allowed    {}", cpu_list(allowed)));
    }
    if *topology.inherited_cpus() != allowed - isolated {
        lines.push(format!(
            "inherited  {}",
            cpu_list(topology.inherited_cpus())
        ));
    }
    if !isolated.is_empty() {
        lines.push(format!("isolated   {}", cpu_list(isolated)));
    }
    if let kinds @ [_, _, ..] = topology.cpu_kinds() {
        for (index, cpus) in kinds.iter().enumerate() {
            let speed = match index {
                0 => " (slowest)",
                _ if index + 1 == kinds.len() => " (fastest)",
                _ => "",
            };
            lines.push(format!("kind {index:<5} {}{speed}", cpu_list(cpus)));
        }
    }
    lines
}

fn limits(topology: &Topology) -> Vec<String> {
    let allowed = topology.allowed_nodes();
    let forbidden = topology
        .nodes()
        .iter()
        .any(|node| node.has_memory() && !allowed.contains(node.id));
    let limits = [
        topology
            .cpu_quota()
            .map(|quota| format!("the time of {:.2} CPUs", quota.cpus())),
        topology
            .memory_limit()
            .map(|bytes| format!("{} of memory", size(bytes))),
        forbidden.then(|| format!("only the memory of nodes {allowed}")),
    ];
    let limits: Vec<_> = limits.into_iter().flatten().collect();
    Vec::from_iter((!limits.is_empty()).then(|| limits.join("; ")))
}

fn nodes(topology: &Topology) -> Vec<String> {
    const HEADINGS: [&str; 6] = ["id", "memory", "free", "huge", "CPUs", "distances"];

    let folded = topology.nodes().len() > LISTED_NODES;
    let mut groups: Vec<Vec<&Node>> = Vec::new();
    for node in topology.nodes() {
        match (groups.iter_mut()).find(|group| folded && alike(group[0], node)) {
            Some(group) => group.push(node),
            None => groups.push(vec![node]),
        }
    }
    let rows = Vec::from_iter(groups.iter().map(|group| node_row(topology, group, folded)));

    let is_used = |&column: &usize| rows.iter().any(|row| !row[column].is_empty());
    let used = Vec::from_iter((0..HEADINGS.len()).filter(is_used));
    let headings = Vec::from_iter(used.iter().map(|&column| HEADINGS[column]));
    let cells = |row: &[String; 6]| Vec::from_iter(used.iter().map(|&column| row[column].clone()));
    table_lines(&headings, || rows.iter().map(cells)).collect()
}

/// The row of one node or, if the table is `folded`, of a group of similar nodes.
fn node_row(topology: &Topology, group: &[&Node], folded: bool) -> [String; 6] {
    let ids: NodeSet = group.iter().map(|node| node.id).collect();
    let free = group.iter().filter_map(|node| node.free_bytes);
    let free = free.reduce(u64::saturating_add);
    let pools = group.iter().flat_map(|node| &node.huge_pages);
    let huge = pools
        .map(|pool| pool.total.saturating_mul(pool.page_bytes))
        .fold(0, u64::saturating_add);
    let mut distances = Vec::from_iter(group.iter().flat_map(|from| {
        let nodes = topology.nodes().iter();
        nodes.filter_map(|to| topology.distance(from.id, to.id))
    }));
    if folded {
        distances = Vec::from_iter(BTreeSet::from_iter(distances));
    }
    [
        fit(&ids.to_string(), 16),
        node_memory(group),
        (free.filter(|_| group[0].has_memory())).map_or(String::new(), size),
        if huge > 0 { size(huge) } else { String::new() },
        fit(&node_cpus(topology, group), 30),
        Vec::from_iter(distances.iter().map(u32::to_string)).join(if folded { "/" } else { " " }),
    ]
}

/// Such as `4 x 16GiB HBM`.
fn node_memory(group: &[&Node]) -> String {
    let bytes = match group[0].bytes {
        Some(0) => return "none".to_owned(),
        bytes => bytes.map_or("unknown".to_owned(), size),
    };
    let kind = (group[0].kind).map_or(String::new(), |kind| format!(" {kind}"));
    match group.len() {
        1 => format!("{bytes}{kind}"),
        count => format!("{count} x {bytes}{kind}"),
    }
}

/// A node's own CPUs. A node that has only memory is described by the CPUs that are near it.
fn node_cpus(topology: &Topology, group: &[&Node]) -> String {
    let (cpus, is_memory_only) = (&group[0].cpus, group[0].home_cpus.is_empty());
    let near = if is_memory_only { "near " } else { "" };
    let home = (topology.nodes().iter()).find(|node| node.home_cpus == *cpus);
    match (group.len(), home) {
        _ if cpus.is_empty() => "none".to_owned(),
        (1, Some(home)) if is_memory_only => format!("near node {}", home.id),
        (1, _) => format!("{near}{}", cpu_list(cpus)),
        _ => format!("{near}{} each, from {}", cpus.len(), cpu_list(cpus)),
    }
}

/// Whether two nodes can share a row. Their sizes may differ by a sixteenth, because firmware
/// reserves a little memory on some nodes.
fn alike(a: &Node, b: &Node) -> bool {
    let same_size = match (a.bytes, b.bytes) {
        (Some(a), Some(b)) => a.abs_diff(b) <= a / 16,
        (a, b) => a == b,
    };
    same_size
        && (a.kind, a.cpus.len(), a.home_cpus.len()) == (b.kind, b.cpus.len(), b.home_cpus.len())
}

/// A line or a few for each model of device, saying which are near which nodes.
fn devices(topology: &Topology) -> Vec<String> {
    let mut models: BTreeMap<_, Vec<&Device>> = BTreeMap::new();
    for device in topology.devices().unwrap_or_default() {
        let model = (
            !device.computes(),
            device.hidden,
            (device.kind, device.down),
            match device.computes() || device.hidden {
                true => gpus::model(device),
                false => device.vendor.map(|vendor| vendor.to_string()),
            },
            device.partitions.len(),
            device.partitions.iter().any(GpuPartition::is_mig_instance),
        );
        models.entry(model).or_default().push(device);
    }
    let (gpus, mut lines) = (Gpus::new(topology), Vec::new());
    for ((_, hidden, (kind, down), model, partitions, is_mig), devices) in models {
        let noun = match (kind, partitions) {
            _ if hidden => "hidden GPU".to_owned(),
            _ if down => "NIC, down".to_owned(),
            _ if is_mig => format!("GPU in {}", words::counted(partitions, "MIG instance")),
            (_, 1) => "GPU".to_owned(),
            (_, 2..) => format!("GPU in {partitions} parts"),
            (DeviceKind::Gpu, _) => "display".to_owned(),
            (DeviceKind::Nic, _) => "NIC".to_owned(),
            (DeviceKind::Storage, _) => "NVMe".to_owned(),
            _ => "accelerator".to_owned(),
        };
        let model = model.map(|model| format!(" ({model})")).unwrap_or_default();
        lines.push(format!("{} x {noun}{model}:", devices.len()));
        for place in places(topology, &gpus, &devices) {
            match lines.last_mut() {
                Some(line) if line.len() + 1 + place.len() <= WIDTH - HEADING => {
                    *line += &format!(" {place}")
                }
                _ => lines.push(format!("  {place}")),
            }
        }
    }
    lines
}

/// Such as `eth0 eth1 on node 0;`, for each set of nodes that has any of `devices` near it.
fn places(topology: &Topology, gpus: &Gpus, devices: &[&Device]) -> Vec<String> {
    let mut near: BTreeMap<Vec<_>, Vec<&Device>> = BTreeMap::new();
    for device in devices {
        let homes = topology
            .nodes()
            .iter()
            .filter(|node| !node.home_cpus.is_disjoint(&device.cpus));
        near.entry(homes.map(|node| node.id).collect())
            .or_default()
            .push(device);
    }
    let count = near.len();
    let places = near
        .into_iter()
        .enumerate()
        .map(|(index, (nodes, devices))| {
            let names = match &devices[..] {
                [first, _, _, _, .., last] => {
                    format!(
                        "{} ... {}",
                        name(topology, gpus, first),
                        name(topology, gpus, last)
                    )
                }
                few => few
                    .iter()
                    .map(|device| name(topology, gpus, device))
                    .collect::<Vec<_>>()
                    .join(" "),
            };
            let nodes = NodeSet::from_iter(nodes);
            let place = if topology.nodes().len() > 1 && !nodes.is_empty() {
                format!(" on node {nodes}")
            } else {
                String::new()
            };
            format!("{names}{place}{}", if index + 1 < count { ";" } else { "" })
        });
    places.collect()
}

fn name(topology: &Topology, gpus: &Gpus, device: &Device) -> String {
    match device.names.first() {
        _ if device.computes() => gpus.short_device_name(device),
        Some(name) if matches!(device.kind, DeviceKind::Nic | DeviceKind::Storage) => {
            words::name(name)
        }
        _ => address(topology, device.pci.into()),
    }
}

fn links(topology: &Topology) -> Vec<String> {
    const MOST_LINES: usize = 6;

    let mut lines = Vec::new();
    for speed in Gpus::new(topology).links() {
        let wrapped = wrap(&speed, WIDTH - HEADING - 2).into_iter().enumerate();
        lines.extend(wrapped.map(|(index, line)| "  ".repeat(index.min(1)) + &line));
    }
    if lines.len() > MOST_LINES {
        lines.truncate(MOST_LINES - 1);
        lines.push("and more: see --format json".to_owned());
    }
    lines
}
