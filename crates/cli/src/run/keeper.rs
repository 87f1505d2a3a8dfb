//! Makes a grant last exactly as long as the job's processes.
//!
//! A killed process cannot clean up after its job, so `run` forks. The *launcher* is the process
//! that the user started: it forwards signals and gives the exit status. Its child, the *keeper*,
//! starts the tasks, adopts the processes that they leave behind, and holds the lease until the
//! last of those has ended. If either is killed, the other ends the job.

use std::io::{self, Read, Write};
use std::mem::ManuallyDrop;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use pinfold::run::Run;
use pinfold::settings::Verbosity;
use pinfold::{Linux, Pid};

use super::launcher_link::LauncherLink;
use super::orphans::Orphans;
use super::signals::Signals;
use super::supervision::{JobExit, Supervision};
use crate::admission::name_this_process_keeper;
use crate::error::{Error, Result, Status};
use crate::messages::tell;
use crate::watchdog::Watchdog;

/// Runs a job that is in the ledger.
pub(super) fn run(
    job: Run,
    watchdog: Option<Watchdog>,
    grace: Duration,
    label: bool,
) -> Result<ExitCode> {
    let orphans = Orphans::adopt();
    let (launcher_end, keeper_end) = UnixStream::pair()?;
    let launcher = match Linux::new().fork() {
        Ok(Some(keeper)) => {
            drop(keeper_end);
            return run_launcher(keeper, launcher_end, orphans, (job, watchdog));
        }
        Ok(None) => {
            drop(launcher_end);
            let link = LauncherLink::connect(keeper_end)?;
            name_this_process_keeper();
            Some(link)
        }
        Err(error) => {
            tell(
                Verbosity::Verbose,
                format_args!("the job has no keeper: {error}"),
            );
            None
        }
    };
    run_keeper(job, watchdog, grace, label, launcher)
}

fn run_keeper(
    run: Run,
    watchdog: Option<Watchdog>,
    grace: Duration,
    label: bool,
    launcher: Option<LauncherLink>,
) -> Result<ExitCode> {
    let mut socket = launcher
        .as_ref()
        .map(LauncherLink::clone_socket)
        .transpose()?;
    // A thread maintains the job's entry in the ledger until `keep_going` is closed.
    let (stop, keep_going) = io::pipe()?;
    let exit = thread::scope(|scope| {
        let (job, stop) = (&run, stop.as_fd());
        let keep = move |tasks: Vec<Pid>| {
            let keep = move || job.keep(&tasks, true, stop);
            thread::Builder::new().spawn_scoped(scope, keep).map(drop)
        };
        let ended = Supervision::new(grace, label, launcher).and_then(|tasks| tasks.run(job, keep));
        let exit = ended.unwrap_or_else(|error| {
            error.report();
            JobExit {
                status: error.status.of_wrapper() as u8,
                interrupted: false,
            }
        });
        job.end()
            .unwrap_or_else(|error| Error::from(error).report());
        drop(watchdog);
        // If processes outlive the tasks, let the launcher exit, and hold the lease until they end.
        if let Some(mut socket) = socket.take_if(|_| reap(Some(WaitPidFlag::WNOHANG))) {
            let _ = Linux::new().detach();
            let _ = socket.write_all(&report(exit, true));
            reap(None);
        }
        drop(keep_going);
        exit
    });
    drop(run);
    Ok(match socket {
        Some(mut socket) => socket
            .write_all(&report(exit, false))
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS),
        None => exit.into_exit(),
    })
}

/// The keeper's last message to the launcher. `lingers` says that the keeper stays alive for
/// processes that the tasks left behind.
fn report(exit: JobExit, lingers: bool) -> [u8; 3] {
    [exit.status, exit.interrupted.into(), lingers.into()]
}

/// Reaps children until none is left or, with `WNOHANG`, none has ended. Returns whether any is
/// left.
fn reap(flags: Option<WaitPidFlag>) -> bool {
    loop {
        match waitpid(None, flags) {
            Ok(WaitStatus::StillAlive) => return true,
            Err(Errno::ECHILD) => return false,
            _ => {}
        }
    }
}

/// `held` is this process's copy of the job. Dropping it ends the job, so it is only dropped if the
/// keeper is killed.
fn run_launcher(
    keeper: Pid,
    mut socket: UnixStream,
    mut orphans: Orphans,
    held: (Run, Option<Watchdog>),
) -> Result<ExitCode> {
    let held = ManuallyDrop::new(held);
    let child = nix::unistd::Pid::from_raw(keeper.0 as i32);
    let mut signals = Signals::catch()?;
    let _ = socket.write_all(&[0]);
    while !signals.wait(Some(socket.as_fd()), None)? {
        for received in signals.take() {
            if received.from_terminal {
                let _ = socket.write_all(&[received.signal.0 as u8]);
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
    if socket.read_exact(&mut report).is_ok() {
        let [status, interrupted, lingers] = report;
        if lingers == 0 {
            let _ = waitpid(child, None);
        }
        return Ok(JobExit {
            status,
            interrupted: interrupted != 0,
        }
        .into_exit());
    }

    // The keeper died without a report.
    let end = waitpid(child, None);
    orphans.kill_all();
    drop(ManuallyDrop::into_inner(held));
    if let Ok(WaitStatus::Signaled(_, signal, _)) = end {
        let _ = signal_hook::low_level::emulate_default_handler(signal as i32);
    }
    Ok(ExitCode::from(Status::WrapperFailed as u8))
}
