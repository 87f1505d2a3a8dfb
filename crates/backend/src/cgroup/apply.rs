//! Moving a running job from one grant to another.

use pinfold_placement::{Grant, Task};
use pinfold_topo_model::{CpuSet, NodeSet, Topology};

use super::affinities::repin;
use super::group::Group;
use super::name::{self, Level};
use super::resize::{Change, ResizePolicy, Share, follow_limits};
use super::tree::Tree;
use super::{Limits, Resized};
use crate::error::Result;
use crate::limits::memory_of;

impl Tree {
    pub(super) fn apply(
        &self,
        job: &Group,
        topology: &Topology,
        old: &Grant,
        new: &Grant,
    ) -> Result<Resized> {
        let (before, after) = (Limits::of(topology, old), Limits::of(topology, new));
        // If the job's owner died after applying the new grant but before storing it, the grant is
        // applied a second time. The job's cpuset then has the new CPUs already.
        let has_moved = before.cpus != after.cpus && self.configured(&job.path)?.cpus == after.cpus;
        let limits = |now: &Limits| {
            let own_limit = now.memory_bytes.filter(|_| before.memory_bytes.is_none());
            Limits {
                memory_bytes: after.memory_bytes.or(own_limit),
                ..after.with_partition(now.partition)
            }
        };
        let policy = GrantChange {
            tree: self,
            stored: GrantTasks::new(topology, old),
            old: GrantTasks::new(topology, if has_moved { new } else { old }),
            new: GrantTasks::new(topology, new),
        };
        self.reconfigure(job, limits, &policy)
    }
}

/// The tasks of the old or the new grant. A task has the same index in both.
struct GrantTasks<'g> {
    topology: &'g Topology,
    grant: &'g Grant,
    /// The online CPUs of each task.
    cpus: Vec<CpuSet>,
}

impl<'g> GrantTasks<'g> {
    fn new(topology: &'g Topology, grant: &'g Grant) -> Self {
        let online = |task: &Task| task.cpus.as_ref().unwrap_or(&grant.cpus) & topology.cpus();
        Self {
            topology,
            grant,
            cpus: grant.plan.tasks.iter().map(online).collect(),
        }
    }

    fn tasks(&self, indexes: &[usize]) -> impl Iterator<Item = &'g Task> {
        let tasks = &self.grant.plan.tasks;
        indexes.iter().filter_map(|&index| tasks.get(index))
    }

    fn indexes(&self, is_wanted: impl Fn(&CpuSet) -> bool) -> Vec<usize> {
        let all = 0..self.cpus.len();
        all.filter(|&index| is_wanted(&self.cpus[index])).collect()
    }

    fn index_of(&self, rank: &str) -> Option<usize> {
        let rank: u32 = rank.parse().ok()?;
        (self.grant.plan.tasks.iter()).position(|task| task.rank == rank)
    }

    /// The CPUs of these tasks, online or not.
    fn cpus(&self, indexes: &[usize]) -> CpuSet {
        let cpus = |task: &'g Task| task.cpus.as_ref().unwrap_or(&self.grant.cpus);
        self.tasks(indexes).map(cpus).collect()
    }

    fn limits(&self, indexes: &[usize]) -> Limits {
        let plan = &self.grant.plan;
        Limits {
            cpus: self.cpus(indexes),
            memory_bytes: memory_of(
                plan,
                self.tasks(indexes).flat_map(|task| task.charges.clone()),
            ),
            ..Limits::covering(self.topology, plan, self.tasks(indexes))
        }
    }

    /// The nodes that the pages of these tasks belong on. Memory stays where the ledger counts it,
    /// which after a resize may be on nodes that a task no longer runs on.
    fn nodes(&self, indexes: &[usize]) -> NodeSet {
        let mut nodes = NodeSet::new();
        for task in self.tasks(indexes) {
            nodes.extend(task.charges.iter().map(|charge| charge.node));
            // The shared CPUs change too often for a fractional job's pages to follow them.
            let follows_cpus = task.charges.is_empty() && self.grant.plan.job.millicpus.is_none();
            if follows_cpus || task.memory.policy.takes_nodes() {
                nodes |= &task.memory.nodes;
            }
            nodes |= &self.grant.plan.pool_nodes(task);
        }
        nodes
    }
}

struct GrantChange<'g> {
    tree: &'g Tree,
    /// The old grant as the caller gave it. Pages may still be on its nodes.
    stored: GrantTasks<'g>,
    /// The grant that the cgroups and threads have now. When a grant is applied a second time, this
    /// is already the new one.
    old: GrantTasks<'g>,
    new: GrantTasks<'g>,
}

