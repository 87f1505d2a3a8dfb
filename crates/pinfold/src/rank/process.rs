//! Reading this process's ancestors from `/proc`, to find its launcher.

use std::io::ErrorKind;
use std::{fs, iter};

use pinfold_backend::Pid;
use pinfold_launchers::Launcher;

use crate::environment::Lookup;

/// A process of this host.
pub(super) struct Process {
    pub(super) pid: Pid,
    /// The variables that it started with; `None` if it is another user's.
    environment: Option<Vec<u8>>,
}

impl Process {
    /// `None` if there is no such process. A parent outside the pid namespace has id 0, so it is
    /// `None`.
    fn new(pid: Pid) -> Option<Self> {
        let environment = match fs::read(format!("/proc/{pid}/environ")) {
            Err(error) if error.kind() != ErrorKind::PermissionDenied => return None,
            read => read.ok(),
        };
        Some(Self { pid, environment })
    }

    /// The caller's parent, then that one's, and so on. Each is read only when it is reached.
    pub(super) fn ancestors() -> impl Iterator<Item = Self> {
        let mut last = None;
        iter::from_fn(move || {
            let process = Self::new(last.map_or_else(own_parent, parent)?)?;
            last = Some(process.pid);
            Some(process)
        })
    }

    /// The launcher's process: the nearest ancestor that did not start with this rank's variables.
    /// That skips wrapper scripts.
    pub(super) fn of_launcher(launcher: Launcher, variable: Lookup) -> Option<Self> {
        Self::ancestors().find(|process| !process.is_rank(launcher, variable))
    }

    /// Whether it started with the rank that `variable` gives.
    pub(super) fn is_rank(&self, launcher: Launcher, variable: Lookup) -> bool {
        let [local_rank, count, ..] = launcher.variables();
        // A job script may have given torchrun itself a LOCAL_RANK.
        let names = [local_rank, count, "TORCHELASTIC_RUN_ID"];
        let names = &names[..2 + usize::from(launcher == Launcher::Torchrun)];
        variable(local_rank).is_some()
            && names
                .iter()
                .all(|name| self.variable(name) == variable(name))
    }

    pub(super) fn is_readable(&self) -> bool {
        self.environment.is_some()
    }

    /// The value that a variable had when it started.
    pub(super) fn variable(&self, name: &str) -> Option<String> {
        let mut entries = self.environment.as_ref()?.split(|&byte| byte == 0);
        let value =
            entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
        String::from_utf8(value?.to_vec()).ok()
    }
}

pub(super) fn parent(process: Pid) -> Option<Pid> {
    let status = read(process, "status");
    let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"));
    parent?.trim().parse().ok().map(Pid)
}

/// One of a process's files in /proc; empty if it cannot be read.
pub(super) fn read(process: Pid, file: &str) -> String {
    let bytes = fs::read(format!("/proc/{process}/{file}"));
    String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
}

fn own_parent() -> Option<Pid> {
    #[cfg(unix)]
    return Some(Pid(std::os::unix::process::parent_id()));
    #[cfg(not(unix))]
    None
}
