//! Bounded waiting, without a clock.

use std::path::Path;
use std::time::Duration;

use crate::Backend;
use crate::kernel::{Errno, OsResult};

/// For the hierarchy's lock, which is held for a few writes at a time.
pub(super) const LOCK: Duration = Duration::from_secs(60);
/// For a step's processes to die. Giving back a terabyte takes a while.
pub(super) const DRAIN: Duration = Duration::from_secs(60);
/// For anything that is awaited with the hierarchy locked.
pub(super) const BRIEF: Duration = Duration::from_secs(5);
/// For each wait of a handle that is dropped.
pub(super) const DROP: Duration = Duration::from_millis(500);
/// For a group's processes to stop.
pub(super) const FREEZE: Duration = Duration::from_millis(100);

/// Growing pauses that add up to about `total`.
pub(super) fn pauses(total: Duration) -> impl Iterator<Item = Duration> {
    let mut left = total;
    let mut pause = Duration::from_micros(250);
    std::iter::from_fn(move || {
        pause = (pause * 2).min(Duration::from_millis(200));
        left = left.checked_sub(pause)?;
        Some(pause)
    })
}

/// Repeats a call for a while if it fails with `transient`.
pub(super) fn retry(
    backend: &dyn Backend,
    transient: Errno,
    limit: Duration,
    call: impl Fn() -> OsResult<()>,
) -> OsResult<()> {
    for pause in pauses(limit) {
        match call() {
            Err(error) if error.errno == transient => backend.sleep(pause),
            result => return result,
        }
    }
    call()
}

/// Writes a control file. A removed group lingers for some milliseconds. Until it has gone it keeps
/// its parent's cpuset and quota from shrinking (version 1), and its siblings from claiming its CPUs
/// (version 2).
pub(super) fn write_within(
    backend: &dyn Backend,
    file: &Path,
    text: &str,
    limit: Duration,
) -> OsResult<()> {
    let transient = if file.ends_with("cpuset.cpus.exclusive") || file.ends_with("cpu.cfs_quota_us")
    {
        Errno::EINVAL
    } else {
        Errno::EBUSY
    };
    retry(backend, transient, limit, || {
        backend.write_control(file, text)
    })
}

pub(crate) fn write_patiently(backend: &dyn Backend, file: &Path, text: &str) -> OsResult<()> {
    write_within(backend, file, text, BRIEF)
}
