//! How it is known that a job's holder still lives.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use pinfold_backend::Pid;
use procfs_core::FromRead;
use procfs_core::process::Stat;
use rustix::io::{Errno, FdFlags};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub(super) enum Holder {
    /// Whoever has the lock on the slot's file. The kernel keeps track, in any pid namespace.
    Lock {
        slot: u32,
    },
    /// A process. The start time tells it from a later one with the same id.
    Process {
        pid: u32,
        started: u64,
        namespace: u64,
    },
    Nobody,
}

impl Holder {
    /// `None` if there is no such process, or it has ended.
    pub(super) fn process(Pid(pid): Pid) -> Option<Self> {
        let stat = Stat::from_file(format!("/proc/{pid}/stat")).ok()?;
        // A first thread that has ended before the others shows as a zombie too.
        let ended = stat.state == 'Z' && stat.num_threads <= 1;
        (!ended).then_some(Self::Process {
            pid,
            started: stat.starttime,
            namespace: pid_namespace(),
        })
    }

    pub(super) fn slot(self) -> Option<u32> {
        match self {
            Self::Lock { slot } => Some(slot),
            _ => None,
        }
    }

    /// What cannot be told counts as alive: an idle CPU does less harm than one granted twice.
    pub(super) fn is_alive(self, is_locked: impl Fn(u32) -> bool) -> bool {
        match self {
            Self::Lock { slot } => is_locked(slot),
            Self::Process { namespace, .. } if namespace != pid_namespace() => true,
            Self::Process { pid, .. } => {
                Self::process(Pid(pid)).map_or_else(|| is_hidden(pid), |now| now == self)
            }
            Self::Nobody => true,
        }
    }
}

fn pid_namespace() -> u64 {
    fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino())
}

/// Whether it is another user's process that `hidepid` keeps out of /proc.
fn is_hidden(pid: u32) -> bool {
    let id = pid.try_into().ok().and_then(rustix::process::Pid::from_raw);
    id.is_some_and(|id| rustix::process::test_kill_process(id) == Err(Errno::PERM))
        && !Path::new(&format!("/proc/{pid}/stat")).exists()
}

/// The lock on one slot's file, which shows that its owner lives.
#[derive(Debug)]
pub(super) struct Token {
    slot: u32,
    file: File,
    /// While its directory is locked, systemd-tmpfiles leaves the ledger of a long job alone.
    _directory: Option<File>,
}

impl Token {
    pub(super) fn new(slot: u32, file: File, directory: &Path) -> io::Result<Self> {
        file.lock()?;
        let directory = File::open(directory)
            .ok()
            .filter(|directory| directory.try_lock_shared().is_ok());
        Ok(Self {
            slot,
            file,
            _directory: directory,
        })
    }

    pub(super) fn slot(&self) -> u32 {
        self.slot
    }

    /// False once its file has been removed, and the slot may be another's.
    pub(super) fn is_valid(&self) -> bool {
        self.file.metadata().is_ok_and(|file| file.nlink() > 0)
    }

    pub(super) fn keep_across_exec(&self) -> io::Result<()> {
        Ok(rustix::io::fcntl_setfd(&self.file, FdFlags::empty())?)
    }
}
