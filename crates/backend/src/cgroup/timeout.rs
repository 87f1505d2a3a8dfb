//! How long the hierarchy waits for each kind of event.

use std::time::Duration;

/// For the hierarchy's lock, which is held for a few writes at a time.
pub(super) const LOCK: Duration = Duration::from_secs(60);
/// For a step's processes to die. Freeing a terabyte of memory takes a while.
pub(super) const DRAIN: Duration = Duration::from_secs(60);
/// For anything that is awaited with the hierarchy locked.
pub(super) const WHILE_LOCKED: Duration = Duration::from_secs(5);
/// For each wait of a handle that is dropped.
pub(super) const DROP: Duration = Duration::from_millis(500);
/// For a cgroup's processes to stop.
pub(super) const FREEZE: Duration = Duration::from_millis(100);
