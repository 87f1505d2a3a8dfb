//! What one task gets.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{CpuSet, Level, NodeId, NodeSet, Topology};

use crate::{AssignedDevice, ByteSize};

/// One rank of a plan, and everything that it gets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Task {
    /// Its number in the job, from 0.
    pub rank: u32,
    /// The index of its host.
    pub host: u32,
    /// Its number among the tasks of its host, from 0.
    pub local_rank: u32,
    /// The CPUs that it is bound to; `None` for an unbound task.
    pub cpus: Option<CpuSet>,
    /// Where its pages go.
    #[serde(default)]
    pub memory: Memory,
    /// The nodes that its `memory` and `huge_memory` are counted against.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub charges: Vec<Charge>,
    /// Its GPUs, then its NICs.
    #[serde(default)]
    pub devices: Vec<AssignedDevice>,
    /// The CPUs of each of the job's roles, and of `main` for the rest; empty without roles.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub roles: BTreeMap<String, CpuSet>,
}

impl Task {
    /// A single task on these CPUs, for binding a thread or a process without a plan.
    pub fn new(cpus: Option<CpuSet>, memory: Memory) -> Self {
        Self {
            cpus,
            memory,
            ..Self::default()
        }
    }

    /// Whether two tasks have the same CPUs, memory, devices and roles. Their ranks and hosts may
    /// differ.
    pub fn gets_the_same_as(&self, other: &Self) -> bool {
        (&self.cpus, &self.memory, &self.charges) == (&other.cpus, &other.memory, &other.charges)
            && (&self.devices, &self.roles) == (&other.devices, &other.roles)
    }
}

/// Groups the indexes of one host's tasks that run in the same domains of a level. The groups are
/// sorted by their lowest index.
pub(crate) fn sharing<'a>(
    topology: &Topology,
    level: Level,
    tasks: impl IntoIterator<Item = &'a Task>,
) -> Vec<Vec<u32>> {
    let mut groups: BTreeMap<_, Vec<u32>> = BTreeMap::new();
    for (task, index) in tasks.into_iter().zip(0..) {
        let cpus = task.cpus.as_ref().unwrap_or(topology.inherited_cpus());
        let domains = BTreeSet::from_iter(cpus.iter().map(|cpu| topology.index_of(level, cpu)));
        groups.entry(domains).or_default().push(index);
    }
    let mut groups = Vec::from_iter(groups.into_values());
    groups.sort_unstable();
    groups
}

/// Where a task's pages go.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Memory {
    /// How the kernel chooses among `nodes`.
    pub policy: MemoryPolicy,
    /// The policy's nodes. For first-touch and local, which take none, where the pages are
    /// expected to land.
    pub nodes: NodeSet,
}

/// How the kernel chooses a node for a new page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
#[derive(strum::Display, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum MemoryPolicy {
    /// The node of the CPU that first touches the page. No policy call is made, so an inherited
    /// policy stays in force.
    #[default]
    FirstTouch,
    /// As first-touch, but set explicitly, which replaces an inherited policy.
    Local,
    /// Only these nodes, nearest first. A task that outgrows them is killed.
    Bind,
    /// These nodes while they have room, then any.
    Prefer,
    /// These nodes in turn, page by page.
    Interleave,
    /// These nodes in turn, by the machine's interleave weights.
    Weighted,
}

impl MemoryPolicy {
    /// Whether the kernel is given a set of nodes with this policy.
    pub fn takes_nodes(self) -> bool {
        !matches!(self, Self::FirstTouch | Self::Local)
    }
}

/// Prints as `bind:0-1`, or as the policy alone where it takes no nodes.
impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.policy.takes_nodes() {
            write!(f, "{}:{}", self.policy, self.nodes)
        } else {
            write!(f, "{}", self.policy)
        }
    }
}

/// Memory that is counted against one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Charge {
    /// The node.
    pub node: NodeId,
    /// How much.
    pub bytes: u64,
    /// The size of the pages, if they are huge.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub page_size: Option<ByteSize>,
}
