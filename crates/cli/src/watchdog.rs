//! A process that outlives a killed `run --cgroup`, in order to kill its job and remove the
//! cgroups.
//!
//! The watchdog is this program again, with a hidden subcommand. It reads the path of the job's
//! cgroup from a pipe, and gets end-of-file only when the launcher dies.

use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use pinfold::cgroup::Hierarchy;

use crate::error::{Error, Result};

/// How long removing the cgroups is retried. A dying launcher may close the pipe before it releases
/// its locks, and a killed task may take time to exit.
const TIMEOUT: Duration = Duration::from_secs(60);

/// The launcher's handle. Dropping it kills the watchdog.
pub(crate) struct Watchdog(Child);

impl Watchdog {
    pub(crate) fn start(base: &Path) -> Result<Self> {
        // This path works even if the binary has been replaced. It also names the process `exe`, so
        // `killall pinfold` misses it. In its own process group, it gets no signal from the
        // terminal.
        let mut command = Command::new("/proc/self/exe");
        command.arg("watchdog").arg(base).process_group(0);
        let child = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn();
        child.map(Self).map_err(failed)
    }

    /// Tells the watchdog which cgroup to remove.
    pub(crate) fn guard(&mut self, job: &Path) -> Result<()> {
        let job = job.as_os_str().as_bytes();
        self.0
            .stdin
            .iter_mut()
            .try_for_each(|pipe| pipe.write_all(job))
            .map_err(failed)
    }
}

fn failed(error: io::Error) -> Error {
    Error::refused(format!(
        "cannot start the watchdog of the job's cgroups: {error}"
    ))
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[derive(clap::Args)]
pub(crate) struct Args {
    base: PathBuf,
}

impl Args {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let mut job = Vec::new();
        io::stdin().read_to_end(&mut job)?;
        let job = Path::new(OsStr::from_bytes(&job));
        let hierarchy = Hierarchy::under(pinfold::native_backend(), &self.base)?;
        let start = Instant::now();
        loop {
            let collected = hierarchy.collect();
            if !job.exists() {
                return Ok(ExitCode::SUCCESS);
            }
            if start.elapsed() > TIMEOUT {
                let kept = collected?.kept.into_iter().find(|(kept, _)| kept == job);
                return kept.map_or(Ok(ExitCode::FAILURE), |(_, error)| Err(error.into()));
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}
