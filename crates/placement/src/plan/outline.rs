//! Plans a job on one or more hosts: divides its ranks among them, and runs the solver once for
//! each distinct host. The result is an [`Outline`], from which a [`Plan`] is built.

use std::collections::BTreeMap;

use pinfold_topo_model::wire::Serialize;
use serde::Serializer;

use crate::explain::{Choice, TaskCount};
use crate::ledger::Holdings;
use crate::plan::ranks::divide_ranks;
use crate::plan::{Record, Records};
use crate::solve::{Context, Log, SolvedHost};
use crate::stored::Version;
use crate::{Cluster, HostOrder, Hosts, JobSpec, Layout, Note, Plan, Reason, Refusal, Task};

/// A [`Plan`] that builds its tasks on demand, so that its size grows with the hosts and not with
/// the ranks. It serializes exactly as the plan would.
///
/// ```
/// use pinfold::{Cluster, Host, JobSpec, Outline, Topology};
///
/// let machine = Topology::from_synthetic("pack:2 core:64 pu:1")?;
/// let cluster = Cluster::new(vec![machine], Host::numbered(10_000)?)?;
///
/// let outline = Outline::new(&cluster, &JobSpec::tasks(1_280_000))?;
/// let task = outline.task(1_000_003).unwrap();
/// assert_eq!((task.host, task.local_rank), (7_812, 67));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Serialize)]
pub struct Outline {
    version: Version,
    pub(super) job: JobSpec,
    #[serde(serialize_with = "names", skip_serializing_if = "is_localhost")]
    pub(super) hosts: Cluster,
    #[serde(flatten)]
    pub(super) solution: Solution,
}

#[derive(Clone, Debug, Default, Serialize)]
pub(super) struct Solution {
    pub(super) tasks: Tasks,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) layouts: Vec<Layout>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) notes: Vec<Note>,
    #[serde(skip)]
    pub(super) records: Records,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Tasks {
    /// For each kind of host, the tasks of the first such host, by local rank.
    pub(super) patterns: Vec<Vec<Task>>,
    /// By host, its index into `patterns`.
    pub(super) pattern_of: Vec<u32>,
    /// By host, its number of tasks.
    pub(super) counts: Vec<u32>,
    pub(super) order: HostOrder,
}

impl Outline {
    /// Places a job as [`plan()`](crate::plan()) does.
    ///
    /// # Errors
    /// A [`Refusal`] says what was needed, what there is, and the nearest requests that fit.
    pub fn new<'a>(hosts: impl Into<Hosts<'a>>, job: &JobSpec) -> Result<Self, Refusal> {
        let hosts = hosts.into();
        Ok(Self {
            solution: Solution::new(hosts, job)?,
            version: Version,
            job: job.clone(),
            hosts: hosts.to_cluster(),
        })
    }

    /// The task with this rank.
    pub fn task(&self, rank: u32) -> Option<Task> {
        let tasks = &self.solution.tasks;
        let (host, local_rank) = tasks.order.place(&tasks.counts, rank)?;
        Some(build((rank, host, tasks.template(host, local_rank))))
    }

    /// The tasks by rank.
    pub fn tasks(&self) -> impl Iterator<Item = Task> {
        self.solution.tasks.iter().map(build)
    }

    /// As [`Plan::layouts`].
    pub fn layouts(&self) -> &[Layout] {
        &self.solution.layouts
    }

    /// As [`Plan::notes`].
    pub fn notes(&self) -> &[Note] {
        &self.solution.notes
    }

    /// Builds every task.
    pub fn into_plan(self) -> Plan {
        self.solution.into_plan((&self.hosts).into(), self.job)
    }
}

impl Solution {
    pub(super) fn new(hosts: Hosts, job: &JobSpec) -> Result<Self, Refusal> {
        let attempt = |job: &JobSpec, any_fit| Planner::new(hosts, job, any_fit)?.solve();
        attempt(job, false)
            .map_err(|reason| Refusal::new(reason, job, |job| attempt(job, true).is_ok()))
    }

    pub(super) fn into_plan(mut self, hosts: Hosts, job: JobSpec) -> Plan {
        let mut plan = Plan::new(job, Vec::new(), self.notes);
        if let [_] = self.tasks.counts[..] {
            plan.tasks = self.tasks.patterns.swap_remove(0);
        } else {
            plan.tasks.reserve_exact(sum(&self.tasks.counts) as usize);
            plan.tasks.extend(self.tasks.iter().map(build));
        }
        (plan.hosts, plan.layouts, plan.records) = (hosts.names(), self.layouts, self.records);
        plan
    }
}