impl GrantChange<'_> {
    /// The index of the task whose rank is the cgroup's name.
    fn task_of(&self, change: &Change) -> Option<usize> {
        let cgroup = &change.group.path;
        // Deeper cgroups belong to a hierarchy that runs inside the job.
        let is_own = Level::Task.is_of(cgroup) && self.tree.ancestors(cgroup).len() == 4;
        let rank = is_own.then(|| name::of(cgroup))?;
        self.old.index_of(rank).or_else(|| self.new.index_of(rank))
    }

    /// The same tasks in the new grant. If `tasks` are all of the old tasks, the result is all of
    /// the new ones, however many there are.
    fn successors(&self, tasks: &[usize]) -> Vec<usize> {
        let all = 0..self.new.cpus.len();
        let is_whole = tasks.len() == self.old.cpus.len();
        all.filter(|index| is_whole || tasks.contains(index))
            .collect()
    }

    /// The tasks that a process with this affinity may belong to, in a cgroup that is not named
    /// after a task.
    fn tasks_on(&self, change: &Change, cpus: &CpuSet) -> Vec<usize> {
        // The kernel unpins a task whose CPUs have all gone offline.
        let is_unpinned = change.effective.is_subset(cpus);
        let is_like = |task: &CpuSet| task == cpus || is_unpinned && task.is_empty();
        match self.old.indexes(is_like) {
            none if none.is_empty() && !cpus.is_empty() => {
                self.old.indexes(|task| cpus.is_subset(task))
            }
            tasks => tasks,
        }
    }

    /// The old tasks that together have exactly the online CPUs of `cpus`, and the same tasks in
    /// the new grant. `None` if there are no such tasks, or the new grant has none of them.
    fn tasks_filling(&self, cpus: &CpuSet) -> Option<(Vec<usize>, Vec<usize>)> {
        let online = cpus & self.old.topology.cpus();
        let tasks = self.old.indexes(|task| match task.is_empty() {
            true => online != *cpus,
            false => task.is_subset(&online),
        });
        let successors = self.successors(&tasks);
        let filled = &self.old.cpus(&tasks) & self.old.topology.cpus();
        (filled == online && !tasks.is_empty() && !successors.is_empty())
            .then_some((tasks, successors))
    }

    /// For a cgroup whose tasks change from `old` to `new`, returns two sets of limits: the
    /// cgroup's own after they have followed that change, and those of the `new` tasks alone.
    fn follow_tasks(&self, change: &Change, old: &[usize], new: &[usize]) -> (Limits, Limits) {
        let rounded = |limits: Limits| {
            let validated = self.tree.validated(&change.group.path, &limits);
            validated.unwrap_or(limits)
        };
        let (old, new) = (rounded(self.old.limits(old)), rounded(self.new.limits(new)));
        (follow_limits(&change.old, &old, &new), new)
    }
}

impl ResizePolicy for GrantChange<'_> {
    fn limits(&self, change: &Change, parent: &Change) -> Option<Limits> {
        let own = &change.old;
        let mut limits = follow_limits(own, &parent.old, &parent.new);
        match self.task_of(change) {
            Some(task) if task < self.new.cpus.len() => {
                let (followed, new) = self.follow_tasks(change, &[task], &[task]);
                let memory_bytes = followed.memory_bytes;
                return Some(Limits {
                    memory_bytes,
                    ..new
                });
            }
            // The new grant lacks the task. While the task has processes, it must keep some of its
            // CPUs.
            Some(_) if !change.members.is_empty() => return None,
            Some(_) if limits.cpus.is_empty() => limits.cpus = parent.new.cpus.clone(),
            Some(_) => {}
            // A cgroup with all of its parent's CPUs follows the parent, unless that would leave it
            // no node or keep a memory limit that the new grant lifts.
            None if own.cpus.is_empty() || parent.old.cpus.is_subset(&own.cpus) => {
                let loses_limit = own.memory_bytes.is_some() && limits.memory_bytes.is_none();
                if !limits.nodes.is_empty() && !loses_limit {
                    return None;
                }
            }
            None => match self.tasks_filling(&own.cpus) {
                Some((tasks, successors)) => {
                    let (followed, new) = self.follow_tasks(change, &tasks, &successors);
                    limits = Limits {
                        cpus: new.cpus,
                        ..followed
                    };
                }
                None => limits.cpus = repin(&own.cpus, &parent.old.cpus, &parent.new.cpus),
            },
        }
        if limits.nodes.is_empty() {
            limits.nodes = parent.new.nodes.clone();
        }
        Some(limits)
    }

    fn home_of_pages(&self, change: &Change) -> NodeSet {
        let named = self.task_of(change).map(|task| vec![task]);
        let tasks = named.or_else(|| Some(self.tasks_filling(&change.old.cpus)?.1));
        let tasks = tasks.unwrap_or_default();
        let charges = self.new.tasks(&tasks).flat_map(|task| &task.charges);
        match NodeSet::from_iter(charges.map(|charge| charge.node)) {
            none if none.is_empty() => self.new.nodes(&tasks),
            charged => charged,
        }
    }

    fn share(&self, change: &Change, cpus: &CpuSet) -> Share {
        let mut share = Share::whole(change);
        let named = self.task_of(change);
        let mut tasks = named.map_or_else(|| self.tasks_on(change, cpus), |task| vec![task]);
        let mut successors = tasks.clone();
        let theirs = &self.new.cpus(&tasks) & &change.new.cpus;
        if named.is_none() && !theirs.is_empty() {
            (share.old, share.new) = (self.old.cpus(&tasks), theirs);
        } else if named.is_none() {
            tasks = self.old.indexes(|_| true);
            successors = self.successors(&tasks);
        }
        let (old, new) = (self.stored.nodes(&tasks), self.new.nodes(&successors));
        let allowed = &new & &change.new.nodes;
        if old != new && !allowed.is_empty() {
            share.nodes = Some(allowed);
        } else if old != new && !new.is_empty() {
            // The cgroup has none of those nodes. Unless it has lost a node, whose pages must move
            // to its other ones, report the pages as left behind.
            share.nodes.get_or_insert(new);
        }
        share
    }
}
