//! The interface to a kernel, and the placement, cgroups and audit that all backends share.
//!
//! A [`Backend`] offers the raw calls of [`kernel`], which may succeed and still grant less than
//! was asked. [`Place`] and [`cgroup`] turn those calls into transactions: validate, apply, read
//! back, compare, and undo on failure. Nothing here makes a system call.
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

mod backend;
mod capabilities;
mod child;
mod error;
mod journal;
mod limits;
mod place;
mod placement;
mod process;
mod report;
mod retry;
mod unsupported;

pub use backend::Backend;
pub use capabilities::Capabilities;
pub use child::Child;
pub use error::BackendError;
pub use place::{Place, Placed, running};
pub use placement::Placement;
pub use process::{Exit, Pid, Signal};
pub use report::{Outcome, Part, Report, Shortfall};
pub use unsupported::Unsupported;
