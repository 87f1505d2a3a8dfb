//! A common view of a [`Plan`] and an [`Outline`], which groups the hosts that have equal
//! placements.

use std::collections::HashMap;

use pinfold_topo_model::{CpuSet, Level, Topology};

use super::Records;
use super::explain::Choice;
use super::outline::Tasks;
use super::ranks::gather;
use crate::{Hosts, JobSpec, Layout, Note, Outline, Plan, Task, solve};

/// A view of a [`Plan`] or an [`Outline`], in which hosts with equal placements form one
/// [`Pattern`]. Pictures, exports and [explanations](Self::explain) are made from it.
///
/// ```
/// use pinfold::{Cluster, Host, JobSpec, Outline, Topology};
///
/// let machine = Topology::from_synthetic("pack:2 core:4 pu:1")?;
/// let cluster = Cluster::new(vec![machine], Host::numbered(100)?)?;
/// let outline = Outline::new(&cluster, &JobSpec::tasks(799).cores(1))?;
///
/// let overview = outline.overview();
/// let sizes = overview.patterns.iter().map(|pattern| (pattern.hosts.len(), pattern.tasks.len()));
/// assert_eq!(Vec::from_iter(sizes), [(99, 8), (1, 7)]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Overview<'a> {
    /// The job that was planned.
    pub job: &'a JobSpec,
    /// The hosts that it was planned for.
    pub hosts: Hosts<'a>,
    /// The patterns, sorted by their first host.
    pub patterns: Vec<Pattern<'a>>,
    /// The indexes of the hosts that have no task, and so are in no pattern.
    pub unused: Vec<u32>,
    form: Form<'a>,
}

#[derive(Clone, Copy, Debug)]
enum Form<'a> {
    Plan(&'a [Task]),
    Outline(&'a Tasks),
}

/// Hosts with the same machine, on which each local rank gets the same CPUs, memory and devices.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pattern<'a> {
    /// The machine.
    pub topology: &'a Topology,
    /// The indexes of the hosts, ascending; at least one.
    pub hosts: Vec<u32>,
    /// The tasks of the first host, by local rank; at least one.
    pub tasks: Vec<&'a Task>,
    /// The arenas and banks of each host.
    pub layout: Option<&'a Layout>,
    /// The notes for these hosts. For a plan that was read from a file, all of its notes.
    pub notes: &'a [Note],
    pub(super) choices: &'a [Choice],
    /// The CPUs that the job may use, whether or not a task has them.
    pub permitted: CpuSet,
    /// The CPUs that the job's `reserve` names.
    pub reserved: CpuSet,
}

impl Pattern<'_> {
    /// The CPUs that a task runs on: if it is unbound, the inherited ones.
    pub fn cpus_of<'t>(&'t self, task: &'t Task) -> &'t CpuSet {
        task.cpus.as_ref().unwrap_or(self.topology.inherited_cpus())
    }

    /// The CPUs that any task runs on.
    pub fn used_cpus(&self) -> CpuSet {
        self.tasks.iter().map(|task| self.cpus_of(task)).collect()
    }

    /// Groups the local ranks that run in the same domains of a level. The groups are sorted by
    /// their lowest rank.
    pub fn sharing(&self, level: Level) -> Vec<Vec<u32>> {
        super::task::sharing(self.topology, level, self.tasks.iter().copied())
    }
}

impl Plan {
    /// Groups the plan's hosts into patterns. `hosts` must be those that it was made for; tasks on
    /// other hosts are left out.
    pub fn overview<'a>(&'a self, hosts: impl Into<Hosts<'a>>) -> Overview<'a> {
        let hosts = hosts.into();
        let (count, tasks) = (hosts.list().len(), self.tasks.iter());
        let by_host = gather(tasks.map(|task| (task, task.host)), count, 0..count as u32);
        Overview::new(&self.job, hosts, Form::Plan(&self.tasks))
            .group_hosts(by_host, 0..count as u32)
            .annotate(&self.layouts, &self.notes, &self.records)
    }
}

impl Outline {
    /// Groups the hosts into patterns, without building any task.
    pub fn overview(&self) -> Overview<'_> {
        let (solution, tasks) = (&self.solution, &self.solution.tasks);
        let kinds = tasks.patterns.iter().map(Vec::from_iter);
        Overview::new(&self.job, (&self.hosts).into(), Form::Outline(tasks))
            .group_hosts(kinds, tasks.pattern_of.iter().copied())
            .annotate(&solution.layouts, &solution.notes, &solution.records)
    }
}

