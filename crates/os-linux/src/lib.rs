//! The [`Backend`](pinfold_backend::Backend) for Linux: system calls, `/proc`, `/sys` and the
//! cgroup file system.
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
mod linux;
mod listing;
mod mask;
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

pub use discover::Directory;
pub use linux::Linux;
pub use listing::list_at_once;
pub use stat::start_time;
