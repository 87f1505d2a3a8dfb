//! Affinity.

use std::io;

use libc::pid_t;
use pinfold_backend::Pid;
use pinfold_backend::kernel::{Call, OsResult, Threads};
use pinfold_topo_model::{CpuId, CpuSet};

use crate::errno::{During, missing_process_is_esrch};
use crate::{Linux, files, mask, sys};

/// Converts an id that names a single process or thread. To the kernel, 0 means the caller or its
/// process group, and a negative id means a process group or all processes.
pub(crate) fn single_pid(id: Pid) -> io::Result<pid_t> {
    let single = pid_t::try_from(id.0).ok().filter(|&id| id > 0);
    single.ok_or_else(|| nix::Error::ESRCH.into())
}

impl Threads for Linux {
    fn current_process(&self) -> Pid {
        Pid(std::process::id())
    }

    fn current_thread(&self) -> Pid {
        Pid(nix::unistd::gettid().as_raw().unsigned_abs())
    }

    fn current_cpu(&self) -> OsResult<CpuId> {
        nix::sched::sched_getcpu()
            .map(|cpu| CpuId(cpu as u32))
            .during(Call::GetCpu, "")
    }

    fn online_cpus(&self) -> OsResult<CpuSet> {
        files::parse("/sys/devices/system/cpu/online")
    }

    fn present_cpus(&self) -> OsResult<CpuSet> {
        // Some sandboxes show only the online ones.
        files::parse("/sys/devices/system/cpu/present").or_else(|_| self.online_cpus())
    }

    fn threads(&self, process: Pid) -> OsResult<Vec<Pid>> {
        let entries =
            files::list(format!("/proc/{process}/task")).map_err(missing_process_is_esrch)?;
        let ids = entries
            .iter()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let mut threads: Vec<Pid> = ids.map(Pid).collect();
        threads.sort_unstable();
        Ok(threads)
    }

    fn affinity(&self, thread: Pid) -> OsResult<CpuSet> {
        single_pid(thread)
            .and_then(|id| mask::grow_until_filled(|mask| sys::sched_getaffinity(id, mask)))
            .map(|mask| mask::to_set(&mask))
            .during(Call::GetAffinity, thread)
    }

    fn set_affinity(&self, thread: Pid, cpus: &CpuSet) -> OsResult<()> {
        single_pid(thread)
            .and_then(|id| sys::sched_setaffinity(id, &mask::from_set(cpus, 0)))
            .during(Call::SetAffinity, thread)
    }
}
