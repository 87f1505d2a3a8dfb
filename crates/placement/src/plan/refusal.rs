//! Why a job cannot be placed, and which similar jobs can.

use std::fmt;

use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{CpuSet, ErrorKind, Level, LocationError, NodeSet};

use super::refusal_form::RefusalForm;
use crate::{
    ByteSize, DeviceClass, DeviceId, GpuVisibility, JobChange, JobError, JobKey, JobSpec,
    LayoutError, NodeChoice, Term,
};

/// A job that cannot be placed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[serde(into = "RefusalForm", from = "RefusalForm")]
#[non_exhaustive]
pub struct Refusal {
    /// What was needed, and what there is.
    pub reason: Box<Reason>,
    /// Similar jobs that do fit. Each has been planned to make sure.
    pub suggestions: Vec<Suggestion>,
}

impl Refusal {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        self.reason.kind()
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.reason.fmt(f)?;
        if let Reason::Unknown { .. } = *self.reason {
            return Ok(());
        }
        for (index, suggestion) in self.suggestions.iter().enumerate() {
            let lead = if index == 0 {
                "; it would fit with"
            } else {
                ", or with"
            };
            write!(f, "{lead} {suggestion}")?;
        }
        Ok(())
    }
}

/// A request that fits, close to one that did not.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Suggestion {
    /// The keys that differ, with their new values.
    pub changes: Vec<JobChange>,
    /// The changed job.
    pub job: JobSpec,
}

impl fmt::Display for Suggestion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Term::Changes(&self.changes).fmt(f)
    }
}

/// What a task's size is counted in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    /// Whole cores.
    Core,
    /// Hardware threads.
    Cpu,
}

impl Unit {
    /// A number of this unit in words, such as `1 CPU` or `4 whole cores`.
    pub fn count(self, count: u64) -> String {
        counted(
            count,
            match self {
                Self::Core => "whole core",
                Self::Cpu => "CPU",
            },
        )
    }
}

