//! Who holds a grant, and how other jobs tell whether that holder is alive.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::errno::Errno;
use pinfold_backend::Pid;
use pinfold_os_linux::start_time;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub(super) enum Holder {
    /// Every process that has the job's FIFO open. The kernel tracks that across pid namespaces.
    #[serde(alias = "lock")]
    Lease,
    /// A process. The start time tells it from a later one with the same id.
    Process {
        pid: u32,
        started: u64,
        /// The inode of its pid namespace, or 0 if `/proc` belonged to another namespace.
        namespace: u64,
    },
    /// Pinned processes, by rank. The grant lasts while any of them lives.
    Pinned {
        processes: Vec<ProcessIdentity>,
        namespace: u64,
        /// The pattern, if only some of their threads were pinned.
        threads: Option<String>,
    },
    /// No process: the grant lasts until it is released.
    Nobody,
}

/// A process id with its start time, which tells it from a later process with the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ProcessIdentity {
    pub(super) pid: u32,
    started: u64,
}

impl ProcessIdentity {
    pub(super) fn of(pid: Pid) -> Option<Self> {
        match Holder::process(pid)? {
            Holder::Process { pid, started, .. } => Some(Self { pid, started }),
            _ => None,
        }
    }

    /// Valid only for a process in the caller's pid namespace.
    pub(super) fn lives(self) -> bool {
        Self::of(Pid(self.pid)) == Some(self)
    }

    fn as_holder(self, namespace: u64) -> Holder {
        Holder::Process {
            pid: self.pid,
            started: self.started,
            namespace,
        }
    }
}

/// What opening a job's FIFO for writing shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FifoState {
    Open,
    NoReader,
    Missing,
}

impl Holder {
    /// `None` if there is no such process, or it has ended.
    pub(super) fn process(Pid(pid): Pid) -> Option<Self> {
        let (started, namespace) = match pid_namespace() {
            Some(namespace) => (start_time(Pid(pid))?, namespace),
            None => (probe(pid) != Err(Errno::ESRCH)).then_some((0, 0))?,
        };
        Some(Self::Process {
            pid,
            started,
            namespace,
        })
    }

    /// The holder's process id, if it has ended. For pinned processes, the first id once all have
    /// ended. Valid only for a holder that the caller made itself.
    pub(super) fn ended_process(&self) -> Option<Pid> {
        match *self {
            Self::Process { pid, .. } => {
                (Self::process(Pid(pid)).as_ref() != Some(self)).then_some(Pid(pid))
            }
            Self::Pinned { ref processes, .. }
                if !processes.iter().any(|process| process.lives()) =>
            {
                Some(Pid(processes.first()?.pid))
            }
            _ => None,
        }
    }

    /// When in doubt the holder counts as alive, since an idle CPU is better than one granted
    /// twice.
    pub(super) fn is_alive(&self, fifo: FifoState) -> bool {
        match *self {
            Self::Lease => fifo == FifoState::Open,
            Self::Process {
                pid,
                started,
                namespace,
            } if pid_namespace() == Some(namespace) && !is_hidden(pid) => {
                start_time(Pid(pid)) == Some(started)
            }
            Self::Process { .. } => fifo != FifoState::NoReader,
            Self::Pinned {
                ref processes,
                namespace,
                ..
            } => (processes.iter()).any(|process| process.as_holder(namespace).is_alive(fifo)),
            Self::Nobody => true,
        }
    }
}

/// The inode of the caller's pid namespace, or `None` if `/proc` belongs to another namespace, as
/// it does after a plain `unshare --pid`.
pub(super) fn pid_namespace() -> Option<u64> {
    let shown = fs::read_link("/proc/self").ok()?;
    (shown == Path::new(&std::process::id().to_string())).then_some(())?;
    Some(fs::metadata("/proc/self/ns/pid").ok()?.ino())
}

/// Sends signal 0, which only checks that the process exists and may be signalled.
fn probe(pid: u32) -> Result<(), Errno> {
    let id = i32::try_from(pid).ok().filter(|&id| id > 0);
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(id.ok_or(Errno::ESRCH)?), None)
}

/// Whether it is another user's process that `hidepid` keeps out of /proc.
fn is_hidden(pid: u32) -> bool {
    probe(pid) == Err(Errno::EPERM) && fs::File::open(format!("/proc/{pid}/stat")).is_err()
}
