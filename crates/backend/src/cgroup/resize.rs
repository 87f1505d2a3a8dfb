//! Changing the limits of a live cgroup and of everything in it.

use std::collections::BTreeMap;
use std::path::Path;

use pinfold_topo_model::{CpuSet, Id, IdSet, NodeSet};

use super::affinities::{SavedAffinities, repin};
use super::group::Group;
use super::name::{Level, parent};
use super::tree::Tree;
use super::{CgroupError, Limits, Repinned, Resized};
use crate::Pid;
use crate::error::Result;
use crate::journal::{Journal, Undo};
use crate::kernel::unless_gone;

/// The old and the new limits of one cgroup.
pub(super) struct Change {
    pub(super) group: Group,
    /// The index of its parent's change.
    parent: usize,
    pub(super) old: Limits,
    pub(super) new: Limits,
    /// Its effective CPUs before the change. It is empty if the cgroup has no processes.
    pub(super) effective: CpuSet,
    /// The processes directly in it.
    pub(super) members: Vec<Pid>,
    /// The members that version 1 has moved to an ancestor, because the cgroup's CPUs went offline.
    displaced: Vec<Pid>,
}

/// The CPUs of a cgroup that one process could use before the change, and can use after it.
pub(super) struct Share {
    pub(super) old: CpuSet,
    pub(super) new: CpuSet,
    /// The nodes that its pages belong on, if they change.
    pub(super) nodes: Option<NodeSet>,
}

impl Share {
    /// The share of a process that may use the whole cgroup.
    pub(super) fn whole(change: &Change) -> Self {
        let Change { old, new, .. } = change;
        // A cgroup without a list has its parent's CPUs.
        let had = if old.cpus.is_empty() {
            &change.effective
        } else {
            &old.cpus
        };
        Self {
            old: had.clone(),
            new: new.cpus.clone(),
            nodes: (!old.nodes.is_subset(&new.nodes)).then(|| new.nodes.clone()),
        }
    }
}

/// Decides what happens to the cgroups and processes below the cgroup that changes.
pub(super) trait ResizePolicy {
    /// The new limits of a cgroup, or `None` to have it follow its parent.
    fn limits(&self, _change: &Change, _parent: &Change) -> Option<Limits> {
        None
    }

    /// The nodes that a cgroup's pages belong on after the change. Empty if that is not known.
    fn home_of_pages(&self, _change: &Change) -> NodeSet {
        NodeSet::new()
    }

    /// The share of a process whose threads had these CPUs.
    fn share(&self, change: &Change, _cpus: &CpuSet) -> Share {
        Share::whole(change)
    }
}

/// The policy of a plain resize: every cgroup follows its parent.
struct FollowParent;

impl ResizePolicy for FollowParent {}

/// A child's new set when its parent's changes from `old` to `new`. A child that had the whole set
/// gets the whole new set. Any other keeps the part of its set that is still in `new`.
pub(super) fn follow<I: Id>(own: &IdSet<I>, old: &IdSet<I>, new: &IdSet<I>) -> IdSet<I> {
    if own.is_empty() || old.is_subset(own) {
        new.clone()
    } else {
        own & new
    }
}

/// A child's new limits when its parent's change from `old` to `new`.
pub(super) fn follow_limits(own: &Limits, old: &Limits, new: &Limits) -> Limits {
    fn follow_amount<T: PartialEq>(own: Option<T>, old: Option<T>, new: Option<T>) -> Option<T> {
        if own.is_some() && own == old {
            new
        } else {
            own
        }
    }
    Limits {
        cpus: follow(&own.cpus, &old.cpus, &new.cpus),
        nodes: follow(&own.nodes, &old.nodes, &new.nodes),
        memory_bytes: follow_amount(own.memory_bytes, old.memory_bytes, new.memory_bytes),
        millicpus: follow_amount(own.millicpus, old.millicpus, new.millicpus),
        max_millicpus: follow_amount(own.max_millicpus, old.max_millicpus, new.max_millicpus),
        partition: own.partition,
    }
}

impl Tree {
    pub(super) fn resize(&self, group: &Group, limits: &Limits) -> Result<Resized> {
        self.reconfigure(group, |_| limits.clone(), &FollowParent)
    }

