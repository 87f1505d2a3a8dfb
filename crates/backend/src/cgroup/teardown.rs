//! Emptying and removing groups.

use std::path::Path;
use std::time::Duration;

use pinfold_topo_model::wire::{Deserialize, Serialize};

use super::group::Group;
use super::pins::if_alive;
use super::tree::{Result, Tree, explain, if_present, read_counter};
use super::{CgroupError, patience};
use crate::kernel::Errno;
use crate::{Pid, Signal};

/// What happens to processes that are still in a step when it ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Leftovers {
    /// They are killed, including those that have detached from their parents.
    Kill,
    /// They go on running, in the cgroup that the caller had when it opened the hierarchy.
    MoveOut,
}

impl Tree {
    /// Version 2 also counts processes that are dying or cannot be named.
    pub(super) fn is_populated(&self, group: &Group) -> Result<bool> {
        if !self.is_v2() {
            return Ok(!self.processes(group)?.is_empty());
        }
        let events = group.path.join("cgroup.events");
        Ok(read_counter(&*self.backend, &events, "populated")? == Some(1))
    }

    /// Rids a group and all below it of processes. The caller itself is moved out, never killed.
    pub(super) fn drain(&self, group: &Group, leftovers: Leftovers, limit: Duration) -> Result<()> {
        let limit = limit.min(self.longest_wait);
        // A move is over when the write is, so the first look after one need not wait.
        let at_once = leftovers == Leftovers::MoveOut || limit.is_zero();
        let first = at_once.then_some(Duration::ZERO);
        let mut pauses = first.into_iter().chain(patience::pauses(limit));
        while self.sweep(group, leftovers)? {
            match pauses.next() {
                Some(Duration::ZERO) => {}
                Some(pause) => self.backend.await_empty(&group.path, pause),
                None => {
                    let (cgroup, seconds) = (group.path.clone(), limit.as_secs());
                    return Err(CgroupError::StillPopulated { cgroup, seconds }.into());
                }
            }
        }
        Ok(())
    }

    /// Kills or moves the processes of a group, and says whether there were any. Without
    /// `cgroup.kill` a process may fork as it is signalled; the next sweep gets its child.
    fn sweep(&self, group: &Group, leftovers: Leftovers) -> Result<bool> {
        if self.is_v2() && !self.is_populated(group)? {
            return Ok(false);
        }
        let processes = self.processes(group)?;
        if !self.is_v2() && processes.is_empty() {
            return Ok(false);
        }
        if (self.home.first()).is_some_and(|home| home.starts_with(&group.path)) {
            return Err(CgroupError::InUse(group.path.clone()).into());
        }
        let caller = self.backend.current_process();
        let (moved, killed): (Vec<Pid>, Vec<Pid>) = processes
            .into_iter()
            .partition(|&process| process == caller || leftovers == Leftovers::MoveOut);
        for process in moved {
            self.move_home(process)?;
        }
        if leftovers == Leftovers::Kill && !self.kill_at_once(group)? {
            self.send(group, &killed, Signal::KILL)?;
        }
        Ok(true)
    }

    fn move_home(&self, process: Pid) -> Result<()> {
        if self.home.is_empty() {
            return Err(CgroupError::NotMounted.into());
        }
        // It was just found in the cpuset tree, so only the other trees are in question.
        let now = match self.home.len() {
            1 => Vec::new(),
            _ => if_alive(self.whereabouts(process))?.unwrap_or_default(),
        };
        // The cpuset goes last, as it is where the leftovers are looked for.
        let mut homes = self.home.iter().rev().filter(|home| !now.contains(home));
        homes.try_for_each(|home| self.attach(home, process))
    }

    /// Removes the directories of a drained group. A tracker is found through its job, so it goes
    /// first.
    pub(super) fn remove_group(&self, group: &Group) -> Result<()> {
        let mut directories = group.tracker.iter().chain([&group.path]);
        directories.try_for_each(|directory| self.remove(directory))
    }

    /// Removes a drained group of ours from the bottom up, as far as no foreign group prevents it.
    fn remove(&self, cgroup: &Path) -> Result<()> {
        let mut outcome = Ok(());
        for child in if_present(self.backend.child_cgroups(cgroup))?.unwrap_or_default() {
            let removed = match if_present(self.backend.is_marked(&child))? {
                Some(true) => self.remove(&child),
                Some(false) => Err(CgroupError::Foreign(child).into()),
                None => Ok(()),
            };
            outcome = outcome.and(removed);
        }
        outcome.and_then(|()| self.remove_one(cgroup))
    }

    /// The twins go first, so that an interrupted removal leaves nothing that cannot be found.
    pub(super) fn remove_one(&self, cgroup: &Path) -> Result<()> {
        if cgroup.starts_with(&self.mount.point) {
            let memory = self.directory("memory", cgroup);
            for twin in self.twins(cgroup)? {
                match twin == memory {
                    true => self.remove_memory_twin(&twin)?,
                    false => self.remove_directory(&twin)?,
                }
            }
        }
        self.remove_directory(cgroup)
    }

    pub(super) fn remove_directory(&self, directory: &Path) -> Result<()> {
        // Version 1 stops listing a process a moment before it has gone.
        let limit = patience::BRIEF.min(self.longest_wait);
        let remove = || self.backend.remove_cgroup(directory);
        let removed = patience::retry(&*self.backend, Errno::EBUSY, limit, remove);
        if_present(removed).map(drop).map_err(explain)
    }

    /// Kills and removes a job or a step that nobody holds. The hierarchy must be locked.
    pub(super) fn reap(&self, cgroup: &Path) -> Result<()> {
        let group = self.locate(cgroup)?;
        self.drain(&group, Leftovers::Kill, patience::BRIEF)?;
        self.transact(|journal| self.demote(journal, cgroup))?;
        self.remove_group(&group)
    }
}
