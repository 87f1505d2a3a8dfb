//! Supervises a job: starts the tasks, forwards signals, waits, and gives the exit status.
//!
//! The tasks stay in the launcher's process group, so a terminal treats them like a pipeline.
//! They can read from it, and Ctrl-C and Ctrl-Z reach them directly.

use std::io;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use nix::unistd::{getpgrp, setsid};
use pinfold::place::Failure;
use pinfold::run::Run;
use pinfold::{Exit, Pid, Signal, Supervisor};
use signal_hook::consts::{SIGINT, SIGPIPE};

use super::launcher_link::LauncherLink;
use super::orphans::Orphans;
use super::relay::{Pipes, Relay};
use super::signals::{Received, Signals};
use super::start::start_task;
use crate::error::{Error, Result};
use crate::messages::note;

/// How often to look for orphans while a failed job ends. The kernel sends no signal for a new one.
const ORPHAN_POLL: Duration = Duration::from_millis(100);

pub(super) struct Supervision {
    tasks: Supervisor,
    signals: Signals,
    orphans: Orphans,
    grace: Duration,
    label: bool,
    /// The last forwarded signal that asks the job to stop.
    stop: Option<Received>,
    /// Present if this process is a keeper.
    launcher: Option<LauncherLink>,
    group: nix::unistd::Pid,
}

/// How the launcher should exit.
#[derive(Clone, Copy)]
pub(super) struct JobExit {
    pub(super) status: u8,
    /// Ctrl-C ended the job.
    pub(super) interrupted: bool,
}

impl JobExit {
    /// After Ctrl-C, this raises `SIGINT`: a shell only stops a loop if the signal killed the
    /// command.
    pub(super) fn into_exit(self) -> ExitCode {
        if self.interrupted {
            let _ = signal_hook::low_level::emulate_default_handler(SIGINT);
        }
        self.status.into()
    }
}

impl Supervision {
    pub(super) fn new(
        grace: Duration,
        label: bool,
        launcher: Option<LauncherLink>,
    ) -> Result<Self> {
        Ok(Self {
            tasks: Supervisor::new(grace),
            signals: Signals::catch()?,
            orphans: Orphans::adopt(),
            grace,
            label,
            stop: None,
            launcher,
            group: getpgrp(),
        })
    }

    /// Runs the job to its end. `running` gets the tasks' process ids by rank once they have
    /// started.
    pub(super) fn run(
        mut self,
        job: &Run,
        running: impl FnOnce(Vec<Pid>) -> io::Result<()>,
    ) -> Result<JobExit> {
        let mut pipes = self
            .label
            .then(|| Pipes::for_tasks(job.plan().tasks.len()))
            .transpose()?;
        let started = self.start(job, pipes.as_mut());
        if self.launcher.is_some() {
            // A signal to the tasks' process group must not kill the keeper, so it leaves the
            // group. It leaves the session too: otherwise the group could become orphaned when a
            // task ends, and the kernel would send `SIGHUP` if any process in it is stopped.
            let _ = setsid();
        }
        running(self.tasks.running().collect())?;
        if !matches!(started, Ok(true)) {
            // The tasks that did start would wait for ever for the others.
            self.tasks.end()?;
        }
        let relay = pipes.map(Relay::start).transpose()?;
        self.supervise()?;
        let ended = job.end().map_err(Error::from);
        drop(self.signals);

        // A slow reader may take as long as it needs, unless the user has stopped the job.
        let abandoned = self.launcher.as_mut().is_some_and(LauncherLink::is_gone);
        let timeout = if abandoned || self.stop.is_some() {
            self.grace
        } else {
            Duration::MAX
        };
        let relayed = relay.map_or(Ok(()), |relay| relay.finish(timeout));
        let relayed = relayed
            .map_err(|error| Error::input(format!("cannot pass on the tasks' output: {error}")));
        Self::exit(started?, self.stop, &self.tasks, ended.and(relayed))
    }

