//! Finds what makes a job meaningless on any machine.

use std::collections::BTreeSet;

use crate::{ArenaSpec, BankSpec, ByteSize, Distribution, JobSpec, NodeChoice};

/// Why a job means nothing, whatever the machine. Options go by their flags' names.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum JobError {
    /// A count is zero or past its limit.
    #[error("--{option} must be from 1 to {limit}, not {value}")]
    OutOfRange {
        /// The option.
        option: &'static str,
        /// Its value.
        value: u64,
        /// The most that it can be.
        limit: u32,
    },
    /// Two options contradict each other.
    #[error("--{0} and --{1} cannot be combined")]
    Conflict(&'static str, &'static str),
    /// An option means nothing without another.
    #[error("--{0} needs {1}")]
    Needs(&'static str, &'static str),
    /// A role's name could not be that of an environment variable, or is taken.
    #[error("the role {0:?} needs another name: lower-case letters, digits and _, and not main")]
    RoleName(String),
    /// An amount of memory so small that its unit must have been forgotten.
    #[error("--{option} {} is less than 1 MiB: give it a unit, as in 512M or 4G", size.0)]
    TooLittle {
        /// The option.
        option: &'static str,
        /// Its value.
        size: ByteSize,
    },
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
        let most_millicpus = Self::MAX_PER_HOST * Self::MILLICPUS_PER_CPU;
        let counts = [
            ("tasks", self.tasks, Self::MAX_TASKS),
            ("cores", self.cores, Self::MAX_PER_HOST),
            ("cpus", self.cpus, Self::MAX_PER_HOST),
            ("millicpus", self.millicpus, most_millicpus),
            ("max-millicpus", self.max_millicpus, most_millicpus),
            ("smt", self.smt, Self::MAX_PER_HOST),
            ("gpus", self.gpus, Self::MAX_PER_HOST),
            ("nics", self.nics, Self::MAX_PER_HOST),
        ];
        let roles = self
            .roles
            .values()
            .map(|&count| ("role", Some(count), Self::MAX_PER_HOST));
        for (option, value, limit) in counts.into_iter().chain(roles) {
            if let Some(value) = value.filter(|value| !(1..=limit).contains(value)) {
                return Err(JobError::OutOfRange {
                    option,
                    value: value.into(),
                    limit,
                });
            }
        }
        for (option, size) in [("memory", self.memory), ("huge-memory", self.huge_memory)] {
            if let Some(size) = size.filter(|&size| size < ByteSize::mib(1)) {
                return Err(JobError::TooLittle { option, size });
            }
        }

        self.arenas.iter().try_for_each(ArenaSpec::validate)?;
        self.banks.iter().try_for_each(BankSpec::validate)?;
        if let Some(name) = self.roles.keys().find(|name| !is_role_name(name)) {
            return Err(JobError::RoleName(name.clone()));
        }

        let listed = !self.cpu_list.is_empty();
        let fractional = self.millicpus.is_some();
        let names_nodes = self
            .mem_policy
            .as_ref()
            .is_some_and(|request| request.nodes != NodeChoice::Own);
        let conflicts = [
            ("cores", "cpus", self.cores.is_some() && self.cpus.is_some()),
            ("cpu-list", "cores", listed && self.cores.is_some()),
            ("cpu-list", "cpus", listed && self.cpus.is_some()),
            (
                "cpu-list",
                "distribute",
                listed && self.distribute != Distribution::Pack,
            ),
            ("cpu-list", "whole-cores", listed && self.whole_cores),
            ("millicpus", "cores", fractional && self.cores.is_some()),
            ("millicpus", "cpus", fractional && self.cpus.is_some()),
            ("millicpus", "cpu-list", fractional && listed),
            ("millicpus", "whole-cores", fractional && self.whole_cores),
            ("millicpus", "role", fractional && !self.roles.is_empty()),
            (
                "millicpus",
                "distribute",
                fractional && self.distribute != Distribution::Pack,
            ),
            (
                "node-list",
                "mem-policy with nodes",
                names_nodes && !self.node_list.is_empty(),
            ),
        ];
        if let Some((one, other, _)) = conflicts.into_iter().find(|&(.., found)| found) {
            return Err(JobError::Conflict(one, other));
        }

        let nodeless = !self.policy().takes_nodes();
        let policy = "one of the policies bind, prefer, interleave and weighted";
        let needs = [
            (
                "max-millicpus",
                "at least the value of --millicpus",
                self.max_millicpus.is_some() && self.max_millicpus < self.millicpus,
            ),
            (
                "gpu-list",
                "each GPU once",
                self.gpu_list
                    .as_ref()
                    .is_some_and(|list| BTreeSet::from_iter(list).len() < list.len()),
            ),
            (
                "require-linked",
                "--gpus",
                self.require_linked && self.gpus.is_none(),
            ),
            ("mem-policy with nodes", policy, nodeless && names_nodes),
            ("node-list", policy, nodeless && !self.node_list.is_empty()),
            (
                "node-list",
                "a node in each entry",
                self.node_list.iter().any(|nodes| nodes.is_empty()),
            ),
            (
                "huge-page-size",
                "--huge-memory",
                self.huge_page_size.is_some() && self.huge_memory.is_none(),
            ),
            (
                "huge-page-size",
                "a power of two",
                self.huge_page_size
                    .is_some_and(|size| !size.0.is_power_of_two()),
            ),
            (
                "distribute",
                "a level",
                matches!(&self.distribute, Distribution::Levels(orders) if orders.is_empty()),
            ),
        ];
        match needs.into_iter().find(|&(.., missing)| missing) {
            Some((option, what, _)) => Err(JobError::Needs(option, what)),
            None => Ok(()),
        }
    }
}

fn is_role_name(name: &str) -> bool {
    let plain = name
        .bytes()
        .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    plain && !name.is_empty() && name != JobSpec::MAIN_ROLE
}
