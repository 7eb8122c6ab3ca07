//! Serves HTTP/1 and HTTP/2 on the connections of one port, and enforces the limits on them.

pub mod caller;
pub mod exchange;

use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{Either, ready};
use http::header::CONNECTION;
use http::{HeaderValue, Request, Response, Version};
use http_body::Body;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use prometheus_client::metrics::gauge::Gauge;
use rustls::ServerConfig;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::message::grpc;
use super::{Descriptors, Failure};
use crate::config::Limits;
use crate::peer::Stream;
use crate::problem::{Code, Problem};
use crate::process::catch_panic;
use crate::runtime::net::TcpStream;
use crate::runtime::{self, select};
use crate::telemetry::Metrics;
use caller::{CallerSocket, MAX_HEADERS};
use exchange::{Activity, CallerBody, Exchange, StreamExecutor};

/// How long a connection that is past the limit may stay open.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);
const STREAMS_PER_CONNECTION: u32 = 128;
/// The flow-control window of each HTTP/2 stream, in bytes.
pub(super) const STREAM_WINDOW: u32 = 256 * 1024;

/// The connections of one port.
pub struct Server {
    http1: http1::Builder,
    http2: http2::Builder<StreamExecutor>,
    limits: Limits,
    is_for_peers: bool,
    /// One permit for each connection within the port's limit.
    slots: Arc<Semaphore>,
    /// One permit for each connection that is accepted past the limit, in order to be refused.
    spare_slots: Arc<Semaphore>,
    /// The health check paths, which are answered even on a connection that is past the limit.
    health_paths: &'static [&'static str],
    /// The shared [`Descriptors::for_requests`]. It is `None` for the API, whose descriptors are reserved for it.
    descriptors: Option<Arc<Semaphore>>,
    gauge: Gauge,
    open: TaskTracker,
    keeps_alive: AtomicBool,
    closing: CancellationToken,
}

/// The permits that one connection holds on a [`Server`]. Dropping the slot releases them.
pub struct Slot {
    /// Whether the connection is past the limit, and will be refused.
    is_spare: bool,
    gauge: Gauge,
    _permit: OwnedSemaphorePermit,
    _descriptor: Option<OwnedSemaphorePermit>,
    _open: TaskTrackerToken,
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.gauge.dec();
    }
}

impl Server {
    pub fn for_gateway(limits: Limits, descriptors: &Descriptors, metrics: &Metrics) -> Self {
        let server = Self::new("gateway", limits, descriptors.gateway, descriptors, metrics);
        Self { descriptors: Some(descriptors.for_requests.clone()), ..server }
    }

    pub fn for_api(limits: Limits, descriptors: &Descriptors, metrics: &Metrics) -> Self {
        Self::new("api", limits, descriptors.api, descriptors, metrics)
    }