    /// Changes a cgroup and its descendants in one transaction. `limits` computes the cgroup's new
    /// limits from its current ones. Pages are moved afterwards, with the hierarchy unlocked.
    pub(super) fn reconfigure(
        &self,
        group: &Group,
        limits: impl FnOnce(&Limits) -> Limits,
        policy: &dyn ResizePolicy,
    ) -> Result<Resized> {
        let lock = self.lock()?;
        let mut changes = self.read_subtree(group)?;
        changes[0].new = self.validated(&group.path, &limits(&changes[0].old))?;
        self.plan(&mut changes, policy)?;
        let (mut repinned, mut page_moves) = (Vec::new(), Vec::new());
        self.transact(|journal| {
            let mut saved = Vec::new();
            for change in &changes {
                saved.push(SavedAffinities::save(journal, &change.members)?);
            }
            self.write_changes(journal, &changes)?;
            for (change, saved) in changes.iter().zip(&saved) {
                let share = |(process, cpus)| (process, policy.share(change, &cpus));
                let shares: BTreeMap<_, _> = saved.processes().map(share).collect();
                repinned.extend(self.rebind_threads(journal, change, saved, &shares)?);
                let page_move = |(process, share): (Pid, Share)| {
                    Some((process, share.nodes?, &change.new.nodes))
                };
                page_moves.extend(shares.into_iter().filter_map(page_move));
            }
            Ok(())
        })?;
        drop(lock);
        let migrate = |(process, nodes, allowed)| self.migrate(process, nodes, allowed);
        let migrated = page_moves.into_iter().map(migrate).collect();
        Ok(Resized { repinned, migrated })
    }

    /// Moves the threads of a changed cgroup to their processes' new shares. The result leaves out
    /// the threads that had all of the cgroup's CPUs and still have all.
    fn rebind_threads(
        &self,
        journal: &mut Journal,
        change: &Change,
        saved: &SavedAffinities,
        shares: &BTreeMap<Pid, Share>,
    ) -> Result<Vec<Repinned>> {
        let successor = |process, affinity: &CpuSet| {
            let Share { old, new, .. } = &shares[&process];
            match (old & &change.effective).is_subset(affinity) || affinity.is_empty() {
                true => new.clone(),
                false => repin(affinity, old, new),
            }
        };
        let members = || self.members(&change.group.path);
        let mut moved = saved.restore(journal, members, successor)?;
        moved.retain(|thread| {
            !change.effective.is_subset(&thread.from) || thread.to != change.new.cpus
        });
        Ok(moved)
    }

    /// The current state of a cgroup and of our cgroups below it, parents first.
    fn read_subtree(&self, top: &Group) -> Result<Vec<Change>> {
        let mut changes = vec![self.read_group(top.clone(), 0)?];
        let mut next = 0;
        while let Some(parent) = changes.get(next) {
            for cgroup in self.our_children(&parent.group.path)? {
                changes.push(self.read_group(self.below(top, &cgroup), next)?);
            }
            next += 1;
        }
        let displaced: Vec<Pid> = changes
            .iter()
            .flat_map(|change| change.displaced.clone())
            .collect();
        for change in &mut changes {
            change
                .members
                .retain(|process| !displaced.contains(process));
            change.members.extend(&change.displaced);
        }
        Ok(changes)
    }

    fn read_group(&self, group: Group, parent: usize) -> Result<Change> {
        let cgroup = &group.path;
        let (cpuset, members) = (self.configured(cgroup)?, self.members(cgroup)?);
        let mut displaced = Vec::new();
        if let Some(freezer) = &group.freezer {
            for process in self.members(freezer)? {
                if !members.contains(&process) && self.is_in_ancestor(process, cgroup)? {
                    displaced.push(process);
                }
            }
        }
        let old = Limits {
            memory_bytes: self.memory_limit(cgroup)?,
            millicpus: self.millicpus(cgroup)?,
            max_millicpus: self.quota(cgroup)?,
            partition: self.partition(cgroup)?,
            ..Limits::new(cpuset.cpus, cpuset.nodes)
        };
        let effective = match members.is_empty() {
            true => CpuSet::new(),
            false => self.effective(cgroup)?.cpus,
        };
        Ok(Change {
            new: old.clone(),
            old,
            effective,
            members,
            displaced,
            parent,
            group,
        })
    }

    fn is_in_ancestor(&self, process: Pid, cgroup: &Path) -> Result<bool> {
        let now = unless_gone(self.cgroups_of(process))?.unwrap_or_default();
        Ok(now.first().is_some_and(|now| cgroup.starts_with(now)))
    }

