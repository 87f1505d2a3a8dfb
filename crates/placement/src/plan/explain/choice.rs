//! The planner's decisions.

use pinfold_topo_model::{CpuSet, Level, NodeSet};

use crate::{
    ArenaScope, Binding, ByteSize, DeviceClass, Distribution, HostOrder, MemoryPolicy, NodeChoice,
    Obstacle, Span, Unit,
};

/// One decision of the planner.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Choice {
    /// The order in which several hosts got their ranks.
    Hosts(HostOrder),
    /// How many tasks a host has, where the job does not say.
    Tasks(TaskCount),
    /// The job may not use every CPU.
    Scope {
        /// How many CPUs it may use.
        permitted: usize,
        /// The other CPUs, and why it may not use them.
        excluded: Vec<(Obstacle, CpuSet)>,
    },
    /// At most this many threads of each core are used.
    Smt(u32),
    /// The job lies in one domain of this level, as it asked to.
    InOne(Level),
    /// How tasks got their CPUs.
    Cpus {
        /// What each gets, if the job has a size.
        size: Option<(u32, Unit)>,
        /// The rule that chose them.
        rule: CpuRule,
    },
    /// A job without a size does not use these CPUs, because their nodes have too little memory for
    /// a task.
    WithoutMemory(CpuSet),
    /// Nodes on which memory or devices allow fewer tasks than the CPUs would.
    Limited {
        /// The nodes.
        nodes: NodeSet,
        /// The devices that they lack; `None` for memory.
        class: Option<DeviceClass>,
    },
    /// Some tasks must span several nodes.
    Spanning {
        /// How many tasks do.
        tasks: usize,
        /// Whether no placement has fewer packages and nodes. If not, the search was cut off.
        proven: bool,
    },
    /// The job is oversubscribed, and was placed in this many rounds over the CPUs.
    Rounds(usize),
    /// Why tasks have the GPUs that they do.
    Gpus(GpuRule),
    /// Each task has the NICs with the fewest PCIe bridges between them and its GPUs.
    NicsByGpus,
    /// Each task's CPUs were widened to the binding level.
    Widened(Binding),
    /// How many packages, nodes and L3s the job touches. Given only if the machine has several of
    /// one of them.
    Span {
        /// The tasks' span.
        job: Span,
        /// The machine's span.
        machine: Span,
    },
    /// The job's roles got the last CPUs of each task.
    Roles,
    /// The tasks' memory policy.
    Memory {
        /// The policy.
        policy: MemoryPolicy,
        /// How its nodes were chosen; `None` if the job lists them by task.
        nodes: Option<NodeChoice>,
    },
    /// This much memory per task is counted against nodes.
    Charged(ByteSize),
    /// How the budget was divided into arenas.
    Arenas {
        /// How many there are on a host.
        count: usize,
        /// Their size together.
        bytes: ByteSize,
        /// Which CPUs or tasks share an arena.
        per: ArenaScope,
    },
}

/// Where the number of a host's tasks comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskCount {
    /// The host's slots.
    Slots,
    /// The entries of `cpu_list`.
    Listed,
    /// The GPUs that the job sees.
    Gpus,
    /// Nothing implies a number, so there is one task.
    One,
}

/// The rule by which tasks got their GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuRule {
    /// Ranks follow the order in which the runtime sees them.
    Ranked,
    /// There are too few GPUs, and tasks share them evenly.
    Shared,
    /// Links did not affect the choice, so the GPUs were chosen by their locality.
    Nearest {
        /// Whether every two of the GPUs that the job could choose from are linked.
        linked: bool,
    },
    /// They are the free GPUs with the most bandwidth between them.
    Links {
        /// MB/s, summed over the pairs of each task's GPUs.
        in_tasks: u64,
        /// MB/s, summed over all pairs of the job's GPUs.
        in_job: u64,
        /// Whether no other choice has more. If not, the search was cut off.
        proven: bool,
    },
}

/// The rule by which tasks got their CPUs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CpuRule {
    /// The job lists them.
    Listed,
    /// The job has `millicpus`, so each task runs on the whole shared pool.
    Pool,
    /// They are those nearest to each task's devices.
    NearDevices(DeviceClass),
    /// They follow the job's `distribute`.
    Distributed(Distribution),
    /// With fewer tasks than nodes, each has whole nodes.
    WholeNodes,
    /// The tasks of each node share its cores equally.
    WholeCores,
    /// The tasks of each package share its cores equally, although some then cross nodes.
    AcrossNodes,
    /// Even shares would have too little memory, so each node's cores go to the tasks whose memory
    /// is there.
    ByMemory,
    /// With more tasks than cores, the tasks of each core share it.
    PartsOfCores,
}
