//! The life of a real job: start the tasks, pass signals on, wait, and give the exit status.
//!
//! The tasks stay in the launcher's process group, so a terminal treats them as it treats a pipeline: they can
//! read it, and Ctrl-C and Ctrl-Z reach them without our help.

use std::io;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use nix::unistd::{getpgrp, setsid};
use pinfold::place::Failure;
use pinfold::{Exit, Pid, Signal, Supervisor};
use signal_hook::consts::{SIGINT, SIGPIPE};

use super::keeper::Front;
use super::orphans::Orphans;
use super::relay::{Pipes, Relay};
use super::signals::{Received, Signals};
use crate::error::{Error, Result, note};
use pinfold::run::Run;

/// How often orphans are looked for while a failed job ends. No signal tells of a new one.
const SWEEP: Duration = Duration::from_millis(100);

pub(super) struct Supervision {
    tasks: Supervisor,
    signals: Signals,
    orphans: Orphans,
    grace: Duration,
    label: bool,
    /// The last request to stop that was passed on.
    stop: Option<Received>,
    /// If this process is a keeper.
    front: Option<Front>,
    group: nix::unistd::Pid,
}

/// How the launcher should end.
#[derive(Clone, Copy)]
pub(super) struct Ending {
    pub(super) status: u8,
    /// Ctrl-C ended the job.
    pub(super) interrupted: bool,
}

impl Ending {
    /// A shell breaks off a loop only if Ctrl-C killed its command, whatever the status says.
    pub(super) fn into_exit(self) -> ExitCode {
        if self.interrupted {
            let _ = signal_hook::low_level::emulate_default_handler(SIGINT);
        }
        self.status.into()
    }
}

impl Supervision {
    pub(super) fn new(grace: Duration, label: bool, front: Option<Front>) -> Result<Self> {
        Ok(Self {
            tasks: Supervisor::new(grace),
            signals: Signals::catch()?,
            orphans: Orphans::adopt(),
            grace,
            label,
            stop: None,
            front,
            group: getpgrp(),
        })
    }

    /// `running` is given the tasks by rank, once they have started.
    pub(super) fn run(
        mut self,
        job: &Run,
        running: impl FnOnce(Vec<Pid>) -> io::Result<()>,
    ) -> Result<Ending> {
        let mut pipes = self
            .label
            .then(|| Pipes::for_tasks(job.plan().tasks.len()))
            .transpose()?;
        let started = self.start(job, pipes.as_mut());
        if self.front.is_some() {
            // A signal to the whole group must not end the keeper. Were it in another group of the
            // same session, the kernel would hang up on stopped processes whenever a task ends.
            let _ = setsid();
        }
        running(self.tasks.running().collect())?;
        if !matches!(started, Ok(true)) {
            // The tasks that run would wait for ever for those that never came.
            self.tasks.end()?;
        }
        let relay = pipes.map(Relay::start).transpose()?;
        self.supervise()?;
        let ended = job.end().map_err(Error::from);
        drop(self.signals);

        let abandoned = self.front.as_mut().is_some_and(Front::is_gone);
        let patience = if abandoned || self.stop.is_some() {
            self.grace
        } else {
            Duration::MAX
        };
        let relayed = relay.map_or(Ok(()), |relay| relay.finish(patience));
        let relayed = relayed
            .map_err(|error| Error::input(format!("cannot pass on the tasks' output: {error}")));
        let failure = match (started?, self.stop) {
            (false, Some(stop)) => Some(Failure {
                rank: 0,
                exit: Exit::Signal(stop.signal),
            }),
            _ => self.tasks.failure(),
        };
        let Some(failure) = failure else {
            return ended.and(relayed).map(|()| Ending {
                status: 0,
                interrupted: false,
            });
        };
        ended.and(relayed).unwrap_or_else(|error| error.report());
        let typed = self
            .stop
            .is_some_and(|stop| stop.typed && stop.signal == Signal::INTERRUPT);
        Ok(Ending {
            status: failure.status(),
            interrupted: typed && failure.is_due_to(Signal::INTERRUPT),
        })
    }

    /// Returns whether all tasks have started; a request to stop cuts that short.
    fn start(&mut self, job: &Run, mut pipes: Option<&mut Pipes>) -> Result<bool> {
        let mut messages = Vec::new();
        for task in &job.plan().tasks {
            let mut command = job.command(task);
            if let Some(pipes) = &mut pipes {
                pipes.connect(task.rank, &mut command)?;
            }
            if self.is_abandoned() {
                return Ok(false);
            }
            for received in self.take_signals() {
                if received.stops() {
                    return self.pass_on(received).map(|()| false);
                }
                messages.push(received);
            }
            super::start(job, task, command, &mut self.tasks)?;
        }
        messages
            .into_iter()
            .try_for_each(|received| self.pass_on(received))?;
        Ok(true)
    }

    fn take_signals(&mut self) -> Vec<Received> {
        let mut signals: Vec<_> = self.signals.take().collect();
        if let Some(front) = &mut self.front {
            signals
                .iter_mut()
                .for_each(|received| received.typed |= front.was_typed(received.signal));
        }
        signals
    }

    /// Whether the process that the user started has been killed.
    fn is_abandoned(&mut self) -> bool {
        self.front.as_mut().is_some_and(Front::is_gone)
    }

    fn pass_on(&mut self, received: Received) -> Result<()> {
        if received.stops() {
            self.stop = Some(received);
        }
        Ok(self
            .tasks
            .signal(received.signal, |task| received.reached(task, self.group))?)
    }

    /// Returns when the tasks have ended and, if the job failed, all that they started too.
    fn supervise(&mut self) -> Result<()> {
        loop {
            if self.is_abandoned() {
                // A task that has become another user may be out of reach. The grant outlasts it.
                let _ = self.tasks.signal(Signal::KILL, |_| false);
                return Ok(());
            }
            for received in self.take_signals() {
                self.pass_on(received)?;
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
            let sweep = self.tasks.is_ending().then(|| Instant::now() + SWEEP);
            self.signals
                .wait(self.front.as_ref().map(Front::as_fd), sweep)?;
        }
    }

    /// Like a shell, it says nothing of an end that the user brought about.
    fn report(&self, failure: Failure) {
        let asked_for = self.stop.is_some_and(|stop| failure.is_due_to(stop.signal));
        if !asked_for && !failure.is_due_to(Signal(SIGPIPE)) {
            note(failure);
        }
    }
}