    /// Sets the paths that are answered even on a connection that is past the limit.
    pub fn with_health_paths(self, health_paths: &'static [&'static str]) -> Self {
        Self { health_paths, ..self }
    }

    fn new(
        port: &str,
        limits: Limits,
        connections: usize,
        descriptors: &Descriptors,
        metrics: &Metrics,
    ) -> Self {
        let limits = Limits { connections: connections as u32, ..limits };
        let mut http1 = http1::Builder::new();
        http1.header_read_timeout(None).max_header_size(limits.header_size);
        let mut http2 = http2::Builder::new(StreamExecutor(limits.body_timeout));
        http2
            .max_concurrent_streams(STREAMS_PER_CONNECTION)
            // A caller may cancel every stream that it may open, even before this node has looked at any.
            .max_pending_accept_reset_streams(STREAMS_PER_CONNECTION as usize)
            .initial_stream_window_size(STREAM_WINDOW)
            // The window fits every stream at once, so that stalled uploads cannot block the other streams.
            .initial_connection_window_size(STREAM_WINDOW * STREAMS_PER_CONNECTION)
            // This is well above the limit, so that a request just past the limit is refused with a reason.
            .max_header_list_size(4 * limits.header_size as u32);
        Self {
            http1,
            http2,
            limits,
            is_for_peers: false,
            slots: Arc::new(Semaphore::new(limits.connections as usize)),
            spare_slots: Arc::new(Semaphore::new(descriptors.spare)),
            health_paths: &[],
            descriptors: None,
            gauge: metrics.register(&format!("{port}_connections"), "Open connections", Gauge::default()),
            open: TaskTracker::new(),
            keeps_alive: AtomicBool::new(true),
            closing: CancellationToken::new(),
        }
    }

    /// Creates the server for peer links. Its limits fit any request that a gateway admits, plus the added headers.
    pub fn for_peers(limits: Limits, descriptors: &Descriptors, metrics: &Metrics) -> Self {
        // This is longer than the other node keeps an idle link, so that no request races the close.
        let idle_timeout = Duration::from_secs(120);
        // The entry node enforces the real `body_timeout`, because only that node can see the caller.
        let body_timeout = limits.stream_timeout;
        let mut server = Self::new(
            "peer",
            Limits { idle_timeout, body_timeout, header_size: 300 * 1024, ..limits },
            descriptors.peers,
            descriptors,
            metrics,
        );
        server.http1.max_headers(MAX_HEADERS + 16);
        Self { is_for_peers: true, descriptors: Some(descriptors.for_requests.clone()), ..server }
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// Takes a slot for a new connection. Returns `None` if there is no room even to send a refusal.
    pub fn admit(&self) -> Option<Slot> {
        let descriptor = self.descriptors.clone().map(Semaphore::try_acquire_owned).transpose();
        let regular =
            descriptor.and_then(|descriptor| Ok((self.slots.clone().try_acquire_owned()?, descriptor)));
        let is_spare = regular.is_err();
        let (permit, descriptor) = regular
            .or_else(|_| self.spare_slots.clone().try_acquire_owned().map(|spare| (spare, None)))
            .ok()?;
        self.gauge.inc();
        Some(Slot {
            is_spare,
            gauge: self.gauge.clone(),
            _permit: permit,
            _descriptor: descriptor,
            _open: self.open.token(),
        })
    }

    /// Makes each further HTTP/1 reply close its connection. Closing an idle connection could race a new request,
    /// and closing after a reply cannot.
    pub fn stop_keeping_alive(&self) {
        self.keeps_alive.store(false, Relaxed);
    }

    /// Closes each connection once its requests are answered, and waits until all connections have closed.
    pub async fn close(&self) {
        self.closing.cancel();
        self.open.close();
        self.open.wait().await;
    }

    /// Completes once [`Self::close`] has been called.
    pub fn closing(&self) -> impl Future<Output = ()> + use<> {
        // Polling a child token takes no lock that other threads contend for.
        self.closing.child_token().cancelled_owned()
    }

    /// Performs the TLS handshake, if there is a certificate. Returns `None` if the handshake fails or times out.
    pub async fn secure(&self, socket: TcpStream, certificate: Option<Arc<ServerConfig>>) -> Option<Stream> {
        let Some(certificate) = certificate else { return Some(Box::new(socket)) };
        let handshake = Box::pin(TlsAcceptor::from(certificate).accept(socket));
        let stream = runtime::timeout(self.limits.header_timeout, handshake).await.ok()?.ok()?;
        Some(Box::new(stream))
    }

    pub async fn serve<F, B>(&self, stream: Stream, slot: Slot, handle: impl Fn(Request<CallerBody>) -> F)
    where
        F: Future<Output = Response<B>> + Send + 'static,
        B: Body<Data = Bytes, Error: Into<axum::BoxError>> + From<Bytes> + Send + Unpin + 'static,
    {
        if slot.is_spare {
            Box::pin(self.refuse(stream, slot, handle)).await
        } else {
            self.run(stream, slot, handle).await
        }
    }

    fn reader_of(&self, request: &Request<CallerBody>) -> ErrorReader {
        if self.is_for_peers {
            return ErrorReader::Peer;
        }
        ErrorReader::Caller {
            is_grpc: request.version() == Version::HTTP_2 && grpc::is_call(request.headers()),
        }
    }

    /// Serves a connection that is past the limit. Every request except a health check is refused.
    async fn refuse<F, B>(&self, stream: Stream, slot: Slot, handle: impl Fn(Request<CallerBody>) -> F)
    where
        F: Future<Output = Response<B>> + Send + 'static,
        B: Body<Data = Bytes, Error: Into<axum::BoxError>> + From<Bytes> + Send + Unpin + 'static,
    {
        let detail = format!(
            "this node has reached its limit of {} connections, or its limit on open files",
            self.limits.connections
        );
        let refusal = |request: Request<CallerBody>| {
            let reply = if self.health_paths.contains(&request.uri().path()) {
                Either::Left(handle(request))
            } else {
                let failure = Failure::not_sent(Code::TooManyConnections, &detail);
                Either::Right(ready(self.reader_of(&request).refusal(failure)))
            };
            reply.map(|mut reply| {
                reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                reply
            })
        };
        let _ = runtime::timeout(REFUSAL_TIMEOUT, self.run(stream, slot, refusal)).await;
    }

    async fn run<F, B>(&self, stream: Stream, slot: Slot, handle: impl Fn(Request<CallerBody>) -> F)
    where
        F: Future<Output = Response<B>> + Send + 'static,
        B: Body<Data = Bytes, Error: Into<axum::BoxError>> + From<Bytes> + Send + Unpin + 'static,
    {
        let activity = Activity::new(self.closing.child_token());
        let mut socket = CallerSocket::new(stream, activity.clone(), self.limits, slot);
        let service = service_fn(|request| {
            let (exchange, request) = Exchange::begin(request, &activity, self.keeps_alive.load(Relaxed));
            let reader = self.reader_of(&request);
            contain_panic(catch_panic(|| handle(request)), reader)
                .map(|reply| Ok::<_, Infallible>(exchange.finish(reply)))
        });
        let Some(Ok(is_http2)) = activity.closing.run_until_cancelled(socket.speaks_http2()).await else {
            return;
        };
        let socket = TokioIo::new(socket);
        let closing = activity.closing.cancelled();
        let result = if is_http2 {
            Box::pin(drive(self.http2.serve_connection(socket, service), closing, |open| {
                open.graceful_shutdown()
            }))
            .await
        } else {
            drive(self.http1.serve_connection(socket, service).with_upgrades(), closing, |open| {
                open.graceful_shutdown()
            })
            .await
        };
        if let Err(error) = result {
            tracing::debug!(%error, "a connection ended early");
        }
    }
}

