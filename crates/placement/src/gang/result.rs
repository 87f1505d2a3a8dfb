//! A gang's plan and grants, or why it has none.

use std::collections::BTreeMap;

use pinfold_topo_model::ErrorKind;
use pinfold_topo_model::wire::{Deserialize, Serialize};

use crate::plan::refusal::counted;
use crate::{GangSize, Grant, JobError, JobSpec, Plan, Reason};

/// A job's allocation on the hosts of a [`Fleet`](crate::Fleet).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Gang {
    /// The whole job. Its `hosts` are the chosen ones.
    pub plan: Plan,
    /// The grant of each host that has tasks, for that host's agent to
    /// [`restore`](crate::Ledger::restore). Ranks and host indexes are those of the whole plan.
    pub grants: BTreeMap<String, Grant>,
}

/// Why a [`Fleet`](crate::Fleet) did not take a job.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[serde(tag = "name", content = "details", rename_all = "snake_case")]
#[non_exhaustive]
pub enum GangError {
    /// The job is invalid, whatever the hosts.
    #[error(transparent)]
    Invalid(#[from] JobError),
    /// The name is taken on some host.
    #[error("the fleet already has a job named {0:?}")]
    NameTaken(String),
    /// The hosts together have no room for the tasks.
    #[error("the job has {}, and the hosts have room for at most {room} {}", counted(*tasks, "task"), when(*busy, reason))]
    TooLittleRoom {
        /// The job's tasks.
        tasks: u64,
        /// An upper bound on the tasks that fit: now if `busy`, and otherwise on idle hosts.
        room: u64,
        /// Whether the job would fit if other jobs ended.
        busy: bool,
        /// Why the host with the most room cannot take one more task. `None` if only the job's own
        /// limits or the hosts' slots prevent it.
        reason: Option<Box<Reason>>,
    },
    /// The job fixes the number of its hosts, and too few have room for their tasks.
    #[error("the job needs {}, and at most {room} can take their tasks {}", counted(*hosts, "host"), when(*busy, reason))]
    TooFewHosts {
        /// The job's hosts.
        hosts: u64,
        /// An upper bound on the hosts that have room: now if `busy`, and otherwise when idle.
        room: u64,
        /// Whether the job would fit if other jobs ended.
        busy: bool,
        /// Why the best of the remaining hosts has no room, if any remain.
        reason: Option<Box<Reason>>,
    },
}

fn when(busy: bool, reason: &Option<Box<Reason>>) -> String {
    let when = if busy {
        "until other jobs end"
    } else {
        "even when idle"
    };
    match reason {
        Some(reason) => format!("{when}; for one more {reason}"),
        None => when.to_owned(),
    }
}

impl GangError {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Invalid(error) => error.kind(),
            Self::NameTaken(_) => ErrorKind::AlreadyExists,
            Self::TooLittleRoom { .. } | Self::TooFewHosts { .. } => ErrorKind::DoesNotFit,
        }
    }

    /// Whether the job would fit if other jobs ended.
    pub fn is_busy(&self) -> bool {
        matches!(
            self,
            Self::TooLittleRoom { busy: true, .. } | Self::TooFewHosts { busy: true, .. }
        )
    }
}

impl Gang {
    /// Joins grants that were solved separately into one plan, and gives their tasks global ranks.
    pub(super) fn new(job: &JobSpec, parts: Vec<(String, Option<Grant>)>) -> Self {
        let count = |grant: &Option<Grant>| {
            grant
                .as_ref()
                .map_or(0, |grant| grant.plan.tasks.len() as u32)
        };
        let counts = Vec::from_iter(parts.iter().map(|(_, grant)| count(grant)));
        let size = GangSize {
            tasks: counts.iter().sum(),
            hosts: counts.len() as u32,
        };
        let mut plan = Plan::new(
            job.clone(),
            Vec::with_capacity(size.tasks as usize),
            Vec::new(),
        );
        // Record the number of tasks, because an implied number depends on what was free.
        plan.job.tasks = Some(size.tasks);
        let mut grants = BTreeMap::new();
        let ranks = job.host_order.ranks_on(&counts, 0..size.hosts);
        for (((name, grant), ranks), host) in parts.into_iter().zip(ranks).zip(0..) {
            if let Some(mut grant) = grant {
                let part = &mut grant.plan;
                part.renumber(Some(size), host, ranks);
                plan.tasks.extend_from_slice(&part.tasks);
                plan.layouts.extend_from_slice(&part.layouts);
                plan.records.0.extend_from_slice(&part.records.0);
                plan.held |= &part.held;
                let new = part.notes.iter().filter(|note| !plan.notes.contains(note));
                plan.notes.extend(Vec::from_iter(new.cloned()));
                grants.insert(name.clone(), grant);
            }
            plan.hosts.push(name);
        }
        plan.tasks.sort_by_key(|task| task.rank);
        Self { plan, grants }
    }
}
