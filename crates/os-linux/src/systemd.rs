//! Getting a cgroup of our own from systemd, which must be the only writer of all others.

use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use pinfold_backend::kernel::{Call, Errno, OsError, OsResult};

use crate::cgroup_fs::c_path;
use crate::errno::During;
use crate::{files, sys};

const PATIENCE: Duration = Duration::from_secs(30);

/// Whether systemd manages a cgroup. It marks the units that it has delegated; without a mark on
/// the nearest unit, the cgroup is still its own.
pub(crate) fn owns(cgroup: &Path) -> bool {
    let is_delegated = |unit: &Path| {
        // A user's manager is delegated to, but is systemd again.
        let is_manager = unit
            .file_name()
            .is_some_and(|name| name.to_string_lossy().starts_with("user@"));
        let marks = [c"user.delegate", c"trusted.delegate"];
        !is_manager
            && c_path(unit).is_ok_and(|unit| marks.iter().any(|mark| sys::has_flag(&unit, mark)))
    };
    let nearest_unit = cgroup
        .ancestors()
        .find(|group| is_unit(group, "scope") || is_unit(group, "service"));
    Path::new("/run/systemd/system").is_dir() && !nearest_unit.is_some_and(is_delegated)
}

fn is_unit(cgroup: &Path, kind: &str) -> bool {
    cgroup
        .extension()
        .is_some_and(|extension| extension == kind)
}

/// Moves the calling process to a new scope, which systemd removes once it is empty.
pub(crate) fn enter_delegated_scope(cgroup: &Path) -> OsResult<()> {
    let pid = std::process::id().to_string();
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let scope = format!("pinfold-{pid}-{:x}.scope", now.as_nanos());
    let mut properties = vec![
        vec!["PIDs", "au", "1", &pid],
        vec!["Delegate", "b", "true"],
        vec!["CollectMode", "s", "inactive-or-failed"],
    ];
    // Staying in the slice keeps the job under the slice's limits. A user's manager has its own.
    let slice = cgroup
        .ancestors()
        .filter(|group| is_unit(group, "slice"))
        .find_map(|slice| slice.file_name()?.to_str());
    let in_user_manager = cgroup.to_string_lossy().contains("/user@");
    if let Some(slice) = slice.filter(|_| sys::is_root() != in_user_manager) {
        properties.push(vec!["Slice", "s", slice]);
    }
    let output = Command::new("busctl")
        .arg(if sys::is_root() { "--system" } else { "--user" })
        .args([
            "--quiet",
            "--allow-interactive-authorization=no",
            "--",
            "call",
        ])
        .args([
            "org.freedesktop.systemd1",
            "/org/freedesktop/systemd1",
            "org.freedesktop.systemd1.Manager",
        ])
        .args([
            "StartTransientUnit",
            "ssa(sv)a(sa(sv))",
            &scope,
            "fail",
            &properties.len().to_string(),
        ])
        .args(properties.concat())
        .arg("0")
        .stdin(Stdio::null())
        .output()
        .during(Call::Exec, "busctl")?;
    if !output.status.success() {
        let complaint = String::from_utf8_lossy(&output.stderr);
        return Err(OsError::new(
            Call::Delegate,
            format_args!("{:?}", complaint.trim()),
            Errno::EACCES,
        ));
    }
    // systemd answers once it has queued the job, and moves the process later.
    let asked = Instant::now();
    while !files::read("/proc/self/cgroup")?.contains(&scope) {
        if asked.elapsed() > PATIENCE {
            return Err(OsError::new(Call::Delegate, scope, Errno::EAGAIN));
        }
        thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}
