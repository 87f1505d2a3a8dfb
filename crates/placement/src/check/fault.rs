//! The ways in which a plan can be wrong.

use std::fmt;

use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{CpuSet, ErrorKind, Level, LocationError, NodeId, NodeSet};

use crate::{
    ByteSize, DeviceClass, DeviceId, JobError, LayoutFault, MemoryPolicy, NodeChoice, Term, Unit,
};

/// Everything that [`check()`](crate::check()) found; never empty. Prints one fault a line.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Faults(pub Vec<Fault>);

impl Faults {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        self.0.first().map_or(ErrorKind::NotGranted, Fault::kind)
    }
}

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines: Vec<String> = self.0.iter().map(Fault::to_string).collect();
        f.write_str(&lines.join("\n"))
    }
}

/// One thing that is wrong with a plan. `rank` is the task at fault, and `cpus` or `nodes` are
/// those that it should not have.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[serde(tag = "name", content = "details", rename_all = "snake_case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message says what its fields are")]
pub enum Fault {
    /// The job is invalid.
    #[error("the job is invalid: {0}")]
    InvalidJob(JobError),
    /// The job names something that the machine lacks.
    #[error("the job does not suit this machine: {0}")]
    NoSuchLocation(LocationError),
    /// A host's arenas or banks are wrong.
    #[error("host {host}: {fault}")]
    Layout { host: u32, fault: LayoutFault },
    /// Tasks are missing or surplus.
    #[error("the number of tasks is {asked} in the job and {planned} in the plan")]
    TaskCount { asked: usize, planned: usize },
    /// Ranks or local ranks do not count up from 0.
    #[error("task {place} of the plan has rank {rank} and local rank {local_rank}")]
    Misnumbered {
        place: u32,
        rank: u32,
        local_rank: u32,
    },
    /// A task is on a host that is not there.
    #[error("rank {rank} is on host {host}, which is not there")]
    NoSuchHost { rank: u32, host: u32 },
    /// A host has more tasks than the job or its slots permit.
    #[error("host {host} has {planned} tasks, and takes {limit}")]
    CrowdedHost {
        host: u32,
        limit: usize,
        planned: usize,
    },
    /// A task is not on the host that the job's order gives it.
    #[error("rank {rank} is on host {host}, against {}", Term::Key("host_order"))]
    OutOfOrder { rank: u32, host: u32 },
    /// A task is unbound although the job did not ask for that.
    #[error("rank {rank} is not bound")]
    Unbound { rank: u32 },
    /// A task has no CPUs.
    #[error("rank {rank} has no CPU")]
    NoCpus { rank: u32 },
    /// A task has CPUs that are offline or absent.
    #[error("rank {rank} has CPUs {cpus}, which are not online")]
    Offline { rank: u32, cpus: CpuSet },
    /// A task has CPUs that the cgroup does not permit.
    #[error("rank {rank} has CPUs {cpus}, which are outside the cgroup")]
    OutsideCgroup { rank: u32, cpus: CpuSet },
    /// A task has CPUs outside `within` or, without it, the inherited affinity.
    #[error(
        "rank {rank} has CPUs {cpus}, which are outside {} or the inherited affinity",
        Term::Key("within")
    )]
    OutsideAffinity { rank: u32, cpus: CpuSet },
    /// A task has reserved CPUs.
    #[error("rank {rank} has CPUs {cpus}, which are reserved")]
    Reserved { rank: u32, cpus: CpuSet },
    /// A task has isolated CPUs that the job does not name, although it has others.
    #[error("rank {rank} has CPUs {cpus}, which are isolated and which the job does not name")]
    Isolated { rank: u32, cpus: CpuSet },
    /// Two tasks share CPUs, or cores that should be whole, although the job does not allow it.
    #[error("ranks {other} and {rank} share CPUs {cpus}")]
    Overlap { rank: u32, other: u32, cpus: CpuSet },
    /// A task is not the size that the job asks for.
    #[error("rank {rank} has {} instead of {asked}", unit.count((*planned).into()))]
    WrongSize {
        rank: u32,
        unit: Unit,
        asked: u32,
        planned: u32,
    },
    /// A task has part of a core where it should have the whole.
    #[error("rank {rank} has only part of the core with CPUs {core}")]
    PartialCore { rank: u32, core: CpuSet },
    /// The job uses more threads of a core than `smt` permits.
    #[error(
        "the job uses CPUs {cpus} of one core, which is past {} {limit}",
        Term::Key("smt")
    )]
    PastSmt { cpus: CpuSet, limit: u32 },
    /// A task is bound more narrowly than the job's binding level.
    #[error("rank {rank} lacks CPUs {missing} of a {level} that it is bound to")]
    NotWidened {
        rank: u32,
        level: Level,
        missing: CpuSet,
    },
    /// A task does not have the CPUs of its entry in `cpu_list`.
    #[error(
        "rank {rank} has CPUs {planned}, and {} gives it {asked}",
        Term::Key("cpu_list")
    )]
    NotAsListed {
        rank: u32,
        asked: CpuSet,
        planned: CpuSet,
    },
    /// The tasks of a host are not in the one domain that the job requires.
    #[error("the job's CPUs {cpus} are not in one {level}")]
    NotInOne { level: Level, cpus: CpuSet },
    /// The ranks are not in the sequence that `distribute` asks for.
    #[error("rank {rank} is out of turn for {}", Term::Key("distribute"))]
    OutOfTurn { rank: u32 },
    /// A task skipped a domain that was next in the job's order and had room.
    #[error(
        "rank {rank} passes over the {level} with free CPUs {cpus}, against {}",
        Term::Key("distribute")
    )]
    PassedOver {
        rank: u32,
        level: Level,
        cpus: CpuSet,
    },
    /// A task's roles are not the job's, or do not divide its CPUs as asked.
    #[error("rank {rank}'s role {role:?} {problem}")]
    WrongRole {
        rank: u32,
        role: String,
        problem: String,
    },
    /// A task has more or fewer devices than the job asks for.
    #[error("rank {rank} has {planned} {class}s instead of {asked}")]
    DeviceCount {
        rank: u32,
        class: DeviceClass,
        asked: u32,
        planned: u32,
    },
    /// A task has a device that is absent, cannot compute, or is not in `gpu_list` or its entry of
    /// `task_gpus`.
    #[error("rank {rank} has the device {device}, which is not there for the job to use")]
    UnusableDevice { rank: u32, device: DeviceId },
    /// Two tasks share a device although the job does not allow it, or one task has it twice.
    #[error("ranks {other} and {rank} both have the device {device}")]
    SharedDevice {
        rank: u32,
        other: u32,
        device: DeviceId,
    },
    /// The job requires linked GPUs, and these two are not.
    #[error("the GPUs {one} and {other} are not linked")]
    NotLinked { one: DeviceId, other: DeviceId },
    /// A task has another memory policy than the job.
    #[error("rank {rank} has the memory policy {planned} instead of {asked}")]
    WrongPolicy {
        rank: u32,
        asked: MemoryPolicy,
        planned: MemoryPolicy,
    },
    /// A policy that takes nodes has none.
    #[error("rank {rank} has a memory policy without nodes")]
    NoNodes { rank: u32 },
    /// A task has nodes that are absent, not allowed or without memory.
    #[error("rank {rank} has nodes {nodes}, which are absent, not allowed or without memory")]
    UnusableNodes { rank: u32, nodes: NodeSet },
    /// A task has other nodes than the job names for it.
    #[error("rank {rank} has nodes {planned}, and the job asks for {asked} nodes")]
    WrongNodes {
        rank: u32,
        asked: NodeChoice,
        planned: NodeSet,
    },
    /// The memory counted against a task's nodes is not what the job asks for.
    #[error("rank {rank} has {planned} counted against its nodes instead of {asked}")]
    WrongCharge {
        rank: u32,
        asked: ByteSize,
        planned: ByteSize,
    },
    /// More memory is counted against a node than it has.
    #[error("{charged:#} is counted against node {node}, which has {capacity:#}")]
    NodeOverfull {
        node: NodeId,
        charged: ByteSize,
        capacity: ByteSize,
    },
    /// The tasks of a host need more memory than the cgroup permits.
    #[error("the tasks need {charged:#}, and the cgroup permits {limit:#}")]
    PastMemoryLimit { charged: ByteSize, limit: ByteSize },
    /// A task of a job with `millicpus` cannot run wherever the others can.
    #[error("rank {rank} lacks CPUs {missing}, which the other tasks of its fractional job have")]
    NotOnPool { rank: u32, missing: CpuSet },
    /// A host's tasks ask for more `millicpus` than their CPUs have.
    #[error("the tasks on CPUs {cpus} ask for {asked} millicpus, and a CPU has 1000")]
    TooFewMillicpus { asked: u64, cpus: CpuSet },
}

impl Fault {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::InvalidJob(_) | Self::NoSuchLocation(_) => ErrorKind::InvalidInput,
            _ => ErrorKind::NotGranted,
        }
    }
}
