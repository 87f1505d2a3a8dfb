//! Decides which CPUs, memory and devices each task of a job gets, and makes the kernel keep to it.

#![forbid(unsafe_code)]

mod backend;
mod environment;
mod pool;
mod source;
mod supervisor;

pub use backend::{backend, bind_to_node, native_backend, place_thread};
pub use environment::environment;
pub use pinfold_arena::*;
pub use pinfold_backend::*;
#[cfg(target_os = "linux")]
pub use pinfold_os_linux::Linux;
pub use pinfold_os_sim::*;
pub use pinfold_placement::*;
pub use pinfold_topo_model::*;
pub use pool::{LAYOUT_VARIABLE, buffer_on, pool, task_layout, task_pool};
pub use source::{LoadError, capture, load};
pub use supervisor::{Failure, Supervisor};
