//! A placed child, and the words for talking about processes.

use std::fmt;
use std::io::{PipeReader, PipeWriter};

use pinfold_topo_model::wire::{Deserialize, Serialize};

use crate::kernel::Process;
use crate::{BackendError, Report};

/// The id of a process or a thread. A process has the id of its first thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Pid(pub u32);

impl fmt::Display for Pid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A signal, by the system's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Signal(pub i32);

impl Signal {
    /// `SIGINT`.
    pub const INTERRUPT: Self = Self(2);
    /// `SIGKILL`.
    pub const KILL: Self = Self(9);
    /// `SIGTERM`.
    pub const TERMINATE: Self = Self(15);
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "signal {}", self.0)
    }
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "name", content = "details", rename_all = "snake_case")]
pub enum Exit {
    /// It exited with this status.
    Code(u8),
    /// This signal killed it.
    Signal(Signal),
}

impl Exit {
    /// Whether it exited with status 0.
    pub fn success(self) -> bool {
        self == Self::Code(0)
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code(code) => write!(f, "exit status {code}"),
            Self::Signal(signal) => signal.fmt(f),
        }
    }
}

/// A process started by [`Place::spawn`](crate::Place::spawn).
///
/// One thread may signal it while another waits. As with [`std::process::Child`], dropping it
/// neither kills nor reaps the process.
///
/// On Unix an event loop can wait for it: its descriptor (`AsFd`, `AsRawFd`) is readable once it
/// has ended, and [`try_wait`](Self::try_wait) then says how. Its pipes convert to `OwnedFd`.
#[derive(Debug)]
pub struct Child {
    process: Box<dyn Process>,
    report: Report,
    #[cfg(unix)]
    descriptor: unix::Descriptor,
}

impl Child {
    /// Calls `start` last, so that no failure leaves a process without a handle.
    pub(crate) fn start(
        start: impl FnOnce() -> Result<(Box<dyn Process>, Report), BackendError>,
    ) -> Result<Self, BackendError> {
        #[cfg(unix)]
        let descriptor = unix::Descriptor::new()?;
        let (process, report) = start()?;
        Ok(Self {
            process,
            report,
            #[cfg(unix)]
            descriptor,
        })
    }

    /// Its id.
    pub fn pid(&self) -> Pid {
        self.process.pid()
    }

    /// What the kernel granted it.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// Takes the pipe to its input, if the command asked for one. Its input ends when the pipe is
    /// dropped; waiting does not close it.
    pub fn take_stdin(&mut self) -> Option<PipeWriter> {
        self.process.pipes().stdin.take()
    }

    /// Takes the pipe from its output, if the command asked for one.
    pub fn take_stdout(&mut self) -> Option<PipeReader> {
        self.process.pipes().stdout.take()
    }

    /// Takes the pipe from its error output, if the command asked for one.
    pub fn take_stderr(&mut self) -> Option<PipeReader> {
        self.process.pipes().stderr.take()
    }

    /// Waits until it has ended. Later calls give the same answer.
    ///
    /// # Errors
    /// If something else has reaped it.
    pub fn wait(&self) -> Result<Exit, BackendError> {
        Ok(self.process.wait()?)
    }

    /// How it ended, or `None` while it runs.
    ///
    /// # Errors
    /// If something else has reaped it.
    pub fn try_wait(&self) -> Result<Option<Exit>, BackendError> {
        Ok(self.process.try_wait()?)
    }

    /// Sends it a signal. After it has ended this does nothing, even if its id has been reused.
    ///
    /// # Errors
    /// If there is no such signal.
    pub fn signal(&self, signal: Signal) -> Result<(), BackendError> {
        Ok(self.process.signal(signal)?)
    }
}

#[cfg(unix)]
mod unix {
    use std::io::{self, Write};
    use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
    use std::sync::OnceLock;

    use super::Child;
    use crate::BackendError;
    use crate::kernel::{Call, Errno, OsError, OsResult};

    /// Opened on first use: a launcher of 2,000 tasks may be allowed only 1,024 open files.
    #[derive(Debug)]
    pub(super) struct Descriptor {
        opened: OnceLock<Option<OwnedFd>>,
        /// `as_fd` cannot fail, so it has this to fall back on.
        always_ready: BorrowedFd<'static>,
    }

    impl Descriptor {
        pub(super) fn new() -> OsResult<Self> {
            static ALWAYS_READY: OnceLock<OwnedFd> = OnceLock::new();
            let always_ready = match ALWAYS_READY.get() {
                Some(pipe) => pipe,
                None => {
                    let pipe = filled_pipe().map_err(|error| {
                        let errno = error.raw_os_error().map_or(Errno::EIO, Errno::Other);
                        OsError::new(Call::Fork, "", errno)
                    })?;
                    ALWAYS_READY.get_or_init(|| pipe)
                }
            };
            Ok(Self {
                opened: OnceLock::new(),
                always_ready: always_ready.as_fd(),
            })
        }
    }

    fn filled_pipe() -> io::Result<OwnedFd> {
        let (reader, mut writer) = io::pipe()?;
        writer.write_all(&[0]).map(|()| reader.into())
    }

    impl Child {
        /// Opens a descriptor that is readable once it has ended. Unlike the one that `as_fd`
        /// lends, it can be kept after the child has been given away, as to a supervisor.
        ///
        /// # Errors
        /// If the caller has too many open files, or the backend has no such descriptors.
        pub fn watch(&self) -> Result<OwnedFd, BackendError> {
            Ok(self.process.watch()?)
        }
    }

    /// The first call opens the descriptor. Where [`Child::watch`] would fail, it is one that is
    /// always readable, so that the caller polls [`Child::try_wait`] and does not wait for ever.
    impl AsFd for Child {
        fn as_fd(&self) -> BorrowedFd<'_> {
            let opened = self.descriptor.opened.get_or_init(|| self.watch().ok());
            opened
                .as_ref()
                .map_or(self.descriptor.always_ready, AsFd::as_fd)
        }
    }

    impl AsRawFd for Child {
        fn as_raw_fd(&self) -> RawFd {
            self.as_fd().as_raw_fd()
        }
    }
}
