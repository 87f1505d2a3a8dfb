//! The keeper's end of its socket to the launcher.

use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use pinfold::Signal;

/// Before the launcher forwards a signal that came from the terminal, it writes the signal's number
/// to this socket. End-of-file means that the launcher has been killed.
pub(super) struct LauncherLink {
    socket: UnixStream,
    terminal_signals: Vec<u8>,
    gone: bool,
}

impl LauncherLink {
    /// Waits for the launcher's first byte, which says that it is ready to forward signals.
    pub(super) fn connect(mut socket: UnixStream) -> io::Result<Self> {
        socket.read_exact(&mut [0])?;
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            terminal_signals: Vec::new(),
            gone: false,
        })
    }

    pub(super) fn clone_socket(&self) -> io::Result<UnixStream> {
        self.socket.try_clone()
    }

    pub(super) fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    pub(super) fn is_gone(&mut self) -> bool {
        self.read();
        self.gone
    }

    /// Whether the launcher got this signal from the terminal.
    pub(super) fn came_from_terminal(&mut self, signal: Signal) -> bool {
        self.read();
        let count = self.terminal_signals.len();
        (self.terminal_signals).retain(|&number| i32::from(number) != signal.0);
        self.terminal_signals.len() < count
    }

    fn read(&mut self) {
        let read = self.socket.read_to_end(&mut self.terminal_signals);
        self.gone |= !read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
    }
}
