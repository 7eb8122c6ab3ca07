//! One stream type for TCP, TLS and Unix connections.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{client, server};

use crate::runtime;
use crate::runtime::net::{TcpListener, TcpStream, UnixStream};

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
