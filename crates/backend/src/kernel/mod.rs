//! The raw calls that a [`Backend`](crate::Backend) implements.
//!
//! They behave as Linux does: a call may succeed and grant less than was asked. Each fails with
//! `ENOSYS` unless it is implemented, so a backend writes only those that its system has.
//! The requests that a backend must interpret, such as [`Setup`] and [`Resident`], are exhaustive on
//! purpose: a new one should break a backend's build rather than be ignored.

mod cgroup_fs;
mod error;
mod inspect;
mod paging;
mod processes;
mod threads;

pub use cgroup_fs::{Access, CgroupFs, CgroupLock, Membership, Mount, Version};
pub use error::{Call, Errno, OsError, OsResult};
pub use inspect::{Activity, Footprint, Inspect, ProcessEntry};
pub use paging::{NodeMemory, PageSize, Paging, Region, Resident};
pub use processes::{Demand, Pipes, Process, Processes, Readback, Setup, Started};
pub use threads::Threads;

fn unsupported<T>(call: Call) -> OsResult<T> {
    Err(OsError::new(call, "", Errno::ENOSYS))
}

/// `None` in place of the error that a process or a thread has ended.
pub(crate) fn unless_gone<T>(result: OsResult<T>) -> OsResult<Option<T>> {
    match result {
        Err(error) if error.errno == Errno::ESRCH => Ok(None),
        result => result.map(Some),
    }
}
