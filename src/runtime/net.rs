//! Sockets. A `Std` socket belongs to no thread yet, and `from_std` gives it to the current thread.

use std::io;
use std::net::SocketAddr;
pub use std::net::{TcpListener as StdTcpListener, UdpSocket as StdUdpSocket};
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
pub use tokio::net::{TcpListener, TcpStream, UdpSocket, UnixStream, lookup_host};

const BACKLOG: i32 = 4096;

pub fn listen(address: SocketAddr) -> io::Result<StdTcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    // Limit the unsent data in the kernel. Otherwise megabytes queue there, and a slow but steady reader seems to
    // have stopped.
    #[cfg(target_os = "linux")]
    socket.set_tcp_notsent_lowat(128 * 1024)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

pub fn bind_udp(address: SocketAddr) -> io::Result<StdUdpSocket> {
    let socket = StdUdpSocket::bind(address)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// Sets whether closing the socket sends a TCP reset. This fails only on a socket that is already broken.
pub fn set_reset_on_close(socket: &TcpStream, should_reset: bool) -> io::Result<()> {
    SockRef::from(socket).set_linger(should_reset.then_some(Duration::ZERO))
}

/// Makes the kernel probe a connection that has been silent for `interval`. A reset is sent only once, so without
/// probes a reader would never learn of a reset that was lost.
pub fn set_keepalive(socket: &TcpStream, interval: Duration) -> io::Result<()> {
    SockRef::from(socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(interval).with_interval(interval))
}
