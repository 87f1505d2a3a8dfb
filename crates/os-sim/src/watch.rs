//! Real descriptors that become readable when a simulated process ends.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use pinfold_backend::Pid;
use pinfold_backend::kernel::Errno;

use crate::kernel::Kernel;
use crate::log::Loggable;
use crate::state::watch::Watch;
use crate::streams::errno;

impl Kernel {
    /// Ids are never reused here, so a process that is not known has ended.
    pub(crate) fn watch(&mut self, process: Pid) -> Result<OwnedFd, Errno> {
        self.end_if_not_lasting(process);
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

impl Loggable for OwnedFd {
    fn show(&self) -> String {
        String::new()
    }
}
