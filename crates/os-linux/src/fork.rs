//! Forking without `exec`, and detaching the child as a daemon.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, RawFd};

use nix::unistd::{ForkResult, fork, setsid};
use pinfold_backend::Pid;

use crate::Linux;

impl Linux {
    /// Forks the calling process. The parent gets the child's id, and the child gets `None`.
    ///
    /// # Errors
    /// If the caller has another thread, or `/proc` cannot show that it has none, or the kernel
    /// refuses.
    pub fn fork(self) -> io::Result<Option<Pid>> {
        if fs::read_dir("/proc/self/task")?.count() != 1 {
            return Err(io::Error::other("the process has several threads"));
        }
        // SAFETY: there is no other thread, so the child inherits no lock that is taken.
        Ok(match unsafe { fork() }? {
            ForkResult::Child => None,
            ForkResult::Parent { child } => Some(Pid(child.as_raw().unsigned_abs())),
        })
    }

    /// Detaches the caller from its session, its working directory and the files that it inherited.
    /// Those descriptors are redirected to `/dev/null`, so that a reader of an inherited pipe does
    /// not wait for this process.
    ///
    /// # Errors
    /// If the files cannot be listed.
    pub fn detach(self) -> io::Result<()> {
        // It fails only for a process that leads a group already.
        let _ = setsid();
        std::env::set_current_dir("/")?;
        let null = File::options().read(true).write(true).open("/dev/null")?;
        let number =
            |entry: io::Result<fs::DirEntry>| entry.ok()?.file_name().to_str()?.parse().ok();
        for fd in Vec::<RawFd>::from_iter(fs::read_dir("/proc/self/fd")?.filter_map(number)) {
            // nix takes only descriptors that are sure to be open, and the listing's own is closed.
            // SAFETY: neither call takes a pointer, and the number stays open for whoever owns it.
            // Rust opens every file with FD_CLOEXEC, so one without it was inherited.
            unsafe {
                if libc::fcntl(fd, libc::F_GETFD) == 0 {
                    libc::dup2(null.as_raw_fd(), fd);
                }
            }
        }
        Ok(())
    }
}
