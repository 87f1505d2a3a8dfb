//! Signalling all the processes of a cgroup.

use std::collections::BTreeSet;

use super::files::{if_present, with_permission_hint};
use super::group::Group;
use super::tree::Tree;
use crate::error::Result;
use crate::kernel::unless_gone;
use crate::{Pid, Signal};

/// The most passes that look for processes that were forked while the others were being signalled.
const MAX_PASSES: u32 = 16;

impl Tree {
    pub(super) fn signal(&self, group: &Group, signal: Signal) -> Result<()> {
        let mut froze = false;
        let outcome = self.signal_until_stable(group, signal, &mut froze);
        if froze {
            self.set_frozen(group, false)?;
        }
        outcome
    }

    /// A listing misses a process that is forked while its parent exits, so this ends only when two
    /// listings in a row agree. Processes can fork faster than they can be listed. So if a later
    /// listing finds a new process, this freezes the cgroup and sets `froze`.
    fn signal_until_stable(&self, group: &Group, signal: Signal, froze: &mut bool) -> Result<()> {
        let caller = self.backend.current_process();
        let mut seen = BTreeSet::from([caller]);
        let (mut outcome, mut previous) = (Ok(()), None);
        for pass in 0..MAX_PASSES {
            let mut processes = self.processes(group)?;
            let holds_caller = processes.contains(&caller);
            if signal == Signal::KILL && !holds_caller && self.write_kill_file(group)? {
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
            outcome = outcome.and(self.send(group, &processes, signal));
            if pass > 0 && !holds_caller && self.can_freeze_briefly(group)? {
                *froze = true;
                self.freeze(group)?;
            }
        }
        outcome
    }

    /// Kills all processes through `cgroup.kill`. Returns false if the kernel has no such file.
    pub(super) fn write_kill_file(&self, group: &Group) -> Result<bool> {
        let kill = || {
            self.backend
                .write_control(&group.path.join("cgroup.kill"), "1")
        };
        Ok(self.is_v2() && if_present(kill()).map_err(with_permission_hint)?.is_some())
    }

    /// Signals these processes of a cgroup, going on after a failure.
    pub(super) fn send(&self, group: &Group, processes: &[Pid], signal: Signal) -> Result<()> {
        let mut outcome = Ok(());
        for &process in processes {
            outcome = outcome.and(unless_gone(self.backend.signal(process, signal)).map(drop));
        }
        outcome?;
        match (&group.freezer, self.callers_freezer()) {
            (Some(freezer), Some(callers_cgroup)) if signal == Signal::KILL => {
                self.thaw_killed(freezer, callers_cgroup, processes)
            }
            _ => Ok(()),
        }
    }
}