/// Who receives an error that the server itself generates. The reader decides the error's format.
#[derive(Clone, Copy)]
enum ErrorReader {
    Peer,
    Caller { is_grpc: bool },
}

impl ErrorReader {
    fn refusal<B: From<Bytes>>(self, failure: Failure) -> Response<B> {
        match self {
            Self::Peer => failure.for_peer(),
            Self::Caller { is_grpc } => grpc::reply_to(&Problem::from(failure), is_grpc),
        }
    }
}

/// Turns a handler's panic into an error reply, so that the other requests on the connection are unaffected.
/// `handling` is `None` if the handler panicked before it returned a future.
fn contain_panic<F, B>(handling: Option<F>, reader: ErrorReader) -> impl Future<Output = Response<B>>
where
    F: Future<Output = Response<B>>,
    B: From<Bytes>,
{
    let failed = move || {
        let detail = "this node failed while serving the request, which is a bug in Ringway; see its log";
        reader.refusal(Failure::unknown(Code::InternalError, detail))
    };
    match handling {
        Some(handling) => Either::Left(
            AssertUnwindSafe(handling).catch_unwind().map(move |reply| reply.unwrap_or_else(|_| failed())),
        ),
        None => Either::Right(ready(failed())),
    }
}

/// Runs a connection to its end, and starts a graceful shutdown when `closing` completes.
async fn drive<C: Future>(
    connection: C,
    closing: impl Future<Output = ()>,
    shut_down: impl FnOnce(Pin<&mut C>),
) -> C::Output {
    let mut connection = pin!(connection);
    select! {
        biased;
        result = &mut connection => return result,
        () = closing => shut_down(connection.as_mut()),
    }
    connection.await
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::UnixStream;

    use super::*;
    use crate::proxy::Reply;

    #[tokio::test]
    async fn a_panic_fails_only_its_own_request() {
        let limits = Limits::default();
        let server = Server::for_api(limits, &Descriptors::divide(1024, &limits), &Metrics::default());
        let (mut caller, socket) = UnixStream::pair().unwrap();
        let serving = server.serve(Box::new(socket), server.admit().unwrap(), |request| {
            assert_ne!(request.uri(), "/early");
            async move {
                assert_ne!(request.uri(), "/late");
                Response::new(Reply::from(Bytes::new()))
            }
        });
        let calling = async move {
            let requests = "GET /early HTTP/1.1\r\n\r\nGET /late HTTP/1.1\r\n\r\nGET / HTTP/1.1\r\nConnection: close\r\n\r\n";
            caller.write_all(requests.as_bytes()).await.unwrap();
            let mut replies = String::new();
            caller.read_to_string(&mut replies).await.unwrap();
            replies
        };
        let ((), replies) = tokio::join!(serving, calling);
        let statuses: Vec<_> = replies.split("HTTP/1.1 ").skip(1).map(|reply| &reply[..3]).collect();
        assert_eq!(statuses, ["500", "500", "200"]);
        assert_eq!(replies.matches(r#""outcome":"unknown""#).count(), 2);
    }
}
