//! How it is known that a job's holder still lives.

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
    /// Whoever has the job's bell open. The kernel keeps track, in any pid namespace.
    #[serde(alias = "lock")]
    Lease,
    /// A process. The start time tells it from a later one with the same id.
    Process {
        pid: u32,
        started: u64,
        /// 0 where `/proc` showed another one.
        namespace: u64,
    },
    /// The pinned processes, by rank, while any of them lives.
    Pinned {
        processes: Vec<Started>,
        namespace: u64,
        /// The pattern, if only some of their threads were pinned.
        threads: Option<String>,
    },
    Nobody,
}

/// One of [`Holder::Pinned`], told apart as [`Holder::Process`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Started {
    pub(super) pid: u32,
    started: u64,
}

impl Started {
    pub(super) fn of(pid: Pid) -> Option<Self> {
        match Holder::process(pid)? {
            Holder::Process { pid, started, .. } => Some(Self { pid, started }),
            _ => None,
        }
    }

    /// For a process of the caller's pid namespace.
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

/// What is found of the pipe that a job's launcher keeps open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Bell {
    Open,
    Abandoned,
    Missing,
}

impl Holder {
    /// `None` if there is no such process, or it has ended.
    pub(super) fn process(Pid(pid): Pid) -> Option<Self> {
        let (started, namespace) = match pid_namespace() {
            Some(namespace) => (start_time(Pid(pid))?, namespace),
            None => (signal_nothing(pid) != Err(Errno::ESRCH)).then_some((0, 0))?,
        };
        Some(Self::Process {
            pid,
            started,
            namespace,
        })
    }

    /// For a holder that the caller has named itself: its id, if it is a process and has ended.
    pub(super) fn ended_process(&self) -> Option<Pid> {
        match *self {
            Self::Process { pid, .. } => {
                (Self::process(Pid(pid)).as_ref() != Some(self)).then_some(Pid(pid))
            }
            Self::Pinned { ref processes, .. } if !processes.iter().any(|one| one.lives()) => {
                Some(Pid(processes.first()?.pid))
            }
            _ => None,
        }
    }

    /// What cannot be told counts as alive: an idle CPU does less harm than one granted twice.
    pub(super) fn is_alive(&self, bell: Bell) -> bool {
        match *self {
            Self::Lease => bell == Bell::Open,
            Self::Process {
                pid,
                started,
                namespace,
            } if pid_namespace() == Some(namespace) && !is_hidden(pid) => {
                start_time(Pid(pid)) == Some(started)
            }
            Self::Process { .. } => bell != Bell::Abandoned,
            Self::Pinned {
                ref processes,
                namespace,
                ..
            } => (processes.iter()).any(|one| one.as_holder(namespace).is_alive(bell)),
            Self::Nobody => true,
        }
    }
}

/// Ours, if `/proc` shows it. `unshare --pid` alone leaves the `/proc` of the outer one.
pub(super) fn pid_namespace() -> Option<u64> {
    let shown = fs::read_link("/proc/self").ok()?;
    (shown == Path::new(&std::process::id().to_string())).then_some(())?;
    Some(fs::metadata("/proc/self/ns/pid").ok()?.ino())
}

fn signal_nothing(pid: u32) -> Result<(), Errno> {
    let id = i32::try_from(pid).ok().filter(|&id| id > 0);
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(id.ok_or(Errno::ESRCH)?), None)
}

/// Whether it is another user's process that `hidepid` keeps out of /proc.
fn is_hidden(pid: u32) -> bool {
    signal_nothing(pid) == Err(Errno::EPERM) && fs::File::open(format!("/proc/{pid}/stat")).is_err()
}
