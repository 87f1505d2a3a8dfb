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
        /// How many it may.
        permitted: usize,
        /// What keeps it from the others.
        barred: Vec<(Obstacle, CpuSet)>,
    },
    /// At most so many threads of a core are used.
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
    /// These CPUs are left out of a job without a size, as their nodes lack a task's memory.
    WithoutRoom(CpuSet),
    /// Nodes that have the CPUs for more tasks than they have something else for.
    Limited {
        /// The nodes.
        nodes: NodeSet,
        /// The devices that they lack; `None` for memory.
        class: Option<DeviceClass>,
    },
    /// Not all tasks can lie in one node each.
    Spanning {
        /// How many do not.
        tasks: usize,
        /// Whether no placement has fewer packages and nodes. If not, the search was cut off.
        proven: bool,
    },
    /// The job oversubscribes, and goes round the CPUs so many times.
    Rounds(usize),
    /// Why tasks have the GPUs that they do.
    Gpus(GpuRule),
    /// Each task has the NICs that the fewest PCIe bridges part from its GPUs.
    NicsByGpus,
    /// Tasks may roam beyond what they were dealt.
    Widened(Binding),
    /// What the tasks touch together, on a machine that has more than one of something.
    Span {
        /// The tasks' span.
        job: Span,
        /// The machine's.
        machine: Span,
    },
    /// The job's roles have the end of each share.
    Roles,
    /// The tasks' memory policy.
    Memory {
        /// The policy.
        policy: MemoryPolicy,
        /// How its nodes were chosen; `None` if the job lists them by task.
        nodes: Option<NodeChoice>,
    },
    /// So much of each task's memory is counted against nodes.
    Charged(ByteSize),
    /// How the budget was cut into arenas.
    Arenas {
        /// How many there are on a host.
        count: usize,
        /// Their size together.
        bytes: ByteSize,
        /// Who shares one.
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
    /// Nothing implies more than one.
    One,
}

/// The rule by which tasks got their GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuRule {
    /// Ranks follow the order in which the runtime sees them.
    Ranked,
    /// They are too few, and tasks share them evenly.
    Shared,
    /// No link is known, or all pairs are linked alike, so only their place counts.
    Nearest {
        /// Whether they are linked.
        linked: bool,
    },
    /// They are the free ones with the most bandwidth between them.
    Links {
        /// MB/s, summed over the pairs of each task's GPUs.
        in_tasks: u64,
        /// The same over all pairs of the job's.
        in_job: u64,
        /// Whether no others have more. If not, the search was cut off.
        proven: bool,
    },
}

/// The rule by which tasks got their CPUs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CpuRule {
    /// The job lists them.
    Listed,
    /// The job has `millicpus`, so each task runs on all that it may use.
    Pool,
    /// They are those nearest to each task's devices.
    Beside(DeviceClass),
    /// The job's order of dealing.
    Dealt(Distribution),
    /// With fewer tasks than nodes, each has whole nodes.
    WholeNodes,
    /// The tasks of each node share its cores equally.
    WholeCores,
    /// The tasks of each package share its cores equally, although some then cross nodes.
    AcrossNodes,
    /// Even shares would lack memory, so each node's cores go to the tasks whose memory is there.
    ByMemory,
    /// With more tasks than cores, the tasks of each core share it.
    PartsOfCores,
}
