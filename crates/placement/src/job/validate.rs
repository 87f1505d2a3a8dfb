//! The checks of a job that need no machine.

use std::collections::BTreeSet;

use crate::stored::is_default;
use crate::{
    ArenaSpec, BankSpec, ByteSize, DeviceId, Distribution, JobKey, JobSpec, NodeChoice, Term,
};
use pinfold_topo_model::ErrorKind;
use pinfold_topo_model::wire::{Deserialize, Serialize};

/// Why a job is invalid on any machine.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[serde(tag = "name", content = "details", rename_all = "snake_case")]
#[non_exhaustive]
pub enum JobError {
    /// A count is zero or past its limit.
    #[error("{key} must be from 1 to {limit}, not {value}")]
    OutOfRange {
        /// The key.
        key: JobKey,
        /// Its value.
        value: u64,
        /// The most that it can be.
        limit: u32,
    },
    /// Two keys contradict each other.
    #[error("{0} and {1} cannot be combined")]
    Conflict(JobKey, JobKey),
    /// The first key can only be used with the second.
    #[error("{0} needs {1}")]
    NeedsKey(JobKey, JobKey),
    /// The value of the first key is below that of the second.
    #[error("{0} needs at least the value of {1}")]
    Below(JobKey, JobKey),
    /// The value of a key is not what the text describes.
    #[error("{0} needs {1}")]
    Needs(JobKey, String),
    /// Both `node_list` and `mem_policy` name nodes.
    #[error(
        "{} and {} with nodes cannot be combined",
        Term::Key("node_list"),
        Term::Key("mem_policy")
    )]
    NodesTwice,
    /// `mem_policy` names nodes for a policy that takes none.
    #[error("{} with nodes needs {WITH_NODES}", Term::Key("mem_policy"))]
    NodesInVain,
    /// `host_order` is `plane=0`.
    #[error("{} plane needs a size of at least 1", Term::Key("host_order"))]
    EmptyPlane,
    /// Both `host_order` and `tasks_per_host` say how many tasks each host has.
    #[error(
        "{} with a list and {} cannot be combined",
        Term::Key("host_order"),
        Term::Key("tasks_per_host")
    )]
    CountsTwice,
    /// A role's name cannot be part of an environment variable's name, or is `main`.
    #[error("the role {0:?} needs another name: lower-case letters, digits and _, and not main")]
    RoleName(String),
    /// An amount of memory so small that its unit must have been forgotten.
    #[error("{key} {} is less than 1 MiB: give it a unit, as in 512M or 4G", size.0)]
    TooLittle {
        /// The key.
        key: JobKey,
        /// Its value.
        size: ByteSize,
    },
}

const WITH_NODES: &str = "one of the policies bind, prefer, interleave and weighted";

impl JobError {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        ErrorKind::InvalidInput
    }

    pub(super) fn needs(key: &'static str, what: &str) -> Self {
        Self::Needs(key.into(), what.to_owned())
    }
}

impl JobSpec {
    /// The most tasks that a job can have.
    pub const MAX_TASKS: u32 = 1 << 22;
    /// The most tasks on one host, and the most of anything that one task can ask for.
    pub const MAX_PER_HOST: u32 = 1 << 16;
    /// The `millicpus` of one CPU.
    pub const MILLICPUS_PER_CPU: u32 = 1000;

    /// Checks what can be checked without a machine. [`plan()`](crate::plan()) does this too.
    ///
    /// # Errors
    /// The first thing that is wrong.
    pub fn validate(&self) -> Result<(), JobError> {
        self.validate_hosts()?;
        self.validate_amounts()?;
        self.arenas.iter().try_for_each(ArenaSpec::validate)?;
        self.banks.iter().try_for_each(BankSpec::validate)?;
        if let Some(name) = self.roles.keys().find(|name| !is_role_name(name)) {
            return Err(JobError::RoleName(name.clone()));
        }
        self.validate_conflicts()?;
        self.validate_values()
    }

