//! A live job, and the holds that keep it alive.

use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pinfold_placement::Grant;
use pinfold_topo_model::Topology;

use super::name::{self, Level, parent};
use super::tree::{Result, Tree};
use super::{Cgroup, CgroupError, Limits, Resized, Step, patience};
use crate::kernel::CgroupLock;

/// A handle on a live job. The job lasts until its last handle and its last step, in whichever
/// process, have ended or been dropped, unless it [persists](Self::persist).
#[derive(Debug)]
pub struct Job(Arc<Tenancy>);

/// One hold on a job, which its steps share.
#[derive(Debug)]
pub(super) struct Tenancy {
    cgroup: Cgroup,
    hold: Option<Box<dyn CgroupLock>>,
    /// Held by the one handle that made the job persistent, or adopted it.
    ownership: Mutex<Option<Box<dyn CgroupLock>>>,
}

impl Job {
    pub(super) fn new(
        cgroup: Cgroup,
        hold: Box<dyn CgroupLock>,
        ownership: Option<Box<dyn CgroupLock>>,
    ) -> Self {
        Self(Arc::new(Tenancy {
            cgroup,
            hold: Some(hold),
            ownership: Mutex::new(ownership),
        }))
    }

    /// The user that it was started for.
    pub fn user(&self) -> &str {
        name::of(parent(self.path()))
    }

    /// Starts a step within the job's limits. An abandoned step of that name is collected first.
    ///
    /// # Errors
    /// If the name is unusable or in use, or the limits cannot be had exactly.
    pub fn start_step(&self, step: &str, limits: &Limits) -> Result<Step> {
        let tree = &self.tree;
        let path = Level::Step.below(self.path(), step)?;
        let limits = tree.validated(&path, limits)?;
        let _lock = tree.lock()?;
        let (group, hold) = tree.transact(|journal| {
            if !tree.make(journal, &path)? {
                if tree.is_held(&path)? {
                    return Err(CgroupError::InUse(path.clone()).into());
                }
                if tree.persists(&path)? {
                    return Err(CgroupError::Persistent(path.clone()).into());
                }
                tree.reap(&path)?;
                tree.make(journal, &path)?;
            }
            let group = tree.furnish(journal, &self.group, &path, &limits)?;
            let hold = tree.hold(&path)?;
            // Last, so that a step whose maker dies before it is complete is collected.
            if tree.persists(self.path())? {
                tree.set_persistent(&path, true)?;
            }
            Ok((group, hold))
        })?;
        let cgroup = Cgroup::new(tree.clone(), group);
        Ok(Step::new(cgroup, hold, self.0.clone()))
    }

    /// Moves the running job from the grant `old` to `new`, which a ledger has resized, repaired or
    /// reshared. Its groups and threads change as one transaction, and then its pages move.
    ///
    /// The job gets [`Limits::of`] `new`, and keeps its partition and a memory limit that neither
    /// grant has. A task group that is named by a rank gets [`Limits::covering`] that task. Any
    /// other group or process that had a task's CPUs in `old` gets that task's CPUs in `new`. For
    /// the rest, and for pinned threads, see [`resize`](Cgroup::resize).
    ///
    /// # Errors
    /// As for [`resize`](Cgroup::resize). Pages that do not move are no error, but are counted.
    pub fn apply(&self, topology: &Topology, old: &Grant, new: &Grant) -> Result<Resized> {
        self.tree.apply(&self.group, topology, old, new)
    }

    /// Lets the job and its steps, present and future, outlive their handles and this process.
    /// From now on only `end` ends one of them, and [`adopt`](super::Hierarchy::adopt) gives a
    /// later owner a new handle.
    ///
    /// # Errors
    /// If another handle owns the job.
    pub fn persist(&self) -> Result<()> {
        let tree = &self.tree;
        let _lock = tree.lock()?;
        let mut ownership = self.0.ownership();
        if ownership.is_some() {
            return Ok(());
        }
        let owned = tree.own(self.path())?;
        for step in tree.ours_below(self.path())? {
            if tree.is_held(&step)? {
                tree.set_persistent(&step, true)?;
            }
        }
        // The marks of the steps count only together with this one.
        tree.set_persistent(self.path(), true)?;
        *ownership = Some(owned);
        Ok(())
    }

    /// Takes over the steps of a persistent job that have no handle, in the order of their names.
    ///
    /// # Errors
    /// If the hierarchy cannot be locked or read.
    pub fn adopt_steps(&self) -> Result<Vec<Step>> {
        let tree = &self.tree;
        let _lock = tree.lock()?;
        let mut orphans = Vec::new();
        for path in tree.children(self.path(), Level::Step)? {
            if tree.persists(&path)? && !tree.is_held(&path)? {
                let cgroup = Cgroup::new(tree.clone(), tree.below(&self.group, &path));
                let is_divided = !tree.children(&path, Level::Task)?.is_empty();
                let cgroup = Cgroup {
                    divided: Arc::new(is_divided.into()),
                    ..cgroup
                };
                orphans.push((cgroup, tree.hold(&path)?));
            }
        }
        let adopt = |(cgroup, hold)| Step::new(cgroup, hold, self.0.clone());
        Ok(orphans.into_iter().map(adopt).collect())
    }

    /// Lets go of the job, and reports a failure. With the last of its handles and steps, whatever
    /// is left in it is killed. If this handle owns a persistent job, the job persists no longer.
    ///
    /// # Errors
    /// If this was the last hold and the job cannot be removed. A later collection tries again.
    pub fn end(self) -> Result<()> {
        let tree = self.tree.clone();
        let ownership = self.0.ownership().take();
        if let Some(ownership) = ownership {
            let _lock = tree.lock()?;
            tree.set_persistent(self.path(), false)?;
            drop(ownership);
        }
        Tenancy::leave(self.0, &tree)
    }
}

impl Deref for Job {
    type Target = Cgroup;

    fn deref(&self) -> &Cgroup {
        &self.0.cgroup
    }
}

impl Tenancy {
    fn ownership(&self) -> MutexGuard<'_, Option<Box<dyn CgroupLock>>> {
        (self.ownership.lock()).unwrap_or_else(PoisonError::into_inner)
    }

    /// `tree` says how long to wait.
    pub(super) fn leave(this: Arc<Self>, tree: &Tree) -> Result<()> {
        Arc::into_inner(this).map_or(Ok(()), |mut last| last.release(tree))
    }

    fn release(&mut self, tree: &Tree) -> Result<()> {
        let Some(hold) = self.hold.take().filter(|_| self.ownership().is_none()) else {
            return Ok(());
        };
        let path = self.cgroup.path();
        let _lock = tree.lock()?;
        drop(hold);
        if tree.is_held(path)? || tree.persists(path)? {
            return Ok(());
        }
        tree.reap(path)?;
        tree.tidy(parent(path))?;
        tree.tidy(&tree.root())
    }
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        if self.hold.is_some() {
            // What stays is abandoned, and so collected.
            let _ = self.release(&self.cgroup.tree.hurried(patience::DROP));
        }
    }
}