impl<'a> Overview<'a> {
    /// Each rank in order, with its host's index and a task with the same CPUs, memory and devices.
    /// That task may belong to an equal host, so do not use its `rank` and `host`.
    pub fn ranks(&self) -> Box<dyn Iterator<Item = (u32, u32, &'a Task)> + 'a> {
        match self.form {
            Form::Plan(tasks) => Box::new(tasks.iter().map(|task| (task.rank, task.host, task))),
            Form::Outline(tasks) => Box::new(tasks.iter()),
        }
    }

    /// The ranks of each of `hosts`, which must ascend, by local rank.
    pub fn ranks_on<'h>(
        &'h self,
        hosts: impl Iterator<Item = u32> + 'h,
    ) -> Box<dyn Iterator<Item = Vec<u32>> + 'h> {
        if let Form::Outline(tasks) = self.form {
            return tasks.order.ranks_on(&tasks.counts, hosts);
        }
        let places = self.ranks().map(|(rank, host, _)| (rank, host));
        Box::new(gather(places, self.hosts.list().len(), hosts))
    }

    fn new(job: &'a JobSpec, hosts: Hosts<'a>, form: Form<'a>) -> Self {
        Self {
            job,
            hosts,
            patterns: Vec::new(),
            unused: Vec::new(),
            form,
        }
    }

    /// Sorts the hosts into patterns. `kind_of` gives each host's kind, numbered by first
    /// appearance, and `kinds` has each kind's tasks. Kinds with equal tasks share a pattern.
    fn group_hosts(
        mut self,
        mut kinds: impl Iterator<Item = Vec<&'a Task>>,
        kind_of: impl Iterator<Item = u32>,
    ) -> Self {
        let (mut by_cpus, mut pattern_of) = (HashMap::new(), Vec::new());
        for ((kind, host), index) in kind_of.zip(self.hosts.list()).zip(0..) {
            if kind as usize == pattern_of.len() {
                pattern_of.push(kinds.next().filter(|tasks| !tasks.is_empty()).map(|tasks| {
                    let cpus = Vec::from_iter(tasks.iter().map(|&task| &task.cpus));
                    let similar = by_cpus.entry((host.machine, cpus)).or_default();
                    self.find_or_add(host.machine, tasks, similar)
                }));
            }
            match pattern_of[kind as usize] {
                Some(pattern) => self.patterns[pattern].hosts.push(index),
                None => self.unused.push(index),
            }
        }
        self
    }

    /// The index of the pattern with these tasks, which is added if it is new. `similar` lists the
    /// patterns with the same machine and CPUs.
    fn find_or_add(
        &mut self,
        machine: usize,
        tasks: Vec<&'a Task>,
        similar: &mut Vec<usize>,
    ) -> usize {
        let same = |(a, b): (&&Task, &&Task)| a.gets_the_same_as(b);
        let matches = |&&index: &&usize| self.patterns[index].tasks.iter().zip(&tasks).all(same);
        if let Some(&index) = similar.iter().find(matches) {
            return index;
        }
        let topology = &self.hosts.machines()[machine];
        let reserved = self
            .job
            .reserve
            .as_ref()
            .and_then(|set| set.resolve(topology).ok());
        similar.push(self.patterns.len());
        self.patterns.push(Pattern {
            topology,
            hosts: Vec::new(),
            tasks,
            layout: None,
            notes: &[],
            choices: &[],
            // A plan's job always resolves on the plan's own machine.
            permitted: solve::permitted(topology, self.job).unwrap_or_default(),
            reserved: reserved.unwrap_or_default(),
        });
        self.patterns.len() - 1
    }

    /// Gives each pattern the layout, notes and choices of its first host.
    fn annotate(mut self, layouts: &'a [Layout], notes: &'a [Note], records: &'a Records) -> Self {
        for pattern in &mut self.patterns {
            let host = pattern.hosts[0];
            let found = records.0.binary_search_by_key(&host, |record| record.host);
            let record = found.ok().map(|index| &records.0[index]);
            pattern.layout = layouts.iter().find(|layout| layout.is_on(host));
            pattern.notes = record.map_or(notes, |record| &record.log.notes);
            pattern.choices = record.map_or(&[], |record| &record.log.choices);
        }
        self
    }
}
