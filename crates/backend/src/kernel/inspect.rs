//! Looking at other processes, for an audit.

use std::collections::BTreeMap;

use pinfold_placement::Memory;
use pinfold_topo_model::{CpuId, NodeId};

use super::error::unsupported;
use super::{Call, OsResult};
use crate::Pid;

/// A line of the process table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProcessEntry {
    /// Its id.
    pub pid: Pid,
    /// Its parent's id.
    pub parent: Pid,
    /// Its short name.
    pub name: String,
    /// Whether it belongs to the caller's user.
    pub same_user: bool,
}

/// What a thread is doing at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Activity {
    /// The CPU that it runs on, waits for, or ran on last.
    pub cpu: CpuId,
    /// Whether it runs or waits for a CPU.
    pub runnable: bool,
}

/// A process's data: its anonymous, shared-memory and huge pages. File pages are left out, since a
/// library's pages are on the node of whichever process first read them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    /// The policy of its first thread.
    pub policy: Memory,
    /// Its bytes on each node that has any.
    pub bytes: BTreeMap<NodeId, u64>,
}

/// Looking at other processes. Each call about a process that has ended fails with `ESRCH`.
pub trait Inspect {
    /// The living processes, without the kernel's own threads, by ascending id.
    ///
    /// # Errors
    /// If the table cannot be read.
    fn process_table(&self) -> OsResult<Vec<ProcessEntry>> {
        unsupported(Call::List)
    }

    /// What one thread of a process is doing.
    ///
    /// # Errors
    /// `ESRCH` if the thread has ended.
    fn activity(&self, _process: Pid, _thread: Pid) -> OsResult<Activity> {
        unsupported(Call::Read)
    }

    /// The name of one thread of a process, which Linux cuts to 15 bytes.
    ///
    /// # Errors
    /// `ESRCH` if the thread has ended.
    fn thread_name(&self, _process: Pid, _thread: Pid) -> OsResult<String> {
        unsupported(Call::Read)
    }

    /// Where a process's data is.
    ///
    /// # Errors
    /// `EACCES` for another user's process, `ENOSYS` without NUMA support.
    fn footprint(&self, _process: Pid) -> OsResult<Footprint> {
        unsupported(Call::Read)
    }

    /// The variables that a process started with.
    ///
    /// # Errors
    /// `EACCES` for another user's process.
    fn environment(&self, _process: Pid) -> OsResult<BTreeMap<String, String>> {
        unsupported(Call::Read)
    }
}
