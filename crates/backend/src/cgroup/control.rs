//! Signalling, freezing and thawing all the processes of a group.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::group::Group;
use super::pins::if_alive;
use super::tree::{Result, Tree, explain, if_present, read_counter};
use super::{CgroupError, patience};
use crate::kernel::Access;
use crate::{Pid, Signal};

/// How often to look for processes that were forked while the others were signalled.
const MOST_PASSES: u32 = 16;

impl Tree {
    /// A listing misses a process that is forked while its parent exits, so this ends only when two
    /// in a row agree. If any but the first finds a new process, the group is frozen for the rest,
    /// since processes can fork faster than they can be listed.
    pub(super) fn signal(&self, group: &Group, signal: Signal) -> Result<()> {
        let caller = self.backend.current_process();
        let mut seen = BTreeSet::from([caller]);
        let (mut outcome, mut froze) = (Ok(()), false);
        let mut passes = || -> Result<()> {
            let mut previous = None;
            for pass in 0..MOST_PASSES {
                let mut processes = self.processes(group)?;
                let holds_caller = processes.contains(&caller);
                if signal == Signal::KILL && !holds_caller && self.kill_at_once(group)? {
                    break;
                }
                let agrees = previous.replace(processes.clone()).as_ref() == Some(&processes);
                if agrees && !(processes.is_empty() && self.is_populated(group)?) {
                    break;
                }
                processes.retain(|&process| seen.insert(process));
                if processes.is_empty() {
                    continue;
                }
                outcome = outcome.clone().and(self.send(group, &processes, signal));
                if pass > 0 && !holds_caller && self.can_freeze_briefly(group)? {
                    froze = true;
                    self.freeze(group)?;
                }
            }
            Ok(())
        };
        let passed = passes();
        if froze {
            self.set_frozen(group, false)?;
        }
        passed.and(outcome)
    }

    /// Returns false where there is no `cgroup.kill`.
    pub(super) fn kill_at_once(&self, group: &Group) -> Result<bool> {
        let kill = || {
            self.backend
                .write_control(&group.path.join("cgroup.kill"), "1")
        };
        Ok(self.is_v2() && if_present(kill()).map_err(explain)?.is_some())
    }

    /// Signals these processes of a group, going on after a failure.
    pub(super) fn send(&self, group: &Group, processes: &[Pid], signal: Signal) -> Result<()> {
        let mut outcome = Ok(());
        for &process in processes {
            outcome = outcome.and(if_alive(self.backend.signal(process, signal)).map(drop));
        }
        outcome?;
        match (&group.tracker, self.freezer_home()) {
            (Some(tracker), Some(home)) if signal == Signal::KILL => {
                self.let_die(tracker, home, processes)
            }
            _ => Ok(()),
        }
    }

    /// Version 1 keeps a frozen process from dying. Moving it out thaws it alone, even in a job
    /// that must stay frozen.
    fn let_die(&self, tracker: &Path, home: &Path, killed: &[Pid]) -> Result<()> {
        for cgroup in self.subtree(tracker)? {
            if self.freezer_state(&cgroup)? == "THAWED" {
                continue;
            }
            let mut members = self.members(&cgroup)?;
            members.retain(|process| killed.binary_search(process).is_ok());
            for process in members {
                self.attach(home, process)?;
            }
        }
        Ok(())
    }

    fn freezer_state(&self, tracker: &Path) -> Result<String> {
        let state = if_present(self.backend.read_control(&tracker.join("freezer.state")))?;
        Ok(state.unwrap_or_else(|| "THAWED".to_owned()))
    }

    /// The file to write, with its texts for thawed and frozen.
    fn freezer(group: &Group) -> (PathBuf, [&'static str; 2]) {
        match &group.tracker {
            Some(tracker) => (tracker.join("freezer.state"), ["THAWED", "FROZEN"]),
            None => (group.path.join("cgroup.freeze"), ["0", "1"]),
        }
    }

    /// Whether there is a freezer, and thawing afterwards would undo nobody's freeze.
    fn can_freeze_briefly(&self, group: &Group) -> Result<bool> {
        let (file, [thawed, _]) = Self::freezer(group);
        Ok(if_present(self.backend.read_control(&file))?.as_deref() == Some(thawed))
    }

    pub(super) fn set_frozen(&self, group: &Group, frozen: bool) -> Result<()> {
        let (file, texts) = Self::freezer(group);
        let lock = || (self.backend).lock_cgroup(&file, Access::Exclusive, patience::BRIEF);
        // See `freeze_again`.
        let _lock = match group.tracker {
            Some(_) if !frozen => Some(lock()?),
            _ => None,
        };
        let written = self
            .backend
            .write_control(&file, texts[usize::from(frozen)]);
        if if_present(written).map_err(explain)?.is_none() {
            self.backend.is_marked(&group.path)?;
            return Err(CgroupError::NoFreezer(group.path.clone()).into());
        }
        Ok(())
    }

    pub(super) fn freeze(&self, group: &Group) -> Result<()> {
        let own = self.whereabouts(self.backend.current_process())?;
        let holds_caller = |directory| own.iter().any(|own| own.starts_with(directory));
        if group.directories().any(holds_caller) {
            return Err(CgroupError::HoldsCaller(group.path.clone()).into());
        }
        self.set_frozen(group, true)?;
        for pause in patience::pauses(patience::FREEZE) {
            // The freeze is under way whether or not it can be watched.
            if self.is_frozen(group) != Ok(false) {
                break;
            }
            self.backend.sleep(pause);
        }
        Ok(())
    }

    pub(super) fn is_frozen(&self, group: &Group) -> Result<bool> {
        match &group.tracker {
            Some(tracker) => match &*self.freezer_state(tracker)? {
                "FREEZING" => self.freeze_again(tracker).map(|()| false),
                state => Ok(state == "FROZEN"),
            },
            None if self.is_v2() => {
                let events = group.path.join("cgroup.events");
                Ok(read_counter(&*self.backend, &events, "frozen")? == Some(1))
            }
            None => Ok(false),
        }
    }

    /// Version 1 tells each process once to stop, and one that is busy in a file system such as 9p
    /// can miss that for good. Writing the state again tells it again. The lock keeps this from
    /// undoing a thaw.
    fn freeze_again(&self, tracker: &Path) -> Result<()> {
        for cgroup in tracker.ancestors() {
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

    /// As `is_frozen`, and on version 1 also while it is still freezing.
    pub(super) fn stops_newcomers(&self, group: &Group) -> Result<bool> {
        match &group.tracker {
            Some(tracker) => Ok(self.freezer_state(tracker)? != "THAWED"),
            None => self.is_frozen(group),
        }
    }
}
