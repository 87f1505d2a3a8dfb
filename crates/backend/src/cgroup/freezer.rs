//! Freezing and thawing all the processes of a cgroup.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::files::{if_present, read_counter, with_permission_hint};
use super::group::Group;
use super::tree::Tree;
use super::{CgroupError, timeout};
use crate::error::Result;
use crate::kernel::Access;
use crate::{Pid, retry};

impl Tree {
    /// On version 1 a frozen process does not die until it is thawed. Moving the killed processes
    /// out thaws only them, so the rest of the job stays frozen.
    pub(super) fn thaw_killed(
        &self,
        freezer: &Path,
        callers_cgroup: &Path,
        killed: &[Pid],
    ) -> Result<()> {
        for cgroup in self.subtree(freezer)? {
            if self.freezer_state(&cgroup)? == "THAWED" {
                continue;
            }
            let mut members = self.members(&cgroup)?;
            members.retain(|process| killed.binary_search(process).is_ok());
            for process in members {
                self.attach(callers_cgroup, process)?;
            }
        }
        Ok(())
    }

    fn freezer_state(&self, freezer: &Path) -> Result<String> {
        let state = if_present(self.backend.read_control(&freezer.join("freezer.state")))?;
        Ok(state.unwrap_or_else(|| "THAWED".to_owned()))
    }

    /// The freezer's control file, with its texts for thawed and frozen.
    fn freezer_file(group: &Group) -> (PathBuf, [&'static str; 2]) {
        match &group.freezer {
            Some(freezer) => (freezer.join("freezer.state"), ["THAWED", "FROZEN"]),
            None => (group.path.join("cgroup.freeze"), ["0", "1"]),
        }
    }

    /// Whether the cgroup has a freezer and is not frozen, so that thawing it later undoes nobody's
    /// freeze.
    pub(super) fn can_freeze_briefly(&self, group: &Group) -> Result<bool> {
        let (file, [thawed, _]) = Self::freezer_file(group);
        Ok(if_present(self.backend.read_control(&file))?.as_deref() == Some(thawed))
    }

    pub(super) fn set_frozen(&self, group: &Group, frozen: bool) -> Result<()> {
        let (file, texts) = Self::freezer_file(group);
        let lock = || (self.backend).lock_cgroup(&file, Access::Exclusive, timeout::WHILE_LOCKED);
        // See `freeze_again`.
        let _lock = match group.freezer {
            Some(_) if !frozen => Some(lock()?),
            _ => None,
        };
        let written = self
            .backend
            .write_control(&file, texts[usize::from(frozen)]);
        if if_present(written).map_err(with_permission_hint)?.is_none() {
            self.backend.is_marked(&group.path)?;
            return Err(CgroupError::NoFreezer(group.path.clone()).into());
        }
        Ok(())
    }

    pub(super) fn freeze(&self, group: &Group) -> Result<()> {
        let own = self.cgroups_of(self.backend.current_process())?;
        let holds_caller = |directory| own.iter().any(|own| own.starts_with(directory));
        if group.directories().any(holds_caller) {
            return Err(CgroupError::HoldsCaller(group.path.clone()).into());
        }
        self.set_frozen(group, true)?;
        for pause in retry::pauses(timeout::FREEZE) {
            // A failed read is no error, since the freeze has been started.
            if self.is_frozen(group) != Ok(false) {
                break;
            }
            self.backend.sleep(pause);
        }
        Ok(())
    }

    pub(super) fn is_frozen(&self, group: &Group) -> Result<bool> {
        match &group.freezer {
            Some(freezer) => match &*self.freezer_state(freezer)? {
                "FREEZING" => self.freeze_again(freezer).map(|()| false),
                state => Ok(state == "FROZEN"),
            },
            None if self.is_v2() => {
                let events = group.path.join("cgroup.events");
                Ok(read_counter(&*self.backend, &events, "frozen")? == Some(1))
            }
            None => Ok(false),
        }
    }

    /// Version 1 tells each process only once to stop, and a process that is busy in a file system
    /// such as 9p can miss that. Writing the state again repeats the request. The lock keeps this
    /// write from undoing a concurrent thaw.
    fn freeze_again(&self, freezer: &Path) -> Result<()> {
        for cgroup in freezer.ancestors() {
            let file = cgroup.join("freezer.state");
            let lock = self
                .backend
                .lock_cgroup(&file, Access::Exclusive, Duration::ZERO);
            if lock.is_err() || !self.backend.is_marked(cgroup)? {
                break;
            }
            if self.read::<u8>(&cgroup.join("freezer.self_freezing"))? == 1 {
                return self.write(&file, "FROZEN");
            }
        }
        Ok(())
    }

    /// Whether a process that joined the cgroup would stop.
    pub(super) fn is_freezing_or_frozen(&self, group: &Group) -> Result<bool> {
        match &group.freezer {
            Some(freezer) => Ok(self.freezer_state(freezer)? != "THAWED"),
            None => self.is_frozen(group),
        }
    }
}
