//! The cgroup file system.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use nix::fcntl::{Flock, FlockArg};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::statfs::{CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC, FsType, statfs};
use pinfold_backend::Pid;
use pinfold_backend::kernel::{Access, Call, CgroupFs, CgroupLock, Membership, Mount, OsResult};
use pinfold_topo_model::cgroup::{parse_memberships, parse_mountinfo};

use crate::errno::{During, missing_process_is_esrch};
use crate::{Linux, files, systemd};

/// Our mark is the sticky bit. Unlike an extended attribute it is set by `mkdir` itself, so a
/// process that is killed cannot leave an unmarked cgroup behind.
const MARK: u32 = 0o1000;
/// A persistent cgroup has the set-user-ID bit. That bit means nothing on a directory, and no
/// subdirectory inherits it.
const PERSISTENT: u32 = 0o4000;

const CGROUP_MAGICS: [FsType; 2] = [CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC];

impl CgroupFs for Linux {
    fn cgroup_mounts(&self) -> OsResult<Vec<Mount>> {
        let mut mounts = parse_mountinfo(&files::read("/proc/self/mountinfo")?);
        // The table still lists a mount that is hidden by a mount on a parent directory.
        mounts.retain(|mount| {
            statfs(&mount.point).is_ok_and(|facts| CGROUP_MAGICS.contains(&facts.filesystem_type()))
        });
        Ok(mounts)
    }

    fn memberships(&self, process: Pid) -> OsResult<Vec<Membership>> {
        let text =
            files::read(format!("/proc/{process}/cgroup")).map_err(missing_process_is_esrch)?;
        Ok(parse_memberships(&text))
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
        // A directory has two links plus one for each subdirectory, so a leaf need not be listed.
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
        // The newline lets empty text clear a list, since a write of no bytes does nothing.
        files::open_control(file)
            .and_then(|mut control| control.write_all(format!("{text}\n").as_bytes()))
            .during(Call::Write, format_args!("{text:?} to {}", file.display()))
    }

    fn lock_cgroup(
        &self,
        path: &Path,
        access: Access,
        timeout: Duration,
    ) -> OsResult<Box<dyn CgroupLock>> {
        let lock = File::open(path).and_then(|file| lock(file, access, timeout));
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
                await_change(&events, limit)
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

/// Waits until a control file that has been read changes, or for `limit`.
fn await_change(file: &File, limit: Duration) -> io::Result<()> {
    let milliseconds = limit.as_micros().div_ceil(1000);
    let limit = PollTimeout::try_from(milliseconds).unwrap_or(PollTimeout::MAX);
    poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLPRI)], limit)?;
    Ok(())
}

/// Unlocks explicitly when dropped. Closing the file is not enough, since another thread's child
/// has a copy of the descriptor between `fork` and `exec`.
#[derive(Debug)]
struct Lock {
    _held: Flock<File>,
}

impl CgroupLock for Lock {}

/// `flock` has no time limit, so a bounded wait must poll.
fn lock(mut file: File, access: Access, timeout: Duration) -> io::Result<Lock> {
    let mut waiting_since = None;
    let mut pause = Duration::from_micros(50);
    let kind = match access {
        Access::Shared => FlockArg::LockSharedNonblock,
        Access::Exclusive => FlockArg::LockExclusiveNonblock,
    };
    loop {
        file = match Flock::lock(file, kind) {
            Ok(held) => return Ok(Lock { _held: held }),
            Err((file, nix::Error::EAGAIN))
                if waiting_since.get_or_insert_with(Instant::now).elapsed() < timeout =>
            {
                file
            }
            Err((_, error)) => return Err(error.into()),
        };
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(10));
    }
}
