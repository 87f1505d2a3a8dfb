//! What a group's processes have used.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::group::{Group, if_permitted};
use super::name::Level;
use super::tree::{Result, Tree, explain, if_present, parse, read_counter};
use crate::journal::Journal;
use pinfold_topo_model::wire::{Deserialize, Serialize};

/// Version 1 forgets the kills of a group that is removed. A job keeps their number in the name of
/// an empty group below its memory twin, where a later owner finds it too.
const TALLY: &str = "oom-kills-";

/// What the processes of a job, a step or a task have used. A figure that the kernel cannot give
/// is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// Their time on all CPUs, in user and kernel mode.
    pub cpu_time: Option<Duration>,
    /// The most memory that they had at once, with the files that they brought into the cache.
    /// Version 2 has it from Linux 5.19.
    pub peak_memory_bytes: Option<u64>,
    /// How many of them the kernel killed for lack of memory.
    pub oom_kills: Option<u64>,
}

impl Tree {
    /// On version 2, has the kernel count the memory of a group's children, if it can.
    pub(super) fn count_memory_below(&self, journal: &mut Journal, cgroup: &Path) -> Result<bool> {
        if_permitted(self.enable(journal, cgroup, "memory"))
    }

    pub(super) fn usage(&self, group: &Group) -> Result<Usage> {
        let (backend, cgroup) = (&*self.backend, &group.path);
        let number = |file: PathBuf| -> Result<Option<u64>> {
            let text = if_present(backend.read_control(&file))?;
            text.map(|text| parse(&file, &text)).transpose()
        };
        let usage = if self.is_v2() {
            let time = read_counter(backend, &cgroup.join("cpu.stat"), "usage_usec")?;
            Usage {
                cpu_time: time.map(Duration::from_micros),
                peak_memory_bytes: number(cgroup.join("memory.peak"))?,
                oom_kills: read_counter(backend, &cgroup.join("memory.events"), "oom_kill")?,
            }
        } else {
            let time = number(self.directory("cpuacct", cgroup).join("cpuacct.usage"))?;
            let memory = self.directory("memory", cgroup);
            Usage {
                cpu_time: time.map(Duration::from_nanos),
                peak_memory_bytes: number(memory.join("memory.max_usage_in_bytes"))?,
                oom_kills: self.oom_kills_below(&memory)?,
            }
        };
        // The files of a group that has ended are missing too.
        backend.is_marked(cgroup)?;
        Ok(usage)
    }

    /// Version 1 counts a kill only in the victim's own group.
    fn own_oom_kills(&self, twin: &Path) -> Result<Option<u64>> {
        read_counter(&*self.backend, &twin.join("memory.oom_control"), "oom_kill")
    }

    fn oom_kills_below(&self, twin: &Path) -> Result<Option<u64>> {
        let Some(mut kills) = self.own_oom_kills(twin)? else {
            return Ok(None);
        };
        let groups = self.subtree(twin)?;
        for group in &groups[1..] {
            kills += self.own_oom_kills(group)?.unwrap_or(0);
        }
        let own = groups.iter().filter(|group| group.parent() == Some(twin));
        let ended = own.filter_map(|group| tally(group)).max();
        Ok(Some(kills.saturating_add(ended.unwrap_or(0))))
    }

    /// Removes a memory twin. The kills of a step or a task go to its job's tally.
    pub(super) fn remove_memory_twin(&self, twin: &Path) -> Result<()> {
        let job = twin.ancestors().take(3).find(|job| Level::Job.is_of(job));
        let Some(job) = job else {
            return self.remove_directory(twin);
        };
        if job == twin {
            let mut groups = self.tallies(job)?;
            groups.push(job.to_owned());
            return groups
                .iter()
                .try_for_each(|group| self.remove_directory(group));
        }
        let kills = self.own_oom_kills(twin)?.unwrap_or(0);
        self.remove_directory(twin)?;
        if kills == 0 {
            return Ok(());
        }
        let earlier = self.tallies(job)?;
        let before = earlier.iter().filter_map(|group| tally(group)).max();
        let total = job.join(format!(
            "{TALLY}{}",
            kills.saturating_add(before.unwrap_or(0))
        ));
        self.backend.make_cgroup(&total, true).map_err(explain)?;
        earlier
            .iter()
            .try_for_each(|group| self.remove_directory(group))
    }

    fn tallies(&self, job: &Path) -> Result<Vec<PathBuf>> {
        let mut groups = self.ours_below(job)?;
        groups.retain(|group| tally(group).is_some());
        Ok(groups)
    }
}

fn tally(group: &Path) -> Option<u64> {
    let name = group.file_name()?.to_str()?;
    name.strip_prefix(TALLY)?.parse().ok()
}
