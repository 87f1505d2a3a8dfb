//! The handle on a child that has been placed.

use std::io::{PipeReader, PipeWriter};

use crate::kernel::Process;
use crate::{BackendError, Exit, Pid, Report, Signal};

/// A process started by [`Place::spawn`](crate::Place::spawn).
///
/// One thread may signal the child while another waits for it. As with [`std::process::Child`],
/// dropping the handle neither kills nor reaps the process.
///
/// On Unix an event loop can wait for the child: its descriptor (`AsFd`, `AsRawFd`) becomes
/// readable when it ends, and [`try_wait`](Self::try_wait) then gives its status. Its pipes convert
/// to `OwnedFd`.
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

    /// The child's process id.
    pub fn pid(&self) -> Pid {
        self.process.pid()
    }

    /// What the kernel granted the child.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// Takes the pipe to the child's standard input, if the command asked for one. The input ends
    /// when the pipe is dropped; waiting does not close it.
    pub fn take_stdin(&mut self) -> Option<PipeWriter> {
        self.process.pipes().stdin.take()
    }

    /// Takes the pipe from the child's standard output, if the command asked for one.
    pub fn take_stdout(&mut self) -> Option<PipeReader> {
        self.process.pipes().stdout.take()
    }

    /// Takes the pipe from the child's standard error, if the command asked for one.
    pub fn take_stderr(&mut self) -> Option<PipeReader> {
        self.process.pipes().stderr.take()
    }

    /// Waits until the child has ended. Later calls give the same answer.
    ///
    /// # Errors
    /// If something else has reaped it.
    pub fn wait(&self) -> Result<Exit, BackendError> {
        Ok(self.process.wait()?)
    }

    /// How the child ended, or `None` while it runs.
    ///
    /// # Errors
    /// If something else has reaped it.
    pub fn try_wait(&self) -> Result<Option<Exit>, BackendError> {
        Ok(self.process.try_wait()?)
    }

    /// Sends the child a signal. After the child has ended this does nothing, even if its id has
    /// been reused.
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

    /// The descriptor that `as_fd` lends. It is opened on first use, because a launcher of 2,000
    /// tasks may be allowed only 1,024 open files.
    #[derive(Debug)]
    pub(super) struct Descriptor {
        opened: OnceLock<Option<OwnedFd>>,
        /// `as_fd` cannot fail, so it returns this if no descriptor can be opened.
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
        /// Opens a descriptor that becomes readable when the child ends. Unlike the one that
        /// `as_fd` lends, it can be kept after the handle has been given away, for example to a
        /// supervisor.
        ///
        /// # Errors
        /// If the caller has too many open files, or the backend has no such descriptors.
        pub fn watch(&self) -> Result<OwnedFd, BackendError> {
            Ok(self.process.watch()?)
        }
    }

    /// The first call opens the descriptor. If [`Child::watch`] would fail, the descriptor is
    /// always readable instead, so that the caller polls [`Child::try_wait`] and does not wait for
    /// ever.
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
