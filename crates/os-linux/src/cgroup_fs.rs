//! The cgroup file system.

use std::ffi::CString;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use pinfold_backend::Pid;
use pinfold_backend::kernel::{Access, Call, CgroupFs, CgroupLock, Membership, Mount, OsResult};

use crate::errno::{During, of_process};
use crate::{Linux, files, mount_table, sys, systemd};

/// Our mark is the sticky bit. Unlike an extended attribute it is set by `mkdir` itself, so a
/// process that is killed cannot leave an unmarked group behind.
const MARK: u32 = 0o1000;
/// The set-user-ID bit means nothing on a directory, and no child inherits it.
const PERSISTENT: u32 = 0o4000;

const CGROUP_MAGICS: [libc::c_uint; 2] = [0x0027_e0eb, 0x6367_7270];

pub(crate) fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

pub(crate) fn open_control(file: &Path) -> io::Result<File> {
    File::options().write(true).open(file)
}

impl CgroupFs for Linux {
    fn cgroup_mounts(&self) -> OsResult<Vec<Mount>> {
        let mut mounts = mount_table::cgroup_mounts(&files::read("/proc/self/mountinfo")?);
        // A mount on a directory further up hides one that the table still lists.
        mounts.retain(|mount| {
            let magic = c_path(&mount.point).and_then(|point| sys::file_system(&point));
            magic.is_ok_and(|magic| CGROUP_MAGICS.contains(&magic))
        });
        Ok(mounts)
    }

    fn memberships(&self, process: Pid) -> OsResult<Vec<Membership>> {
        let text = files::read(format!("/proc/{process}/cgroup")).map_err(of_process)?;
        Ok(mount_table::memberships(&text))
    }

    fn make_cgroup(&self, cgroup: &Path, marked: bool) -> OsResult<()> {
        let mode = if marked { 0o755 | MARK } else { 0o755 };
        DirBuilder::new()
            .mode(mode)
            .create(cgroup)
            .during(Call::Mkdir, cgroup.display())
    }

    fn is_marked(&self, cgroup: &Path) -> OsResult<bool> {
        let metadata = fs::metadata(cgroup).during(Call::Read, cgroup.display())?;
        Ok(metadata.mode() & MARK != 0)
    }

    fn set_persistent(&self, cgroup: &Path, persistent: bool) -> OsResult<()> {
        let bit = if persistent { PERSISTENT } else { 0 };
        fs::metadata(cgroup)
            .map(|metadata| fs::Permissions::from_mode(metadata.mode() & !PERSISTENT | bit))
            .and_then(|mode| fs::set_permissions(cgroup, mode))
            .during(Call::Chmod, cgroup.display())
    }

    fn is_persistent(&self, cgroup: &Path) -> OsResult<bool> {
        let metadata = fs::metadata(cgroup).during(Call::Read, cgroup.display())?;
        Ok(metadata.mode() & PERSISTENT != 0)
    }

    fn remove_cgroup(&self, cgroup: &Path) -> OsResult<()> {
        fs::remove_dir(cgroup).during(Call::Rmdir, cgroup.display())
    }

    fn child_cgroups(&self, cgroup: &Path) -> OsResult<Vec<PathBuf>> {
        // A directory has two links and one for each child, which spares listing a leaf's files.
        if fs::metadata(cgroup)
            .during(Call::List, cgroup.display())?
            .nlink()
            == 2
        {
            return Ok(Vec::new());
        }
        let entries = files::list(cgroup)?;
        let directories = entries
            .iter()
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        let mut children: Vec<_> = directories.map(fs::DirEntry::path).collect();
        children.sort();
        Ok(children)
    }

    fn read_control(&self, file: &Path) -> OsResult<String> {
        files::read(file)
    }

    fn write_control(&self, file: &Path, text: &str) -> OsResult<()> {
        // A write of no bytes would do nothing, where a newline clears a list.
        open_control(file)
            .and_then(|mut control| control.write_all(format!("{text}\n").as_bytes()))
            .during(Call::Write, format_args!("{text:?} to {}", file.display()))
    }

    fn lock_cgroup(
        &self,
        path: &Path,
        access: Access,
        patience: Duration,
    ) -> OsResult<Box<dyn CgroupLock>> {
        let lock = File::open(path).and_then(|file| lock(file, access, patience));
        Ok(Box::new(lock.during(Call::Lock, path.display())?))
    }

    fn sleep(&self, duration: Duration) {
        thread::sleep(duration);
    }

    fn await_empty(&self, cgroup: &Path, limit: Duration) {
        let watch = || {
            let (mut events, mut text) = (File::open(cgroup.join("cgroup.events"))?, String::new());
            events.read_to_string(&mut text)?;
            if text.contains("populated 0") {
                Ok(())
            } else {
                sys::await_change(&events, limit)
            }
        };
        if watch().is_err() {
            thread::sleep(limit);
        }
    }

    fn seek_delegation(&self, cgroup: &Path) -> OsResult<bool> {
        systemd::seek_delegation(cgroup)
    }
}

#[derive(Debug)]
struct Lock(File);

impl CgroupLock for Lock {}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while another thread's child is between fork and exec.
        let _ = self.0.unlock();
    }
}

/// `flock` has no time limit, so a bounded wait must poll.
fn lock(file: File, access: Access, patience: Duration) -> io::Result<Lock> {
    let mut waiting_since = None;
    let mut pause = Duration::from_micros(50);
    loop {
        let attempt = match access {
            Access::Shared => file.try_lock_shared(),
            Access::Exclusive => file.try_lock(),
        };
        match attempt {
            Ok(()) => return Ok(Lock(file)),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock)
                if waiting_since.get_or_insert_with(Instant::now).elapsed() >= patience =>
            {
                return Err(io::Error::from_raw_os_error(libc::EAGAIN));
            }
            Err(TryLockError::WouldBlock) => thread::sleep(pause),
        }
        pause = (pause * 2).min(Duration::from_millis(10));
    }
}
