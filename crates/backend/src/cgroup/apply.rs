//! Moving a running job from one grant to another.

use pinfold_placement::{Grant, Task};
use pinfold_topo_model::{CpuSet, NodeSet, Topology};

use super::group::Group;
use super::limits::memory_of;
use super::name::{self, Level};
use super::pins::repin;
use super::resize::{Change, Guide, Share, follow_limits};
use super::tree::{Result, Tree};
use super::{Limits, Resized};

impl Tree {
    pub(super) fn apply(
        &self,
        job: &Group,
        topology: &Topology,
        old: &Grant,
        new: &Grant,
    ) -> Result<Resized> {
        let (before, after) = (Limits::of(topology, old), Limits::of(topology, new));
        // An owner that died before it had stored the new grant applies it a second time.
        let has_moved = before.cpus != after.cpus && self.configured(&job.path)?.cpus == after.cpus;
        let limits = |now: &Limits| {
            let own_limit = now.memory_bytes.filter(|_| before.memory_bytes.is_none());
            Limits {
                memory_bytes: after.memory_bytes.or(own_limit),
                ..after.with_partition(now.partition)
            }
        };
        let regrant = Regrant {
            tree: self,
            stored: Side::new(topology, old),
            old: Side::new(topology, if has_moved { new } else { old }),
            new: Side::new(topology, new),
        };
        self.reconfigure(job, limits, &regrant)
    }
}

/// One of the two grants. A task has the same index in both.
struct Side<'g> {
    topology: &'g Topology,
    grant: &'g Grant,
    /// The online CPUs of each task.
    cpus: Vec<CpuSet>,
}

impl<'g> Side<'g> {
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

    /// Where the pages of these tasks belong. Memory stays where the ledger counts it, which after
    /// a resize may be on nodes that a task has left.
    fn nodes(&self, indexes: &[usize]) -> NodeSet {
        let mut nodes = NodeSet::new();
        for task in self.tasks(indexes) {
            nodes.extend(task.charges.iter().map(|charge| charge.node));
            // The pool changes too often for a fractional job's pages to follow it.
            let follows_cpus = task.charges.is_empty() && self.grant.plan.job.millicpus.is_none();
            if follows_cpus || task.memory.policy.takes_nodes() {
                nodes |= &task.memory.nodes;
            }
            nodes |= &self.grant.plan.pool_nodes(task);
        }
        nodes
    }
}

struct Regrant<'g> {
    tree: &'g Tree,
    /// The grant that pages may still lie by.
    stored: Side<'g>,
    /// The grant that groups and threads have.
    old: Side<'g>,
    new: Side<'g>,
}

impl Regrant<'_> {
    /// The task that a group is named for.
    fn task_of(&self, change: &Change) -> Option<usize> {
        let cgroup = &change.group.path;
        // Deeper groups belong to a hierarchy that runs inside the job.
        let is_own = Level::Task.is_of(cgroup) && self.tree.ancestors(cgroup).len() == 4;
        let rank = is_own.then(|| name::of(cgroup))?;
        self.old.index_of(rank).or_else(|| self.new.index_of(rank))
    }

    /// The same tasks in the new grant. All the old ones become all the new ones.
    fn successors(&self, tasks: &[usize]) -> Vec<usize> {
        let all = 0..self.new.cpus.len();
        let is_whole = tasks.len() == self.old.cpus.len();
        all.filter(|index| is_whole || tasks.contains(index))
            .collect()
    }

    /// The tasks that a process on these CPUs may be, in a group that is not named for one.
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
}

impl Guide for Regrant<'_> {
    fn limits(&self, change: &Change, above: &Change) -> Option<Limits> {
        let own = &change.old;
        let rounded = |limits: Limits| {
            self.tree
                .validated(&change.group.path, &limits)
                .unwrap_or(limits)
        };
        let follow_tasks = |old: &[usize], new: &[usize]| {
            let (old, new) = (rounded(self.old.limits(old)), rounded(self.new.limits(new)));
            (follow_limits(own, &old, &new), new)
        };
        let mut limits = follow_limits(own, &above.old, &above.new);
        match self.task_of(change) {
            Some(task) if task < self.new.cpus.len() => {
                let (followed, new) = follow_tasks(&[task], &[task]);
                let memory_bytes = followed.memory_bytes;
                return Some(Limits {
                    memory_bytes,
                    ..new
                });
            }
            // The task is gone from the grant. While it runs it needs CPUs that it had.
            Some(_) if !change.members.is_empty() => return None,
            Some(_) if limits.cpus.is_empty() => limits.cpus = above.new.cpus.clone(),
            Some(_) => {}
            None if own.cpus.is_empty() || above.old.cpus.is_subset(&own.cpus) => {
                let loses_limit = own.memory_bytes.is_some() && limits.memory_bytes.is_none();
                if !limits.nodes.is_empty() && !loses_limit {
                    return None;
                }
            }
            None => {
                let online = &own.cpus & self.old.topology.cpus();
                let tasks = self.old.indexes(|task| match task.is_empty() {
                    true => online != own.cpus,
                    false => task.is_subset(&online),
                });
                let successors = self.successors(&tasks);
                let covered = &self.old.cpus(&tasks) & self.old.topology.cpus();
                if covered == online && !tasks.is_empty() && !successors.is_empty() {
                    let (followed, new) = follow_tasks(&tasks, &successors);
                    limits = Limits {
                        cpus: new.cpus,
                        ..followed
                    };
                } else {
                    limits.cpus = repin(&own.cpus, &above.old.cpus, &above.new.cpus);
                }
            }
        }
        if limits.nodes.is_empty() {
            limits.nodes = above.new.nodes.clone();
        }
        Some(limits)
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
        }
        share
    }
}
