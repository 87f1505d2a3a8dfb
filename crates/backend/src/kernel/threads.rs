//! Threads and the CPUs that they may run on.

use pinfold_topo_model::{CpuId, CpuSet};

use super::error::unsupported;
use super::{Call, OsResult};
use crate::Pid;

/// Threads and their affinity.
pub trait Threads {
    /// The calling process.
    fn current_process(&self) -> Pid;

    /// The calling thread.
    fn current_thread(&self) -> Pid;

    /// The CPU that the caller is running on. Cheap enough for an allocator.
    ///
    /// # Errors
    /// If the system cannot say.
    fn current_cpu(&self) -> OsResult<CpuId> {
        unsupported(Call::GetCpu)
    }

    /// The CPUs that are online now.
    ///
    /// # Errors
    /// If the system cannot say.
    fn online_cpus(&self) -> OsResult<CpuSet> {
        unsupported(Call::Read)
    }

    /// The CPUs that the machine has, online or not.
    ///
    /// # Errors
    /// If the system cannot say.
    fn present_cpus(&self) -> OsResult<CpuSet> {
        self.online_cpus()
    }

    /// The threads of a process, in ascending order.
    ///
    /// # Errors
    /// `ESRCH` if there is no such process.
    fn threads(&self, _process: Pid) -> OsResult<Vec<Pid>> {
        unsupported(Call::List)
    }

    /// The online CPUs that one thread may run on. It is empty while all of its CPUs are offline.
    ///
    /// # Errors
    /// `ESRCH` if there is no such thread.
    fn affinity(&self, _thread: Pid) -> OsResult<CpuSet> {
        unsupported(Call::GetAffinity)
    }

    /// Binds one thread, silently leaving out CPUs that are offline or outside its cpuset.
    ///
    /// # Errors
    /// `EINVAL` if that leaves none, `EPERM` for another user's thread, `ESRCH` for a missing one.
    fn set_affinity(&self, _thread: Pid, _cpus: &CpuSet) -> OsResult<()> {
        unsupported(Call::SetAffinity)
    }
}