impl Tasks {
    /// Each rank with its host, and the task with the same local rank on the first host of that
    /// kind.
    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, u32, &Task)> {
        let places = (0..).zip(self.order.places(&self.counts));
        places.map(|(rank, (host, local_rank))| (rank, host, self.template(host, local_rank)))
    }

    /// The solver numbers a host's tasks from 0. This gives each pattern the ranks of its first
    /// host.
    fn assign_global_ranks(&mut self, first_hosts: impl Iterator<Item = u32> + Clone) {
        let ranks = self.order.ranks_on(&self.counts, first_hosts.clone());
        for ((pattern, host), ranks) in self.patterns.iter_mut().zip(first_hosts).zip(ranks) {
            for (task, rank) in pattern.iter_mut().zip(ranks) {
                (task.rank, task.host) = (rank, host);
            }
        }
    }

    fn template(&self, host: u32, local_rank: u32) -> &Task {
        &self.patterns[self.pattern_of[host as usize] as usize][local_rank as usize]
    }
}

impl Serialize for Tasks {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter().map(build))
    }
}

fn build((rank, host, template): (u32, u32, &Task)) -> Task {
    Task {
        rank,
        host,
        ..template.clone()
    }
}

fn names<S: Serializer>(cluster: &Cluster, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(Hosts::from(cluster).list().iter().map(|host| &host.name))
}

fn is_localhost(cluster: &Cluster) -> bool {
    Hosts::from(cluster).is_localhost()
}

/// A host's machine and its entry of `host_lists`. Hosts with the same kind and number of tasks get
/// the same plan.
type Kind = (usize, Option<usize>);

struct Planner<'a> {
    hosts: Hosts<'a>,
    job: &'a JobSpec,
    listed_jobs: Vec<JobSpec>,
    kinds: Vec<Kind>,
    /// As [`Context::any_fit`].
    any_fit: bool,
}

impl<'a> Planner<'a> {
    fn new(hosts: Hosts<'a>, job: &'a JobSpec, any_fit: bool) -> Result<Self, Reason> {
        job.validate()?;
        let mut kinds: Vec<Kind> = hosts
            .list()
            .iter()
            .map(|host| (host.machine, None))
            .collect();
        for (entry, lists) in job.host_lists.iter().enumerate() {
            for host in lists.hosts.iter() {
                entry_of(&mut kinds, host)?.1 = Some(entry);
            }
        }
        Ok(Self {
            hosts,
            job,
            listed_jobs: job.by_host_lists(),
            kinds,
            any_fit,
        })
    }

    fn solve(&self) -> Result<Solution, Reason> {
        if let HostOrder::Listed(hosts) = &self.job.host_order {
            let total = self
                .job
                .tasks
                .map_or_else(|| hosts.iter().count(), |tasks| tasks as usize);
            let mut counts = vec![0; self.kinds.len()];
            for host in hosts.iter().cycle().take(total) {
                *entry_of(&mut counts, host)? += 1;
            }
            return self.with_counts(counts.into_iter().map(Some));
        }
        let plane = self.job.host_order.ranks_per_turn();
        let mut asked = self.job.tasks_per_host.iter().cycle();
        let limits = self.hosts.list().iter().map(|host| {
            asked.next().or(host
                .slots
                .filter(|_| !self.job.oversubscribe || self.job.tasks.is_none()))
        });
        let Some(total) = self.job.tasks else {
            return self.with_counts(limits);
        };

        let mut limits: Vec<u32> = limits
            .map(|limit| limit.map_or(total, |limit| limit.min(total)))
            .collect();
        let slots = sum(&limits);
        if slots < total.into() {
            return Err(Reason::TooFewSlots {
                tasks: total,
                slots,
            });
        }
        if let [_] = limits[..] {
            return self.with_counts([Some(total)].into_iter());
        }
        let try_limits = |limits: &[u32]| {
            self.with_counts(divide_ranks(total, limits, plane).into_iter().map(Some))
        };
        try_limits(&limits).or_else(|reason| {
            // The even division failed. Limit each host to what fits on it, so that larger hosts
            // take the rest.
            let mut capacities = BTreeMap::new();
            for (limit, &kind) in limits.iter_mut().zip(&self.kinds) {
                *limit = (*limit).min(
                    *capacities
                        .entry(kind)
                        .or_insert_with(|| self.capacity(kind, total)),
                );
            }
            if sum(&limits) < total.into() {
                Err(reason)
            } else {
                try_limits(&limits)
            }
        })
    }

