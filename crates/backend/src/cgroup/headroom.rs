//! How much more memory the caller's cgroups would give it.

use super::tree::{Result, if_present, parse};
use super::{memory, mounts};
use crate::Backend;
use crate::kernel::Version;

/// The bytes that the caller can still take before one of its cgroups is at its limit with no file
/// cache left to drop. `None` where no cgroup that can be seen has a limit.
///
/// # Errors
/// If a control file cannot be read.
pub fn memory_headroom(backend: &dyn Backend) -> Result<Option<u64>> {
    let mounts = backend.cgroup_mounts()?;
    let memberships = backend.memberships(backend.current_process())?;
    let Some((mount, own)) = mounts::resolve(&mounts, &memberships, "memory") else {
        return Ok(None);
    };
    let (usage, caches) = match mount.version {
        Version::V1 => (
            "memory.usage_in_bytes",
            ["total_active_file", "total_inactive_file"],
        ),
        Version::V2 => ("memory.current", ["active_file", "inactive_file"]),
    };
    let mut least = None;
    for cgroup in own
        .ancestors()
        .take_while(|group| group.starts_with(&mount.point))
    {
        let Some(limit) = memory::read_limit(backend, mount.version, cgroup)? else {
            continue;
        };
        let (usage, stat) = (cgroup.join(usage), cgroup.join("memory.stat"));
        let mut used: u64 = parse(&usage, &backend.read_control(&usage)?)?;
        let counters = if_present(backend.read_control(&stat))?.unwrap_or_default();
        for (name, bytes) in counters.lines().filter_map(|line| line.split_once(' ')) {
            if caches.contains(&name) {
                used = used.saturating_sub(parse(&stat, bytes)?);
            }
        }
        least = least.into_iter().chain([limit.saturating_sub(used)]).min();
    }
    Ok(least)
}
