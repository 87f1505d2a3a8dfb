//! Starting a process that is placed before it execs, and signalling and watching one.

use std::fmt;
use std::io::{PipeReader, PipeWriter};
#[cfg(unix)]
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::Command;

use pinfold_placement::Memory;
use pinfold_topo_model::CpuSet;

use super::error::unsupported;
use super::{Call, OsError, OsResult};
use crate::{Exit, Pid, Signal};

/// The settings that a child applies to itself before it execs, in this order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Setup {
    /// Whether it is killed when the calling process ends.
    pub die_with_parent: bool,
    /// The directories of the cgroups that it joins.
    pub cgroups: Option<SetupStep<Vec<PathBuf>>>,
    /// Its affinity.
    pub cpus: Option<SetupStep<CpuSet>>,
    /// Its memory policy.
    pub memory: Option<SetupStep<Memory>>,
}

/// One step of a [`Setup`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SetupStep<T> {
    /// What to set.
    pub value: T,
    /// Whether the child exits without running the program if the call fails or another value reads
    /// back.
    pub required: bool,
}

/// The result of setting a value and reading it back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Readback<T> {
    /// Setting it failed.
    Failed(OsError),
    /// It was set, and reading it failed.
    Unread(OsError),
    /// It was set, and this value was read back.
    Got(T),
}

impl<T> Readback<T> {
    /// Reads back if `set` succeeded.
    pub fn after(set: OsResult<()>, read: impl FnOnce() -> OsResult<T>) -> Self {
        match set {
            Ok(()) => read().map_or_else(Self::Unread, Self::Got),
            Err(error) => Self::Failed(error),
        }
    }
}

impl<T: PartialEq> SetupStep<T> {
    /// Whether the child must exit without running the program after this result.
    pub fn is_stopped_by(&self, readback: &Readback<T>) -> bool {
        self.required
            && match readback {
                Readback::Failed(_) => true,
                Readback::Unread(_) => false,
                Readback::Got(value) => *value != self.value,
            }
    }
}

/// What a child reported. A step is `None` if it was not asked for or not reached.
#[derive(Debug, Default)]
pub struct Started {
    /// The running program; `None` if a required step failed. The child has then been reaped.
    pub process: Option<Box<dyn Process>>,
    /// Whether it joined its cgroups.
    pub cgroups: Option<OsResult<()>>,
    /// Its affinity.
    pub cpus: Option<Readback<CpuSet>>,
    /// Its memory policy.
    pub memory: Option<Readback<Memory>>,
}

/// The parent's ends of a child's standard streams, where they are piped.
#[derive(Debug, Default)]
pub struct Pipes {
    /// Its input.
    pub stdin: Option<PipeWriter>,
    /// Its output.
    pub stdout: Option<PipeReader>,
    /// Its error output.
    pub stderr: Option<PipeReader>,
}

/// A backend's handle on a child. Users get it as a [`Child`](crate::Child).
pub trait Process: fmt::Debug + Send + Sync {
    /// Its id.
    fn pid(&self) -> Pid;

    /// The pipes that have not been taken yet.
    fn pipes(&mut self) -> &mut Pipes;

    /// Waits until it has ended, and reaps it.
    ///
    /// # Errors
    /// If something else has reaped it.
    fn wait(&self) -> OsResult<Exit>;

    /// Reaps it if it has ended.
    ///
    /// # Errors
    /// If something else has reaped it.
    fn try_wait(&self) -> OsResult<Option<Exit>>;

    /// Signals the child. After it has been reaped this does nothing, since its id may have been
    /// reused.
    ///
    /// # Errors
    /// `EINVAL` if there is no such signal.
    fn signal(&self, signal: Signal) -> OsResult<()>;

    /// As [`Processes::watch`], but it also works after the child has been reaped.
    ///
    /// # Errors
    /// If no descriptor can be opened.
    #[cfg(unix)]
    fn watch(&self) -> OsResult<OwnedFd> {
        unsupported(Call::Watch)
    }
}

/// Starting, signalling and watching processes.
pub trait Processes {
    /// Forks a child that carries out `setup`, reports, and execs `command`.
    ///
    /// # Errors
    /// With [`Call::Exec`] if the program cannot be run, with another call if no child can be made,
    /// or if its cgroup is frozen before it execs.
    fn start(&self, _command: Command, _setup: &Setup) -> OsResult<Started> {
        unsupported(Call::Fork)
    }

    /// Signals exactly one process, never a group.
    ///
    /// # Errors
    /// `ESRCH` if there is no such process, `EPERM` for another user's.
    fn signal(&self, _process: Pid, _signal: Signal) -> OsResult<()> {
        unsupported(Call::Kill)
    }

    /// Opens a descriptor that is readable once a process has ended, whether or not it is the
    /// caller's child. Poll it, and do not read it. It does not tell how the process ended.
    ///
    /// On Linux it is a pidfd. Before Linux 5.3, or where a sandbox forbids pidfds, it is a socket,
    /// and a thread checks `/proc` every 20 ms.
    ///
    /// # Errors
    /// `ESRCH` if the process has been reaped, or the id is that of a thread other than the first.
    #[cfg(unix)]
    fn watch(&self, _process: Pid) -> OsResult<OwnedFd> {
        unsupported(Call::Watch)
    }
}
