//! Finds the CPU quotas that throttle processes during the audit.

use std::collections::BTreeMap;

use super::Finding;
use crate::cgroup::Ceilings;
use crate::{Backend, Pid};

/// The processes under a quota, by cgroup, and how often each cgroup had been throttled.
pub(super) struct ThrottleWatch(Vec<(Vec<Pid>, u64)>);

impl ThrottleWatch {
    /// A process whose cgroups cannot be seen has no known quota.
    pub(super) fn start(backend: &dyn Backend, processes: impl Iterator<Item = Pid>) -> Self {
        let mut groups = BTreeMap::<Vec<_>, Vec<Pid>>::new();
        for process in processes {
            if let Ok(trees) = backend.memberships(process) {
                let paths = trees.into_iter().map(|tree| tree.path).collect();
                groups.entry(paths).or_default().push(process);
            }
        }
        let watched = groups.into_values().filter_map(|group| {
            let (_, throttled) = quota(backend, &group)?;
            Some((group, throttled))
        });
        Self(watched.collect())
    }

    pub(super) fn finish(self, backend: &dyn Backend) -> Vec<Finding> {
        let findings = self.0.into_iter().filter_map(|(processes, before)| {
            let (quota_cpus, after) = quota(backend, &processes)?;
            (after > before).then_some(Finding::Throttled {
                quota_cpus,
                processes,
            })
        });
        findings.collect()
    }
}

/// The quota over these processes and its count of throttled periods. The processes share their
/// cgroups, so any that is still alive can be asked.
fn quota(backend: &dyn Backend, group: &[Pid]) -> Option<(f64, u64)> {
    let ceilings = group
        .iter()
        .find_map(|&process| Ceilings::of(backend, process).ok())?;
    Some((ceilings.cpu_quota?, ceilings.throttled_periods))
}
