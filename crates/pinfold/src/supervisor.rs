//! Waiting for a job's tasks, and ending them all when one fails.

use std::fmt;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use pinfold_backend::kernel::{Call, Errno, OsError};
use pinfold_backend::{BackendError, Child, Exit, Pid, Signal};
use pinfold_topo_model::ErrorKind;
use pinfold_topo_model::wire::{Deserialize, Serialize};

/// How long dropping a supervisor waits for the tasks that it has killed.
const KILL_TIMEOUT: Duration = Duration::from_secs(1);

/// The tasks of one job, which succeed or fail together.
///
/// The first task that fails ends the others: they get `SIGTERM` and, after a grace period,
/// `SIGKILL`. Dropping the supervisor kills and reaps the tasks that still run. Any that take more
/// than a second to die are left to a thread that reaps them.
///
/// [`wait`](Self::wait) blocks until the job has ended. A program with an event loop calls
/// [`poll`](Self::poll) instead: at the [`deadline`](Self::deadline), and whenever a task ends. To
/// learn of that, handle `SIGCHLD`, or get a descriptor from `Child::watch` before adding the task.
#[derive(Debug)]
pub struct Supervisor {
    running: Vec<(u32, Arc<Child>)>,
    grace: Duration,
    /// The signals that every task has been sent.
    sent: Vec<Signal>,
    failure: Option<Failure>,
    ending: bool,
    deadline: Option<Instant>,
}

/// The first task of a job that did not succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    /// Its rank.
    pub rank: u32,
    /// How it ended.
    pub exit: Exit,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} ended with {}", self.rank, self.exit)
    }
}

impl std::error::Error for Failure {}

impl Failure {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        ErrorKind::System
    }

    /// The status that a shell would give: the task's own, or 128 plus its signal.
    pub fn status(&self) -> u8 {
        match self.exit {
            Exit::Code(code) => code,
            Exit::Signal(Signal(number)) => 128 | number as u8,
        }
    }

    /// Whether the task was killed by `signal`, or exited with 128 plus its number as a shell does.
    pub fn is_due_to(&self, signal: Signal) -> bool {
        i32::from(self.status()) - 128 == signal.0
    }
}

/// A supervisor with a grace period of five seconds.
impl Default for Supervisor {
    fn default() -> Self {
        Self::new(Duration::from_secs(5))
    }
}

impl Supervisor {
    /// A supervisor that leaves `grace` between `SIGTERM` and `SIGKILL`.
    pub fn new(grace: Duration) -> Self {
        Self {
            running: Vec::new(),
            grace,
            sent: Vec::new(),
            failure: None,
            ending: false,
            deadline: None,
        }
    }

    /// Adds a running task.
    pub fn add(&mut self, rank: u32, child: Child) {
        self.running.push((rank, Arc::new(child)));
    }

    /// The tasks that have not been seen to end.
    pub fn running(&self) -> impl ExactSizeIterator<Item = Pid> {
        self.running.iter().map(|(_, child)| child.pid())
    }

    /// The first failure so far.
    pub fn failure(&self) -> Option<Failure> {
        self.failure
    }

    /// Whether a task has failed, or [`end`](Self::end) has been called.
    pub fn is_ending(&self) -> bool {
        self.ending
    }

    /// While the job is ending, when the grace period runs out.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Sends `signal` to every task, except those for which `has_it` returns true. For example, the
    /// terminal has already sent Ctrl-C to its foreground processes.
    ///
    /// # Errors
    /// If a task cannot be signalled. The others still are.
    pub fn signal(
        &mut self,
        signal: Signal,
        has_it: impl Fn(Pid) -> bool,
    ) -> Result<(), BackendError> {
        if !self.sent.contains(&signal) {
            self.sent.push(signal);
        }
        let targets = self
            .running
            .iter()
            .filter(|(_, child)| !has_it(child.pid()));
        targets
            .map(|(_, child)| child.signal(signal))
            .fold(Ok(()), Result::and)
    }

    /// Ends the job as a failure does: `SIGTERM` now, `SIGKILL` after the grace period. Later exits
    /// do not count as failures.
    ///
    /// # Errors
    /// If a task cannot be signalled.
    pub fn end(&mut self) -> Result<(), BackendError> {
        if std::mem::replace(&mut self.ending, true) {
            return Ok(());
        }
        self.deadline = Instant::now().checked_add(self.grace);
        // If every task has already had a signal to stop, they are cleaning up, and a second signal
        // would interrupt that.
        let stopped = |&signal: &Signal| {
            signal == Signal::TERMINATE
                || self
                    .failure
                    .is_some_and(|failure| failure.is_due_to(signal))
        };
        if self.sent.iter().any(stopped) {
            return Ok(());
        }
        self.signal(Signal::TERMINATE, |_| false)
    }

