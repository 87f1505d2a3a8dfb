//! The handle on a simulated kernel.

use std::fmt;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use pinfold_backend::kernel::{Call, Errno, OsResult};
use pinfold_backend::{Backend, BackendError, Pid};
use pinfold_topo_model::{Devices, Topology};

use crate::SimOptions;
use crate::kernel::{self, Kernel};
use crate::log::{Loggable, LoggedCall};

/// A simulated machine and its kernel. Clones share it.
///
/// The real process is process 100 in the simulator, until it [restarts](Self::restart). Each real
/// thread that calls the simulator becomes a thread of that process. The simulator cannot see which
/// thread starts which, so a new thread inherits its placement from the thread that made the
/// simulator.
#[derive(Clone)]
pub struct Sim {
    pub(crate) shared: Arc<Shared>,
    /// The simulated process that makes this handle's calls.
    pub(crate) process: Pid,
}

pub(crate) struct Shared {
    kernel: Mutex<Kernel>,
    /// Notified whenever a cgroup lock is released.
    pub(crate) unlocked: Condvar,
}

impl Sim {
    /// A recent Linux with cgroup version 2 on this machine, with the caller as root.
    pub fn new(topology: Topology) -> Self {
        Self::with_options(topology, SimOptions::default())
    }

    /// As [`new`](Self::new), with another release of Linux or other cgroup mounts.
    pub fn with_options(topology: Topology, options: SimOptions) -> Self {
        let shared = Arc::new(Shared {
            kernel: Mutex::new(Kernel::new(topology, options)),
            unlocked: Condvar::new(),
        });
        Self {
            shared,
            process: kernel::FIRST_PID,
        }
    }

    /// The calls made since this was last called, oldest first. Up to a million are kept.
    pub fn take_calls(&self) -> Vec<LoggedCall> {
        std::mem::take(&mut self.kernel().log).into()
    }

    pub(crate) fn kernel(&self) -> MutexGuard<'_, Kernel> {
        self.shared
            .kernel
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes one call for the calling thread. `body` gets that thread's id.
    pub(crate) fn call<T: Loggable>(
        &self,
        call: Call,
        arguments: impl fmt::Display,
        body: impl FnOnce(&mut Kernel, Pid) -> Result<T, Errno>,
    ) -> OsResult<T> {
        let mut kernel = self.kernel();
        let caller = kernel.caller(self.process);
        kernel.call(caller, call, arguments, |kernel| body(kernel, caller))
    }
}

impl fmt::Debug for Sim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sim").finish_non_exhaustive()
    }
}

impl Backend for Sim {
    fn name(&self) -> &'static str {
        "sim"
    }

    fn is_simulated(&self) -> bool {
        true
    }

    fn topology(&self, devices: Devices) -> Result<Topology, BackendError> {
        self.kernel()
            .topology(devices)
            .map_err(|error| BackendError::Discovery(error.to_string()))
    }
}
