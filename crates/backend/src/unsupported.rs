//! The backend of a system that pinfold cannot place anything on.

use pinfold_topo_model::{CpuId, Description, Devices, Topology};

use crate::kernel::{CgroupFs, Inspect, Paging, Processes, Threads};
use crate::{Backend, BackendError, Pid};

/// A backend that supports nothing: every placement is refused as unsupported, or with best effort
/// dropped. It starts no processes.
#[derive(Clone, Copy, Debug)]
pub struct Unsupported {
    cpus: u16,
}

impl Unsupported {
    /// A system that is known only to have this many CPUs.
    pub fn new(cpus: u16) -> Self {
        Self { cpus }
    }
}

impl Backend for Unsupported {
    fn name(&self) -> &'static str {
        "unsupported"
    }

    fn is_simulated(&self) -> bool {
        false
    }

    fn topology(&self, _: Devices) -> Result<Topology, BackendError> {
        let cpus = (0..self.cpus.into()).map(CpuId).collect();
        Topology::new(Description::new(cpus))
            .map_err(|error| BackendError::Discovery(error.to_string()))
    }
}

impl Threads for Unsupported {
    fn current_process(&self) -> Pid {
        Pid(1)
    }

    fn current_thread(&self) -> Pid {
        Pid(1)
    }
}

impl Paging for Unsupported {}
impl Processes for Unsupported {}
impl CgroupFs for Unsupported {}
impl Inspect for Unsupported {}
