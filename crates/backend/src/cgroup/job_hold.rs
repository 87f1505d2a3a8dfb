//! The lock that keeps a job alive, and what happens when it is released.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::name::parent;
use super::tree::Tree;
use super::{Cgroup, timeout};
use crate::error::Result;
use crate::kernel::CgroupLock;

/// One lock on a job, shared by a `Job` and the steps that it has started.
#[derive(Debug)]
pub(super) struct JobHold {
    pub(super) cgroup: Cgroup,
    hold: Option<Box<dyn CgroupLock>>,
    /// Held by the one handle that made the job persistent, or adopted it.
    ownership: Mutex<Option<Box<dyn CgroupLock>>>,
}

impl JobHold {
    pub(super) fn new(
        cgroup: Cgroup,
        hold: Box<dyn CgroupLock>,
        ownership: Option<Box<dyn CgroupLock>>,
    ) -> Self {
        Self {
            cgroup,
            hold: Some(hold),
            ownership: Mutex::new(ownership),
        }
    }

    pub(super) fn ownership(&self) -> MutexGuard<'_, Option<Box<dyn CgroupLock>>> {
        (self.ownership.lock()).unwrap_or_else(PoisonError::into_inner)
    }

    /// Releases the job if this is the last reference. It waits no longer than `tree.max_wait` for
    /// anything.
    pub(super) fn release_if_last(this: Arc<Self>, tree: &Tree) -> Result<()> {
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
        tree.kill_and_remove(path)?;
        tree.shrink_or_remove(parent(path))?;
        tree.shrink_or_remove(&tree.root())
    }
}

impl Drop for JobHold {
    fn drop(&mut self) {
        if self.hold.is_some() {
            // After a failure the job is abandoned, so a later collection removes it.
            let _ = self.release(&self.cgroup.tree.with_max_wait(timeout::DROP));
        }
    }
}
