//! Starting, waiting for and signalling children.

use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, Command, ExitStatus};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::{io, thread};

use nix::sys::wait::{Id, WaitPidFlag, waitid};
use pinfold_backend::kernel::{
    Call, Errno, OsError, OsResult, Pipes, Process, Processes, Setup, Started, Threads,
};
use pinfold_backend::{Exit, Pid, Signal};

use crate::errno::During;
use crate::threads::single_pid;
use crate::{Linux, before_exec, frozen, sys, watch};

impl Processes for Linux {
    fn start(&self, mut command: Command, setup: &Setup) -> OsResult<Started> {
        let program = command.get_program().display().to_string();
        if *setup == Setup::default() {
            // With nothing to do in the child, the standard library can avoid the fork.
            let child = command.spawn().during(Call::Exec, program)?;
            return Ok(Started {
                process: Some(Child::adopt(child)),
                ..Started::default()
            });
        }
        let (steps, report_reader) = before_exec::prepare(setup)?;
        steps.install(&mut command);
        let cgroups = setup
            .cgroups
            .as_ref()
            .map_or(&[][..], |demand| &demand.value);
        let (spawned, frozen) = frozen::kill_if_frozen(cgroups, &report_reader, || {
            if setup.die_with_parent && self.current_thread() != self.current_process() {
                spawn_from_lasting_thread(command)
            } else {
                command.spawn()
            }
        });
        if let Some(cgroup) = frozen {
            if let Ok(mut child) = spawned {
                child.wait().during(Call::Wait, &program)?;
            }
            let subject = format_args!("into frozen {}", cgroup.display());
            return Err(OsError::new(Call::Fork, subject, Errno::EBUSY));
        }
        match (spawned, report_reader.read_report(setup)) {
            (Ok(child), Some((started, false))) => Ok(Started {
                process: Some(Child::adopt(child)),
                ..started
            }),
            (Err(_), Some((started, true))) => Ok(started),
            (Err(error), Some(_)) => Err(error).during(Call::Exec, program),
            (Err(error), None) => Err(error).during(Call::Fork, program),
            // It was killed before it could exec.
            (Ok(mut child), _) => {
                child.wait().during(Call::Wait, &program)?;
                Err(OsError::new(Call::Fork, program, Errno::ESRCH))
            }
        }
    }

    fn signal(&self, process: Pid, signal: Signal) -> OsResult<()> {
        send_signal(process, signal)
    }

    fn watch(&self, process: Pid) -> OsResult<OwnedFd> {
        watch::watch(process)
    }
}

fn send_signal(process: Pid, signal: Signal) -> OsResult<()> {
    single_pid(process)
        .and_then(|id| sys::kill(id, signal.0))
        .during(Call::Kill, process)
}

/// Blocks until a child has ended, and leaves it to be reaped.
fn await_exit(child: u32) -> nix::Result<()> {
    let child = nix::unistd::Pid::from_raw(child.cast_signed());
    loop {
        match waitid(Id::Pid(child), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT) {
            Err(nix::Error::EINTR) => {}
            // nix cannot express death by a real-time signal.
            Ok(_) | Err(nix::Error::EINVAL) => return Ok(()),
            Err(error) => return Err(error),
        }
    }
}

/// Spawns from a thread that lives as long as the child. The kernel sends the parent-death signal
/// when the *thread* that forked ends, and the caller's thread may be a short-lived one. The new
/// thread inherits the caller's placement.
fn spawn_from_lasting_thread(mut command: Command) -> io::Result<process::Child> {
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new()
        .name("pinfold-parent".into())
        .spawn(move || {
            let spawned = command.spawn();
            drop(command);
            let id = spawned.as_ref().ok().map(process::Child::id);
            if let (Ok(()), Some(id)) = (sender.send(spawned), id) {
                // It fails only once the child has been reaped.
                let _ = await_exit(id);
            }
        })?;
    receiver.recv().map_err(io::Error::other)?
}

#[derive(Debug)]
struct Child {
    pid: Pid,
    pipes: Pipes,
    /// Reaping and signalling both hold the lock, so no signal goes to a reused id.
    inner: Mutex<process::Child>,
}

impl Child {
    fn adopt(mut child: process::Child) -> Box<dyn Process> {
        Box::new(Self {
            pid: Pid(child.id()),
            pipes: Pipes {
                stdin: child.stdin.take().map(|pipe| OwnedFd::from(pipe).into()),
                stdout: child.stdout.take().map(|pipe| OwnedFd::from(pipe).into()),
                stderr: child.stderr.take().map(|pipe| OwnedFd::from(pipe).into()),
            },
            inner: Mutex::new(child),
        })
    }

    fn lock(&self) -> MutexGuard<'_, process::Child> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn exit(status: ExitStatus) -> Exit {
    match status.signal() {
        Some(signal) => Exit::Signal(Signal(signal)),
        None => Exit::Code(status.code().unwrap_or_default() as u8),
    }
}

impl Process for Child {
    fn pid(&self) -> Pid {
        self.pid
    }

    fn pipes(&mut self) -> &mut Pipes {
        &mut self.pipes
    }

    fn wait(&self) -> OsResult<Exit> {
        loop {
            if let Some(exit) = self.try_wait()? {
                return Ok(exit);
            }
            // If another waiter has reaped it meanwhile, `try_wait` has the answer.
            if let Err(error) = await_exit(self.pid.0) {
                return self.try_wait()?.ok_or(error).during(Call::Wait, self.pid);
            }
        }
    }

    fn try_wait(&self) -> OsResult<Option<Exit>> {
        Ok(self
            .lock()
            .try_wait()
            .during(Call::Wait, self.pid)?
            .map(exit))
    }

    fn signal(&self, signal: Signal) -> OsResult<()> {
        let mut child = self.lock();
        match child.try_wait().during(Call::Wait, self.pid)? {
            Some(_) => Ok(()),
            None => send_signal(self.pid, signal),
        }
    }

    fn watch(&self) -> OsResult<OwnedFd> {
        let mut child = self.lock();
        match child.try_wait().during(Call::Wait, self.pid)? {
            Some(_) => watch::ended().during(Call::Watch, self.pid),
            None => watch::watch(self.pid),
        }
    }
}