    /// The first task that failed decides the exit. An error from `cleanup` only counts if none
    /// did.
    fn exit(
        all_started: bool,
        stop: Option<Received>,
        tasks: &Supervisor,
        cleanup: Result<()>,
    ) -> Result<JobExit> {
        let failure = match (all_started, stop) {
            (false, Some(stop)) => Some(Failure {
                rank: 0,
                exit: Exit::Signal(stop.signal),
            }),
            _ => tasks.failure(),
        };
        let Some(failure) = failure else {
            return cleanup.map(|()| JobExit {
                status: 0,
                interrupted: false,
            });
        };
        cleanup.unwrap_or_else(|error| error.report());
        let by_ctrl_c =
            stop.is_some_and(|stop| stop.from_terminal && stop.signal == Signal::INTERRUPT);
        Ok(JobExit {
            status: failure.status(),
            interrupted: by_ctrl_c && failure.is_due_to(Signal::INTERRUPT),
        })
    }

    /// Returns whether all tasks have started. A signal to stop ends the loop early; other signals
    /// are forwarded once all have started.
    fn start(&mut self, job: &Run, mut pipes: Option<&mut Pipes>) -> Result<bool> {
        let mut deferred = Vec::new();
        for task in &job.plan().tasks {
            let mut command = job.command(task);
            if let Some(pipes) = &mut pipes {
                pipes.connect(task.rank, &mut command)?;
            }
            if self.is_abandoned() {
                return Ok(false);
            }
            for received in self.take_signals() {
                if received.asks_to_stop() {
                    return self.forward(received).map(|()| false);
                }
                deferred.push(received);
            }
            start_task(job, task, command, &mut self.tasks)?;
        }
        deferred
            .into_iter()
            .try_for_each(|received| self.forward(received))?;
        Ok(true)
    }

    fn take_signals(&mut self) -> Vec<Received> {
        let mut signals: Vec<_> = self.signals.take().collect();
        if let Some(launcher) = &mut self.launcher {
            signals.iter_mut().for_each(|received| {
                received.from_terminal |= launcher.came_from_terminal(received.signal)
            });
        }
        signals
    }

    /// Whether the process that the user started has been killed.
    fn is_abandoned(&mut self) -> bool {
        self.launcher.as_mut().is_some_and(LauncherLink::is_gone)
    }

    fn forward(&mut self, received: Received) -> Result<()> {
        if received.asks_to_stop() {
            self.stop = Some(received);
        }
        Ok(self.tasks.signal(received.signal, |task| {
            received.already_reached(task, self.group)
        })?)
    }

    /// Returns when the tasks have ended and, if the job failed, all that they started too.
    fn supervise(&mut self) -> Result<()> {
        loop {
            if self.is_abandoned() {
                // This fails for a task that has changed its user. The keeper then holds the grant
                // until that task ends.
                let _ = self.tasks.signal(Signal::KILL, |_| false);
                return Ok(());
            }
            for received in self.take_signals() {
                self.forward(received)?;
            }
            let was_ending = self.tasks.is_ending();
            self.tasks.poll()?;
            if let Some(failure) = self.tasks.failure().filter(|_| !was_ending) {
                self.report(failure);
            }

            self.orphans.update(self.tasks.running());
            let overdue = self
                .tasks
                .deadline()
                .is_some_and(|deadline| deadline <= Instant::now());
            let orphans_left = self.tasks.is_ending() && self.orphans.end(overdue);
            if self.tasks.running().len() == 0 && !orphans_left {
                return Ok(());
            }
            let next_poll = self.tasks.is_ending().then(|| Instant::now() + ORPHAN_POLL);
            self.signals
                .wait(self.launcher.as_ref().map(LauncherLink::as_fd), next_poll)?;
        }
    }

    /// Like a shell, it does not report a task that the user's signal or a closed pipe has killed.
    fn report(&self, failure: Failure) {
        let asked_for = self.stop.is_some_and(|stop| failure.is_due_to(stop.signal));
        if !asked_for && !failure.is_due_to(Signal(SIGPIPE)) {
            note(failure);
        }
    }
}
