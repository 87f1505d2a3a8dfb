//! Changing the limits of a live group.

use std::path::{Path, PathBuf};

use pinfold_topo_model::{Id, IdSet};

use super::limits::Sets;
use super::name::parent;
use super::pins::Pins;
use super::tree::{Result, Tree};
use super::{CgroupError, Limits};
use crate::journal::Journal;

struct Change {
    cgroup: PathBuf,
    old: Sets,
    new: Sets,
}

/// What had all of its parent keeps all of it; anything else keeps what is left of its share.
fn follow<I: Id>(own: &IdSet<I>, old: &IdSet<I>, new: &IdSet<I>) -> IdSet<I> {
    if own.is_empty() || old.is_subset(own) {
        new.clone()
    } else {
        own & new
    }
}

impl Tree {
    pub(super) fn resize_job(&self, job: &Path, limits: &Limits) -> Result<()> {
        let _lock = self.lock()?;
        self.transact(|journal| {
            let changes = self.plan_changes(job, limits)?;
            let pins = self.save_pins(journal, &changes)?;
            self.demote(journal, job)?;
            self.require_within(&self.base, limits)?;
            self.make_room(journal, job, &limits.sets())?;
            self.reshape(journal, &changes)?;
            self.ancestors(job)
                .into_iter()
                .rev()
                .try_for_each(|group| self.tighten(journal, group))?;
            self.promote(journal, job, limits)?;
            self.finish(journal, &changes, &pins, limits)
        })
    }

    pub(super) fn resize_step(&self, step: &Path, limits: &Limits) -> Result<()> {
        let _lock = self.lock()?;
        self.transact(|journal| {
            self.require_within(parent(step), limits)?;
            let changes = self.plan_changes(step, limits)?;
            let pins = self.save_pins(journal, &changes)?;
            self.reshape(journal, &changes)?;
            self.finish(journal, &changes, &pins, limits)
        })
    }

    /// The old and new sets of a group and of ours below it, parents first.
    fn plan_changes(&self, cgroup: &Path, limits: &Limits) -> Result<Vec<Change>> {
        let mut changes = vec![Change {
            cgroup: cgroup.to_owned(),
            old: self.configured(cgroup)?,
            new: limits.sets(),
        }];
        let mut next = 0;
        while let Some(above) = changes.get(next) {
            let mut below = Vec::new();
            for cgroup in self.ours_below(&above.cgroup)? {
                let old = self.configured(&cgroup)?;
                let new = Sets {
                    cpus: follow(&old.cpus, &above.old.cpus, &above.new.cpus),
                    nodes: follow(&old.nodes, &above.old.nodes, &above.new.nodes),
                };
                if new.lacks_a_list() {
                    return Err(CgroupError::Stranded(cgroup).into());
                }
                below.push(Change { cgroup, old, new });
            }
            changes.extend(below);
            next += 1;
        }
        Ok(changes)
    }

    fn save_pins(&self, journal: &mut Journal, changes: &[Change]) -> Result<Vec<Pins>> {
        let save = |change: &Change| Ok(Pins::save(journal, &self.members(&change.cgroup)?)?);
        changes.iter().map(save).collect()
    }

    /// Grows from the top down and shrinks from the bottom up, so that no child ever exceeds its
    /// parent.
    fn reshape(&self, journal: &mut Journal, changes: &[Change]) -> Result<()> {
        for Change { cgroup, old, new } in changes {
            self.change_sets(journal, cgroup, old, &old.union(new))?;
        }
        for Change { cgroup, old, new } in changes.iter().rev() {
            self.change_sets(journal, cgroup, &old.union(new), new)?;
        }
        Ok(())
    }

    fn finish(
        &self,
        journal: &mut Journal,
        changes: &[Change],
        pins: &[Pins],
        limits: &Limits,
    ) -> Result<()> {
        let top = &changes[0].cgroup;
        self.limit_memory(journal, top, self.memory_limit(top)?, limits.memory_bytes)?;
        self.verify(top, limits)?;
        for Change { cgroup, new, .. } in &changes[1..] {
            self.verify(cgroup, &Limits::new(new.cpus.clone(), new.nodes.clone()))?;
        }
        for (Change { old, new, .. }, pins) in changes.iter().zip(pins) {
            pins.restore(&*self.backend, |cpus| follow(cpus, &old.cpus, &new.cpus))?;
        }
        Ok(())
    }
}
