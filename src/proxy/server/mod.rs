//! Serves HTTP/1 and HTTP/2 on one connection, within the limits.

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
use tokio::net::TcpStream;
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
use crate::telemetry::Metrics;
use caller::{CallerSocket, MAX_HEADERS};
use exchange::{Activity, CallerBody, Exchange, StreamExecutor};

const REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);
const STREAMS_PER_CONNECTION: u32 = 128;
pub(super) const STREAM_WINDOW: u32 = 256 * 1024;

/// The connections of one port.
pub struct Server {
    http1: http1::Builder,
    http2: http2::Builder<StreamExecutor>,
    limits: Limits,
    is_for_peers: bool,
    slots: Arc<Semaphore>,
    /// For connections past the limit, while they are told so.
    spare_slots: Arc<Semaphore>,
    /// The paths that are answered even on such a connection, since they say how the node is.
    health_paths: &'static [&'static str],
    /// `None` for the API, whose descriptors no other connection can take.
    descriptors: Option<Arc<Semaphore>>,
    gauge: Gauge,
    open: TaskTracker,
    keeps_alive: AtomicBool,
    closing: CancellationToken,
}

/// A connection's place among those that a [`Server`] allows.
pub struct Slot {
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

    /// Has these paths answered even on a connection that is past the limit.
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
            // Room for every stream at once, so that stalled uploads leave the others their share.
            .initial_connection_window_size(STREAM_WINDOW * STREAMS_PER_CONNECTION)
            // Well above the limit, so that a request just past it is refused with a reason.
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

    /// For peer links: whatever a gateway let in must fit, with the headers that it added.
    pub fn for_peers(limits: Limits, descriptors: &Descriptors, metrics: &Metrics) -> Self {
        // Longer than the other side keeps an idle link, so that no request meets the close.
        let idle_timeout = Duration::from_secs(120);
        // The first node times the caller, whom only it can see.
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

    /// `None` when there is no room even to refuse a connection politely.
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

    /// Has each further HTTP/1 reply close its connection. Unlike closing an idle one, that races no request.
    pub fn stop_keeping_alive(&self) {
        self.keeps_alive.store(false, Relaxed);
    }

    /// Has each connection close once its requests are answered, and waits until all have.
    pub async fn close(&self) {
        self.closing.cancel();
        self.open.close();
        self.open.wait().await;
    }

    /// Completes once [`Self::close`] has been called.
    pub fn closing(&self) -> impl Future<Output = ()> + use<> {
        // A token of its own, so that polling it takes no lock that other threads want.
        self.closing.child_token().cancelled_owned()
    }

    /// `None` if the handshake fails, or takes too long.
    pub async fn secure(&self, socket: TcpStream, certificate: Option<Arc<ServerConfig>>) -> Option<Stream> {
        let Some(certificate) = certificate else { return Some(Box::new(socket)) };
        let handshake = Box::pin(TlsAcceptor::from(certificate).accept(socket));
        Some(Box::new(tokio::time::timeout(self.limits.header_timeout, handshake).await.ok()?.ok()?))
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

    async fn refuse<F, B>(&self, stream: Stream, slot: Slot, handle: impl Fn(Request<CallerBody>) -> F)
    where
        F: Future<Output = Response<B>> + Send + 'static,
        B: Body<Data = Bytes, Error: Into<axum::BoxError>> + From<Bytes> + Send + Unpin + 'static,
    {
        let detail =
            format!("this node has its limit of {} connections, or of open files", self.limits.connections);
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
        let _ = tokio::time::timeout(REFUSAL_TIMEOUT, self.run(stream, slot, refusal)).await;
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
        let (socket, closing) = (TokioIo::new(socket), activity.closing.cancelled());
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

/// Who reads an error that the server makes, which decides its form.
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

/// A panic fails only this request, and leaves the other requests of its connection alone. `handling` is `None` if
/// the handler panicked before it returned a future.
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

async fn drive<C: Future>(
    connection: C,
    closing: impl Future<Output = ()>,
    wind_down: impl FnOnce(Pin<&mut C>),
) -> C::Output {
    let mut connection = pin!(connection);
    tokio::select! {
        biased;
        result = &mut connection => return result,
        () = closing => wind_down(connection.as_mut()),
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
