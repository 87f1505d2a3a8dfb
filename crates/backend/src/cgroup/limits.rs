//! What a group is confined to.

use std::fmt;
use std::path::Path;

use pinfold_placement::{Charge, Grant, MemoryPolicy, Plan, Task};
use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{CpuSet, NodeSet, Topology};

use super::name::Level;
use super::partition;
use super::tree::Tree;
use crate::{BackendError, Part};

/// What a job, a step or a task is confined to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Limits {
    /// Its CPUs.
    pub cpus: CpuSet,
    /// The nodes that its memory comes from.
    pub nodes: NodeSet,
    /// The most memory that it may use, which the kernel rounds down to whole pages.
    pub memory_bytes: Option<u64>,
    /// Its weight: the CPU time, in thousandths of a CPU, that it gets when its CPUs are all busy
    /// and all given out. It is rounded to the kernel's 10,000 weights, which span the machine.
    pub millicpus: Option<u32>,
    /// Its quota: the most CPU time that it gets, in thousandths of a CPU. Less than 10 becomes 10.
    pub max_millicpus: Option<u32>,
    /// Whether it takes its CPUs away from everything else. Only a job can.
    pub partition: Partition,
}

/// Whether a job takes its CPUs away from every process outside it. That needs root, cgroup
/// version 2 and Linux 6.7.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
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
    /// These CPUs and nodes, shared, with no other limit.
    pub fn new(cpus: CpuSet, nodes: NodeSet) -> Self {
        Self {
            cpus,
            nodes,
            memory_bytes: None,
            millicpus: None,
            max_millicpus: None,
            partition: Partition::Shared,
        }
    }

    /// The least that lets these tasks of a plan run as planned. Only a task that is bound to its nodes
    /// gives up the others, so that confining a job never makes it run out of memory. The weight
    /// and the quota are the job's `millicpus` and `max_millicpus` for each task.
    pub fn covering<'t>(
        topology: &Topology,
        plan: &Plan,
        tasks: impl IntoIterator<Item = &'t Task>,
    ) -> Self {
        let with_memory = topology.nodes().iter().filter(|node| node.has_memory());
        let any_node = &with_memory.map(|node| node.id).collect() & topology.allowed_nodes();
        let mut limits = Self::new(CpuSet::new(), NodeSet::new());
        let mut count = 0_u32;
        for task in tasks {
            count += 1;
            limits.cpus |= task.cpus.as_ref().unwrap_or(topology.inherited_cpus());
            limits.nodes |= match task.memory.policy {
                MemoryPolicy::Bind => &task.memory.nodes,
                _ => &any_node,
            };
            limits.nodes |= &plan.pool_nodes(task);
        }
        let of_all = |each: u32| each.saturating_mul(count);
        limits.millicpus = plan.job.millicpus.map(of_all);
        limits.max_millicpus = plan.job.max_millicpus.map(of_all);
        limits
    }

    /// The limits of a whole grant: those [`covering`](Self::covering) its tasks, with all its
    /// CPUs. If the job asks for `memory`, that and its arenas and banks are its memory limit.
    pub fn of(topology: &Topology, grant: &Grant) -> Self {
        let plan = &grant.plan;
        let bound = plan.tasks.iter().filter_map(|task| task.cpus.as_ref());
        Self {
            cpus: bound.chain([&grant.cpus]).collect(),
            memory_bytes: memory_of(plan, grant.charges()),
            ..Self::covering(topology, plan, &plan.tasks)
        }
    }

    /// The same with a memory limit.
    #[must_use]
    pub fn with_memory(mut self, bytes: u64) -> Self {
        self.memory_bytes = Some(bytes);
        self
    }

    /// The same with a weight, in thousandths of a CPU.
    #[must_use]
    pub fn with_millicpus(mut self, millicpus: u32) -> Self {
        self.millicpus = Some(millicpus);
        self
    }

    /// The same with a quota, in thousandths of a CPU.
    #[must_use]
    pub fn with_max_millicpus(mut self, millicpus: u32) -> Self {
        self.max_millicpus = Some(millicpus);
        self
    }

    /// The same as a partition.
    #[must_use]
    pub fn with_partition(mut self, partition: Partition) -> Self {
        self.partition = partition;
        self
    }

    pub(super) fn sets(&self) -> Sets {
        Sets {
            cpus: self.cpus.clone(),
            nodes: self.nodes.clone(),
        }
    }
}

impl Tree {
    /// A group's limits as they should read back. An empty list is refused: version 2 would take it
    /// to mean everything.
    pub(super) fn validated(&self, cgroup: &Path, limits: &Limits) -> Result<Limits, BackendError> {
        if limits.partition != Partition::Shared && !Level::Job.is_of(cgroup) {
            return Err(partition::refusal(cgroup, "only a job can be one"));
        }
        if limits.cpus.is_empty() {
            return Err(BackendError::Empty(Part::Cpus));
        }
        if limits.nodes.is_empty() {
            return Err(BackendError::Empty(Part::Memory));
        }
        let page = self.backend.page_size() as u64;
        let memory_bytes = limits.memory_bytes.and_then(finite);
        Ok(Limits {
            memory_bytes: memory_bytes.map(|bytes| bytes - bytes % page),
            millicpus: self.rounded_weight(limits.millicpus)?,
            max_millicpus: Self::rounded_quota(limits.max_millicpus)?,
            ..limits.clone()
        })
    }
}

/// The memory limit for these charges of a plan. The kernel counts no reserved huge page against
/// it, and a job that does not say what its tasks need has none.
pub(super) fn memory_of(plan: &Plan, charges: impl Iterator<Item = Charge>) -> Option<u64> {
    let ordinary = charges.filter(|charge| charge.page_size.is_none());
    let bytes = ordinary.fold(0_u64, |sum, charge| sum.saturating_add(charge.bytes));
    plan.job.memory.and(Some(bytes)).filter(|&bytes| bytes > 0)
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
        let amounts = [
            self.memory_bytes
                .map(|bytes| format!("at most {bytes} bytes")),
            self.millicpus
                .map(|count| format!("a weight of {count} millicpus")),
            self.max_millicpus
                .map(|count| format!("at most {count} millicpus")),
        ];
        for (index, amount) in amounts.iter().flatten().enumerate() {
            write!(f, "{} {amount}", if index == 0 { " with" } else { "," })?;
        }
        Ok(())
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
