//! Processes that the tasks leave behind, such as the program that a killed wrapper script started.
//!
//! The launcher adopts them, so that a failed job can end them too. It signals only its own
//! children, because a child's id cannot be reused before its parent has reaped it.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

pub(super) struct Orphans {
    /// Children from before the job, such as those of a shell that ran `exec pinfold`.
    inherited: BTreeSet<Pid>,
    living: BTreeSet<Pid>,
    terminated: BTreeSet<Pid>,
}

impl Orphans {
    /// Call it before the first task starts. Where children cannot be listed, none is adopted.
    pub(super) fn adopt() -> Self {
        let inherited = children().and_then(|children| {
            #[cfg(target_os = "linux")]
            nix::sys::prctl::set_child_subreaper(true)?;
            Ok(children)
        });
        Self {
            inherited: inherited.unwrap_or_default(),
            living: BTreeSet::new(),
            terminated: BTreeSet::new(),
        }
    }

    /// Reaps the orphans that have ended, and finds the new ones.
    pub(super) fn update(&mut self, tasks: impl Iterator<Item = pinfold::Pid>) {
        let mut known: BTreeSet<_> = tasks.map(|task| Pid::from_raw(task.0 as i32)).collect();
        known.extend(&self.inherited);
        // When an orphan ends, its children become ours, so look again.
        loop {
            self.living = &children().unwrap_or_default() - &known;
            let found = self.living.len();
            self.living.retain(|&pid| {
                waitpid(pid, Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive)
            });
            if self.living.len() == found {
                break;
            }
        }
        self.terminated.retain(|pid| self.living.contains(pid));
    }

    /// Sends each orphan one `SIGTERM`, or `SIGKILL` if `overdue`. Returns whether any is left.
    pub(super) fn end(&mut self, overdue: bool) -> bool {
        self.living.retain(|&pid| {
            let first = self.terminated.insert(pid).then_some(Signal::SIGTERM);
            let signal = overdue.then_some(Signal::SIGKILL).or(first);
            // This fails for a process that has changed its user, which is then not waited for.
            kill(pid, signal).is_ok()
        });
        !self.living.is_empty()
    }

    /// Kills the orphans and their descendants. It also waits for any that it may not kill.
    pub(super) fn kill_all(&mut self) {
        let mut pause = Duration::from_millis(1);
        loop {
            self.update(std::iter::empty());
            if self.living.is_empty() {
                return;
            }
            self.end(true);
            std::thread::sleep(pause);
            pause = Duration::from_secs(1).min(pause * 2);
        }
    }
}

fn children() -> io::Result<BTreeSet<Pid>> {
    // Adopted processes go to the main thread, which calls this.
    let list = std::fs::read_to_string("/proc/thread-self/children")?;
    Ok(list
        .split_whitespace()
        .filter_map(|pid| pid.parse().ok())
        .map(Pid::from_raw)
        .collect())
}
