//! The cgroup calls, and locks.

use std::path::{Path, PathBuf};
use std::sync::PoisonError;
use std::time::Duration;

use pinfold_backend::Pid;
use pinfold_backend::kernel::{
    Access, Call, CgroupFs, CgroupLock, Errno, Membership, Mount, OsResult,
};

use crate::Sim;
use crate::kernel::Kernel;
use crate::state::cgroup::{Inode, MOUNT_POINT, controllers};

impl CgroupFs for Sim {
    fn cgroup_mounts(&self) -> OsResult<Vec<Mount>> {
        self.call(Call::Read, "cgroup mounts", |kernel, _| {
            Ok(kernel.cgroups.mounts.clone())
        })
    }

    fn memberships(&self, process: Pid) -> OsResult<Vec<Membership>> {
        self.call(
            Call::Read,
            format_args!("cgroups of {process}"),
            |kernel, _| {
                let membership = |(mount, cgroup): (&Mount, &PathBuf)| Membership {
                    controllers: controllers(&mount.options)
                        .into_iter()
                        .map(str::to_owned)
                        .collect(),
                    path: mount
                        .root
                        .components()
                        .chain(cgroup.components().skip(mount.point.components().count()))
                        .collect(),
                };
                Ok(kernel
                    .cgroups
                    .mounts
                    .iter()
                    .zip(&kernel.process_of(process)?.1.cgroups)
                    .map(membership)
                    .collect())
            },
        )
    }

    fn make_cgroup(&self, cgroup: &Path, marked: bool) -> OsResult<()> {
        self.call(Call::Mkdir, cgroup.display(), |kernel, _| {
            kernel.mkdir(cgroup, marked)
        })
    }

    fn is_marked(&self, cgroup: &Path) -> OsResult<bool> {
        self.call(
            Call::Read,
            format_args!("mark of {}", cgroup.display()),
            |kernel, _| Ok(kernel.cgroups.get(cgroup)?.marked),
        )
    }

    fn set_persistent(&self, cgroup: &Path, persistent: bool) -> OsResult<()> {
        let sign = if persistent { '+' } else { '-' };
        let arguments = format_args!("u{sign}s {}", cgroup.display());
        self.call(Call::Chmod, arguments, |kernel, _| {
            kernel.cgroups.get_mut(cgroup)?.persistent = persistent;
            Ok(())
        })
    }

    fn is_persistent(&self, cgroup: &Path) -> OsResult<bool> {
        let arguments = format_args!("mode of {}", cgroup.display());
        self.call(Call::Read, arguments, |kernel, _| {
            Ok(kernel.cgroups.get(cgroup)?.persistent)
        })
    }

    fn remove_cgroup(&self, cgroup: &Path) -> OsResult<()> {
        self.call(Call::Rmdir, cgroup.display(), |kernel, _| {
            kernel.rmdir(cgroup)
        })
    }

    fn child_cgroups(&self, cgroup: &Path) -> OsResult<Vec<PathBuf>> {
        self.call(Call::List, cgroup.display(), |kernel, _| {
            kernel.cgroups.get(cgroup)?;
            Ok(kernel
                .cgroups
                .children(cgroup)
                .map(|(child, _)| child.to_owned())
                .collect())
        })
    }

    fn read_control(&self, file: &Path) -> OsResult<String> {
        self.call(Call::Read, file.display(), |kernel, _| {
            kernel.read_file(file)
        })
    }

    fn write_control(&self, file: &Path, text: &str) -> OsResult<()> {
        let mut kernel = self.kernel();
        let caller = kernel.caller(self.process);
        kernel.write_as(caller, file, text)
    }

    fn lock_cgroup(
        &self,
        path: &Path,
        access: Access,
        timeout: Duration,
    ) -> OsResult<Box<dyn CgroupLock>> {
        // Real threads contend for these locks, so this waits in real time.
        let waited = self
            .shared
            .unlocked
            .wait_timeout_while(self.kernel(), timeout, |kernel| {
                kernel.real_process == self.process && kernel.is_locked(path, access)
            });
        let (mut kernel, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let caller = kernel.caller(self.process);
        let arguments = format_args!(
            "{} {}",
            path.display(),
            if access == Access::Shared {
                "shared"
            } else {
                "exclusive"
            }
        );
        let id = kernel.call(caller, Call::Lock, arguments, |kernel| {
            kernel.lock(path, access)
        })?;
        Ok(Box::new(Lock {
            sim: self.clone(),
            id,
        }))
    }

    fn seek_delegation(&self, cgroup: &Path) -> OsResult<bool> {
        let root = Path::new(MOUNT_POINT);
        let scope = root.join(format!("pinfold-{}.scope", self.process));
        if !self.kernel().cgroups.systemd || cgroup.starts_with(&scope) {
            return Ok(false);
        }
        self.call(Call::Delegate, scope.display(), |kernel, caller| {
            kernel.control_subtree(root, "+cpuset +cpu +memory")?;
            kernel.mkdir(&scope, false)?;
            kernel.attach(caller, &scope, "0").map(|()| true)
        })
    }
}

impl Kernel {
    fn inode(&self, path: &Path) -> Result<Inode, Errno> {
        if let Ok(group) = self.cgroups.get(path) {
            return Ok((group.id, None));
        }
        let (cgroup, control) = self.control(path)?;
        Ok((self.cgroups.get(cgroup)?.id, Some(control)))
    }

    pub(crate) fn release_locks(&mut self) {
        self.cgroups.locks.clear();
    }

    fn is_locked(&self, path: &Path, wanted: Access) -> bool {
        let excludes = |held| held == Access::Exclusive || wanted == Access::Exclusive;
        self.inode(path).is_ok_and(|inode| {
            let mut locks = self.cgroups.locks.values();
            locks.any(|&(locked, held)| locked == inode && excludes(held))
        })
    }

    fn lock(&mut self, path: &Path, access: Access) -> Result<u64, Errno> {
        if self.is_locked(path, access) {
            return Err(Errno::EAGAIN);
        }
        let inode = self.inode(path)?;
        let cgroups = &mut self.cgroups;
        cgroups.last_id += 1;
        cgroups.locks.insert(cgroups.last_id, (inode, access));
        Ok(cgroups.last_id)
    }
}

#[derive(Debug)]
struct Lock {
    sim: Sim,
    id: u64,
}

impl CgroupLock for Lock {}

impl Drop for Lock {
    fn drop(&mut self) {
        self.sim.kernel().cgroups.locks.remove(&self.id);
        self.sim.shared.unlocked.notify_all();
    }
}
