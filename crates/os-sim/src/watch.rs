//! Real descriptors that become readable when a simulated process ends.

use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use pinfold_backend::Pid;
use pinfold_backend::kernel::Errno;

use crate::kernel::Kernel;
use crate::log::Answer;
use crate::streams::errno;

/// Dropping it makes every copy of `watched` readable.
pub(crate) struct Watch {
    watched: UnixStream,
    peer: UnixStream,
}

impl Drop for Watch {
    fn drop(&mut self) {
        // Closing is not enough while a real child that has been forked holds a copy.
        let _ = self.peer.shutdown(Shutdown::Write);
    }
}

impl Kernel {
    /// Ids are never reused here, so a process that is not known has ended.
    pub(crate) fn watch(&mut self, process: Pid) -> Result<OwnedFd, Errno> {
        self.finish(process);
        let watch = match self.watches.remove(&process) {
            Some(watch) => watch,
            None => {
                let (watched, peer) = UnixStream::pair().map_err(errno)?;
                Watch { watched, peer }
            }
        };
        let copy = watch.watched.try_clone();
        if self.is_running(process) {
            self.watches.insert(process, watch);
        }
        copy.map(OwnedFd::from).map_err(errno)
    }
}

impl Answer for OwnedFd {
    fn show(&self) -> String {
        String::new()
    }
}
