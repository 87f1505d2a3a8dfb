//! Real pipes to simulated children, whose ends the test can use.

use std::io::{self, PipeReader, PipeWriter};
use std::sync::Arc;

use pinfold_backend::Pid;
use pinfold_backend::kernel::Errno;

use crate::Sim;
use crate::kernel::Kernel;
use crate::state::streams::{ChildEnds, Streams};

impl Kernel {
    pub(crate) fn attach_streams(&mut self, child: Pid) -> Arc<Streams> {
        let streams = Arc::new(Streams::new(self.lasting_children));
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
    /// A copy of the child's end of its standard input, from which a test reads what the parent
    /// writes.
    ///
    /// # Errors
    /// As [`stdout_of`](Self::stdout_of).
    pub fn stdin_of(&self, child: Pid) -> Result<PipeReader, Errno> {
        self.copy_end(child, |ends| ends.stdin.try_clone())
    }

    /// A copy of the child's end of its standard output, to which a test writes for the child. A
    /// write blocks while the pipe is full. The output ends once the child has ended and every copy
    /// has been dropped.
    ///
    /// # Errors
    /// `ESRCH` if there is no such running child. `EINVAL` if it has closed its streams, as one
    /// that is not [lasting](crate::SimOptions::lasting_children) does when its parent takes a
    /// pipe.
    pub fn stdout_of(&self, child: Pid) -> Result<PipeWriter, Errno> {
        self.copy_end(child, |ends| ends.stdout.try_clone())
    }

    /// A copy of the child's end of its standard error, to which a test writes for the child.
    ///
    /// # Errors
    /// As [`stdout_of`](Self::stdout_of).
    pub fn stderr_of(&self, child: Pid) -> Result<PipeWriter, Errno> {
        self.copy_end(child, |ends| ends.stderr.try_clone())
    }

    fn copy_end<T>(&self, child: Pid, copy: fn(&ChildEnds) -> io::Result<T>) -> Result<T, Errno> {
        let kernel = self.kernel();
        let streams = kernel.streams.get(&child).ok_or(Errno::ESRCH)?;
        streams.copy_end(copy).ok_or(Errno::EINVAL)?.map_err(errno)
    }
}
