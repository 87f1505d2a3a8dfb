//! The raw calls that a [`Backend`](crate::Backend) implements.
//!
//! They behave as on Linux: a call may succeed and grant less than was asked. Each fails with
//! `ENOSYS` unless it is implemented, so a backend implements only the calls that its system has.
//!
//! The requests that a backend must interpret, such as [`Setup`] and [`Resident`], are exhaustive
//! types. A new field or variant then breaks the backend's build, and cannot be ignored silently.

mod cgroup_fs;
mod error;
mod inspect;
mod paging;
mod processes;
mod threads;

pub use cgroup_fs::{Access, CgroupFs, CgroupLock};
pub use error::{Call, Errno, OsError, OsResult};
pub use inspect::{Activity, Footprint, Inspect, ProcessEntry};
pub use paging::{NodeMemory, PageSize, Paging, Region, Resident};
pub use pinfold_topo_model::cgroup::{Membership, Mount, Version};
pub use processes::{Pipes, Process, Processes, Readback, Setup, SetupStep, Started};
pub use threads::Threads;

pub(crate) use error::unless_gone;
