//! The cgroup file system, as directories and control files.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::error::unsupported;
use super::{Call, Membership, Mount, OsResult};
use crate::Pid;

/// How a lock is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Other shared locks may be held at the same time.
    Shared,
    /// No other lock may be held at the same time.
    Exclusive,
}

/// An advisory lock, released when it is dropped or its process dies.
pub trait CgroupLock: fmt::Debug + Send + Sync {}

/// The cgroup file system. Paths are absolute, and no call ever creates a regular file.
pub trait CgroupFs {
    /// The cgroup trees that the caller can reach.
    ///
    /// # Errors
    /// If the mount table cannot be read.
    fn cgroup_mounts(&self) -> OsResult<Vec<Mount>> {
        unsupported(Call::Read)
    }

    /// The cgroups of a process.
    ///
    /// # Errors
    /// `ESRCH` if there is no such process.
    fn memberships(&self, _process: Pid) -> OsResult<Vec<Membership>> {
        unsupported(Call::Read)
    }

    /// Makes a cgroup and, in the same atomic step, marks it as pinfold's if `marked`.
    ///
    /// # Errors
    /// `EEXIST` if it exists, `ENOENT` if its parent does not, `EACCES` or `EROFS` if forbidden.
    fn make_cgroup(&self, _cgroup: &Path, _marked: bool) -> OsResult<()> {
        unsupported(Call::Mkdir)
    }

    /// Whether a cgroup was made with the mark.
    ///
    /// # Errors
    /// `ENOENT` if it does not exist.
    fn is_marked(&self, _cgroup: &Path) -> OsResult<bool> {
        unsupported(Call::Read)
    }

    /// Sets or clears, in one atomic step, the mark that says that the cgroup outlives its owner.
    ///
    /// # Errors
    /// `ENOENT` if it does not exist, `EPERM` or `EROFS` if forbidden.
    fn set_persistent(&self, _cgroup: &Path, _persistent: bool) -> OsResult<()> {
        unsupported(Call::Chmod)
    }

    /// Whether a cgroup is marked as outliving its owner.
    ///
    /// # Errors
    /// `ENOENT` if it does not exist.
    fn is_persistent(&self, _cgroup: &Path) -> OsResult<bool> {
        Ok(false)
    }

    /// Removes a cgroup.
    ///
    /// # Errors
    /// `EBUSY` while it has children or live processes, `ENOENT` if it does not exist.
    fn remove_cgroup(&self, _cgroup: &Path) -> OsResult<()> {
        unsupported(Call::Rmdir)
    }

    /// A cgroup's children, sorted by name.
    ///
    /// # Errors
    /// `ENOENT` if it does not exist.
    fn child_cgroups(&self, _cgroup: &Path) -> OsResult<Vec<PathBuf>> {
        unsupported(Call::List)
    }

    /// The text of a control file, without its last newline.
    ///
    /// # Errors
    /// `ENOENT` if it does not exist.
    fn read_control(&self, _file: &Path) -> OsResult<String> {
        unsupported(Call::Read)
    }

    /// Writes one line to a control file. Empty text clears a list.
    ///
    /// # Errors
    /// `ENOENT` if it does not exist, or whatever its controller answers.
    fn write_control(&self, _file: &Path, _text: &str) -> OsResult<()> {
        unsupported(Call::Write)
    }

    /// Locks a cgroup's directory or a control file, waiting for at most `timeout`.
    ///
    /// # Errors
    /// `EAGAIN` if it stays locked, `ENOENT` if it does not exist.
    fn lock_cgroup(
        &self,
        _path: &Path,
        _access: Access,
        _timeout: Duration,
    ) -> OsResult<Box<dyn CgroupLock>> {
        unsupported(Call::Lock)
    }

    /// Sleeps, so that the kernel can finish background work such as removing a cgroup.
    fn sleep(&self, _duration: Duration) {}

    /// Waits for `limit`, or until the cgroup has no processes if the system can tell.
    fn await_empty(&self, _cgroup: &Path, _limit: Duration) {}

    /// Asks a service manager to move the calling process to a new `pinfold-*.scope` that the
    /// caller may manage. `cgroup` is the caller's; if no manager owns it, nothing happens. Returns
    /// whether the process was moved.
    ///
    /// # Errors
    /// `EPERM` from [`Call::Delegate`] if the caller would escape a limit; the error's subject
    /// names the cgroup and the limit. Any other error if the manager refuses.
    fn seek_delegation(&self, _cgroup: &Path) -> OsResult<bool> {
        Ok(false)
    }
}
