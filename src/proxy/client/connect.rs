//! Opens connections to upstreams.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use http::uri::{PathAndQuery, Scheme};
use http::{HeaderValue, Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1, http2};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::TlsConnector;

use super::dial::dial;
use super::socket::UpstreamSocket;
use crate::config::{AppAddress, HostPort, Name, Protocol, Service};
use crate::peer::{Links, Purpose, Stream};
use crate::proxy::message::upload::Reader;
use crate::proxy::server::STREAM_WINDOW;
use crate::proxy::tls::client_config;
use crate::runtime;
use crate::runtime::net::UnixStream;

const MAX_REPLY_HEADERS: usize = 256;
const MAX_REPLY_HEAD_SIZE: usize = 128 * 1024;

/// How to reach an upstream.
pub enum Connector {
    App {
        address: AppAddress,
        protocol: Protocol,
        /// The setting `[app] host`.
        host: Option<HeaderValue>,
    },
    Peer {
        links: Arc<Links>,
        name: Name,
        address: SocketAddr,
    },
    /// An outside service.
    Service {
        address: HostPort,
        protocol: Protocol,
        /// The server name, and the TLS settings for HTTP/1.1 and for HTTP/2, in that order. Both are needed,
        /// because a WebSocket uses HTTP/1.1 whatever `protocol` is.
        tls: Option<(ServerName<'static>, [Arc<ClientConfig>; 2])>,
    },
}

pub struct Connection {
    sender: Sender,
    /// The readiness paths that have answered 200 on this connection.
    pub ready_for: Vec<PathAndQuery>,
}

enum Sender {
    Http1(http1::SendRequest<Reader>),
    Http2(http2::SendRequest<Reader>),
}

/// Runs the tasks of an HTTP/2 connection.
#[derive(Clone, Copy)]
struct Executor;

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Executor {
    fn execute(&self, task: F) {
        runtime::spawn(task);
    }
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

    /// Returns the `Host` header for the requests that Ringway itself makes.
    pub fn host(&self) -> HeaderValue {
        match self {
            Self::App { host: Some(host), .. } => host.clone(),
            Self::App { address: AppAddress::Tcp(address), .. } | Self::Service { address, .. } => {
                HeaderValue::try_from(address.to_string()).expect("a checked address")
            }
            _ => HeaderValue::from_static("localhost"),
        }
    }

    pub fn scheme(&self) -> Scheme {
        if matches!(self, Self::Service { tls: Some(_), .. }) { Scheme::HTTPS } else { Scheme::HTTP }
    }

    pub async fn open(&self, protocol: Protocol) -> Result<Stream> {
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

    pub async fn handshake(&self, socket: UpstreamSocket, protocol: Protocol) -> Result<Connection> {
        let socket = TokioIo::new(socket);
        // A peer's reply is an app's reply with a few more headers.
        let margin = usize::from(matches!(self, Self::Peer { .. }));
        let max_head_size = MAX_REPLY_HEAD_SIZE + 16 * 1024 * margin;
        let sender = match protocol {
            Protocol::Http1 => {
                let mut http = http1::Builder::new();
                http.max_headers(MAX_REPLY_HEADERS + 8 * margin)
                    .max_header_size(max_head_size)
                    .max_buf_size(max_head_size)
                    // RFC 9112, sections 5.1 and 5.2, requires a proxy to repair both of these faults in a reply.
                    .allow_spaces_after_header_name_in_responses(true)
                    .allow_obsolete_multiline_headers_in_responses(true);
                let (mut sender, connection) = http.handshake(socket).await?;
                runtime::spawn(connection.with_upgrades());
                sender.ready().await?;
                Sender::Http1(sender)
            }
            Protocol::Http2 => {
                let mut http = http2::Builder::new(Executor);
                http.initial_stream_window_size(STREAM_WINDOW).max_header_list_size(max_head_size as u32);
                let (sender, connection) = http.handshake(socket).await?;
                runtime::spawn(connection);
                Sender::Http2(sender)
            }
        };
        Ok(Connection { sender, ready_for: Vec::new() })
    }
}

impl Connection {
    pub fn protocol(&self) -> Protocol {
        match self.sender {
            Sender::Http1(_) => Protocol::Http1,
            Sender::Http2(_) => Protocol::Http2,
        }
    }

    /// Whether the connection can carry a request now. hyper watches an idle connection, so this turns false when
    /// the upstream closes the connection or sends unexpected bytes.
    pub fn is_ready(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender) => sender.is_ready(),
            Sender::Http2(sender) => sender.is_ready(),
        }
    }

    /// Waits until the connection can carry another request. Returns false if it has closed instead.
    pub async fn stays_open(&mut self) -> bool {
        match &mut self.sender {
            Sender::Http1(sender) => sender.ready().await.is_ok(),
            Sender::Http2(sender) => sender.ready().await.is_ok(),
        }
    }

    /// Sends a request. If none of the request was written, the error returns it.
    pub fn send(
        &mut self,
        request: Request<Reader>,
    ) -> impl Future<Output = Result<Response<Incoming>, TrySendError<Request<Reader>>>> + use<> {
        match &mut self.sender {
            Sender::Http1(sender) => futures_util::future::Either::Left(sender.try_send_request(request)),
            Sender::Http2(sender) => futures_util::future::Either::Right(sender.try_send_request(request)),
        }
    }
}
