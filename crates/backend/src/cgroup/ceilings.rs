//! The limits that no affinity shows: memory and CPU time.

use std::path::{Path, PathBuf};

use super::tree::{Result, if_present, parse, read_counter};
use super::{memory, mounts};
use crate::kernel::Version;
use crate::{Backend, Pid};

/// What a process's cgroups, and those above them, let it use.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Ceilings {
    /// The lowest memory limit.
    pub memory_bytes: Option<u64>,
    /// The lowest quota of CPU time, in CPUs. Half a CPU throttles a process that is bound to eight.
    pub cpu_quota: Option<f64>,
    /// In how many periods that quota has throttled its group.
    pub throttled_periods: u64,
}

impl Ceilings {
    /// Reads the ceilings over a process. There are none where its cgroups cannot be seen.
    ///
    /// # Errors
    /// If there is no such process, or a control file cannot be read.
    pub fn of(backend: &dyn Backend, process: Pid) -> Result<Self> {
        let (mounts, memberships) = (backend.cgroup_mounts()?, backend.memberships(process)?);
        let upwards = |controller| -> Vec<(Version, PathBuf)> {
            let Some((mount, own)) = mounts::resolve(&mounts, &memberships, controller) else {
                return Vec::new();
            };
            let visible = own
                .ancestors()
                .take_while(|group| group.starts_with(&mount.point));
            visible
                .map(|group| (mount.version, group.to_owned()))
                .collect()
        };
        let mut ceilings = Self::default();
        for (version, cgroup) in upwards("memory") {
            let limit = memory::read_limit(backend, version, &cgroup)?;
            ceilings.memory_bytes = limit.into_iter().chain(ceilings.memory_bytes).min();
        }
        for (version, cgroup) in upwards("cpu") {
            let lower = |quota: &f64| ceilings.cpu_quota.is_none_or(|lowest| *quota < lowest);
            if let Some(quota) = quota(backend, version, &cgroup)?.filter(lower) {
                ceilings.cpu_quota = Some(quota);
                ceilings.throttled_periods =
                    read_counter(backend, &cgroup.join("cpu.stat"), "nr_throttled")?.unwrap_or(0);
            }
        }
        Ok(ceilings)
    }
}

/// The quota that one group of the cpu controller's tree sets, in CPUs.
pub(super) fn quota(backend: &dyn Backend, version: Version, cgroup: &Path) -> Result<Option<f64>> {
    let read =
        |name| if_present(backend.read_control(&cgroup.join(name))).map(Option::unwrap_or_default);
    let text = match version {
        Version::V1 => format!(
            "{} {}",
            read("cpu.cfs_quota_us")?,
            read("cpu.cfs_period_us")?
        ),
        Version::V2 => read("cpu.max")?,
    };
    match text.trim().split_once(' ') {
        None | Some(("max" | "-1", _)) => Ok(None),
        Some((time, period)) => Ok(Some(
            parse::<f64>(cgroup, time)? / parse::<f64>(cgroup, period)?,
        )),
    }
}