    /// Computes the new limits of all cgroups but the first, whose limits are given.
    fn plan(&self, changes: &mut [Change], policy: &dyn ResizePolicy) -> Result<()> {
        let mut quotas = vec![changes[0].new.max_millicpus];
        for index in 1..changes.len() {
            let (change, parent) = (&changes[index], &changes[changes[index].parent]);
            let cgroup = &change.group.path;
            let mut new = match policy.limits(change, parent) {
                Some(limits) => limits,
                None => {
                    let mut new = follow_limits(&change.old, &parent.old, &parent.new);
                    // Removing a parent's memory limit does not remove its child's.
                    new.memory_bytes = new.memory_bytes.or(change.old.memory_bytes);
                    new
                }
            };
            if self.growth_would_rebind(change, &new.nodes) {
                // Keep the old nodes, unless the pages must leave them.
                let old = &change.old.nodes;
                let home = &policy.home_of_pages(change) & &new.nodes;
                let stays = home.is_empty() || !home.is_disjoint(old);
                new.nodes = if stays { old.clone() } else { home };
            }
            if new.cpuset().has_empty_list() {
                return Err(CgroupError::Stranded(cgroup.clone()).into());
            }
            let most = quotas[change.parent];
            new.max_millicpus = new.max_millicpus.map(|own| own.min(most.unwrap_or(own)));
            quotas.push(new.max_millicpus.or(most));
            changes[index].new = self.validated(cgroup, &new)?;
        }
        // A policy may give a task CPUs or nodes that its step lacks, so the step grows to include
        // them.
        for index in (1..changes.len()).rev() {
            let (parent, cpuset) = (changes[index].parent, changes[index].new.cpuset());
            if parent > 0 {
                changes[parent].new.cpus |= &cpuset.cpus;
                changes[parent].new.nodes |= &cpuset.nodes;
            }
        }
        Ok(())
    }

    /// Parents grow first and children shrink first, so that no child ever exceeds its parent.
    /// Nodes are removed last, because that can remap two nodes of a running process's policy to
    /// one, which cannot be undone.
    fn write_changes(&self, journal: &mut Journal, changes: &[Change]) -> Result<()> {
        let (top, limits) = (&changes[0].group.path, &changes[0].new);
        let is_job = Level::Job.is_of(top);
        let shrink_to_children = |journal: &mut Journal| {
            let mut upwards = self.ancestors(top).into_iter().rev().filter(|_| is_job);
            upwards.try_for_each(|group| self.shrink_to_children(journal, group))
        };
        if is_job {
            self.release_partition(journal, top)?;
            self.require_within(&self.base, limits)?;
            self.widen_ancestors(journal, top, &limits.cpuset())?;
        } else {
            self.require_within(parent(top), limits)?;
        }
        self.grow_and_drop_cpus(journal, changes)?;
        shrink_to_children(journal)?;
        self.make_partition(journal, top, limits)?;
        self.change_cpu_time_and_memory(journal, changes)?;
        self.drop_nodes(journal, changes)?;
        shrink_to_children(journal)?;
        self.verify(top, limits)?;
        changes[1..]
            .iter()
            .try_for_each(|Change { group, new, .. }| {
                // A memory limit above the parent's reads back as the parent's, so it is not
                // compared.
                let asked = Limits {
                    memory_bytes: None,
                    ..new.clone()
                };
                self.verify(&group.path, &asked)
            })
    }

    fn grow_and_drop_cpus(&self, journal: &mut Journal, changes: &[Change]) -> Result<()> {
        for Change {
            group,
            old,
            new,
            displaced,
            ..
        } in changes
        {
            self.change_cpuset(
                journal,
                &group.path,
                &old.cpuset(),
                &old.cpuset().union(&new.cpuset()),
            )?;
            for &process in displaced {
                let origin = unless_gone(self.cgroups_of(process))?;
                self.attach(&group.path, process)?;
                if let Some(origin) = origin.into_iter().flatten().next() {
                    journal.record(Undo::Membership(process, origin));
                }
            }
        }
        for Change {
            group, old, new, ..
        } in changes.iter().rev()
        {
            let both = &old.cpus | &new.cpus;
            self.change(
                journal,
                group.path.join(self.names().cpus),
                &both,
                &new.cpus,
            )?;
        }
        Ok(())
    }

    /// Version 1 refuses a quota above the parent's or below a child's. So all quotas that change
    /// are removed first, and then set from the top down.
    fn change_cpu_time_and_memory(&self, journal: &mut Journal, changes: &[Change]) -> Result<()> {
        let with_new_quota = || {
            let differs = |change: &&Change| change.old.max_millicpus != change.new.max_millicpus;
            changes.iter().filter(differs)
        };
        for Change { group, old, .. } in with_new_quota() {
            self.set_quota(journal, &group.path, old.max_millicpus, None)?;
        }
        for Change { group, new, .. } in with_new_quota() {
            self.set_quota(journal, &group.path, None, new.max_millicpus)?;
        }
        for Change {
            group, old, new, ..
        } in changes
        {
            self.set_weight(journal, &group.path, old.millicpus, new.millicpus)?;
            self.set_memory_limit(journal, &group.path, old.memory_bytes, new.memory_bytes)?;
        }
        Ok(())
    }
}
