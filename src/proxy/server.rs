//! Serves HTTP/1 and HTTP/2 on one connection, within the limits.

use std::convert::Infallible;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::CONNECTION;
use http::{HeaderValue, Request, Response};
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

use super::Failure;
use super::caller::{CallerSocket, MAX_HEADERS};
use super::exchange::{Activity, CallerBody, Exchange, StreamExecutor};
use crate::config::Limits;
use crate::peer::Stream;
use crate::problem::{Code, Problem};
use crate::telemetry::Metrics;

const SPARE_SLOTS: usize = 128;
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
    _open: TaskTrackerToken,
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.gauge.dec();
    }
}

impl Server {
    pub fn new(port: &str, limits: Limits, metrics: &Metrics) -> Self {
        let mut http1 = http1::Builder::new();
        http1.header_read_timeout(None).max_header_size(limits.header_size);
        let mut http2 = http2::Builder::new(StreamExecutor(limits.body_timeout));
        http2
            .max_concurrent_streams(STREAMS_PER_CONNECTION)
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
            spare_slots: Arc::new(Semaphore::new(SPARE_SLOTS)),
            gauge: metrics.register(&format!("{port}_connections"), "Open connections", Gauge::default()),
            open: TaskTracker::new(),
            keeps_alive: AtomicBool::new(true),
            closing: CancellationToken::new(),
        }
    }

    /// For peer links: whatever a gateway let in must fit, with the headers that it added.
    pub fn for_peers(limits: Limits, metrics: &Metrics) -> Self {
        let connections = limits.connections.saturating_mul(4);
        // Longer than the other side keeps an idle link, so that no request meets the close.
        let idle_timeout = Duration::from_secs(120);
        // The first node times the caller, whom only it can see.
        let body_timeout = limits.stream_timeout;
        let mut server = Self::new(
            "peer",
            Limits { connections, idle_timeout, body_timeout, header_size: 300 * 1024, ..limits },
            metrics,
        );
        server.http1.max_headers(MAX_HEADERS + 16);
        Self { is_for_peers: true, ..server }
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// `None` when there is no room even to refuse a connection politely.
    pub fn admit(&self) -> Option<Slot> {
        let regular = self.slots.clone().try_acquire_owned();
        let is_spare = regular.is_err();
        let permit = regular.or_else(|_| self.spare_slots.clone().try_acquire_owned()).ok()?;
        self.gauge.inc();
        Some(Slot { is_spare, gauge: self.gauge.clone(), _permit: permit, _open: self.open.token() })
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
        B: Body<Data = Bytes, Error: Into<axum::BoxError>> + Send + Unpin + 'static,
    {
        if slot.is_spare {
            Box::pin(self.refuse(stream, slot)).await
        } else {
            self.run(stream, slot, handle).await
        }
    }

    async fn refuse(&self, stream: Stream, slot: Slot) {
        let detail = format!("this node has its limit of {} connections", self.limits.connections);
        let refusal = |_| {
            let failure = Failure::not_sent(Code::TooManyConnections, &detail);
            let mut reply =
                if self.is_for_peers { failure.for_peer() } else { Problem::from(failure).reply() };
            reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            std::future::ready(reply)
        };
        let _ = tokio::time::timeout(REFUSAL_TIMEOUT, self.run(stream, slot, refusal)).await;
    }

    async fn run<F, B>(&self, stream: Stream, slot: Slot, handle: impl Fn(Request<CallerBody>) -> F)
    where
        F: Future<Output = Response<B>> + Send + 'static,
        B: Body<Data = Bytes, Error: Into<axum::BoxError>> + Send + Unpin + 'static,
    {
        let activity = Activity::new(self.closing.child_token());
        let mut socket = CallerSocket::new(stream, activity.clone(), self.limits, slot);
        let service = service_fn(|request| {
            let (exchange, request) = Exchange::begin(request, &activity, self.keeps_alive.load(Relaxed));
            handle(request).map(|reply| Ok::<_, Infallible>(exchange.finish(reply)))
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
