//! The cgroup file system, as directories and control files.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Call, OsResult, unsupported};
use crate::Pid;

/// A version of the cgroup interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    /// A tree for each controller.
    V1,
    /// One tree for all.
    V2,
}

/// A cgroup tree in the mount table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    /// Where it is mounted.
    pub point: PathBuf,
    /// The cgroup that appears there, named as in a [`Membership`].
    pub root: PathBuf,
    /// Its version.
    pub version: Version,
    /// Its options. On version 1 they include its controllers, and perhaps `noprefix`.
    pub options: Vec<String>,
}

/// A process's place in one tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Membership {
    /// The controllers of a version 1 tree; none for version 2.
    pub controllers: Vec<String>,
    /// The cgroup, from the root of the reader's cgroup namespace.
    pub path: PathBuf,
}

/// How a lock is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Beside other shared locks.
    Shared,
    /// Alone.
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

    /// Sets or clears, in one atomic step, a second mark: that the cgroup outlives its owner.
    ///
    /// # Errors
    /// `ENOENT` if it does not exist, `EPERM` or `EROFS` if forbidden.
    fn set_persistent(&self, _cgroup: &Path, _persistent: bool) -> OsResult<()> {
        unsupported(Call::Chmod)
    }

    /// Whether a cgroup has that mark.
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

    /// The cgroups directly below one, in order.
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

    /// Locks a cgroup's directory or a control file, waiting for at most `patience`.
    ///
    /// # Errors
    /// `EAGAIN` if it stays locked, `ENOENT` if it does not exist.
    fn lock_cgroup(
        &self,
        _path: &Path,
        _access: Access,
        _patience: Duration,
    ) -> OsResult<Box<dyn CgroupLock>> {
        unsupported(Call::Lock)
    }

    /// Lets the kernel finish what it does in the background.
    fn sleep(&self, _duration: Duration) {}

    /// Waits for `limit`, or less if the system can tell that a cgroup has no processes left.
    fn await_empty(&self, _cgroup: &Path, _limit: Duration) {}

    /// Where a service manager owns `cgroup`, which holds the caller, asks the manager to move the
    /// calling process to a new `pinfold-*.scope` that it may manage itself. Returns whether it was
    /// moved.
    ///
    /// # Errors
    /// `EPERM` from [`Call::Delegate`] if the caller would escape a limit, with the cgroup and the
    /// limit as its subject. Any other if the manager refuses.
    fn seek_delegation(&self, _cgroup: &Path) -> OsResult<bool> {
        Ok(false)
    }
}
