//! Decides which CPUs, memory and devices each task of a job gets, and makes the kernel keep to it.
//!
//! Describe a job with [`JobSpec`], [`plan()`] it on a [`Topology`], and start each [`Task`] in its
//! place with [`Place::spawn`]:
//!
//! ```
//! use std::process::Command;
//!
//! use pinfold::{Devices, JobSpec, Place};
//!
//! let backend = pinfold::backend()?;
//! let machine = backend.topology(Devices::Skip)?;
//! let plan = pinfold::plan(&machine, &JobSpec::tasks(1).cpus(1))?;
//! for task in &plan.tasks {
//!     let child = backend.spawn(task, Command::new("true"))?;
//!     assert!(child.wait()?.success());
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | to | use |
//! | --- | --- |
//! | read another machine | [`load`] |
//! | share a machine among jobs | [`Ledger`] |
//! | place a thread or a running process | [`Place`] |
//! | wait for a job's tasks | [`Supervisor`] |
//! | confine them | [`cgroup`] |
//! | find what is misplaced | [`audit`] |
//! | test without the machine | [`Sim`] |

#![forbid(unsafe_code)]

mod backend;
mod environment;
#[cfg(target_os = "linux")]
pub mod ledger_file;
mod pool;
pub mod rank;
mod replay;
pub mod settings;
mod source;
mod supervisor;
mod workers;

pub use backend::{backend, bind_to_node, native_backend, place_thread};
pub use environment::{environment, set_environment};
pub use pinfold_arena::*;
pub use pinfold_backend::*;
#[cfg(feature = "contract")]
pub use pinfold_contract as contract;
pub use pinfold_launchers::*;
#[cfg(target_os = "linux")]
pub use pinfold_os_linux::Linux;
pub use pinfold_os_sim::*;
pub use pinfold_picture as picture;
pub use pinfold_placement::*;
pub use pinfold_topo_model::*;
pub use pool::{buffer_on, pool, task_layout, task_pool};
pub use replay::{Replay, ReplayedGrant, replay};
pub use source::{LoadError, capture, load, read_text};
pub use supervisor::{Failure, Supervisor};
pub use workers::Workers;
