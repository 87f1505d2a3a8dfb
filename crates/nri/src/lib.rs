//! A Kubernetes node's CPU and memory manager, as a plugin for containerd's Node Resource Interface
//! (NRI). The program is `pinfold-nri`. This library exists for its tests, and its API is not
//! stable.
//!
//! A [`Node`] turns the runtime's events into updates of containers, and does no I/O:
//!
//! ```
//! use pinfold::CpuSet;
//! use pinfold_nri::{Node, api};
//!
//! let mut node = Node::new(&"core:4 pu:1".parse()?, CpuSet::new());
//! let (pod, container) = (api::Pod::default(), api::Container::default());
//!
//! // A container that asks for nothing runs on the shared pool.
//! let adjustment = node.create(&pod, &container, &|_| CpuSet::new())?;
//! assert_eq!(adjustment.linux.unwrap().resources.unwrap().cpu.unwrap().cpus, "0-3");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![cfg(unix)]
#![forbid(unsafe_code)]

pub mod api;
mod cgroups;
mod claim;
mod daemon;
mod devices;
mod grants;
mod node;
mod pod;
mod request;
mod session;
mod status;
pub mod wire;

pub use claim::CpuSettings;
pub use daemon::{Options, run};
pub use devices::near_devices;
pub use node::{Node, PodCgroups};
pub use request::Locate;
pub use session::serve;
