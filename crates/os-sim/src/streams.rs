//! Real pipes to simulated children, whose ends the test can use.

use std::io::{self, PipeReader, PipeWriter};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use pinfold_backend::Pid;
use pinfold_backend::kernel::{Errno, Pipes};

use crate::Sim;
use crate::kernel::Kernel;

/// A child's standard streams. A `Command` does not say which are piped, so all are. They are opened
/// on first use, so that a test can have more children than it may have open files.
#[derive(Debug)]
pub(crate) struct Streams {
    lasting: bool,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// Both sides' ends, from their opening until the parent claims and the child closes its own.
    parent: Option<Pipes>,
    child: Option<ChildEnds>,
    closed: bool,
}

#[derive(Debug)]
struct ChildEnds {
    stdin: PipeReader,
    stdout: PipeWriter,
    stderr: PipeWriter,
}

impl State {
    fn open(&mut self) -> io::Result<&ChildEnds> {
        let child = match self.child.take() {
            Some(child) => child,
            None => {
                let (input, output, errors) = (io::pipe()?, io::pipe()?, io::pipe()?);
                self.parent = Some(Pipes {
                    stdin: Some(input.1),
                    stdout: Some(output.0),
                    stderr: Some(errors.0),
                });
                ChildEnds {
                    stdin: input.0,
                    stdout: output.1,
                    stderr: errors.1,
                }
            }
        };
        Ok(self.child.insert(child))
    }
}

impl Streams {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The parent's ends; none if no pipe can be made.
    pub(crate) fn claim(&self) -> Pipes {
        let mut state = self.state();
        let unplayed = state.parent.is_none();
        if unplayed && state.open().is_err() {
            return Pipes::default();
        }
        // Nothing would end a child that is not lasting while its parent reads or writes. So its
        // output ends now, and its input is thrown away unless the test has asked for it.
        state.closed |= !self.lasting;
        let closed = state.closed;
        if let Some(ChildEnds { mut stdin, .. }) = state.child.take_if(|_| closed)
            && unplayed
            && !self.lasting
        {
            let _ = thread::Builder::new().spawn(move || io::copy(&mut stdin, &mut io::sink()));
        }
        state.parent.take().unwrap_or_default()
    }

    pub(crate) fn close(&self) {
        let mut state = self.state();
        (state.child, state.closed) = (None, true);
    }
}

impl Kernel {
    pub(crate) fn attach_streams(&mut self, child: Pid) -> Arc<Streams> {
        let streams = Arc::new(Streams {
            lasting: self.lasting_children,
            state: Mutex::default(),
        });
        if self.is_running(child) {
            self.streams.insert(child, streams.clone());
        } else {
            streams.close();
        }
        streams
    }
}

pub(crate) fn errno(error: io::Error) -> Errno {
    error.raw_os_error().map_or(Errno::EIO, Errno::Other)
}

impl Sim {
    /// A copy of a child's own end of its input, to read what its parent writes.
    ///
    /// # Errors
    /// As [`stdout_of`](Self::stdout_of).
    pub fn stdin_of(&self, child: Pid) -> Result<PipeReader, Errno> {
        self.copy_end(child, |ends| ends.stdin.try_clone())
    }

    /// A copy of a child's own end of its output, to write in its stead. A write blocks while the
    /// pipe is full. The output ends once the child has ended and every copy has been dropped.
    ///
    /// # Errors
    /// `ESRCH` if there is no such running child. `EINVAL` if it has closed its streams, as one that
    /// is not [lasting](crate::SimOptions::lasting_children) does when its parent takes a pipe.
    pub fn stdout_of(&self, child: Pid) -> Result<PipeWriter, Errno> {
        self.copy_end(child, |ends| ends.stdout.try_clone())
    }

    /// A copy of a child's own end of its error output, to write in its stead.
    ///
    /// # Errors
    /// As [`stdout_of`](Self::stdout_of).
    pub fn stderr_of(&self, child: Pid) -> Result<PipeWriter, Errno> {
        self.copy_end(child, |ends| ends.stderr.try_clone())
    }

    fn copy_end<T>(&self, child: Pid, copy: fn(&ChildEnds) -> io::Result<T>) -> Result<T, Errno> {
        let kernel = self.kernel();
        let mut state = kernel.streams.get(&child).ok_or(Errno::ESRCH)?.state();
        if state.closed {
            return Err(Errno::EINVAL);
        }
        state.open().and_then(copy).map_err(errno)
    }
}
