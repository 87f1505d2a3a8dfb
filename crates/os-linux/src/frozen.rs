//! Killing a child that is frozen before it can exec. `spawn` would otherwise block until the
//! cgroup is thawed.

use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};

use crate::before_exec::ReportReader;
use crate::files;

const INTERVAL: Duration = Duration::from_millis(100);

/// Runs `spawn`, and kills its child if one of `cgroups` is frozen meanwhile. Returns that cgroup.
pub(crate) fn kill_if_frozen<'c, T>(
    cgroups: &'c [PathBuf],
    report_reader: &ReportReader,
    spawn: impl FnOnce() -> T,
) -> (T, Option<&'c PathBuf>) {
    if cgroups.is_empty() {
        return (spawn(), None);
    }
    let is_frozen = |cgroup: &&PathBuf| {
        files::read(cgroup.join("cgroup.events")).is_ok_and(|events| events.contains("frozen 1"))
    };
    let (spawning, spawned) = mpsc::channel::<()>();
    let watch = move || {
        while spawned.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
            if let Some(cgroup) = cgroups.iter().find(is_frozen)
                && let Some(child) = report_reader.child()
            {
                return kill(child, Signal::SIGKILL).ok().map(|()| cgroup);
            }
        }
        None
    };
    thread::scope(|scope| {
        // A process whose children go to another pid namespace cannot start threads. So if the
        // watcher starts, the id that the child reports is valid in our namespace.
        let watcher = thread::Builder::new().spawn_scoped(scope, watch);
        let outcome = spawn();
        drop(spawning);
        (
            outcome,
            watcher.ok().and_then(|watcher| watcher.join().ok()?),
        )
    })
}
