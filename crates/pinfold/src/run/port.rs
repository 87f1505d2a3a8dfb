//! Finding a free port for torch.distributed's rendezvous.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};

/// An address of this host at which nothing listens.
///
/// Rank 0 takes seconds to start listening, and another program could take the port meanwhile. So
/// this leaves a closed connection on the port in `TIME_WAIT`. For a minute the kernel will not
/// pick it for a bind to port 0, while a server that sets `SO_REUSEADDR` can still bind it.
pub(super) fn free_address() -> io::Result<SocketAddr> {
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, listener.local_addr()?.port()));
    let client = TcpStream::connect(address)?;
    // Close the server's end first, since the end that closes first enters `TIME_WAIT`.
    drop(listener.accept()?);
    drop(client);
    Ok(address)
}
