//! Opens connections to upstreams.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use anyhow::Result;
use http::uri::Scheme;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::ClientConfig;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;

use super::server::STREAM_WINDOW;
use super::tls::client_config;
use super::upload::Reader;
use crate::config::{AppAddress, HostPort, Name, Protocol, Service};
use crate::peer::{Links, Purpose, Stream};

const MAX_REPLY_HEADERS: usize = 256;
const MAX_REPLY_HEAD_SIZE: usize = 128 * 1024;

/// How to reach an upstream.
pub enum Connector {
    App {
        address: AppAddress,
        protocol: Protocol,
    },
    Peer {
        links: Arc<Links>,
        name: Name,
        address: SocketAddr,
    },
    /// With TLS settings for each protocol, since a WebSocket needs HTTP/1.1 whatever `protocol` is.
    Service {
        address: HostPort,
        protocol: Protocol,
        tls: Option<(ServerName<'static>, [Arc<ClientConfig>; 2])>,
    },
}

pub(super) enum Connection {
    Http1(http1::SendRequest<Reader>),
    Http2(http2::SendRequest<Reader>),
}

impl Connector {
    pub fn service(service: &Service, authorities: &[CertificateDer<'static>]) -> Result<Self> {
        let address = service.url.address.clone();
        let tls = || -> Result<_> {
            let configs =
                [client_config(authorities, Protocol::Http1)?, client_config(authorities, Protocol::Http2)?];
            Ok((ServerName::try_from(address.host.clone())?, configs))
        };
        Ok(Self::Service {
            tls: service.url.uses_tls.then(tls).transpose()?,
            address,
            protocol: service.protocol,
        })
    }

    pub(super) fn scheme(&self) -> Scheme {
        if matches!(self, Self::Service { tls: Some(_), .. }) { Scheme::HTTPS } else { Scheme::HTTP }
    }

    pub(super) async fn open(&self, protocol: Protocol) -> Result<Stream> {
        Ok(match self {
            Self::App { address: AppAddress::Unix(path), .. } => Box::new(UnixStream::connect(path).await?),
            Self::App { address: AppAddress::Tcp(address), .. }
            | Self::Service { address, tls: None, .. } => Box::new(dial(address, 80).await?),
            Self::Service { address, tls: Some((name, configs)), .. } => {
                let tls = TlsConnector::from(configs[usize::from(protocol == Protocol::Http2)].clone());
                Box::new(tls.connect(name.clone(), dial(address, 443).await?).await?)
            }
            Self::Peer { links, name, address } => {
                links.open(*address, Some(name), Purpose::Requests).await?
            }
        })
    }

    pub(super) async fn connect(&self, protocol: Protocol) -> Result<Connection> {
        let socket = TokioIo::new(UpstreamSocket { stream: self.open(protocol).await?, is_broken: false });
        // A peer's reply is an app's reply with a few more headers.
        let margin = usize::from(matches!(self, Self::Peer { .. }));
        let max_head_size = MAX_REPLY_HEAD_SIZE + 16 * 1024 * margin;
        Ok(match protocol {
            Protocol::Http1 => {
                let mut http = http1::Builder::new();
                http.max_headers(MAX_REPLY_HEADERS + 8 * margin).max_header_size(max_head_size);
                let (mut sender, connection) = http.handshake(socket).await?;
                tokio::spawn(connection.with_upgrades());
                sender.ready().await?;
                Connection::Http1(sender)
            }
            Protocol::Http2 => {
                let mut http = http2::Builder::new(TokioExecutor::new());
                http.initial_stream_window_size(STREAM_WINDOW).max_header_list_size(max_head_size as u32);
                let (sender, connection) = http.handshake(socket).await?;
                tokio::spawn(connection);
                Connection::Http2(sender)
            }
        })
    }
}

async fn dial(address: &HostPort, default_port: u16) -> io::Result<TcpStream> {
    let socket = TcpStream::connect((address.host.as_str(), address.port.unwrap_or(default_port))).await?;
    socket.set_nodelay(true)?;
    Ok(socket)
}

impl Connection {
    pub fn protocol(&self) -> Protocol {
        match self {
            Self::Http1(_) => Protocol::Http1,
            Self::Http2(_) => Protocol::Http2,
        }
    }

    /// hyper watches an idle connection, so this turns false when the upstream closes it or speaks unasked.
    pub fn is_ready(&self) -> bool {
        match self {
            Self::Http1(sender) => sender.is_ready(),
            Self::Http2(sender) => sender.is_ready(),
        }
    }

    /// The error gives the request back if none of it was written.
    pub fn send(
        &mut self,
        request: Request<Reader>,
    ) -> impl Future<Output = Result<Response<Incoming>, TrySendError<Request<Reader>>>> + use<> {
        match self {
            Self::Http1(sender) => futures_util::future::Either::Left(sender.try_send_request(request)),
            Self::Http2(sender) => futures_util::future::Either::Right(sender.try_send_request(request)),
        }
    }
}

/// An upstream may refuse an upload and close without reading it. hyper gives up at the first failed
/// write, so this hides such failures, and lets the read that follows find the reply or the break.
pub(super) struct UpstreamSocket {
    stream: Stream,
    is_broken: bool,
}

impl UpstreamSocket {
    pub fn into_stream(self) -> Stream {
        self.stream
    }

    fn write_or<T>(
        &mut self,
        pretence: T,
        write: impl FnOnce(Pin<&mut Stream>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if !self.is_broken {
            match write(Pin::new(&mut self.stream)) {
                Poll::Ready(Err(_)) => self.is_broken = true,
                result => return result,
            }
        }
        Poll::Ready(Ok(pretence))
    }
}

impl AsyncRead for UpstreamSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        std::task::ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
        // The failed write used up the socket's error, so what looks like an orderly end is not one.
        if self.is_broken && buf.filled().len() == before {
            return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for UpstreamSocket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.write_or(buf.len(), |stream| stream.poll_write(cx, buf))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.write_or(bufs.iter().map(|buf| buf.len()).sum(), |stream| match bufs {
            [only] => stream.poll_write(cx, only),
            _ => stream.poll_write_vectored(cx, bufs),
        })
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.write_or((), |stream| stream.poll_flush(cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
