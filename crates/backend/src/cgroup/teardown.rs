//! Emptying and removing cgroups.

use std::path::Path;
use std::time::Duration;

use pinfold_topo_model::wire::{Deserialize, Serialize};

use super::files::{if_present, read_counter, with_permission_hint};
use super::group::Group;
use super::tree::Tree;
use super::{CgroupError, timeout};
use crate::error::Result;
use crate::kernel::{Errno, unless_gone};
use crate::{Pid, Signal, retry};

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
    /// Whether a cgroup or a descendant has a process. Version 2 also counts processes that are
    /// dying or are in another pid namespace.
    pub(super) fn is_populated(&self, group: &Group) -> Result<bool> {
        if !self.is_v2() {
            return Ok(!self.processes(group)?.is_empty());
        }
        let events = group.path.join("cgroup.events");
        Ok(read_counter(&*self.backend, &events, "populated")? == Some(1))
    }

    /// Kills or moves the processes of a cgroup and its descendants, and waits until they have
    /// gone. The caller itself is moved out, never killed.
    pub(super) fn drain(&self, group: &Group, leftovers: Leftovers, limit: Duration) -> Result<()> {
        let limit = limit.min(self.max_wait);
        // A process has moved when the write returns, so the first check after a move needs no
        // pause.
        let at_once = leftovers == Leftovers::MoveOut || limit.is_zero();
        let first = at_once.then_some(Duration::ZERO);
        let mut pauses = first.into_iter().chain(retry::pauses(limit));
        while self.evict_once(group, leftovers)? {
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

    /// Kills or moves the processes of a cgroup, and returns whether there were any. Without
    /// `cgroup.kill` a process may fork as it is signalled, and the next call gets its child.
    fn evict_once(&self, group: &Group, leftovers: Leftovers) -> Result<bool> {
        if self.is_v2() && !self.is_populated(group)? {
            return Ok(false);
        }
        let processes = self.processes(group)?;
        if !self.is_v2() && processes.is_empty() {
            return Ok(false);
        }
        if (self.callers_cgroups.first())
            .is_some_and(|callers_cgroup| callers_cgroup.starts_with(&group.path))
        {
            return Err(CgroupError::InUse(group.path.clone()).into());
        }
        let caller = self.backend.current_process();
        let (moved, killed): (Vec<Pid>, Vec<Pid>) = processes
            .into_iter()
            .partition(|&process| process == caller || leftovers == Leftovers::MoveOut);
        for process in moved {
            self.move_to_callers_cgroups(process)?;
        }
        if leftovers == Leftovers::Kill && !self.write_kill_file(group)? {
            self.send(group, &killed, Signal::KILL)?;
        }
        Ok(true)
    }

    fn move_to_callers_cgroups(&self, process: Pid) -> Result<()> {
        if self.callers_cgroups.is_empty() {
            return Err(CgroupError::NotMounted.into());
        }
        // The process was just found in the cpuset tree. If that is the only tree, its cgroups need
        // not be read.
        let now = match self.callers_cgroups.len() {
            1 => Vec::new(),
            _ => unless_gone(self.cgroups_of(process))?.unwrap_or_default(),
        };
        // The cpuset changes last, because remaining processes are looked for in that tree.
        let mut callers = self
            .callers_cgroups
            .iter()
            .rev()
            .filter(|callers_cgroup| !now.contains(callers_cgroup));
        callers.try_for_each(|callers_cgroup| self.attach(callers_cgroup, process))
    }

    /// Removes the directories of a drained cgroup. The freezer's directory goes first, since it
    /// can only be found through the job's.
    pub(super) fn remove_group(&self, group: &Group) -> Result<()> {
        let mut directories = group.freezer.iter().chain([&group.path]);
        directories.try_for_each(|directory| self.remove(directory))
    }

    /// Removes a drained cgroup of ours from the bottom up. A cgroup that pinfold did not make
    /// stays, and so do its ancestors.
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

    /// Removes a cgroup without children. Its mirrors go first, since they can only be found
    /// through the cgroup if the removal is interrupted.
    pub(super) fn remove_one(&self, cgroup: &Path) -> Result<()> {
        if cgroup.starts_with(&self.mount.point) {
            let memory = self.directory("memory", cgroup);
            for mirror in self.mirrors(cgroup)? {
                match mirror == memory {
                    true => self.remove_memory_mirror(&mirror)?,
                    false => self.remove_directory(&mirror)?,
                }
            }
        }
        self.remove_directory(cgroup)
    }

    pub(super) fn remove_directory(&self, directory: &Path) -> Result<()> {
        // Version 1 stops listing a process a moment before it has gone.
        let limit = retry::LIMIT.min(self.max_wait);
        let remove = || self.backend.remove_cgroup(directory);
        let removed = retry::call(&*self.backend, Errno::EBUSY, limit, remove);
        if_present(removed).map(drop).map_err(with_permission_hint)
    }

    /// Kills and removes a job or a step that nobody holds. The hierarchy must be locked.
    pub(super) fn kill_and_remove(&self, cgroup: &Path) -> Result<()> {
        let group = self.locate(cgroup)?;
        self.drain(&group, Leftovers::Kill, timeout::WHILE_LOCKED)?;
        self.transact(|journal| self.release_partition(journal, cgroup))?;
        self.remove_group(&group)
    }
}
