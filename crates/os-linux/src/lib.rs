//! The [`Backend`] for Linux: system calls, `/proc`, `/sys` and the cgroup file system.
//!
//! ```
//! use pinfold::place::Outcome;
//! use pinfold::{Backend, Devices, Linux, Place, Placement};
//!
//! let linux = Linux::new();
//! let cpu = linux.topology(Devices::Skip)?.inherited_cpus().first().unwrap();
//! let binding = linux.place_thread(Placement::new().cpus(cpu.into()))?;
//! assert_eq!(binding.report().cpus, Outcome::Applied);
//! binding.undo()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![cfg(target_os = "linux")]

mod before_exec;
mod cgroup_fs;
mod child;
mod discover;
mod errno;
mod files;
#[allow(unsafe_code)]
mod fork;
mod frozen;
mod inspect;
mod listing;
mod mask;
mod mount_table;
#[cfg(feature = "nvml")]
mod nvml;
mod paging;
mod policy;
mod stat;
#[allow(unsafe_code)]
mod sys;
mod systemd;
mod threads;
mod watch;

use std::sync::OnceLock;

use pinfold_backend::kernel::Threads;
use pinfold_backend::{Backend, BackendError};
use pinfold_topo_model::{CpuSet, Devices, Topology};

pub use discover::Directory;
pub use listing::list_at_once;
pub use stat::start_time;

/// The running Linux kernel.
#[derive(Clone, Copy, Debug)]
pub struct Linux(());

/// The process's affinity when it first made a backend, and so before it placed anything.
static INHERITED: OnceLock<CpuSet> = OnceLock::new();

impl Linux {
    /// The backend of this machine.
    pub fn new() -> Self {
        let linux = Self(());
        linux.inherited_cpus();
        linux
    }

    fn inherited_cpus(self) -> &'static CpuSet {
        INHERITED.get_or_init(|| {
            let affinity = self.affinity(self.current_process());
            affinity.or_else(|_| self.online_cpus()).unwrap_or_default()
        })
    }
}

impl Default for Linux {
    fn default() -> Self {
        Self::new()
    }
}

impl Backend for Linux {
    fn name(&self) -> &'static str {
        "linux"
    }

    fn is_simulated(&self) -> bool {
        false
    }

    fn topology(&self, devices: Devices) -> Result<Topology, BackendError> {
        discover::discover(self.inherited_cpus(), devices)
    }
}
