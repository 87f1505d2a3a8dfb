//! A [`Backend`] over a simulated Linux kernel, on any machine, with a call log and faults.
//!
//! It models processes, threads, inheritance, cpusets of both cgroup versions, node capacity and
//! page placement, and narrows silently wherever Linux does. It runs no program and touches no
//! memory: it only keeps books.
//!
//! ```
//! use pinfold::{CpuId, Place, Placement, Sim, SimFault};
//!
//! let sim = Sim::new("pack:2 numa:1 core:4 pu:1".parse()?);
//! sim.inject(SimFault::CpuOffline(CpuId(3)));
//!
//! let refusal = sim.place_thread(Placement::new().cpus("2-3".parse()?)).unwrap_err();
//! assert_eq!(
//!     refusal.to_string(),
//!     "cannot set the CPUs: asked for CPUs 2-3, but the kernel grants 2 (3: offline or absent)"
//! );
//! assert_eq!(sim.take_calls()[1].to_string(), "[100] sched_setaffinity 100 2-3");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod allocator;
mod cgroup;
mod child;
mod fault;
mod inspect;
mod kernel;
mod log;
mod options;
mod paging;
mod restart;
mod space;
mod stage;
mod streams;
mod tasks;
#[cfg(unix)]
mod watch;

use std::fmt;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use pinfold_backend::kernel::{Call, Errno, OsResult};
use pinfold_backend::{Backend, BackendError, Pid};
use pinfold_topo_model::{Devices, Topology};

pub use fault::SimFault;
pub use log::LoggedCall;
pub use options::{SimCgroups, SimOptions};

use kernel::Kernel;
use log::Answer;

/// A simulated machine and its kernel. Clones share it.
///
/// The real process is its process 100, until it [restarts](Self::restart), and each real thread
/// that calls it becomes one of that process's threads. It cannot see which thread starts which, so
/// a new one inherits its placement from the thread that made the simulator.
#[derive(Clone)]
pub struct Sim {
    shared: Arc<Shared>,
    /// Whose calls this handle makes.
    process: Pid,
}

struct Shared {
    kernel: Mutex<Kernel>,
    unlocked: Condvar,
}

impl Sim {
    /// A recent Linux with cgroup version 2 on this machine, with the caller as root.
    pub fn new(topology: Topology) -> Self {
        Self::with_options(topology, SimOptions::default())
    }

    /// Another kernel on this machine.
    pub fn with_options(topology: Topology, options: SimOptions) -> Self {
        let shared = Arc::new(Shared {
            kernel: Mutex::new(Kernel::new(topology, options)),
            unlocked: Condvar::new(),
        });
        Self {
            shared,
            process: kernel::FIRST,
        }
    }

    /// The calls made since this was last called, oldest first. Up to a million are kept.
    pub fn take_calls(&self) -> Vec<LoggedCall> {
        std::mem::take(&mut self.kernel().log).into()
    }

    fn kernel(&self) -> MutexGuard<'_, Kernel> {
        self.shared
            .kernel
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes one call for the calling thread, whose id `body` is given.
    fn call<T: Answer>(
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
