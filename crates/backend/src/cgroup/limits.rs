//! What a group is confined to.

use std::fmt;

use pinfold_placement::{MemoryPolicy, Plan, Task};
use pinfold_topo_model::{CpuSet, NodeSet, Topology};

use crate::{BackendError, Part};

/// What a job, a step or a task is confined to.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Its CPUs.
    pub cpus: CpuSet,
    /// The nodes that its memory comes from.
    pub nodes: NodeSet,
    /// The most memory that it may use, which the kernel rounds down to whole pages.
    pub memory_bytes: Option<u64>,
    /// Whether it takes its CPUs away from everything else. Only a job can.
    pub partition: Partition,
}

/// Whether a job takes its CPUs away from every process outside it. That needs root, cgroup
/// version 2 and Linux 6.7.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Partition {
    /// Others may run on its CPUs.
    #[default]
    Shared,
    /// Nothing else runs on them, but for the kernel's own threads.
    Exclusive,
    /// As `Exclusive`, and the scheduler does not balance among them: bind each thread to one CPU.
    Isolated,
}

impl Limits {
    /// These CPUs and nodes, shared, with no memory limit.
    pub fn new(cpus: CpuSet, nodes: NodeSet) -> Self {
        Self {
            cpus,
            nodes,
            memory_bytes: None,
            partition: Partition::Shared,
        }
    }

    /// The least that lets these tasks of a plan run as planned. Only a task that is bound to its nodes
    /// gives up the others, so that confining a job never makes it run out of memory.
    pub fn covering<'t>(
        topology: &Topology,
        plan: &Plan,
        tasks: impl IntoIterator<Item = &'t Task>,
    ) -> Self {
        let with_memory = topology.nodes().iter().filter(|node| node.has_memory());
        let any_node = &with_memory.map(|node| node.id).collect() & topology.allowed_nodes();
        let mut limits = Self::new(CpuSet::new(), NodeSet::new());
        for task in tasks {
            limits.cpus |= task.cpus.as_ref().unwrap_or(topology.inherited_cpus());
            limits.nodes |= match task.memory.policy {
                MemoryPolicy::Bind => &task.memory.nodes,
                _ => &any_node,
            };
            limits.nodes |= &plan.pool_nodes(task);
        }
        limits
    }

    /// The same with a memory limit.
    #[must_use]
    pub fn with_memory(mut self, bytes: u64) -> Self {
        self.memory_bytes = Some(bytes);
        self
    }

    /// The same as a partition.
    #[must_use]
    pub fn with_partition(mut self, partition: Partition) -> Self {
        self.partition = partition;
        self
    }

    /// The limits as they should read back. An empty list is refused: version 2 would take it to
    /// mean everything.
    pub(super) fn validated(&self, page_size: usize) -> Result<Self, BackendError> {
        if self.cpus.is_empty() {
            return Err(BackendError::Empty(Part::Cpus));
        }
        if self.nodes.is_empty() {
            return Err(BackendError::Empty(Part::Memory));
        }
        let memory_bytes = self.memory_bytes.and_then(finite);
        Ok(Self {
            memory_bytes: memory_bytes.map(|bytes| bytes - bytes % page_size as u64),
            ..self.clone()
        })
    }

    pub(super) fn sets(&self) -> Sets {
        Sets {
            cpus: self.cpus.clone(),
            nodes: self.nodes.clone(),
        }
    }
}

/// Version 1 spells "no limit" as a number just below 2^63.
pub(super) fn finite(bytes: u64) -> Option<u64> {
    (bytes < 1 << 62).then_some(bytes)
}

impl fmt::Display for Limits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let partition = match self.partition {
            Partition::Shared => "",
            Partition::Exclusive => "exclusive ",
            Partition::Isolated => "isolated ",
        };
        write!(f, "{partition}CPUs {} and nodes {}", self.cpus, self.nodes)?;
        self.memory_bytes
            .map_or(Ok(()), |bytes| write!(f, " with at most {bytes} bytes"))
    }
}

/// The two lists of a cpuset.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Sets {
    pub(super) cpus: CpuSet,
    pub(super) nodes: NodeSet,
}

impl Sets {
    pub(super) fn union(&self, other: &Self) -> Self {
        Self {
            cpus: &self.cpus | &other.cpus,
            nodes: &self.nodes | &other.nodes,
        }
    }

    pub(super) fn is_subset(&self, other: &Self) -> bool {
        self.cpus.is_subset(&other.cpus) && self.nodes.is_subset(&other.nodes)
    }

    pub(super) fn lacks_a_list(&self) -> bool {
        self.cpus.is_empty() || self.nodes.is_empty()
    }
}
