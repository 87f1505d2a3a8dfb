//! Counting the CPU time and the memory that cgroups have used.

use std::path::Path;
use std::time::Duration;

use pinfold_backend::Pid;
use pinfold_backend::kernel::Errno;

use crate::Sim;
use crate::kernel::Kernel;

impl Sim {
    /// Has a thread use this much CPU time at once, which its cgroups count.
    ///
    /// # Errors
    /// `EAGAIN` if it is frozen, `ESRCH` if there is no such live thread.
    pub fn compute(&self, thread: Pid, time: Duration) -> Result<(), Errno> {
        let mut kernel = self.kernel();
        let (id, process) = kernel.process_of(thread)?;
        if process.exit.is_some() {
            return Err(Errno::ESRCH);
        }
        if kernel.is_frozen(id) {
            return Err(Errno::EAGAIN);
        }
        let cgroups = process.cgroups.clone();
        for path in cgroups.iter().flat_map(|cgroup| cgroup.ancestors()) {
            if let Ok(group) = kernel.cgroups.get_mut(path) {
                group.cpu_time = group.cpu_time.saturating_add(time);
            }
        }
        Ok(())
    }
}

impl Kernel {
    /// Updates the peak memory of a process's cgroups after an allocation. Memory beyond a limit
    /// does not count.
    pub(crate) fn note_peak_memory(&mut self, process: Pid) {
        let cgroups = self.processes[&process].cgroups.clone();
        let above = cgroups.iter().flat_map(|cgroup| cgroup.ancestors());
        let used: Vec<(&Path, u64)> = above.map(|path| (path, self.memory_used(path))).collect();
        let excess =
            |&(path, used): &(&Path, u64)| used.checked_sub(self.cgroups.memory_limit(path)?);
        let refused = used.iter().filter_map(excess).max().unwrap_or(0);
        for (path, used) in used {
            if let Ok(group) = self.cgroups.get_mut(path) {
                group.peak_memory = group.peak_memory.max(used.saturating_sub(refused));
            }
        }
    }
}
