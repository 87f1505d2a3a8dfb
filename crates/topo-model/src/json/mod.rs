//! Our own JSON, which holds every fact of a [`Topology`].

mod entries;
mod links;
mod list;
#[cfg(feature = "schema")]
mod schema;

use std::fmt;

use serde::de::{Error as _, IgnoredAny};
use serde::{Deserializer, Serializer};

use crate::read::content;
use crate::wire::{Deserialize, Serialize};
use crate::{
    CpuId, CpuQuota, CpuSet, Description, Domain, Id, Level, Link, Node, NodeId, NodeSet,
    ReadError, Topology, limits,
};
use entries::{DeviceEntry, DomainEntry, KindEntry};
use list::List;

const VERSION: u32 = 1;

impl Topology {
    /// Reads what [`to_json`](Self::to_json) writes. Only `version` and `cpus` are required.
    ///
    /// # Errors
    /// If the text is not such JSON, or contradicts itself. The error names the line or the key.
    pub fn from_json(text: &str) -> Result<Self, ReadError> {
        let text = content(text)?;
        let (mut json, mut typo) = (serde_json::Deserializer::from_str(text), None);
        let file = serde_ignored::deserialize(&mut json, |key| {
            typo = typo.take().or_else(|| typo_error(&key))
        });
        let file: File = file
            .and_then(|file| json.end().map(|()| file))
            .map_err(|error| {
                if is_other_format(text) {
                    return ReadError::UnknownFormat;
                }
                let place = format!("line {} column {}", error.line(), error.column());
                let reason = error.to_string();
                ReadError::invalid(&place, reason.trim_end_matches(&format!(" at {place}")))
            })?;
        typo.map_or_else(|| file.into_topology(), Err)
    }

    /// The machine as JSON, from which [`from_json`](Self::from_json) makes an equal value.
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("every key is a string")
    }
}

impl Serialize for Topology {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        File::new(self).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Topology {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        File::deserialize(deserializer)?
            .into_topology()
            .map_err(D::Error::custom)
    }
}

type Domains = List<DomainEntry, { CpuId::LIMIT as usize }>;
type PerNode<T> = List<T, { NodeId::LIMIT as usize }>;

#[derive(Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
struct File {
    #[serde(deserialize_with = "known_version")]
    #[cfg_attr(feature = "schema", schemars(range(min = VERSION, max = VERSION)))]
    version: u32,
    cpus: CpuSet,
    allowed_cpus: Option<CpuSet>,
    allowed_nodes: Option<NodeSet>,
    inherited_cpus: Option<CpuSet>,
    #[serde(default)]
    isolated_cpus: CpuSet,
    #[serde(skip_serializing_if = "Option::is_none")]
    cpu_quota: Option<CpuQuota>,
    #[serde(skip_serializing_if = "Option::is_none")]
    memory_limit: Option<u64>,
    #[serde(default, skip_serializing_if = "List::is_empty")]
    boards: Domains,
    #[serde(default)]
    packages: Domains,
    #[serde(default, skip_serializing_if = "List::is_empty")]
    dies: Domains,
    #[serde(default)]
    l3: Domains,
    #[serde(default, skip_serializing_if = "List::is_empty")]
    clusters: Domains,
    #[serde(default)]
    l2: Domains,
    #[serde(default)]
    l1: Domains,
    #[serde(default)]
    cores: Domains,
    #[serde(default)]
    numa: PerNode<Node>,
    distances: Option<PerNode<PerNode<u32>>>,
    cpu_kinds: Option<List<KindEntry, { limits::CPU_KINDS }>>,
    devices: Option<List<DeviceEntry, { limits::DEVICES }>>,
    /// False where `devices` is empty only because the source names none.
    devices_known: Option<bool>,
    #[serde(default, skip_serializing_if = "List::is_empty")]
    links: List<Link, { limits::LINKED_DEVICES.pow(2) }>,
    logical_order: Option<Vec<CpuId>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    dropped: Vec<String>,
}