pub(crate) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// What a job needed and could not get.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[serde(tag = "name", content = "details", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// The job is invalid, whatever the machine.
    #[error(transparent)]
    Invalid(#[from] JobError),
    /// The arenas or banks do not fit.
    #[error(transparent)]
    Layout(#[from] LayoutError),
    /// A location names something that the machine lacks.
    #[error("{key}: {error}")]
    NoSuchLocation {
        /// The key that holds it.
        key: JobKey,
        /// What is wrong with it.
        error: LocationError,
    },
    /// More tasks on one host than [`JobSpec::MAX_PER_HOST`].
    #[error(
        "{tasks} tasks on one host are past the limit of {}",
        JobSpec::MAX_PER_HOST
    )]
    TooManyTasks {
        /// The tasks on the host.
        tasks: u32,
    },
    /// More tasks in all than [`JobSpec::MAX_TASKS`].
    #[error("{tasks} tasks are past the limit of {}", JobSpec::MAX_TASKS)]
    TooManyRanks {
        /// The tasks of all hosts.
        tasks: u64,
    },
    /// The hosts' slots, or `tasks_per_host`, leave no room for the tasks.
    #[error("the job has {} and its hosts take {slots}", counted((*tasks).into(), "task"))]
    TooFewSlots {
        /// The job's tasks.
        tasks: u32,
        /// How many the hosts take together.
        slots: u64,
    },
    /// The job names a host that is not there.
    #[error("the job names host {host}, and the {hosts} that are given count from 0")]
    NoSuchHost {
        /// Its index.
        host: u32,
        /// How many hosts there are.
        hosts: usize,
    },
    /// One host of several cannot take its tasks.
    #[error("on {host}, {reason}")]
    OnHost {
        /// Its name.
        host: String,
        /// Why not.
        reason: Box<Reason>,
    },
    /// There are too few cores or CPUs.
    #[error("the job needs {} ({} x {each}) and can use {available}{}",
        unit.count(u64::from(*tasks) * u64::from(*each)), counted((*tasks).into(), "task"), list_obstacles(unusable))]
    TooFewCpus {
        /// The tasks on the host.
        tasks: u32,
        /// What each needs.
        each: u32,
        /// What `each` and `available` count.
        unit: Unit,
        /// How many the job can use.
        available: u32,
        /// The online CPUs that it cannot use, and why.
        unusable: Vec<(Obstacle, CpuSet)>,
    },
    /// Too few `millicpus` are left on the CPUs that no job holds.
    #[error("the job needs {} millicpus ({} x {each}), and {available} are left on the {} of the pool that it can use",
        u64::from(*tasks) * u64::from(*each), counted((*tasks).into(), "task"), counted(cpus.len() as u64, "CPU"))]
    TooFewMillicpus {
        /// The tasks on the host.
        tasks: u32,
        /// What each needs.
        each: u32,
        /// What other jobs leave.
        available: u64,
        /// The CPUs that the job can use. With `require_one`, those of the domain with the most
        /// millicpus left.
        cpus: CpuSet,
    },
    /// An entry of `cpu_list` names CPUs that the job cannot use.
    #[error(
        "task {local_rank} cannot use the CPUs that are listed for it{}",
        list_obstacles(unusable)
    )]
    UnusableCpus {
        /// The task's rank on its host.
        local_rank: u32,
        /// Those CPUs, and why.
        unusable: Vec<(Obstacle, CpuSet)>,
    },
    /// An entry of `cpu_list` resolves to no CPU.
    #[error(
        "the entry of {} for task {local_rank} names no CPU that the job can use",
        Term::Key("cpu_list")
    )]
    EmptyListEntry {
        /// The task's rank on its host.
        local_rank: u32,
    },
    /// There are too few devices.
    #[error("the job needs {} ({} x {each}) and {}{}{}",
        counted(u64::from(*tasks) * u64::from(*each), &class.to_string()), counted((*tasks).into(), "task"),
        if *present == 0 { "the machine has none".to_owned() } else { format!("can use {available} of the {present} here") },
        if *held > 0 { format!(" (other jobs hold {held})") } else { String::new() },
        if available + held < *present { why_hidden(*class) } else { String::new() })]
    TooFewDevices {
        /// Which kind.
        class: DeviceClass,
        /// The tasks on the host.
        tasks: u32,
        /// What each needs.
        each: u32,
        /// How many are visible to the job and free.
        available: u32,
        /// How many other jobs hold.
        held: u32,
        /// How many the machine has.
        present: u32,
    },
    /// The job requires linked GPUs, and those that it can use are not.
    #[error("the job needs {} of {size} GPUs that are all linked to each other, and {}", counted((*sets).into(), "set"),
        if *links == 0 { "no link between GPUs is known here" } else { "those that it can use do not make that" })]
    NotLinked {
        /// How many linked sets the job needs: one for each task or, if each task has one GPU, one
        /// in all.
        sets: u32,
        /// The number of GPUs in each set.
        size: u32,
        /// How many links the machine has.
        links: usize,
    },
    /// The job names a device that the machine lacks.
    #[error("{key} names {device}, which is not such a device of this machine")]
    NoSuchDevice {
        /// The key that names it.
        key: JobKey,
        /// The device.
        device: DeviceId,
    },
    /// The job needs devices, and the topology was read without them.
    #[error("the job needs GPUs or NICs, and the topology does not list the machine's devices")]
    DevicesUnknown,
    /// A task's share is too small for its roles.
    #[error(
        "each task needs {} cores or CPUs ({needed} for roles and 1 for main), and task {local_rank} has {available}",
        needed.saturating_add(1)
    )]
    RolesTooLarge {
        /// The task's rank on its host.
        local_rank: u32,
        /// What the roles add up to.
        needed: u64,
        /// The task's cores, or its CPUs if the job is sized in those.
        available: u32,
    },
    /// The job would fit, but not in the one domain that it requires.
    #[error("no single {} has the CPUs, memory and devices for the job; none has more than {} free", level.noun(), counted((*most_cpus).into(), "CPU"))]
    NotInOne {
        /// The level of `require_one`.
        level: Level,
        /// The most CPUs that the job can use in one domain of it.
        most_cpus: u32,
    },
    /// The machine lacks the level that the job names.
    #[error("the machine has no {0} level")]
    NoSuchLevel(Level),
    /// The memory policy names nodes that are absent, not allowed or without memory.
    #[error("the memory policy asks for the nodes \"{asked}\", and the job may use the memory of {}",
        match usable.len() { 0 => "none".to_owned(), 1 => format!("node {usable} only"), _ => format!("nodes {usable} only") })]
    UnusableNodes {
        /// What the job names.
        asked: NodeChoice,
        /// The nodes that a policy could name.
        usable: NodeSet,
    },
    /// The tasks' memory does not fit on nodes where they can also have CPUs.
    #[error("the job needs {:#}{} ({} x {each:#}) on nodes that it runs on, and {} {available:#} left{}",
        ByteSize(each.0.saturating_mul((*tasks).into())),
        page_size.map(|size| format!(" in pages of {size}")).unwrap_or_default(), counted((*tasks).into(), "task"),
        if nodes.len() == 1 { format!("node {nodes} has") } else { format!("nodes {nodes} have") },
        if largest < available { format!(", but at most {largest:#} each, and a task can use only nodes where it has a CPU") } else { String::new() })]
    TooLittleMemory {
        /// The number of tasks that can use only these nodes.
        tasks: u32,
        /// What each needs.
        each: ByteSize,
        /// The nodes.
        nodes: NodeSet,
        /// The free memory of these nodes together.
        available: ByteSize,
        /// The most free memory on one of them.
        largest: ByteSize,
        /// The size of the pages, if they are huge.
        page_size: Option<ByteSize>,
    },
    /// The job's memory is more than its cgroup permits.
    #[error("the job needs {needed:#} of memory, and its cgroup leaves it {available:#}")]
    MemoryLimit {
        /// What its tasks on the host need together.
        needed: ByteSize,
        /// What other jobs leave of the limit.
        available: ByteSize,
    },
    /// The solver gave up. Unlike the other reasons, this does not prove that the job cannot fit.
    #[error("the search reached its limit of steps without a placement, though one may exist")]
    SearchCutOff,
    /// The refusal was read from a newer release of pinfold, and has a reason that this release
    /// does not know.
    #[error("{message}")]
    Unknown {
        /// The kind that it gave.
        kind: ErrorKind,
        /// Its message, with the suggestions.
        message: String,
    },
}

