//! The limits on a process's memory and CPU time, which its affinity does not show.

use pinfold_topo_model::CpuQuota;
use pinfold_topo_model::cgroup::ControlFiles;

use super::files::{GroupFiles, parse, read_counter};
use super::mounts::own_and_ancestors;
use crate::error::Result;
use crate::kernel::Version;
use crate::{Backend, Pid};

/// The limits that a process's cgroups and their ancestors put on its memory and CPU time.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Ceilings {
    /// The lowest memory limit.
    pub memory_bytes: Option<u64>,
    /// The lowest quota of CPU time, in CPUs. A quota of 0.5 throttles a process even if it is
    /// bound to eight CPUs.
    pub cpu_quota: Option<f64>,
    /// The number of periods in which that quota has throttled its cgroup.
    pub throttled_periods: u64,
}

impl Ceilings {
    /// Reads the limits on a process. It has none if no mount shows its cgroups.
    ///
    /// # Errors
    /// If there is no such process, or a control file cannot be read.
    pub fn of(backend: &dyn Backend, process: Pid) -> Result<Self> {
        let (mounts, memberships) = (backend.cgroup_mounts()?, backend.memberships(process)?);
        let mut ceilings = Self::default();
        for group in own_and_ancestors(backend, &mounts, &memberships, "memory") {
            let limit = group.memory_limit()?;
            ceilings.memory_bytes = limit.into_iter().chain(ceilings.memory_bytes).min();
        }
        for group in own_and_ancestors(backend, &mounts, &memberships, "cpu") {
            let is_lower = |quota: &f64| ceilings.cpu_quota.is_none_or(|lowest| *quota < lowest);
            if let Some(quota) = group.cpu_quota()?.map(CpuQuota::cpus).filter(is_lower) {
                let stat = group.directory.join("cpu.stat");
                ceilings.cpu_quota = Some(quota);
                ceilings.throttled_periods =
                    read_counter(backend, &stat, "nr_throttled")?.unwrap_or(0);
            }
        }
        Ok(ceilings)
    }
}

/// How many more bytes the caller can allocate before one of its cgroups reaches its memory limit.
/// File cache counts as free, since the kernel can drop it. `None` if no visible cgroup has a
/// limit.
///
/// # Errors
/// If a control file cannot be read.
pub fn memory_headroom(backend: &dyn Backend) -> Result<Option<u64>> {
    let mounts = backend.cgroup_mounts()?;
    let memberships = backend.memberships(backend.current_process())?;
    let mut least = None;
    for group in own_and_ancestors(backend, &mounts, &memberships, "memory") {
        if let Some(limit) = group.memory_limit()? {
            let headroom = limit.saturating_sub(used_without_file_cache(&group)?);
            least = least.into_iter().chain([headroom]).min();
        }
    }
    Ok(least)
}

fn used_without_file_cache(group: &GroupFiles) -> Result<u64> {
    let caches = match group.mount.version {
        Version::V1 => ["total_active_file", "total_inactive_file"],
        Version::V2 => ["active_file", "inactive_file"],
    };
    let usage = group.directory.join(group.names().memory_usage);
    let mut used: u64 = parse(&usage, &group.backend.read_control(&usage)?)?;
    let counters = group.text("memory.stat")?.unwrap_or_default();
    for (name, bytes) in counters.lines().filter_map(|line| line.split_once(' ')) {
        if caches.contains(&name) {
            used = used.saturating_sub(parse(&group.directory.join("memory.stat"), bytes)?);
        }
    }
    Ok(used)
}