/// Whether this is some other program's JSON, such as that of `lscpu -J`.
fn is_other_format(text: &str) -> bool {
    #[derive(Deserialize)]
    struct Signature {
        version: Option<IgnoredAny>,
        cpus: Option<Vec<IgnoredAny>>,
    }
    // Our `cpus` is a string, so a file of ours that only lacks `version` fails to parse here.
    matches!(
        serde_json::from_str(text),
        Ok(Signature {
            version: None,
            cpus: _cpus
        })
    )
}

/// The error for an unknown key that looks like a misspelling of a known one. Other unknown keys
/// are ignored, since a later release may add keys.
fn typo_error(path: &serde_ignored::Path) -> Option<ReadError> {
    const KEYS: &str = "allowed_cpus allowed_nodes inherited_cpus isolated_cpus cpu_quota memory_limit \
        boards packages clusters cores distances cpu_kinds devices links logical_order \
        bytes free_bytes reclaimable_bytes home_cpus huge_pages partitions bridges \
        numa dies vendor product model computes hidden";
    let serde_ignored::Path::Map { key, .. } = path else {
        return None;
    };
    let lower = key.to_lowercase();
    let meant = match &*lower {
        "l1" | "l2" | "l3" | "id" | "kind" if lower != *key => &lower,
        "gpus" | "nics" => "devices",
        "nodes" | "numa_nodes" => "numa",
        "sockets" => "packages",
        lower => KEYS
            .split(' ')
            .find(|known| known != key && strsim::damerau_levenshtein(lower, known) <= 1)?,
    };
    Some(ReadError::invalid(
        path.to_string(),
        format!("the key is unknown; the nearest is {meant:?}"),
    ))
}

fn known_version<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    match u32::deserialize(deserializer)? {
        VERSION => Ok(VERSION),
        other => Err(D::Error::custom(format!(
            "this is version {other}, and only version {VERSION} is known"
        ))),
    }
}

impl File {
    fn new(topology: &Topology) -> Self {
        let facts = topology.description();
        let level = |level| {
            topology
                .domains(level)
                .iter()
                .map(DomainEntry::new)
                .collect()
        };
        let kinds = facts.cpu_kinds.into_iter().map(|cpus| KindEntry { cpus });
        Self {
            version: VERSION,
            cpus: facts.cpus,
            allowed_cpus: facts.allowed_cpus,
            allowed_nodes: facts.allowed_nodes,
            inherited_cpus: facts.inherited_cpus,
            isolated_cpus: facts.isolated_cpus,
            cpu_quota: facts.cpu_quota,
            memory_limit: facts.memory_limit,
            boards: level(Level::Board),
            packages: level(Level::Package),
            dies: level(Level::Die),
            l3: level(Level::L3),
            clusters: level(Level::Cluster),
            l2: level(Level::L2),
            l1: level(Level::L1),
            cores: level(Level::Core),
            numa: List(facts.nodes),
            distances: facts
                .distances
                .map(|rows| rows.into_iter().map(List).collect()),
            cpu_kinds: Some(kinds.collect()),
            devices_known: Some(facts.devices.is_some()),
            devices: Some(
                facts
                    .devices
                    .into_iter()
                    .flatten()
                    .map(DeviceEntry::new)
                    .collect(),
            ),
            links: List(facts.links),
            logical_order: facts.order,
            dropped: facts.dropped,
        }
    }

