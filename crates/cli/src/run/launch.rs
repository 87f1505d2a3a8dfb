//! The life of a real job: start the tasks, pass signals on, wait, and give the exit status.
//!
//! The tasks stay in our process group, so a terminal treats them as it treats a pipeline: they can
//! read it, and Ctrl-C and Ctrl-Z reach them without our help.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use pinfold::{Exit, Failure, Signal, Supervisor};
use signal_hook::consts::SIGPIPE;

use super::Job;
use super::orphans::Orphans;
use super::relay::{Pipes, Relay};
use super::signals::{Received, Signals};
use crate::error::{Error, Result, note};

/// How often orphans are looked for while a failed job ends. No signal tells of a new one.
const SWEEP: Duration = Duration::from_millis(100);

pub(super) struct Launch {
    tasks: Supervisor,
    signals: Signals,
    orphans: Orphans,
    grace: Duration,
    label: bool,
    /// The last request to stop that was passed on.
    stop: Option<Received>,
}

impl Launch {
    pub(super) fn new(grace: Duration, label: bool) -> Result<Self> {
        Ok(Self {
            tasks: Supervisor::new(grace),
            signals: Signals::catch()?,
            orphans: Orphans::adopt(),
            grace,
            label,
            stop: None,
        })
    }

    pub(super) fn run(mut self, job: Job) -> Result<ExitCode> {
        let mut pipes = self
            .label
            .then(|| Pipes::for_tasks(job.plan.tasks.len()))
            .transpose()?;
        let started = self.start(&job, pipes.as_mut());
        if !matches!(started, Ok(true)) {
            // The tasks that run would wait for ever for those that never came.
            self.tasks.end()?;
        }
        let relay = pipes.map(Relay::start).transpose()?;
        self.supervise()?;
        let ended = job.end();
        drop(self.signals);

        let patience = self.stop.map_or(Duration::MAX, |_| self.grace);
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
            return ended.and(relayed).map(|()| ExitCode::SUCCESS);
        };
        ended.and(relayed).unwrap_or_else(|error| error.report());
        if let Some(stop) = self.stop.filter(|stop| failure.is_due_to(stop.signal)) {
            stop.die_if_interrupted();
        }
        Ok(failure.status().into())
    }

    /// Returns whether all tasks have started; a request to stop cuts that short.
    fn start(&mut self, job: &Job, mut pipes: Option<&mut Pipes>) -> Result<bool> {
        let mut messages = Vec::new();
        for task in &job.plan.tasks {
            let mut command = job.command(task);
            if let Some(pipes) = &mut pipes {
                pipes.connect(task.rank, &mut command)?;
            }
            for received in self.signals.take() {
                if received.stops() {
                    return self.pass_on(received).map(|()| false);
                }
                messages.push(received);
            }
            job.start(task, command, &mut self.tasks)?;
        }
        messages
            .into_iter()
            .try_for_each(|received| self.pass_on(received))?;
        Ok(true)
    }

    fn pass_on(&mut self, received: Received) -> Result<()> {
        if received.stops() {
            self.stop = Some(received);
        }
        Ok(self
            .tasks
            .signal(received.signal, |task| received.reached(task))?)
    }

    /// Returns when the tasks have ended and, if the job failed, all that they started too.
    fn supervise(&mut self) -> Result<()> {
        loop {
            for received in self.signals.take() {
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
            self.signals
                .wait(self.tasks.is_ending().then(|| Instant::now() + SWEEP))?;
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
