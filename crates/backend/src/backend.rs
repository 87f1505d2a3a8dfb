//! The trait that a kernel, real or simulated, implements.

use std::fmt;

use pinfold_topo_model::{Devices, Topology};

use crate::BackendError;
use crate::kernel::{CgroupFs, Inspect, Paging, Processes, Threads};

/// A kernel, real or simulated: discovery, and the raw calls of its supertraits.
///
/// Schedulers use it through [`Place`](crate::Place) and
/// [`Hierarchy`](crate::cgroup::Hierarchy).
pub trait Backend:
    Threads + Paging + Processes + CgroupFs + Inspect + erased::Erase + fmt::Debug + Send + Sync
{
    /// A short name, such as `linux` or `sim`.
    fn name(&self) -> &'static str;

    /// Whether it is a simulator, which changes no real machine.
    fn is_simulated(&self) -> bool;

    /// The machine as it is now. Its inherited CPUs are the affinity that the process had before it
    /// placed anything, so pinning the caller does not shrink them.
    ///
    /// # Errors
    /// If the machine cannot be read.
    fn topology(&self, devices: Devices) -> Result<Topology, BackendError>;
}

mod erased {
    use super::Backend;

    /// Lets [`Place`](crate::Place) work on any backend, sized or not, and be compiled only once.
    pub trait Erase {
        fn erase(&self) -> &dyn Backend;
    }

    impl<B: Backend> Erase for B {
        fn erase(&self) -> &dyn Backend {
            self
        }
    }
}
