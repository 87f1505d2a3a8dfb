//! The handle on a live job.

use std::ops::Deref;
use std::sync::Arc;

use pinfold_placement::Grant;
use pinfold_topo_model::Topology;

use super::job_hold::JobHold;
use super::name::{self, Level, parent};
use super::{Cgroup, CgroupError, Limits, Resized, Step};
use crate::error::Result;
use crate::kernel::CgroupLock;

/// A handle on a live job. The job lasts until its last handle and its last step, in whichever
/// process, have ended or been dropped, unless it [persists](Self::persist).
#[derive(Debug)]
pub struct Job(Arc<JobHold>);

impl Job {
    pub(super) fn new(
        cgroup: Cgroup,
        hold: Box<dyn CgroupLock>,
        ownership: Option<Box<dyn CgroupLock>>,
    ) -> Self {
        Self(Arc::new(JobHold::new(cgroup, hold, ownership)))
    }

    /// The user that it was started for.
    pub fn user(&self) -> &str {
        name::of(parent(self.path()))
    }

    /// Starts a step within the job's limits. An abandoned step of that name is collected first.
    ///
    /// # Errors
    /// If the name is invalid or in use, or the limits are not granted exactly.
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
                tree.kill_and_remove(&path)?;
                tree.make(journal, &path)?;
            }
            let group = tree.set_up_child(journal, &self.group, &path, &limits)?;
            let hold = tree.hold(&path)?;
            // Mark the step as persistent last, so that an incomplete step is collected if this
            // process dies.
            if tree.persists(self.path())? {
                tree.set_persistent(&path, true)?;
            }
            Ok((group, hold))
        })?;
        let cgroup = Cgroup::new(tree.clone(), group);
        Ok(Step::new(cgroup, hold, self.0.clone()))
    }

    /// Moves the running job from the grant `old` to `new`, which a ledger has resized, repaired or
    /// reshared. Its cgroups and threads change as one transaction, and then its pages move.
    ///
    /// The job gets [`Limits::of`] `new`. It keeps its partition, and also its memory limit if
    /// neither grant has one. A task cgroup whose name is a rank gets [`Limits::covering`] that
    /// task. Any other cgroup or process that had a task's CPUs in `old` gets that task's CPUs in
    /// `new`. Everything else, pinned threads included, changes as in [`resize`](Cgroup::resize).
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
        let owned = tree.take_ownership(self.path())?;
        for step in tree.our_children(self.path())? {
            if tree.is_held(&step)? {
                tree.set_persistent(&step, true)?;
            }
        }
        // A step's mark only counts if its job has one too, so this write makes all of them
        // persistent at once.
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

    /// Releases this handle, as dropping it does, and reports a failure. When the job's last handle
    /// and step are gone, its remaining processes are killed. If this handle owns a persistent job,
    /// the job stops being persistent.
    ///
    /// # Errors
    /// If this was the last handle and the job cannot be removed. A later collection tries again.
    pub fn end(self) -> Result<()> {
        let tree = self.tree.clone();
        let ownership = self.0.ownership().take();
        if let Some(ownership) = ownership {
            let _lock = tree.lock()?;
            tree.set_persistent(self.path(), false)?;
            drop(ownership);
        }
        JobHold::release_if_last(self.0, &tree)
    }
}

impl Deref for Job {
    type Target = Cgroup;

    fn deref(&self) -> &Cgroup {
        &self.0.cgroup
    }
}