    fn validate_amounts(&self) -> Result<(), JobError> {
        let most_millicpus = Self::MAX_PER_HOST * Self::MILLICPUS_PER_CPU;
        let counts = [
            ("tasks", self.tasks, Self::MAX_TASKS),
            ("cores", self.cores, Self::MAX_PER_HOST),
            ("cpus", self.cpus, Self::MAX_PER_HOST),
            ("millicpus", self.millicpus, most_millicpus),
            ("max_millicpus", self.max_millicpus, most_millicpus),
            ("smt", self.smt, Self::MAX_PER_HOST),
            ("gpus", self.gpus, Self::MAX_PER_HOST),
            ("nics", self.nics, Self::MAX_PER_HOST),
        ];
        for (key, count, limit) in counts {
            count.map_or(Ok(()), |count| check_count(key, count.into(), limit))?;
        }
        for &count in self.roles.values() {
            check_count("roles", count.into(), Self::MAX_PER_HOST)?;
        }
        check_size("memory", self.memory)?;
        check_size("huge_memory", self.huge_memory)
    }

    fn validate_conflicts(&self) -> Result<(), JobError> {
        /// If the key before `=>` is set, none of the keys after it may be.
        macro_rules! excludes {
            ($key:ident => $($other:ident),*) => {$(
                if !is_default(&self.$key) && !is_default(&self.$other) {
                    let [key, other] = [stringify!($key), stringify!($other)].map(JobKey::from);
                    return Err(JobError::Conflict(key, other));
                }
            )*};
        }

        excludes!(cores => cpus);
        excludes!(cpu_list => cores, cpus, distribute, whole_cores);
        excludes!(task_gpus => gpus, require_one, prefer_one);
        excludes!(millicpus => cores, cpus, cpu_list, whole_cores, roles, smt, bind);
        excludes!(millicpus => oversubscribe, distribute);
        Ok(())
    }

    fn validate_values(&self) -> Result<(), JobError> {
        let names_nodes =
            (self.mem_policy.as_ref()).is_some_and(|request| request.nodes != NodeChoice::Own);
        let nodeless = !self.policy().takes_nodes();
        let has_nodes = !self.node_list.is_empty();
        let repeats = |list: &Vec<DeviceId>| BTreeSet::from_iter(list).len() < list.len();
        Err(if names_nodes && has_nodes {
            JobError::NodesTwice
        } else if self.max_millicpus.is_some() && self.max_millicpus < self.millicpus {
            JobError::Below("max_millicpus".into(), "millicpus".into())
        } else if self.gpu_list.iter().any(repeats) {
            JobError::needs("gpu_list", "each GPU once")
        } else if (self.task_gpus.iter()).any(|list| list.is_empty() || repeats(list)) {
            JobError::needs("task_gpus", "a GPU in each entry, and none twice")
        } else if !self.task_gpus.is_empty() && self.cpu_list.is_empty() {
            JobError::NeedsKey("task_gpus".into(), "cpu_list".into())
        } else if self.require_linked && self.gpus.is_none() {
            JobError::NeedsKey("require_linked".into(), "gpus".into())
        } else if nodeless && names_nodes {
            JobError::NodesInVain
        } else if nodeless && has_nodes {
            JobError::needs("node_list", WITH_NODES)
        } else if self.node_list.iter().any(|nodes| nodes.is_empty()) {
            JobError::needs("node_list", "a node in each entry")
        } else if self.huge_page_size.is_some() && self.huge_memory.is_none() {
            JobError::NeedsKey("huge_page_size".into(), "huge_memory".into())
        } else if self
            .huge_page_size
            .is_some_and(|size| !size.0.is_power_of_two())
        {
            JobError::needs("huge_page_size", "a power of two")
        } else if matches!(&self.distribute, Distribution::Levels(orders) if orders.is_empty()) {
            JobError::needs("distribute", "a level")
        } else {
            return Ok(());
        })
    }
}

/// Requires `value` to be from 1 to `limit`.
pub(super) fn check_count(key: &'static str, value: u64, limit: u32) -> Result<(), JobError> {
    if (1..=limit.into()).contains(&value) {
        return Ok(());
    }
    let key = key.into();
    Err(JobError::OutOfRange { key, value, limit })
}

/// Requires at least 1 MiB. A smaller amount of memory means that the user forgot the unit.
pub(super) fn check_size(key: &'static str, size: Option<ByteSize>) -> Result<(), JobError> {
    let key = key.into();
    match size {
        Some(size) if size < ByteSize::mib(1) => Err(JobError::TooLittle { key, size }),
        _ => Ok(()),
    }
}

fn is_role_name(name: &str) -> bool {
    let plain = name
        .bytes()
        .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    plain && !name.is_empty() && name != JobSpec::MAIN_ROLE
}
