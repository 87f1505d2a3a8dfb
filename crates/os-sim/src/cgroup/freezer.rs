//! Frozen processes. A fatal signal ends a frozen process at once on version 2, but on version 1
//! only when it is thawed.

use std::path::Path;

use pinfold_backend::kernel::Errno;
use pinfold_backend::{Exit, Pid, Signal};

use crate::kernel::Kernel;

impl Kernel {
    pub(super) fn is_frozen(&self, process: Pid) -> bool {
        let mut cgroups = self
            .processes
            .get(&process)
            .into_iter()
            .flat_map(|found| &found.cgroups);
        cgroups.any(|cgroup| self.cgroups.is_frozen(cgroup))
    }

    pub(super) fn set_frozen(&mut self, path: &Path, frozen: bool) -> Result<(), Errno> {
        self.cgroups.get_mut(path)?.frozen = frozen;
        self.deliver_deferred();
        Ok(())
    }

    pub(crate) fn deliver_fatal(&mut self, process: Pid, signal: Signal) {
        if !self.cgroups.is_v2() && self.is_frozen(process) {
            self.cgroups.deferred.entry(process).or_insert(signal);
        } else {
            self.end_process(process, Exit::Signal(signal));
        }
    }

    pub(super) fn deliver_deferred(&mut self) {
        for (process, signal) in std::mem::take(&mut self.cgroups.deferred) {
            self.deliver_fatal(process, signal);
        }
    }
}
