//! The limits of a cgroup.

use std::fmt;

use pinfold_placement::{Charge, Grant, MemoryPolicy, Plan, Task};
use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{CpuSet, NodeSet, Topology};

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
    /// Its CPU weight: the thousandths of a CPU that it gets when its CPUs are all busy and fully
    /// allocated. The value is rounded, because the kernel's 10,000 weights must span the whole
    /// machine.
    pub millicpus: Option<u32>,
    /// Its CPU quota: the most thousandths of a CPU that it gets. Less than 10 becomes 10.
    pub max_millicpus: Option<u32>,
    /// Whether it takes its CPUs away from all other processes. Only a job can.
    pub partition: Partition,
}

/// Whether a job takes its CPUs away from every process outside it. That needs root, cgroup
/// version 2 and Linux 6.7.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Partition {
    /// Other processes may run on the job's CPUs.
    #[default]
    Shared,
    /// Only the job and the kernel's own threads run on the job's CPUs.
    Exclusive,
    /// As `Exclusive`, and the scheduler does not balance load among the CPUs. Bind each thread to
    /// one CPU.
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

    /// The smallest limits under which these tasks of a plan run as planned.
    ///
    /// Only a task with the bind policy loses the other nodes, so confining a job never makes it
    /// run out of memory. The weight and the quota are the job's `millicpus` and `max_millicpus`
    /// times the number of tasks.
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

    /// The limits of a whole grant: those [`covering`](Self::covering) its tasks, with all of the
    /// grant's CPUs. If the job asks for `memory`, the memory limit is that memory plus the job's
    /// arenas and banks.
    pub fn of(topology: &Topology, grant: &Grant) -> Self {
        let plan = &grant.plan;
        let bound = plan.tasks.iter().filter_map(|task| task.cpus.as_ref());
        Self {
            cpus: bound.chain([&grant.cpus]).collect(),
            memory_bytes: memory_of(plan, grant.charges()),
            ..Self::covering(topology, plan, &plan.tasks)
        }
    }

    /// Sets the memory limit.
    #[must_use]
    pub fn with_memory(mut self, bytes: u64) -> Self {
        self.memory_bytes = Some(bytes);
        self
    }

    /// Sets the CPU weight, in thousandths of a CPU.
    #[must_use]
    pub fn with_millicpus(mut self, millicpus: u32) -> Self {
        self.millicpus = Some(millicpus);
        self
    }

    /// Sets the CPU quota, in thousandths of a CPU.
    #[must_use]
    pub fn with_max_millicpus(mut self, millicpus: u32) -> Self {
        self.max_millicpus = Some(millicpus);
        self
    }

    /// Sets whether the job is a partition.
    #[must_use]
    pub fn with_partition(mut self, partition: Partition) -> Self {
        self.partition = partition;
        self
    }
}

/// The memory limit for these charges of a plan, or `None` if the job states no `memory`. Reserved
/// huge pages are left out, since the kernel does not count them against the limit.
pub(crate) fn memory_of(plan: &Plan, charges: impl Iterator<Item = Charge>) -> Option<u64> {
    let ordinary = charges.filter(|charge| charge.page_size.is_none());
    let bytes = ordinary.fold(0_u64, |sum, charge| sum.saturating_add(charge.bytes));
    plan.job.memory.and(Some(bytes)).filter(|&bytes| bytes > 0)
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
