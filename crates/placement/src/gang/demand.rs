//! Translates a job into what it needs of a gang's hosts.
//!
//! There are two cases. If the job gives only a total of tasks, the number of hosts is open, and a
//! host's *room* is the tasks that it can take. Otherwise the job fixes a list of hosts, each of
//! some [`Kind`], and a host's room is 1 or 0.

use std::collections::BTreeMap;

use crate::plan::ranks::divide_ranks;
use crate::{Cluster, Host, HostOrder, JobError, JobSpec};

use super::GangError;

/// How many tasks a host takes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Count {
    /// Any part of the job's total, up to this number.
    UpTo(u32),
    Exactly(u32),
    /// As many as the host has slots or, without slots, as many as the job implies.
    Implied,
}

/// Hosts of which the job asks the same.
pub(super) struct Kind {
    /// The job for one such host.
    pub(super) job: JobSpec,
    pub(super) count: Count,
}

pub(super) struct Demand {
    pub(super) kinds: Vec<Kind>,
    /// The kind of each host of the gang. Empty if the number of hosts is open.
    pub(super) hosts: Vec<usize>,
    /// The total room that the job needs: its tasks if the number of hosts is open, and otherwise
    /// its hosts.
    pub(super) room: u64,
    limited_by_slots: bool,
}

impl Demand {
    pub(super) fn new(job: &JobSpec, fleet: usize) -> Result<Self, GangError> {
        job.validate()?;
        let (listed, common) = (
            matches!(job.host_order, HostOrder::Listed(_)),
            job.on_one_host(),
        );
        let limited_by_slots =
            job.tasks_per_host.is_empty() && !listed && !(job.oversubscribe && job.tasks.is_some());
        let limit = job.tasks_per_host.iter().next();
        let is_even = job.tasks_per_host.iter().all(|other| Some(other) == limit);
        if let (Some(tasks), true) = (job.tasks, is_even && !listed && job.host_lists.is_empty()) {
            let count = Count::UpTo(limit.unwrap_or(tasks).min(tasks));
            return Ok(Self {
                kinds: vec![Kind { job: common, count }],
                hosts: Vec::new(),
                room: tasks.into(),
                limited_by_slots,
            });
        }

        let (listed_jobs, mut known, mut kinds) =
            (job.by_host_lists(), BTreeMap::new(), Vec::new());
        let kind = |(count, host)| {
            let entry = job
                .host_lists
                .iter()
                .rposition(|lists| lists.hosts.contains(host));
            *known.entry((entry, count)).or_insert_with(|| {
                let job = entry.map_or(&common, |entry| &listed_jobs[entry]).clone();
                kinds.push(Kind { job, count });
                kinds.len() - 1
            })
        };
        let hosts = Vec::from_iter(counts(job, fleet)?.into_iter().zip(0..).map(kind));
        Ok(Self {
            kinds,
            room: hosts.len() as u64,
            hosts,
            limited_by_slots,
        })
    }

    /// A host's room as this kind, if `tasks` tasks fit on it.
    pub(super) fn room_of(&self, kind: usize, host: &Host, tasks: u32) -> u32 {
        let slots = host.slots.filter(|_| self.limited_by_slots);
        let tasks = tasks
            .min(slots.unwrap_or(u32::MAX))
            .min(JobSpec::MAX_PER_HOST);
        match self.kinds[kind].count {
            Count::UpTo(limit) => tasks.min(limit),
            Count::Exactly(count) => u32::from(tasks >= count),
            Count::Implied => u32::from(tasks >= slots.unwrap_or(1).max(1)),
        }
    }

    /// The job to solve on a host that provides `room` as this kind.
    pub(super) fn job_of(&self, kind: usize, host: &Host, room: u32) -> JobSpec {
        let mut job = self.kinds[kind].job.clone();
        job.tasks = match self.kinds[kind].count {
            Count::UpTo(_) => Some(room),
            Count::Exactly(count) => Some(count),
            Count::Implied => host.slots,
        };
        job
    }
}

/// Each host's number of tasks, as [`plan()`](crate::plan()) would divide them over the fewest
/// hosts that the job's lists allow.
fn counts(job: &JobSpec, fleet: usize) -> Result<Vec<Count>, GangError> {
    let limits = || job.tasks_per_host.iter().cycle();
    let counted = match (&job.host_order, job.tasks) {
        (HostOrder::Listed(hosts), _) => hosts.iter().max().map_or(0, |last| u64::from(last) + 1),
        (_, None) => job.tasks_per_host.iter().count() as u64,
        (_, Some(tasks)) => {
            let mut room = 0;
            let is_needed = |&limit: &u32| {
                room += u64::from(limit);
                room - u64::from(limit) < tasks.into()
            };
            let limits = limits().take(Cluster::MAX_HOSTS as usize + 1);
            limits.take_while(is_needed).count() as u64
        }
    };
    let named = job.host_lists.iter().filter_map(|lists| lists.hosts.last());
    let hosts = named.fold(counted.max(1), |hosts, last| hosts.max(u64::from(last) + 1));
    if hosts > fleet as u64 {
        return Err(GangError::TooFewHosts {
            hosts,
            room: fleet as u64,
            busy: false,
            reason: None,
        });
    }

    let mut counts = vec![job.tasks.unwrap_or(0); hosts as usize];
    counts
        .iter_mut()
        .zip(limits())
        .for_each(|(count, limit)| *count = limit);
    match (&job.host_order, job.tasks) {
        (HostOrder::Listed(listed), tasks) => {
            let tasks = tasks.map_or_else(|| listed.iter().count(), |tasks| tasks as usize);
            counts.fill(0);
            listed
                .iter()
                .cycle()
                .take(tasks)
                .for_each(|host| counts[host as usize] += 1);
        }
        (order, Some(tasks)) => counts = divide_ranks(tasks, &counts, order.ranks_per_turn()),
        (_, None) if job.tasks_per_host.is_empty() => {
            return Ok(vec![Count::Implied; counts.len()]);
        }
        (_, None) => {}
    }
    match counts.iter().copied().map(u64::from).sum() {
        tasks if (1..=JobSpec::MAX_TASKS.into()).contains(&tasks) => {
            Ok(counts.into_iter().map(Count::Exactly).collect())
        }
        value => Err(GangError::Invalid(JobError::OutOfRange {
            key: "tasks".into(),
            value,
            limit: JobSpec::MAX_TASKS,
        })),
    }
}