    fn into_topology(self) -> Result<Topology, ReadError> {
        let mut facts = Description::new(self.cpus);
        for (level, key, entries) in [
            (Level::Board, "boards", self.boards),
            (Level::Package, "packages", self.packages),
            (Level::Die, "dies", self.dies),
            (Level::L3, "l3", self.l3),
            (Level::Cluster, "clusters", self.clusters),
            (Level::L2, "l2", self.l2),
            (Level::L1, "l1", self.l1),
            (Level::Core, "cores", self.cores),
        ] {
            add_domains(&mut facts, level, key, entries)?;
        }
        facts.allowed_cpus = self.allowed_cpus;
        facts.allowed_nodes = self.allowed_nodes;
        facts.inherited_cpus = self.inherited_cpus;
        facts.isolated_cpus = self.isolated_cpus;
        facts.cpu_quota = self.cpu_quota;
        facts.memory_limit = self.memory_limit;
        facts.nodes = self.numa.0;
        facts.distances = self
            .distances
            .map(|rows| rows.0.into_iter().map(|row| row.0).collect());
        facts.cpu_kinds = self
            .cpu_kinds
            .unwrap_or_default()
            .0
            .into_iter()
            .map(|kind| kind.cpus)
            .collect();
        let devices = self
            .devices
            .filter(|devices| self.devices_known != Some(false) || !devices.is_empty());
        facts.devices = devices.map(|devices| {
            devices
                .0
                .into_iter()
                .map(DeviceEntry::into_device)
                .collect()
        });
        facts.links = self.links.0;
        facts.order = self.logical_order;
        facts.dropped = self.dropped;
        check_all_online(&facts)?;
        links::check(&facts)?;

        // `Topology::new` drops contradictions, since users cannot correct their firmware. They can
        // correct a file, so here each newly dropped fact is an error.
        let known = facts.dropped.len();
        let topology = Topology::new(facts)?;
        match topology.dropped().get(known) {
            Some(conflict) => Err(ReadError::invalid(
                "the machine contradicts itself",
                conflict,
            )),
            None => Ok(topology),
        }
    }
}

/// Adds the entries of the list `key` to `level`. They must be online and disjoint.
fn add_domains(
    facts: &mut Description,
    level: Level,
    key: &str,
    entries: Domains,
) -> Result<(), ReadError> {
    let mut taken = CpuSet::new();
    for (index, entry) in entries.0.into_iter().enumerate() {
        let invalid = |reason: String| ReadError::invalid(format!("{key}[{index}]"), reason);
        let cpus = entry.cpus.parse::<CpuSet>();
        let cpus = cpus.map_err(|error| invalid(error.to_string()))?;
        check_online(&cpus, &facts.cpus, format_args!("{key}[{index}]"))?;
        if let Some(cpu) = (&cpus & &taken).first() {
            return Err(invalid(format!("CPU {cpu} is in an earlier entry too")));
        }
        taken |= &cpus;
        let (os_id, bytes) = (entry.id, entry.bytes);
        facts.add(level, Domain { cpus, os_id, bytes });
    }
    Ok(())
}

/// Checks that the allowed CPUs, and those of each node, core kind and device, are online.
fn check_all_online(facts: &Description) -> Result<(), ReadError> {
    let online = &facts.cpus;
    if let Some(allowed) = &facts.allowed_cpus {
        check_online(allowed, online, "allowed_cpus")?;
    }
    for (index, node) in facts.nodes.iter().enumerate() {
        let cpus = &node.cpus | &node.home_cpus;
        check_online(&cpus, online, format_args!("numa[{index}]"))?;
    }
    for (index, kind) in facts.cpu_kinds.iter().enumerate() {
        check_online(kind, online, format_args!("cpu_kinds[{index}]"))?;
    }
    for (index, device) in facts.devices.iter().flatten().enumerate() {
        check_online(&device.cpus, online, format_args!("devices[{index}]"))?;
    }
    Ok(())
}

fn check_online(cpus: &CpuSet, online: &CpuSet, place: impl fmt::Display) -> Result<(), ReadError> {
    match (cpus - online).first() {
        Some(cpu) => Err(ReadError::invalid(
            place,
            format!("CPU {cpu} is not among the machine's \"cpus\""),
        )),
        None => Ok(()),
    }
}
