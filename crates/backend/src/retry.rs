//! Retrying calls for a limited time. The time is the sum of the pauses, so no clock is needed.

use std::path::Path;
use std::time::Duration;

use pinfold_topo_model::cgroup::FileNames;

use crate::Backend;
use crate::kernel::{Errno, OsResult};

/// How long to retry a call that fails only until the kernel has finished removing a cgroup.
pub(crate) const LIMIT: Duration = Duration::from_secs(5);

/// Growing pauses that add up to about `total`.
pub(crate) fn pauses(total: Duration) -> impl Iterator<Item = Duration> {
    let mut left = total;
    let mut pause = Duration::from_micros(250);
    std::iter::from_fn(move || {
        pause = (pause * 2).min(Duration::from_millis(200));
        left = left.checked_sub(pause)?;
        Some(pause)
    })
}

/// Repeats a call for about `limit` while it fails with `transient`.
pub(crate) fn call(
    backend: &dyn Backend,
    transient: Errno,
    limit: Duration,
    attempt: impl Fn() -> OsResult<()>,
) -> OsResult<()> {
    for pause in pauses(limit) {
        match attempt() {
            Err(error) if error.errno == transient => backend.sleep(pause),
            result => return result,
        }
    }
    attempt()
}

/// Writes a control file, and retries while a removed cgroup may be in the way.
///
/// The kernel takes some milliseconds to finish removing a cgroup. Until then, version 1 refuses to
/// shrink the parent's cpuset or quota, and version 2 refuses a sibling those CPUs as exclusive
/// ones.
pub(crate) fn write(
    backend: &dyn Backend,
    file: &Path,
    text: &str,
    limit: Duration,
) -> OsResult<()> {
    let transient =
        if file.ends_with("cpuset.cpus.exclusive") || file.ends_with(FileNames::V1.cpu_quota) {
            Errno::EINVAL
        } else {
            Errno::EBUSY
        };
    call(backend, transient, limit, || {
        backend.write_control(file, text)
    })
}
