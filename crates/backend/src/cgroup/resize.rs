//! Changing the limits of a live group and of everything in it.

use std::collections::BTreeMap;
use std::path::Path;

use pinfold_topo_model::{CpuSet, Id, IdSet, NodeSet};

use super::group::Group;
use super::name::{Level, parent};
use super::pins::{Pins, if_alive, repin};
use super::tree::{Result, Tree};
use super::{CgroupError, Limits, Resized};
use crate::Pid;
use crate::journal::{Journal, Undo};

/// What one group has, and is to have.
pub(super) struct Change {
    pub(super) group: Group,
    /// The index of its parent's change.
    above: usize,
    pub(super) old: Limits,
    pub(super) new: Limits,
    /// The CPUs that it really had.
    pub(super) effective: CpuSet,
    /// The processes directly in it.
    pub(super) members: Vec<Pid>,
    /// Those of them that version 1 has moved to a cpuset above.
    strays: Vec<Pid>,
}

/// The part of a group that one process had, and is to have.
pub(super) struct Share {
    pub(super) old: CpuSet,
    pub(super) new: CpuSet,
    /// Where its pages belong, if that changes.
    pub(super) nodes: Option<NodeSet>,
}

impl Share {
    /// All of a group.
    pub(super) fn whole(change: &Change) -> Self {
        let Change { old, new, .. } = change;
        // A group without a list has its parent's CPUs.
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

/// What decides the fate of the groups and processes below the one that changes.
pub(super) trait Guide {
    /// The new limits of a group, or `None` to have it follow its parent.
    fn limits(&self, _change: &Change, _above: &Change) -> Option<Limits> {
        None
    }

    /// The share of a process whose threads had these CPUs.
    fn share(&self, change: &Change, _cpus: &CpuSet) -> Share {
        Share::whole(change)
    }
}

/// Has everything follow its parent.
struct Follow;

impl Guide for Follow {}

/// What had all of its parent keeps all of it; anything else keeps what is left of its share.
pub(super) fn follow<I: Id>(own: &IdSet<I>, old: &IdSet<I>, new: &IdSet<I>) -> IdSet<I> {
    if own.is_empty() || old.is_subset(own) {
        new.clone()
    } else {
        own & new
    }
}

/// What becomes of `own` when the limits that it is a part of change from `old` to `new`.
pub(super) fn follow_limits(own: &Limits, old: &Limits, new: &Limits) -> Limits {
    fn figure<T: PartialEq>(own: Option<T>, old: Option<T>, new: Option<T>) -> Option<T> {
        if own.is_some() && own == old {
            new
        } else {
            own
        }
    }
    Limits {
        cpus: follow(&own.cpus, &old.cpus, &new.cpus),
        nodes: follow(&own.nodes, &old.nodes, &new.nodes),
        memory_bytes: figure(own.memory_bytes, old.memory_bytes, new.memory_bytes),
        millicpus: figure(own.millicpus, old.millicpus, new.millicpus),
        max_millicpus: figure(own.max_millicpus, old.max_millicpus, new.max_millicpus),
        partition: own.partition,
    }
}

impl Tree {
    pub(super) fn resize(&self, group: &Group, limits: &Limits) -> Result<Resized> {
        self.reconfigure(group, |_| limits.clone(), &Follow)
    }

    /// Gives a group what `limits` makes of its present ones, in one transaction with all that is
    /// below it. Then moves pages, with the hierarchy unlocked.
    pub(super) fn reconfigure(
        &self,
        group: &Group,
        limits: impl FnOnce(&Limits) -> Limits,
        guide: &dyn Guide,
    ) -> Result<Resized> {
        let lock = self.lock()?;
        let mut changes = self.survey(group)?;
        changes[0].new = self.validated(&group.path, &limits(&changes[0].old))?;
        self.plan(&mut changes, guide)?;
        let (repinned, homes) = self.transact(|journal| {
            let save = |change: &Change| Pins::save(journal, &change.members);
            let pins: Vec<_> = changes
                .iter()
                .map(save)
                .collect::<std::result::Result<_, _>>()?;
            self.write_changes(journal, &changes)?;
            let (mut repinned, mut homes) = (Vec::new(), Vec::new());
            for (change, pins) in changes.iter().zip(&pins) {
                let share = |(process, cpus)| (process, guide.share(change, &cpus));
                let shares: BTreeMap<_, _> = pins.processes().map(share).collect();
                let successor = |process, pin: &CpuSet| {
                    let Share { old, new, .. } = &shares[&process];
                    match (old & &change.effective).is_subset(pin) || pin.is_empty() {
                        true => new.clone(),
                        false => repin(pin, old, new),
                    }
                };
                let members = || self.members(&change.group.path);
                let moved = pins.restore(journal, members, successor)?.into_iter();
                repinned.extend(moved.filter(|thread| {
                    !change.effective.is_subset(&thread.from) || thread.to != change.new.cpus
                }));
                let home = |(process, share): (Pid, Share)| Some((process, share.nodes?));
                homes.extend(shares.into_iter().filter_map(home));
            }
            Ok((repinned, homes))
        })?;
        drop(lock);
        let migrate = |(process, nodes)| self.migrate(process, nodes);
        let migrated = homes.into_iter().map(migrate).collect();
        Ok(Resized { repinned, migrated })
    }

    /// A group and ours below it as they are, parents first.
    fn survey(&self, top: &Group) -> Result<Vec<Change>> {
        let mut changes = vec![self.look_at(top.clone(), 0)?];
        let mut next = 0;
        while let Some(above) = changes.get(next) {
            for cgroup in self.ours_below(&above.group.path)? {
                changes.push(self.look_at(self.below(top, &cgroup), next)?);
            }
            next += 1;
        }
        let strays: Vec<Pid> = changes
            .iter()
            .flat_map(|change| change.strays.clone())
            .collect();
        for change in &mut changes {
            change.members.retain(|process| !strays.contains(process));
            change.members.extend(&change.strays);
        }
        Ok(changes)
    }

    fn look_at(&self, group: Group, above: usize) -> Result<Change> {
        let cgroup = &group.path;
        let (sets, members) = (self.configured(cgroup)?, self.members(cgroup)?);
        let mut strays = Vec::new();
        if let Some(tracker) = &group.tracker {
            for process in self.members(tracker)? {
                if !members.contains(&process) && self.is_above(process, cgroup)? {
                    strays.push(process);
                }
            }
        }
        let old = Limits {
            memory_bytes: self.memory_limit(cgroup)?,
            millicpus: self.millicpus(cgroup)?,
            max_millicpus: self.quota(cgroup)?,
            partition: self.partition(cgroup)?,
            ..Limits::new(sets.cpus, sets.nodes)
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
            strays,
            above,
            group,
        })
    }

    fn is_above(&self, process: Pid, cgroup: &Path) -> Result<bool> {
        let now = if_alive(self.whereabouts(process))?.unwrap_or_default();
        Ok(now.first().is_some_and(|now| cgroup.starts_with(now)))
    }

    /// Works out the new limits below the first change.
    fn plan(&self, changes: &mut [Change], guide: &dyn Guide) -> Result<()> {
        let mut quotas = vec![changes[0].new.max_millicpus];
        for index in 1..changes.len() {
            let (change, above) = (&changes[index], &changes[changes[index].above]);
            let cgroup = &change.group.path;
            let mut new = match guide.limits(change, above) {
                Some(limits) => limits,
                None => {
                    let mut new = follow_limits(&change.old, &above.old, &above.new);
                    // Lifting one memory limit lifts no other.
                    new.memory_bytes = new.memory_bytes.or(change.old.memory_bytes);
                    if self.growth_would_rebind(change, &new.nodes) {
                        new.nodes = change.old.nodes.clone();
                    }
                    new
                }
            };
            if new.sets().lacks_a_list() {
                return Err(CgroupError::Stranded(cgroup.clone()).into());
            }
            let most = quotas[change.above];
            new.max_millicpus = new.max_millicpus.map(|own| own.min(most.unwrap_or(own)));
            quotas.push(new.max_millicpus.or(most));
            changes[index].new = self.validated(cgroup, &new)?;
        }
        // A guide may give a task what its step would not have had.
        for index in (1..changes.len()).rev() {
            let (above, sets) = (changes[index].above, changes[index].new.sets());
            if above > 0 {
                changes[above].new.cpus |= &sets.cpus;
                changes[above].new.nodes |= &sets.nodes;
            }
        }
        Ok(())
    }

    /// Parents grow first and children shrink first, so that no child ever exceeds its parent. Nodes
    /// are taken away last: that folds the policies of running processes, which no undo can unfold.
    fn write_changes(&self, journal: &mut Journal, changes: &[Change]) -> Result<()> {
        let (top, limits) = (&changes[0].group.path, &changes[0].new);
        let is_job = Level::Job.is_of(top);
        let tighten = |journal: &mut Journal| {
            let mut upwards = self.ancestors(top).into_iter().rev().filter(|_| is_job);
            upwards.try_for_each(|group| self.tighten(journal, group))
        };
        if is_job {
            self.demote(journal, top)?;
            self.require_within(&self.base, limits)?;
            self.make_room(journal, top, &limits.sets())?;
        } else {
            self.require_within(parent(top), limits)?;
        }
        self.grow_and_drop_cpus(journal, changes)?;
        tighten(journal)?;
        self.promote(journal, top, limits)?;
        self.change_amounts(journal, changes)?;
        self.drop_nodes(journal, changes)?;
        tighten(journal)?;
        self.verify(top, limits)?;
        changes[1..]
            .iter()
            .try_for_each(|Change { group, new, .. }| {
                // A memory limit that is left above its parent's would read back as that one.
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
            strays,
            ..
        } in changes
        {
            self.change_sets(
                journal,
                &group.path,
                &old.sets(),
                &old.sets().union(&new.sets()),
            )?;
            for &process in strays {
                let origin = if_alive(self.whereabouts(process))?;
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
            self.change(journal, self.file(&group.path, "cpus"), &both, &new.cpus)?;
        }
        Ok(())
    }

    /// Version 1 refuses a quota above the parent's or below a child's, so those that change are
    /// lifted first.
    fn change_amounts(&self, journal: &mut Journal, changes: &[Change]) -> Result<()> {
        let requoted = || {
            let differs = |change: &&Change| change.old.max_millicpus != change.new.max_millicpus;
            changes.iter().filter(differs)
        };
        for Change { group, old, .. } in requoted() {
            self.limit_cpu(journal, &group.path, old.max_millicpus, None)?;
        }
        for Change { group, new, .. } in requoted() {
            self.limit_cpu(journal, &group.path, None, new.max_millicpus)?;
        }
        for Change {
            group, old, new, ..
        } in changes
        {
            self.weigh(journal, &group.path, old.millicpus, new.millicpus)?;
            self.limit_memory(journal, &group.path, old.memory_bytes, new.memory_bytes)?;
        }
        Ok(())
    }
}
