//! A live step, and one that is ending.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::files::if_present;
use super::job_hold::JobHold;
use super::name::Level;
use super::tree::Tree;
use super::{Cgroup, CgroupError, Leftovers, Limits, timeout};
use crate::BackendError;
use crate::error::Result;
use crate::kernel::{CgroupLock, Errno};

/// The locks that keep a step and its job from being collected.
type Holds = (Box<dyn CgroupLock>, Arc<JobHold>);

/// A live step, which is also the [`Cgroup`] that its processes are placed in. Dropping it ends it
/// and kills what is left, unless its job [persists](super::Job::persist).
#[derive(Debug)]
pub struct Step {
    cgroup: Cgroup,
    holds: Option<Holds>,
}

impl Step {
    pub(super) fn new(cgroup: Cgroup, hold: Box<dyn CgroupLock>, job: Arc<JobHold>) -> Self {
        let holds = Some((hold, job));
        Self { cgroup, holds }
    }

    /// Adds a cgroup for one task, which lasts as long as the step. From then on, processes are
    /// placed in the step's tasks and not in the step itself.
    ///
    /// # Errors
    /// If the name is invalid or in use, the step has processes of its own, or the limits are not
    /// granted exactly.
    pub fn add_task(&self, task: &str, limits: &Limits) -> Result<Cgroup> {
        let (tree, step) = (&self.tree, self.path());
        let path = Level::Task.below(step, task)?;
        let limits = tree.validated(&path, limits)?;
        let _lock = tree.lock()?;
        let group = tree.transact(|journal| {
            if !tree.members(step)?.is_empty() {
                return Err(CgroupError::Occupied(step.to_owned()).into());
            }
            tree.enable(journal, step, "cpuset")?;
            tree.count_memory_below(journal, step)?;
            if !tree.make(journal, &path)? {
                return Err(CgroupError::InUse(path.clone()).into());
            }
            tree.set_up_child(journal, &self.group, &path, &limits)
        })?;
        self.divided.store(true, Ordering::Relaxed);
        Ok(Cgroup::new(tree.clone(), group))
    }

    /// The cgroups of its tasks, sorted by name. Names that are numbers come last, in numeric
    /// order.
    ///
    /// # Errors
    /// If its directory cannot be read.
    pub fn tasks(&self) -> Result<Vec<Cgroup>> {
        let tree = &self.tree;
        let tasks = tree.children(self.path(), Level::Task)?;
        let groups = tasks.iter().map(|task| tree.below(&self.group, task));
        Ok(groups.map(|task| Cgroup::new(tree.clone(), task)).collect())
    }

    /// Kills or moves the processes that are left, waits until they have gone, and removes the
    /// step's cgroups.
    ///
    /// # Errors
    /// If processes remain, or someone else has made a cgroup in the step. A later collection tries
    /// again, and kills what is left.
    pub fn end(mut self, leftovers: Leftovers) -> Result<()> {
        self.ending(leftovers).finish(&self.tree)
    }

    /// As [`end`](Self::end), without waiting: it kills or moves the processes, and returns a
    /// handle to poll until they have gone.
    pub fn begin_end(mut self, leftovers: Leftovers) -> Ending {
        let ending = self.ending(leftovers);
        // A failure is ignored here, since `try_finish` repeats this call and reports it.
        let _ = ending.empty(&self.tree.with_max_wait(Duration::ZERO));
        ending
    }

    fn ending(&mut self, leftovers: Leftovers) -> Ending {
        Ending {
            cgroup: self.cgroup.clone(),
            holds: self.holds.take(),
            leftovers,
        }
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        // If the mark cannot be read, the step stays. A later collection checks it again.
        if self.holds.is_some() && self.tree.persists(self.path()) == Ok(false) {
            drop(self.ending(Leftovers::Kill));
        }
    }
}

impl Deref for Step {
    type Target = Cgroup;

    fn deref(&self) -> &Cgroup {
        &self.cgroup
    }
}

/// A step whose processes are being killed or moved. Dropping it waits briefly for them. A later
/// collection removes what is left, even in a persistent job.
#[derive(Debug)]
#[must_use = "dropping it waits for the step's processes"]
pub struct Ending {
    cgroup: Cgroup,
    holds: Option<Holds>,
    leftovers: Leftovers,
}

impl Ending {
    /// Removes the step if its processes have gone, and returns whether it has ended. It waits for
    /// neither a process nor a lock. But if only this step kept its job alive, the job then ends as
    /// if dropped, which may wait.
    ///
    /// # Errors
    /// If a process may not be killed or moved, or someone else has made a cgroup in the step.
    pub fn try_finish(&mut self) -> Result<bool> {
        if self.holds.is_none() {
            return Ok(true);
        }
        match self.remove(&self.cgroup.tree.with_max_wait(Duration::ZERO)) {
            Err(error) if is_transient(&error) => Ok(false),
            Err(error) => Err(error),
            Ok(()) => {
                self.holds = None;
                Ok(true)
            }
        }
    }

    fn empty(&self, tree: &Tree) -> Result<()> {
        let group = &self.cgroup.group;
        if if_present(tree.backend.is_persistent(&group.path))? == Some(true) {
            tree.set_persistent(&group.path, false)?;
        }
        tree.drain(group, self.leftovers, timeout::DRAIN)
    }

    fn remove(&self, tree: &Tree) -> Result<()> {
        self.empty(tree)?;
        let _lock = tree.lock()?;
        tree.remove_group(&self.cgroup.group)
    }

    fn finish(&mut self, tree: &Tree) -> Result<()> {
        let Some((hold, job)) = self.holds.take() else {
            return Ok(());
        };
        let removed = self.remove(tree);
        drop(hold);
        removed.and(JobHold::release_if_last(job, tree))
    }
}

impl Drop for Ending {
    fn drop(&mut self) {
        if self.holds.is_some() {
            // After a failure the step is abandoned, so a later collection removes it.
            let _ = self.finish(&self.cgroup.tree.with_max_wait(timeout::DROP));
        }
    }
}

fn is_transient(error: &BackendError) -> bool {
    match error {
        BackendError::Cgroup(error) => matches!(
            **error,
            CgroupError::StillPopulated { .. } | CgroupError::Locked { .. }
        ),
        BackendError::Os(error) => error.errno == Errno::EBUSY,
        _ => false,
    }
}