impl Reason {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::OnHost { reason, .. } => reason.kind(),
            Self::Unknown { kind, .. } => *kind,
            Self::Invalid(_)
            | Self::NoSuchLocation { .. }
            | Self::NoSuchHost { .. }
            | Self::NoSuchDevice { .. }
            | Self::EmptyListEntry { .. }
            | Self::TooManyRanks { .. } => ErrorKind::InvalidInput,
            Self::SearchCutOff => ErrorKind::TimedOut,
            _ => ErrorKind::DoesNotFit,
        }
    }
}

/// Why a job cannot use a CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Obstacle {
    /// The cgroup does not permit it.
    Cgroup,
    /// It is not in the inherited affinity, and `within` does not name it.
    Affinity,
    /// It is not in `within`.
    Within,
    /// It is in `reserve`.
    Reserved,
    /// It is isolated, and the job does not name it.
    Isolated,
    /// Another job holds it.
    Held,
    /// The rest of its core cannot be used.
    PartialCore,
    /// It is past the `smt` limit of its core.
    Smt,
    /// Shared jobs need it, so no job may hold it.
    Kept,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let within = Term::Key("within");
        match self {
            Self::Cgroup => f.write_str("outside the cgroup"),
            Self::Affinity => write!(
                f,
                "outside the inherited affinity, unless {within} names them"
            ),
            Self::Within => write!(f, "outside {within}"),
            Self::Reserved => f.write_str("reserved"),
            Self::Isolated => write!(
                f,
                "isolated, unless {within} names them by number or as isolated"
            ),
            Self::Held => f.write_str("held by other jobs"),
            Self::Kept => f.write_str("kept in the pool for shared jobs"),
            Self::PartialCore => f.write_str("not in whole cores"),
            Self::Smt => write!(f, "past {}", Term::Key("smt")),
        }
    }
}

fn list_obstacles(unusable: &[(Obstacle, CpuSet)]) -> String {
    let parts: Vec<String> = unusable
        .iter()
        .map(|(obstacle, cpus)| format!("CPUs {cpus}: {obstacle}"))
        .collect();
    if parts.is_empty() {
        String::new()
    } else {
        format!(" ({})", parts.join("; "))
    }
}

fn why_hidden(class: DeviceClass) -> String {
    match class {
        DeviceClass::Gpu => format!(
            "; the rest are hidden by a variable such as CUDA_VISIBLE_DEVICES or, with {}, come after one that is held",
            JobChange::text("gpu_visibility", GpuVisibility::All)
        ),
        DeviceClass::Nic => "; the rest are down".to_owned(),
    }
}
