//! Sockets.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

// Nothing in a simulated cluster has a Unix socket's address.
pub use tokio::net::UnixStream;

use crate::world::network;
pub use crate::world::tcp::{TcpListener, TcpListener as StdTcpListener, TcpStream};
pub use crate::world::udp::{UdpSocket, UdpSocket as StdUdpSocket};

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    TcpListener::bind(address)
}

pub fn bind_udp(address: SocketAddr) -> io::Result<UdpSocket> {
    UdpSocket::bind(address)
}

pub fn set_reset_on_close(socket: &TcpStream, should_reset: bool) -> io::Result<()> {
    socket.set_reset_on_close(should_reset)
}

pub fn set_keepalive(socket: &TcpStream, interval: Duration) -> io::Result<()> {
    socket.set_keepalive(interval);
    Ok(())
}

pub async fn lookup_host((host, port): (&str, u16)) -> io::Result<impl Iterator<Item = SocketAddr>> {
    let addresses = match host.parse::<IpAddr>() {
        Ok(address) => vec![address],
        Err(_) => network::resolve(host).into_iter().map(|machine| machine.address()).collect(),
    };
    if addresses.is_empty() {
        return Err(io::Error::other("the name has no address"));
    }
    Ok(addresses.into_iter().map(move |address| SocketAddr::new(address, port)))
}
