//! One stream type for TCP, TLS and Unix connections.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{client, server};

use crate::runtime;
use crate::runtime::net::{TcpListener, TcpStream, UnixStream};

const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);

pub type Stream = Box<dyn Io>;

pub trait Io: AsyncRead + AsyncWrite + Send + Sync + Unpin {
    /// Sets whether closing the socket sends a TCP reset, which the other side cannot mistake for a normal end of
    /// stream. The setting takes effect even if this process is killed.
    fn reset_on_close(&self, should_reset: bool);
}

impl Io for TcpStream {
    fn reset_on_close(&self, should_reset: bool) {
        let _ = runtime::net::set_reset_on_close(self, should_reset);
    }
}

impl Io for UnixStream {
    /// Unix sockets have no reset.
    fn reset_on_close(&self, _: bool) {}
}

impl Io for client::TlsStream<TcpStream> {
    fn reset_on_close(&self, should_reset: bool) {
        self.get_ref().0.reset_on_close(should_reset);
    }
}

impl Io for server::TlsStream<TcpStream> {
    fn reset_on_close(&self, should_reset: bool) {
        self.get_ref().0.reset_on_close(should_reset);
    }
}

/// Prepares a connection to another node, an app or a service: sends each write at once, and turns on keepalives.
pub fn tune(socket: &TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    runtime::net::set_keepalive(socket, KEEPALIVE_INTERVAL)
}

/// Accepts the next connection. After an error, such as running out of file descriptors, it waits and retries.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    static WARNING: std::sync::LazyLock<crate::telemetry::Throttle> =
        std::sync::LazyLock::new(Default::default);
    loop {
        match listener.accept().await {
            Ok((socket, from)) if socket.set_nodelay(true).is_ok() => return (socket, from),
            Ok(_already_closed) => {}
            Err(error) => {
                if WARNING.allows() {
                    tracing::warn!(%error, "cannot accept connections; check the limit on open files");
                }
                runtime::sleep(Duration::from_millis(20)).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_kernel_probes_a_silent_connection_so_that_a_lost_reset_is_noticed() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let socket = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        tune(&socket).unwrap();
        let options = socket2::SockRef::from(&socket);
        assert!(options.keepalive().unwrap());
        assert_eq!(options.tcp_keepalive_time().unwrap(), KEEPALIVE_INTERVAL);
    }
}
