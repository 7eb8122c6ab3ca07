//! One type for every kind of connection.

use std::net::SocketAddr;
use std::time::Duration;

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio_rustls::{client, server};

pub type Stream = Box<dyn Io>;

pub trait Io: AsyncRead + AsyncWrite + Send + Sync + Unpin {
    /// A reset cannot be taken for an orderly end. It holds even if this process is killed.
    fn reset_on_close(&self, resets: bool);
}

impl Io for TcpStream {
    fn reset_on_close(&self, resets: bool) {
        // This fails only on a socket that is already broken.
        let _ = SockRef::from(self).set_linger(resets.then_some(Duration::ZERO));
    }
}

impl Io for UnixStream {
    /// Unix sockets have no reset.
    fn reset_on_close(&self, _: bool) {}
}

impl Io for client::TlsStream<TcpStream> {
    fn reset_on_close(&self, resets: bool) {
        self.get_ref().0.reset_on_close(resets);
    }
}

impl Io for server::TlsStream<TcpStream> {
    fn reset_on_close(&self, resets: bool) {
        self.get_ref().0.reset_on_close(resets);
    }
}

/// The next connection. Errors, such as running out of file descriptors, are waited out.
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
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        }
    }
}
