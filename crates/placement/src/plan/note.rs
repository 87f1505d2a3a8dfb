//! Where a plan departs from what its job asked for.

use std::fmt;

use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{CpuSet, Level, MemoryKind, NodeSet};

use crate::{ByteSize, DeviceId, MemoryPolicy, Term};

/// A way in which a plan departs from what its job asked for. Tasks are named by their local ranks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(tag = "note", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Note {
    /// No allowed node has the kind of memory that the arenas prefer.
    DroppedMemoryKind {
        /// That kind.
        kind: MemoryKind,
    },
    /// Under best effort: the job's own nodes are too small, and its arenas take others too.
    ArenasSpilled {
        /// How much lies elsewhere.
        bytes: ByteSize,
        /// Where.
        nodes: NodeSet,
    },
    /// `within` names CPUs that the cgroup does not permit.
    OutsideCgroup {
        /// Those CPUs.
        cpus: CpuSet,
    },
    /// Under best effort: `cpu_list` names CPUs that the job cannot use.
    DroppedCpus {
        /// Those CPUs.
        cpus: CpuSet,
    },
    /// Under best effort: the machine lacks a level that the job names.
    DroppedLevel {
        /// That level.
        level: Level,
    },
    /// Under best effort: the memory policy names nodes that cannot be used.
    DroppedNodes {
        /// Those nodes.
        nodes: NodeSet,
    },
    /// An `fcyclic` order has no effect, since memory or devices keep each task in one node.
    DroppedOrder {
        /// The level of that order.
        level: Level,
    },
    /// Under best effort: no node is left for the memory policy, so first-touch applies.
    DroppedPolicy {
        /// The policy that was asked for.
        policy: MemoryPolicy,
    },
    /// A task is not local to its device. The local CPUs are not allowed, taken or too few, so it
    /// has the next nearest.
    FarDevice {
        /// The task.
        local_rank: u32,
        /// The device.
        device: DeviceId,
        /// The task's CPUs that are not local to it.
        cpus: CpuSet,
        /// Whether the job lists the CPUs. In that case the device was chosen as the nearest free
        /// one.
        #[serde(default)]
        listed: bool,
    },
    /// No single domain of a level had room for the job, which has `prefer_one`, or `require_one`
    /// under best effort.
    NotInOne {
        /// That level.
        level: Level,
    },
    /// The job sets an option for devices, but asks for no device that it applies to.
    NoEffect {
        /// The option, by its flag's name.
        option: String,
    },
    /// A task with several CPUs has isolated ones, over which the kernel does not balance its
    /// threads.
    Unbalanced {
        /// The isolated CPUs.
        cpus: CpuSet,
    },
    /// Some of a task's memory is counted on other nodes than its own. Either its own are too small
    /// and the job allows spilling, or the pages are there from before a resize.
    Spilled {
        /// The task.
        local_rank: u32,
        /// How much lies elsewhere.
        bytes: ByteSize,
        /// Where.
        nodes: NodeSet,
    },
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DroppedMemoryKind { kind } => write!(
                f,
                "no allowed node has {kind} memory, so the arenas are in ordinary memory"
            ),
            Self::ArenasSpilled { bytes, nodes } => {
                write!(f, "{bytes:#} of the arenas spills to node {nodes}")
            }
            Self::OutsideCgroup { cpus } => write!(
                f,
                "CPUs {cpus} of {} are outside the cgroup and not used",
                Term::Key("within")
            ),
            Self::DroppedCpus { cpus } => write!(
                f,
                "dropped CPUs {cpus} of {}, which the job cannot use",
                Term::Key("cpu_list")
            ),
            Self::DroppedLevel { level } => {
                write!(f, "dropped the {level} level, which the machine lacks")
            }
            Self::DroppedNodes { nodes } => {
                write!(
                    f,
                    "dropped nodes {nodes} of the memory policy: they are absent, not allowed or without memory"
                )
            }
            Self::DroppedOrder { level } => write!(
                f,
                "dropped {level}=fcyclic: memory or devices keep each task in one node"
            ),
            Self::DroppedPolicy { policy } => write!(
                f,
                "dropped the memory policy {policy}: it has no usable node"
            ),
            Self::FarDevice {
                local_rank,
                device,
                cpus,
                listed: true,
            } => write!(
                f,
                "task {local_rank} has the device {device}, which is not local to its CPUs {cpus}"
            ),
            Self::FarDevice {
                local_rank,
                device,
                cpus,
                listed: false,
            } => write!(
                f,
                "task {local_rank} has CPUs {cpus}, the nearest that it can use, which are not local to its device {device}"
            ),
            Self::NotInOne { level } => {
                write!(f, "no single {} has room for the job", level.noun())
            }
            Self::NoEffect { option } => write!(
                f,
                "{} has no effect, since the job asks for no such device",
                Term::Key(&option.replace('-', "_"))
            ),
            Self::Unbalanced { cpus } => write!(
                f,
                "CPUs {cpus} are isolated, so the kernel keeps all threads of a task on one of them unless each thread is pinned, as {} does",
                Term::OpenMpPinning
            ),
            Self::Spilled {
                local_rank,
                bytes,
                nodes,
            } => {
                write!(
                    f,
                    "{bytes:#} of task {local_rank}'s memory spills to node {nodes}"
                )
            }
        }
    }
}
