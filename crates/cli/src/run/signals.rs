//! The signals that reach the launcher.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use nix::poll::{PollFd, PollFlags};
use nix::unistd::getpgid;
use pinfold::{Pid, Signal};
use signal_hook::consts::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::wait::poll_until;

const FORWARDED: [i32; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];

/// Linux's `si_code` for a signal that no process sent.
const SI_KERNEL: i32 = 0x80;

/// A signal to forward.
#[derive(Clone, Copy)]
pub(super) struct Received {
    pub(super) signal: Signal,
    /// Ctrl-C or Ctrl-\ raised it, so every process of our process group got it.
    pub(super) from_terminal: bool,
}

impl Received {
    /// Whether the terminal sent it to `task` too. That is not so if the task has left the
    /// launcher's process `group`, as `timeout` does.
    pub(super) fn already_reached(self, task: Pid, group: nix::unistd::Pid) -> bool {
        self.from_terminal && getpgid(Some(nix::unistd::Pid::from_raw(task.0 as i32))) == Ok(group)
    }

    /// Whether it is a request to stop, rather than a message to the tasks.
    pub(super) fn asks_to_stop(self) -> bool {
        matches!(self.signal.0, SIGHUP | SIGINT | SIGQUIT | SIGTERM)
    }
}

/// Catches signals for as long as it lives. They are not blocked, since tasks would inherit that.
pub(super) struct Signals {
    delivery: SignalDelivery<UnixStream, WithRawSiginfo>,
    released: Arc<AtomicBool>,
}

impl Signals {
    pub(super) fn catch() -> io::Result<Self> {
        // An ignored signal, as under `nohup`, gets no handler: the tasks would no longer ignore
        // it.
        let ignored = ignored_mask().unwrap_or(0);
        let mut signals = FORWARDED.to_vec();
        signals.retain(|signal| ignored & (1 << (signal - 1)) == 0);
        let released = Arc::new(AtomicBool::new(false));
        let (read, write) = UnixStream::pair()?;
        let caught = signals.iter().chain(&[SIGCHLD]);
        let delivery = SignalDelivery::with_pipe(read, write, WithRawSiginfo, caught)?;
        for signal in signals {
            signal_hook::flag::register_conditional_default(signal, Arc::clone(&released))?;
        }
        Ok(Self { delivery, released })
    }

    /// Sleeps until a signal comes, a child ends, `other` is readable or `deadline` passes.
    /// Returns whether `other` is readable.
    pub(super) fn wait(
        &self,
        other: Option<BorrowedFd>,
        deadline: Option<Instant>,
    ) -> io::Result<bool> {
        let fds = [self.delivery.get_read().as_fd()].into_iter().chain(other);
        let mut fds: Vec<_> = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        poll_until(&mut fds, deadline)?;
        Ok(fds.get(1).is_some_and(|other| other.any() != Some(false)))
    }

    /// Takes the signals that have come.
    pub(super) fn take(&mut self) -> impl Iterator<Item = Received> + use<> {
        let infos = self
            .delivery
            .pending()
            .filter(|info| info.si_signo != SIGCHLD);
        infos.map(|info| Received {
            signal: Signal(info.si_signo),
            from_terminal: info.si_code == SI_KERNEL && matches!(info.si_signo, SIGINT | SIGQUIT),
        })
    }
}

/// Restores the default action of the signals, since no task is left to forward them to.
impl Drop for Signals {
    fn drop(&mut self) {
        self.released.store(true, Ordering::SeqCst);
    }
}

fn ignored_mask() -> Option<u128> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let mask = status
        .lines()
        .find_map(|line| line.strip_prefix("SigIgn:"))?;
    u128::from_str_radix(mask.trim(), 16).ok()
}
