//! The interface to a kernel, and everything that is built on it once.
//!
//! A [`Backend`] offers the raw calls of [`kernel`], where success does not mean granted. [`Place`]
//! and [`cgroup`] turn them into transactions: validate, apply, read back, compare, and undo on
//! failure. Nothing here makes a system call.
//!
//! ```
//! use pinfold::place::{Outcome, Unsupported};
//! use pinfold::{Place, Placement};
//!
//! let backend = Unsupported::new(4);
//! let placement = Placement::new().cpus("0-1".parse()?);
//! assert!(backend.place_thread(placement.clone()).is_err());
//!
//! let placed = backend.place_thread(placement.best_effort(true))?;
//! assert!(matches!(placed.report().cpus, Outcome::Dropped(_)));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

pub mod audit;
pub mod cgroup;
pub mod kernel;

mod capabilities;
mod child;
mod error;
mod journal;
mod place;
mod placement;
mod report;
mod unsupported;

use std::fmt;

use pinfold_topo_model::{Devices, Topology};

pub use capabilities::Capabilities;
pub use child::{Child, Exit, Pid, Signal};
pub use error::BackendError;
pub use place::{Place, Placed, running};
pub use placement::Placement;
pub use report::{Outcome, Part, Report, Shortfall};
pub use unsupported::Unsupported;

use kernel::{CgroupFs, Inspect, Paging, Processes, Threads};

/// A kernel, real or simulated: discovery, and the raw calls of its supertraits.
///
/// Schedulers use it through [`Place`] and [`cgroup::Hierarchy`].
pub trait Backend:
    Threads + Paging + Processes + CgroupFs + Inspect + erased::Erase + fmt::Debug + Send + Sync
{
    /// A short name, such as `linux` or `sim`.
    fn name(&self) -> &'static str;

    /// Whether nothing that it does reaches a real machine.
    fn is_simulated(&self) -> bool;

    /// The machine as it is now. Its inherited CPUs are those that the process had before it
    /// placed anything, so pinning the caller does not shrink them.
    ///
    /// # Errors
    /// If the machine cannot be read.
    fn topology(&self, devices: Devices) -> Result<Topology, BackendError>;
}

mod erased {
    use crate::Backend;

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
