//! Makes a grant last exactly as long as the job's processes.
//!
//! A killed launcher can do nothing for its job, so it splits in two. The *front* is the process
//! that the user started: it passes on signals and gives the exit status. Its child, the *keeper*,
//! starts the tasks, adopts whatever they leave behind, and keeps the lease until the last of those
//! has ended. Each takes over if the other is killed.

use std::ffi::CString;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use pinfold::ledger_file::KEEPER;
use pinfold::settings::Verbosity;
use pinfold::{Linux, Pid, Signal};

use super::orphans::Orphans;
use super::signals::Signals;
use super::supervision::{Ending, Supervision};
use crate::error::{Error, Result};
use crate::settings::tell;
use crate::watchdog::Watchdog;
use pinfold::run::Run;

/// The keeper's end of its connection to the front. The front writes the number of each signal that
/// the terminal raised, before it passes that signal on.
pub(super) struct Front {
    line: UnixStream,
    typed: Vec<u8>,
    gone: bool,
}

impl Front {
    pub(super) fn as_fd(&self) -> BorrowedFd<'_> {
        self.line.as_fd()
    }

    pub(super) fn is_gone(&mut self) -> bool {
        let read = self.line.read_to_end(&mut self.typed);
        self.gone |= !read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        self.gone
    }

    /// Whether the front had this signal from the terminal.
    pub(super) fn was_typed(&mut self, signal: Signal) -> bool {
        self.is_gone();
        let count = self.typed.len();
        self.typed.retain(|&typed| i32::from(typed) != signal.0);
        self.typed.len() < count
    }
}

/// Runs a job that is in the ledger.
pub(super) fn run(
    job: Run,
    watchdog: Option<Watchdog>,
    grace: Duration,
    label: bool,
) -> Result<ExitCode> {
    let orphans = Orphans::adopt();
    let (near, mut far) = UnixStream::pair()?;
    let front = match Linux::new().fork() {
        Ok(Some(keeper)) => {
            drop(far);
            return be_the_front(keeper, near, orphans, (job, watchdog));
        }
        Ok(None) => {
            drop(near);
            // No task starts until the front is ready to pass signals on.
            far.read_exact(&mut [0])?;
            far.set_nonblocking(true)?;
            let _ = CString::new(KEEPER).map(|name| nix::sys::prctl::set_name(&name));
            Some(Front {
                line: far,
                typed: Vec::new(),
                gone: false,
            })
        }
        Err(error) => {
            tell(
                Verbosity::Verbose,
                format_args!("the job has no keeper: {error}"),
            );
            None
        }
    };
    be_the_keeper(job, watchdog, grace, label, front)
}

fn be_the_keeper(
    run: Run,
    watchdog: Option<Watchdog>,
    grace: Duration,
    label: bool,
    front: Option<Front>,
) -> Result<ExitCode> {
    let mut line = front
        .as_ref()
        .map(|front| front.line.try_clone())
        .transpose()?;
    let (stop, keep_going) = io::pipe()?;
    let ending = thread::scope(|scope| {
        let (job, stop) = (&run, stop.as_fd());
        let keep = move |tasks: Vec<Pid>| {
            let keep = move || job.keep(&tasks, true, stop);
            thread::Builder::new().spawn_scoped(scope, keep).map(drop)
        };
        let ended = Supervision::new(grace, label, front).and_then(|tasks| tasks.run(job, keep));
        let ending = ended.unwrap_or_else(|error| {
            error.report();
            Ending {
                status: error.status(true),
                interrupted: false,
            }
        });
        job.end()
            .unwrap_or_else(|error| Error::from(error).report());
        drop(watchdog);
        if let Some(mut line) = line.take_if(|_| reap(Some(WaitPidFlag::WNOHANG))) {
            let _ = Linux::new().detach();
            let _ = line.write_all(&report(ending, true));
            reap(None);
        }
        drop(keep_going);
        ending
    });
    drop(run);
    Ok(match line {
        Some(mut line) => line
            .write_all(&report(ending, false))
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS),
        None => ending.into_exit(),
    })
}

/// The keeper's last word to the front.
fn report(ending: Ending, lingers: bool) -> [u8; 3] {
    [ending.status, ending.interrupted.into(), lingers.into()]
}

/// Reaps the children that end, and says whether any is left.
fn reap(flags: Option<WaitPidFlag>) -> bool {
    loop {
        match waitpid(None, flags) {
            Ok(WaitStatus::StillAlive) => return true,
            Err(Errno::ECHILD) => return false,
            _ => {}
        }
    }
}

/// `held` is the front's copy of what the keeper must end.
fn be_the_front(
    keeper: Pid,
    mut line: UnixStream,
    mut orphans: Orphans,
    held: (Run, Option<Watchdog>),
) -> Result<ExitCode> {
    let held = std::mem::ManuallyDrop::new(held);
    let child = nix::unistd::Pid::from_raw(keeper.0 as i32);
    let mut signals = Signals::catch()?;
    let _ = line.write_all(&[0]);
    while !signals.wait(Some(line.as_fd()), None)? {
        for received in signals.take() {
            if received.typed {
                let _ = line.write_all(&[received.signal.0 as u8]);
            }
            let _ = received
                .signal
                .0
                .try_into()
                .and_then(|signal| kill(child, Some(signal)));
        }
        orphans.update([keeper].into_iter());
    }
    drop(signals);
    let mut report = [0; 3];
    if line.read_exact(&mut report).is_ok() {
        let [status, interrupted, lingers] = report;
        if lingers == 0 {
            let _ = waitpid(child, None);
        }
        return Ok(Ending {
            status,
            interrupted: interrupted != 0,
        }
        .into_exit());
    }

    let end = waitpid(child, None);
    orphans.kill_all();
    drop(std::mem::ManuallyDrop::into_inner(held));
    if let Ok(WaitStatus::Signaled(_, signal, _)) = end {
        let _ = signal_hook::low_level::emulate_default_handler(signal as i32);
    }
    Ok(ExitCode::from(125))
}
