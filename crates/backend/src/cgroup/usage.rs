//! What a cgroup's processes have used.

use std::path::{Path, PathBuf};
use std::time::Duration;

use pinfold_topo_model::wire::{Deserialize, Serialize};

use super::files::{read_counter, with_permission_hint};
use super::group::{Group, if_permitted};
use super::name::Level;
use super::tree::Tree;
use crate::error::Result;
use crate::journal::Journal;

/// Version 1 forgets the OOM kills of a cgroup that is removed. So a job keeps their number in the
/// name of an empty cgroup below its memory mirror, such as `oom-kills-2`. A later owner finds it
/// there too.
const OOM_COUNTER: &str = "oom-kills-";

/// What the processes of a job, a step or a task have used. A figure that the kernel cannot give
/// is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ResourceUsage {
    /// Their time on all CPUs, in user and kernel mode.
    pub cpu_time: Option<Duration>,
    /// The most memory that they used at once, including their file cache. Version 2 reports it
    /// from Linux 5.19.
    pub peak_memory_bytes: Option<u64>,
    /// How many of them the kernel killed for lack of memory.
    pub oom_kills: Option<u64>,
}

impl Tree {
    /// On version 2, has the kernel count the memory of a cgroup's children, if it can.
    pub(super) fn count_memory_below(&self, journal: &mut Journal, cgroup: &Path) -> Result<bool> {
        if_permitted(self.enable(journal, cgroup, "memory"))
    }

    pub(super) fn usage(&self, group: &Group) -> Result<ResourceUsage> {
        let (backend, cgroup) = (&*self.backend, &group.path);
        let memory = self.files("memory", cgroup);
        let peak = self.names().memory_peak;
        let usage = if self.is_v2() {
            let time = read_counter(backend, &cgroup.join("cpu.stat"), "usage_usec")?;
            ResourceUsage {
                cpu_time: time.map(Duration::from_micros),
                peak_memory_bytes: memory.value(peak)?,
                oom_kills: read_counter(backend, &cgroup.join("memory.events"), "oom_kill")?,
            }
        } else {
            let time = self.files("cpuacct", cgroup).value("cpuacct.usage")?;
            ResourceUsage {
                cpu_time: time.map(Duration::from_nanos),
                peak_memory_bytes: memory.value(peak)?,
                oom_kills: self.oom_kills_below(&memory.directory)?,
            }
        };
        // A missing file gave `None` above, whether the cgroup lacks that controller or has been
        // removed. This call fails in the second case.
        backend.is_marked(cgroup)?;
        Ok(usage)
    }

    /// Version 1 counts a kill only in the victim's own cgroup.
    fn own_oom_kills(&self, mirror: &Path) -> Result<Option<u64>> {
        read_counter(
            &*self.backend,
            &mirror.join("memory.oom_control"),
            "oom_kill",
        )
    }

    fn oom_kills_below(&self, mirror: &Path) -> Result<Option<u64>> {
        let Some(mut kills) = self.own_oom_kills(mirror)? else {
            return Ok(None);
        };
        let groups = self.subtree(mirror)?;
        for group in &groups[1..] {
            kills += self.own_oom_kills(group)?.unwrap_or(0);
        }
        let own = groups.iter().filter(|group| group.parent() == Some(mirror));
        let ended = own.filter_map(|group| oom_count(group)).max();
        Ok(Some(kills.saturating_add(ended.unwrap_or(0))))
    }

    /// Removes a memory mirror. The OOM kills of a step or a task are added to its job's counter.
    pub(super) fn remove_memory_mirror(&self, mirror: &Path) -> Result<()> {
        let job = mirror.ancestors().take(3).find(|job| Level::Job.is_of(job));
        let Some(job) = job else {
            return self.remove_directory(mirror);
        };
        if job == mirror {
            let mut groups = self.oom_counters(job)?;
            groups.push(job.to_owned());
            return groups
                .iter()
                .try_for_each(|group| self.remove_directory(group));
        }
        let kills = self.own_oom_kills(mirror)?.unwrap_or(0);
        self.remove_directory(mirror)?;
        if kills == 0 {
            return Ok(());
        }
        let earlier = self.oom_counters(job)?;
        let before = earlier.iter().filter_map(|group| oom_count(group)).max();
        let total = job.join(format!(
            "{OOM_COUNTER}{}",
            kills.saturating_add(before.unwrap_or(0))
        ));
        self.backend
            .make_cgroup(&total, true)
            .map_err(with_permission_hint)?;
        earlier
            .iter()
            .try_for_each(|group| self.remove_directory(group))
    }

    fn oom_counters(&self, job: &Path) -> Result<Vec<PathBuf>> {
        let mut groups = self.our_children(job)?;
        groups.retain(|group| oom_count(group).is_some());
        Ok(groups)
    }
}

fn oom_count(group: &Path) -> Option<u64> {
    let name = group.file_name()?.to_str()?;
    name.strip_prefix(OOM_COUNTER)?.parse().ok()
}
