//! Asking a service manager, through systemd's own programs.

use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use pinfold_backend::kernel::{Call, Errno, OsError, OsResult};

use crate::errno::During;
use crate::files;

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Manager {
    System,
    /// The manager of the user with this id.
    User(u32),
}

/// `NAME=VALUE` lines.
#[derive(Default)]
pub(super) struct Properties(String);

impl Properties {
    /// Empty for a property that is not set, or that this version of systemd does not have.
    pub(super) fn get(&self, name: &str) -> &str {
        let mut lines = self.0.lines();
        let value = lines.find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
        value.unwrap_or_default()
    }
}

impl Manager {
    /// Some properties of a unit, or else of the manager itself.
    pub(super) fn show(self, unit: Option<&str>, names: &[&str]) -> OsResult<Properties> {
        let names = names.join(",");
        let mut words = vec!["show", "--property", &names, "--"];
        words.extend(unit);
        self.run("systemctl", &words).map(Properties)
    }

    /// Moves the calling process to a new delegated scope. systemd removes it once it is empty,
    /// and stops it when the unit that it is `part_of` is stopped.
    pub(super) fn enter_scope(self, slice: Option<&str>, part_of: Option<&str>) -> OsResult<()> {
        let pid = std::process::id().to_string();
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let scope = format!("pinfold-{pid}-{:x}.scope", now.as_nanos());
        let mut properties = vec![
            vec!["PIDs", "au", "1", &pid],
            vec!["Delegate", "b", "true"],
            vec!["CollectMode", "s", "inactive-or-failed"],
        ];
        properties.extend(slice.map(|slice| vec!["Slice", "s", slice]));
        properties.extend(part_of.map(|unit| vec!["PartOf", "as", "1", unit]));
        let count = properties.len().to_string();
        let call: &[&[&str]] = &[
            &["--quiet", "--allow-interactive-authorization=no", "--"],
            &[
                "call",
                "org.freedesktop.systemd1",
                "/org/freedesktop/systemd1",
            ],
            &["org.freedesktop.systemd1.Manager", "StartTransientUnit"],
            &["ssa(sv)a(sa(sv))", &scope, "fail", &count],
            &properties.concat(),
            &["0"],
        ];
        self.run("busctl", &call.concat())?;

        // systemd answers once it has queued the job, and moves the process later.
        let asked = Instant::now();
        while !files::read("/proc/self/cgroup")?.contains(&scope) {
            if asked.elapsed() > TIMEOUT {
                return Err(OsError::new(Call::Delegate, scope, Errno::EAGAIN));
            }
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    fn run(self, program: &str, words: &[&str]) -> OsResult<String> {
        let output = Command::new(program)
            .arg(match self {
                Self::System => "--system",
                Self::User(_) => "--user",
            })
            .args(words)
            .stdin(Stdio::null())
            .output()
            .during(Call::Exec, program)?;
        if !output.status.success() {
            let stderr = String::from_utf8_lossy(&output.stderr);
            let subject = format_args!("{:?}", stderr.trim());
            return Err(OsError::new(Call::Delegate, subject, Errno::EACCES));
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}
