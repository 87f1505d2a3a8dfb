//! The backend's type, and discovery of the live machine.

use std::sync::OnceLock;

use pinfold_backend::kernel::Threads;
use pinfold_backend::{Backend, BackendError};
use pinfold_topo_model::{CpuSet, Devices, Topology};

use crate::discover;

/// The running Linux kernel.
#[derive(Clone, Copy, Debug)]
pub struct Linux(());

/// The process's affinity when it first made a backend, which is before it placed anything.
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
