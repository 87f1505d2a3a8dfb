//! The socket pair that stands in for a pidfd.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;

/// Dropping it makes every copy of `watched` readable.
pub(crate) struct Watch {
    pub(crate) watched: UnixStream,
    pub(crate) peer: UnixStream,
}

impl Drop for Watch {
    fn drop(&mut self) {
        // Closing is not enough, since a real forked child may hold a copy of the socket.
        let _ = self.peer.shutdown(Shutdown::Write);
    }
}
