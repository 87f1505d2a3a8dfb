//! The real pipes between a parent and its simulated child.

use std::io::{self, PipeReader, PipeWriter};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use pinfold_backend::kernel::Pipes;

/// A child's standard streams. A `Command` does not say which are piped, so all three are. They are
/// opened on first use, so that a test can have more children than it may have open files.
#[derive(Debug)]
pub(crate) struct Streams {
    lasting: bool,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// The parent's ends, from their opening until the parent takes them.
    parent: Option<Pipes>,
    child: Option<ChildEnds>,
    closed: bool,
}

#[derive(Debug)]
pub(crate) struct ChildEnds {
    pub(crate) stdin: PipeReader,
    pub(crate) stdout: PipeWriter,
    pub(crate) stderr: PipeWriter,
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
    pub(crate) fn new(lasting: bool) -> Self {
        let state = Mutex::default();
        Self { lasting, state }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The parent's ends; none if no pipe can be made.
    pub(crate) fn take_parents_ends(&self) -> Pipes {
        let mut state = self.state();
        let untouched_by_test = state.parent.is_none();
        if untouched_by_test && state.open().is_err() {
            return Pipes::default();
        }
        // A child that is not lasting only ends when it is waited for, so a parent that reads or
        // writes first would block. Its output therefore ends now, and its input is discarded
        // unless the test has asked for it.
        state.closed |= !self.lasting;
        let closed = state.closed;
        if let Some(ChildEnds { mut stdin, .. }) = state.child.take_if(|_| closed)
            && untouched_by_test
            && !self.lasting
        {
            let _ = thread::Builder::new().spawn(move || io::copy(&mut stdin, &mut io::sink()));
        }
        state.parent.take().unwrap_or_default()
    }

    /// Duplicates one of the child's ends. `None` once the child has closed its streams.
    pub(crate) fn copy_end<T>(
        &self,
        copy: fn(&ChildEnds) -> io::Result<T>,
    ) -> Option<io::Result<T>> {
        let mut state = self.state();
        (!state.closed).then(|| state.open().and_then(copy))
    }

    pub(crate) fn close(&self) {
        let mut state = self.state();
        (state.child, state.closed) = (None, true);
    }
}
