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
pub(super) fn persist(
    backend: &dyn Backend,
    transient: Errno,
    call: impl Fn() -> OsResult<()>,
) -> OsResult<()> {
    for pause in pauses(BRIEF) {
        match call() {
            Err(error) if error.errno == transient => backend.sleep(pause),
            result => return result,
        }
    }
    call()
}

/// Writes a control file. A removed cpuset lingers for some milliseconds, and until it has gone it
/// keeps its parent from shrinking (version 1) and its siblings from claiming its CPUs (version 2).
pub(crate) fn write_patiently(backend: &dyn Backend, file: &Path, text: &str) -> OsResult<()> {
    let transient = if file.ends_with("cpuset.cpus.exclusive") {
        Errno::EINVAL
    } else {
        Errno::EBUSY
    };
    persist(backend, transient, || backend.write_control(file, text))
}
