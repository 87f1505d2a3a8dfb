//! The locks and marks that say which cgroups are in use.

use std::path::Path;
use std::time::Duration;

use super::files::{if_present, with_permission_hint};
use super::name::{Level, parent};
use super::tree::Tree;
use super::{CgroupError, timeout};
use crate::error::Result;
use crate::kernel::{Access, CgroupLock, Errno, OsResult};

impl Tree {
    /// Takes the hierarchy's lock. It is held whenever a cgroup is made or removed, and whenever a
    /// cgroup's holders are checked.
    pub(super) fn lock(&self) -> Result<Box<dyn CgroupLock>> {
        let timeout = timeout::LOCK.min(self.max_wait);
        self.try_lock(timeout).map_err(|error| match error.errno {
            Errno::EAGAIN => CgroupError::Locked {
                cgroup: self.base.clone(),
                seconds: timeout.as_secs(),
            }
            .into(),
            _ => with_permission_hint(error),
        })
    }

    /// The lock is on `cgroup.procs`, because the base may be a step whose owner has locked its
    /// directory.
    pub(super) fn try_lock(&self, timeout: Duration) -> OsResult<Box<dyn CgroupLock>> {
        let file = self.base.join("cgroup.procs");
        self.backend.lock_cgroup(&file, Access::Exclusive, timeout)
    }

    /// Marks a cgroup as in use for as long as the result lives.
    pub(super) fn hold(&self, cgroup: &Path) -> Result<Box<dyn CgroupLock>> {
        Ok(self
            .backend
            .lock_cgroup(cgroup, Access::Shared, timeout::WHILE_LOCKED)?)
    }

    pub(super) fn is_held(&self, cgroup: &Path) -> Result<bool> {
        match self
            .backend
            .lock_cgroup(cgroup, Access::Exclusive, Duration::ZERO)
        {
            Ok(_) => Ok(false),
            Err(error) if error.errno == Errno::EAGAIN => Ok(true),
            Err(error) => Err(error.into()),
        }
    }

    /// Takes the lock that a persistent job's owner holds. The hierarchy must be locked.
    pub(super) fn take_ownership(&self, job: &Path) -> Result<Box<dyn CgroupLock>> {
        let file = job.join("cgroup.procs");
        let lock = self
            .backend
            .lock_cgroup(&file, Access::Exclusive, Duration::ZERO);
        lock.map_err(|error| match error.errno {
            Errno::EAGAIN => CgroupError::Owned(job.to_owned()).into(),
            _ => error.into(),
        })
    }

    /// The hierarchy must be locked.
    pub(super) fn is_owned(&self, job: &Path) -> Result<bool> {
        self.is_held(&job.join("cgroup.procs"))
    }

    /// Whether a job or a step stays when nobody holds it. A step only persists if its job does.
    pub(super) fn persists(&self, cgroup: &Path) -> Result<bool> {
        let has_mark = if_present(self.backend.is_persistent(cgroup))? == Some(true);
        Ok(has_mark && (Level::Job.is_of(cgroup) || self.persists(parent(cgroup))?))
    }

    pub(super) fn set_persistent(&self, cgroup: &Path, persistent: bool) -> Result<()> {
        self.backend
            .set_persistent(cgroup, persistent)
            .map_err(with_permission_hint)
    }
}