    /// Places the given number of tasks on each host. `None` means as many as the job implies.
    fn with_counts(&self, counts: impl Iterator<Item = Option<u32>>) -> Result<Solution, Reason> {
        let mut solution = Solution::default();
        let Solution {
            tasks,
            notes,
            records,
            ..
        } = &mut solution;
        let (mut known, mut layouts) = (BTreeMap::new(), BTreeMap::new());
        for ((count, &kind), host) in counts.zip(&self.kinds).zip(0..) {
            let pattern = *known.entry((kind, count)).or_insert(tasks.patterns.len());
            if pattern == tasks.patterns.len() {
                let mut record = Record {
                    host,
                    log: Log::default(),
                };
                tasks.patterns.push(Vec::new());
                if count != Some(0) {
                    let placed = self
                        .place(kind, count, self.any_fit)
                        .map_err(|why| self.name_host(host, why))?;
                    (tasks.patterns[pattern], record.log) = (placed.tasks, placed.log);
                    record.log.choices.splice(..0, self.choices(count));
                    layouts.extend(placed.layout.map(|layout| (pattern, layout)));
                }
                let new = record.log.notes.iter().filter(|note| !notes.contains(note));
                notes.extend(Vec::from_iter(new.cloned()));
                records.0.push(record);
            }
            if let Some(layout) = layouts.get_mut(&pattern) {
                layout.add_host(host);
            }
            tasks.pattern_of.push(pattern as u32);
            tasks.counts.push(tasks.patterns[pattern].len() as u32);
        }
        match sum(&tasks.counts) {
            0 => return Err(Reason::TooFewSlots { tasks: 1, slots: 0 }),
            tasks if tasks > JobSpec::MAX_TASKS.into() => {
                return Err(Reason::TooManyRanks { tasks });
            }
            _ => tasks.order = self.job.host_order.clone(),
        }
        if tasks.counts.len() > 1 {
            tasks.assign_global_ranks(records.0.iter().map(|record| record.host));
        }
        solution.layouts = layouts.into_values().collect();
        Ok(solution)
    }

    /// Adds the host's name to a reason, if there are several hosts.
    fn name_host(&self, host: u32, reason: Reason) -> Reason {
        match self.hosts.list() {
            [_] => reason,
            hosts => Reason::OnHost {
                host: hosts[host as usize].name.clone(),
                reason: Box::new(reason),
            },
        }
    }

    /// The decisions about a host that were made before the solver ran.
    fn choices(&self, count: Option<u32>) -> impl Iterator<Item = Choice> {
        let JobSpec {
            tasks,
            tasks_per_host,
            host_order,
            ..
        } = self.job;
        let from_slots = tasks.is_none()
            && tasks_per_host.is_empty()
            && !matches!(host_order, HostOrder::Listed(_));
        let order = (self.kinds.len() > 1).then(|| Choice::Hosts(host_order.clone()));
        order.into_iter().chain(
            count
                .filter(|_| from_slots)
                .map(|_| Choice::Tasks(TaskCount::Slots)),
        )
    }

    fn place(
        &self,
        (machine, entry): Kind,
        count: Option<u32>,
        any_fit: bool,
    ) -> Result<SolvedHost, Reason> {
        let job = entry.map_or(self.job, |entry| &self.listed_jobs[entry]);
        let held = Holdings::default();
        let context = Context::new(&self.hosts.machines()[machine], job, &held);
        Context { any_fit, ..context }.place(count)
    }

    /// The most tasks that fit on a host, up to `wanted`, found by bisection.
    fn capacity(&self, kind: Kind, wanted: u32) -> u32 {
        let (mut fits, mut fails) = (0, wanted.min(JobSpec::MAX_PER_HOST) + 1);
        while fails - fits > 1 {
            let middle = u32::midpoint(fits, fails);
            match self.place(kind, Some(middle), true) {
                Ok(_) => fits = middle,
                Err(_) => fails = middle,
            }
        }
        fits
    }
}

fn sum(counts: &[u32]) -> u64 {
    counts.iter().copied().map(u64::from).sum()
}

fn entry_of<T>(by_host: &mut [T], host: u32) -> Result<&mut T, Reason> {
    let hosts = by_host.len();
    by_host
        .get_mut(host as usize)
        .ok_or(Reason::NoSuchHost { host, hosts })
}
