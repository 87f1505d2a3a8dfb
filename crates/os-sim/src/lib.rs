//! A [`Backend`](pinfold_backend::Backend) over a simulated Linux kernel, on any machine, with a
//! call log and faults.
//!
//! It models processes, threads, inheritance, cpusets of both cgroup versions, node capacity and
//! page placement. Like Linux, it silently grants less than was asked in some calls. It runs no
//! program and touches no memory: it only tracks their state.
//!
//! ```
//! use pinfold::{CpuId, Place, Placement, Sim, SimFault};
//!
//! let sim = Sim::new("pack:2 numa:1 core:4 pu:1".parse()?);
//! sim.inject(SimFault::CpuOffline(CpuId(3)));
//!
//! let refusal = sim.place_thread(Placement::new().cpus("2-3".parse()?)).unwrap_err();
//! assert_eq!(
//!     refusal.to_string(),
//!     "cannot set the CPUs: asked for CPUs 2-3, but the kernel grants 2 (3: offline or absent)"
//! );
//! assert_eq!(sim.take_calls()[1].to_string(), "[100] sched_setaffinity 100 2-3");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod allocator;
mod cgroup;
mod child;
mod control;
mod fault;
mod inspect;
mod kernel;
mod log;
mod options;
mod paging;
mod restart;
mod sim;
mod state;
mod streams;
mod tasks;
#[cfg(unix)]
mod watch;

pub use log::LoggedCall;
pub use options::{SimCgroups, SimOptions};
pub use sim::Sim;
pub use state::fault::SimFault;
