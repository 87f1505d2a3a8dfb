//! A placed child, and the words for talking about processes.

use std::fmt;
use std::io::{Read, Write};

use crate::kernel::Process;
use crate::{BackendError, Report};

/// The id of a process or a thread. A process has the id of its first thread.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct Pid(pub u32);

impl fmt::Display for Pid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A signal, by the system's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
#[derive(Debug)]
pub struct Child {
    pub(crate) process: Box<dyn Process>,
    pub(crate) report: Report,
}

impl Child {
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
    pub fn take_stdin(&mut self) -> Option<Box<dyn Write + Send + Sync>> {
        self.process.pipes().stdin.take()
    }

    /// Takes the pipe from its output, if the command asked for one.
    pub fn take_stdout(&mut self) -> Option<Box<dyn Read + Send + Sync>> {
        self.process.pipes().stdout.take()
    }

    /// Takes the pipe from its error output, if the command asked for one.
    pub fn take_stderr(&mut self) -> Option<Box<dyn Read + Send + Sync>> {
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
