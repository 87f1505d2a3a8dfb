//! `poll` with a deadline.

use std::io;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollTimeout, poll};

/// Waits until one of `fds` is ready or `deadline` has passed.
pub(super) fn poll_until(fds: &mut [PollFd], deadline: Option<Instant>) -> io::Result<()> {
    loop {
        let timeout = deadline.map_or(PollTimeout::NONE, |deadline| {
            let left = deadline.saturating_duration_since(Instant::now());
            let rounded_up = left + Duration::from_nanos(999_999);
            rounded_up.try_into().unwrap_or(PollTimeout::MAX)
        });
        match poll(fds, timeout) {
            Err(Errno::EINTR) => {}
            result => return Ok(result.map(drop)?),
        }
    }
}
