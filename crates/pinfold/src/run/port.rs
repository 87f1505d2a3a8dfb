//! A port for a job's tasks to meet at.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};

/// An address of this host at which nothing listens.
///
/// A task takes seconds to get as far as listening. So the port is left with a closed connection in
/// `TIME_WAIT`: for a minute the kernel gives it to nobody who asks for any port, while a server
/// that sets `SO_REUSEADDR` can still bind it.
pub(super) fn free_address() -> io::Result<SocketAddr> {
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, listener.local_addr()?.port()));
    let client = TcpStream::connect(address)?;
    // The end that closes first is the one that waits.
    drop(listener.accept()?);
    drop(client);
    Ok(address)
}