    /// Reaps the tasks that have ended and, after a failure, ends the others. It does not block.
    ///
    /// # Errors
    /// If something else has reaped a task, or one cannot be signalled.
    pub fn poll(&mut self) -> Result<(), BackendError> {
        let (mut failure, mut reaped) = (None, Ok(()));
        self.running.retain(|&(rank, ref child)| {
            match child.try_wait() {
                Ok(None) => return true,
                Ok(Some(exit)) if exit.success() => {}
                Ok(Some(exit)) => failure = failure.or(Some(Failure { rank, exit })),
                Err(error) => reaped = Err(error),
            }
            false
        });
        reaped?;

        if failure.is_some() && !self.ending {
            self.failure = failure;
            self.end()?;
        }
        if self
            .deadline
            .is_some_and(|deadline| deadline <= Instant::now())
        {
            self.signal(Signal::KILL, |_| false)?;
        }
        Ok(())
    }

    /// Blocks until every task has ended, and returns the first failure. It uses a thread per task.
    ///
    /// # Errors
    /// As [`poll`](Self::poll), or if no thread can be started.
    pub fn wait(mut self) -> Result<Option<Failure>, BackendError> {
        let (ended, wakeups) = mpsc::channel();
        for (_, child) in &self.running {
            let (child, ended) = (Arc::clone(child), ended.clone());
            std::thread::Builder::new()
                .spawn(move || ended.send(child.wait().is_ok()))
                .map_err(|_| OsError::new(Call::Fork, "a thread", Errno::EAGAIN))?;
        }
        while !self.running.is_empty() {
            let deadline = self.deadline.filter(|_| !self.sent.contains(&Signal::KILL));
            let timeout = deadline.map(|at| at.saturating_duration_since(Instant::now()));
            let _ = wakeups.recv_timeout(timeout.unwrap_or(Duration::MAX));
            wakeups.try_iter().for_each(drop);
            self.poll()?;
        }
        Ok(self.failure)
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.running
            .retain(|(_, child)| child.signal(Signal::KILL).is_ok());
        // A task that is frozen, or stuck in a driver, may never die.
        let (killed, mut pause) = (Instant::now(), Duration::from_micros(100));
        loop {
            self.running
                .retain(|(_, child)| matches!(child.try_wait(), Ok(None)));
            if self.running.is_empty() {
                return;
            } else if killed.elapsed() >= KILL_TIMEOUT {
                break;
            }
            std::thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(10));
        }
        let dying = std::mem::take(&mut self.running);
        let reap = move || dying.iter().for_each(|(_, child)| drop(child.wait()));
        let _ = std::thread::Builder::new().spawn(reap);
    }
}

#[cfg(all(test, feature = "sim"))]
mod tests {
    use std::process::Command;

    use pinfold_backend::cgroup::{Hierarchy, Limits};
    use pinfold_backend::kernel::Processes;
    use pinfold_backend::{Place, Placement};
    use pinfold_os_sim::{Sim, SimCgroups, SimOptions};

    use super::*;

    #[test]
    fn dropping_reaps_what_dies_and_leaves_a_frozen_task_to_a_thread() {
        let options = SimOptions::default()
            .cgroups(SimCgroups::V1)
            .lasting_children(true);
        let sim = Sim::with_options("core:2 pu:1".parse().unwrap(), options);
        let limits = Limits::new("0".parse().unwrap(), "0".parse().unwrap());
        let hierarchy = Hierarchy::find(Arc::new(sim.clone())).unwrap();
        let job = hierarchy.start_job("ann", "1", &limits).unwrap();
        let step = job.start_step("0", &limits).unwrap();
        let mut tasks = Supervisor::default();
        let [free, frozen] = [Placement::new(), Placement::new().cgroup(&step)].map(|placement| {
            let child = sim.spawn(placement, Command::new("solver")).unwrap();
            let pid = child.pid();
            tasks.add(0, child);
            pid
        });
        step.freeze().unwrap();

        drop(tasks);
        let exists = |pid| sim.signal(pid, Signal(0)).is_ok();
        assert_eq!((exists(free), exists(frozen)), (false, true));
        step.thaw().unwrap();
        assert!((0..3000).any(|_| {
            std::thread::sleep(Duration::from_millis(10));
            !exists(frozen)
        }));
    }
}
