//! Descriptors that become readable when a process ends.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::thread;

use nix::poll::{PollFd, PollFlags, poll};
use pinfold_backend::Pid;
use pinfold_backend::kernel::{Call, Errno, OsError, OsResult};

use crate::errno::{During, missing_process_is_esrch};
use crate::stat::Stat;
use crate::threads::single_pid;
use crate::{files, sys};

/// The time between two reads of `/proc`.
const INTERVAL_MS: u8 = 20;

pub(crate) fn watch(process: Pid) -> OsResult<OwnedFd> {
    let pidfd = single_pid(process).and_then(sys::pidfd_open);
    pidfd
        .during(Call::Watch, process)
        .or_else(|error| match error.errno {
            // An old kernel, or a seccomp filter.
            Errno::ENOSYS | Errno::EPERM | Errno::EACCES | Errno::ENODEV => watch_in_proc(process),
            // For a thread other than the first, the kernel gives one of these, depending on its
            // release.
            Errno::EINVAL | Errno::ENOENT => Err(OsError::new(Call::Watch, process, Errno::ESRCH)),
            _ => Err(error),
        })
}

/// A descriptor for a process that has ended already.
pub(crate) fn ended() -> io::Result<OwnedFd> {
    let (watched, peer) = UnixStream::pair()?;
    peer.shutdown(Shutdown::Write).map(|()| watched.into())
}

/// Starts a thread that lasts until the process ends or the descriptor is closed.
fn watch_in_proc(process: Pid) -> OsResult<OwnedFd> {
    let status =
        files::read(format!("/proc/{process}/status")).map_err(missing_process_is_esrch)?;
    if !status.contains(&format!("\nTgid:\t{process}\n")) {
        return Err(OsError::new(Call::Watch, process, Errno::ESRCH));
    }
    let started = Stat::of(process)?.started;
    let has_ended = move || match Stat::of(process) {
        Ok(stat) => stat.started != started || stat.process_has_ended(),
        Err(error) => error.errno == Errno::ESRCH,
    };
    let (watched, peer) = UnixStream::pair().during(Call::Watch, process)?;
    let poll_proc = move || {
        let mut hang_up = [PollFd::new(peer.as_fd(), PollFlags::empty())];
        while !has_ended() && poll(&mut hang_up, INTERVAL_MS) != Ok(1) {}
        // Closing is not enough, since a forked child may hold a copy of the socket.
        peer.shutdown(Shutdown::Write)
    };
    let thread = thread::Builder::new().name("pinfold-watch".into());
    thread.spawn(poll_proc).during(Call::Watch, process)?;
    Ok(watched.into())
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use pinfold_backend::kernel::Threads;

    use super::*;
    use crate::Linux;

    fn is_readable(fd: &OwnedFd, milliseconds: u16) -> bool {
        let mut fds = [PollFd::new(fd.as_fd(), PollFlags::POLLIN)];
        poll(&mut fds, milliseconds).unwrap();
        fds[0].all().unwrap()
    }

    #[test]
    fn with_or_without_pidfds_a_process_is_watched_alike() {
        for watch in [watch, watch_in_proc] {
            let mut cat = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
            let (pid, errno) = (Pid(cat.id()), move |pid| watch(pid).unwrap_err().errno);
            let early = watch(pid).unwrap();
            assert!(!is_readable(&early, 50));
            drop(cat.stdin.take());
            assert!(is_readable(&early, 20_000));
            assert!(is_readable(&watch(pid).unwrap(), 20_000));
            assert!(cat.try_wait().unwrap().is_some());
            assert_eq!(errno(pid), Errno::ESRCH);
            let of_thread = thread::spawn(move || errno(Linux::new().current_thread()));
            assert_eq!(of_thread.join().unwrap(), Errno::ESRCH);
        }
    }
}
