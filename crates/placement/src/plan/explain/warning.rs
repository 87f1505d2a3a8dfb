//! Warnings about what usually slows a job down.

use pinfold_topo_model::{CpuSet, NodeSet};

use crate::{DeviceClass, DeviceId, Note};

/// Something in a plan that usually slows a job down. Ranks are in ascending order.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Warning {
    /// These ranks have CPUs on more than one node.
    AcrossNodes(Vec<u32>),
    /// These ranks have CPUs in several packages of one node.
    AcrossPackages(Vec<u32>),
    /// The memory of these ranks is, or is counted, on nodes that are not local to their CPUs.
    RemoteMemory {
        /// The ranks.
        ranks: Vec<u32>,
        /// The nodes.
        nodes: NodeSet,
    },
    /// There are more tasks than CPUs for them.
    Oversubscribed {
        /// The tasks on a host.
        tasks: usize,
        /// The CPUs that they have together.
        cpus: usize,
    },
    /// These ranks have a CPU that another has too, although there are CPUs enough.
    SharedCpus(Vec<u32>),
    /// These ranks have CPUs of their own, in a core that another rank also runs on.
    SharedCores(Vec<u32>),
    /// Some tasks have more CPUs or cores than others.
    UnequalShares {
        /// The smallest share.
        least: Share,
        /// The largest.
        most: Share,
    },
    /// The job runs on cores of different speeds, and these ranks have some of the slower.
    SlowCores(Vec<u32>),
    /// Cores that the job may use have no task.
    IdleCores {
        /// How many.
        idle: usize,
        /// How many cores the job may use.
        permitted: usize,
        /// The CPUs of the idle cores.
        cpus: CpuSet,
    },
    /// These ranks have CPUs that are not local to their devices.
    FarDevices {
        /// The ranks.
        ranks: Vec<u32>,
        /// What the devices are.
        class: DeviceClass,
        /// One such device of the first rank.
        device: DeviceId,
        /// The CPUs that are local to it.
        near: CpuSet,
    },
    /// These ranks have a device that another has too.
    SharedDevices {
        /// The ranks.
        ranks: Vec<u32>,
        /// What the devices are.
        class: DeviceClass,
    },
    /// The cgroup's CPU quota is too small to keep all of the job's CPUs busy.
    Throttled {
        /// How many CPUs the tasks have together.
        cpus: usize,
    },
    /// One of the plan's notes: the job did not get all that it asked for.
    Noted(Note),
}

/// The size of some ranks' shares.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Share {
    /// The cores that each touches.
    pub cores: usize,
    /// The CPUs that each has.
    pub cpus: usize,
    /// The ranks.
    pub ranks: Vec<u32>,
}
