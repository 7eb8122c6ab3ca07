//! Sends one request to one upstream. A failure says whether the upstream may have received the request.

pub mod connect;
pub mod dial;
pub mod hang;
pub mod health;
pub mod pool;
pub mod socket;

use std::convert::Infallible;
use std::error::Error as _;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use http::header::{CONNECTION, CONTENT_LENGTH, TRAILER, UPGRADE};
use http::uri::PathAndQuery;
use http::{HeaderValue, Method, Response, StatusCode, Version};
use http_body::Body;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use tokio::sync::{Notify, Semaphore};
use tokio_util::sync::CancellationToken;

use super::message::failure::RINGWAY_FAILURE;
use super::message::headers;
use super::{Connector, Failure, Outbound, Reply};
use crate::config::{Limits, Protocol};
use crate::problem::Code;
use crate::runtime::{self, Instant, select, sleep_until, timeout};
use crate::units::Span;
use connect::Connection;
use pool::Pool;
use socket::UpstreamSocket;

/// Most replies begin within this time. Only a request that waits longer pays for [`Upstream::give_up`].
const USUAL_WAIT: Duration = Duration::from_millis(250);

/// The most bytes that are read of the reply to a readiness check.
const MAX_READY_REPLY: usize = 64 * 1024;

/// A server that this node sends requests to, with its pooled connections. It is the app, a peer or a service.
pub struct Upstream {
    /// The upstream's name in error messages, such as "the app on n2".
    title: String,
    pub connector: Connector,
    connect_timeout: Duration,
    limits: Limits,
    /// One permit for each connection to this upstream.
    slots: Arc<Semaphore>,
    /// The node-wide [`Descriptors::for_requests`](super::Descriptors::for_requests).
    descriptors: Arc<Semaphore>,
    pool: Pool,
    /// Cancelled by [`Self::abandon`], when the member has died or restarted.
    gone: CancellationToken,
    /// Notified by [`Self::give_up_on_repeatable`].
    turned_unhealthy: Notify,
    /// Whether a reply other than a 5xx has arrived. Each health check clears this flag when it starts.
    pub(super) has_non_5xx_reply: AtomicBool,
    /// Whether any reply has arrived, whatever its status. `watch_for_hang` reads and clears this flag.
    pub(super) has_any_reply: AtomicBool,
    /// How many requests are still waiting after [`USUAL_WAIT`].
    pub(super) slow_requests: AtomicUsize,
    /// Whether any request has been counted in `slow_requests`. `watch_for_hang` reads and clears this flag.
    /// Without the flag it would miss a slow request that ends between two of its checks.
    pub(super) had_slow_request: AtomicBool,
}

/// The settings for one attempt to send a request.
#[derive(Clone)]
pub struct SendOptions {
    /// How long the reply may take to begin, not counting the time spent on the request's body.
    pub time_limit: Duration,
    /// Whether the request may be sent again elsewhere. If so, the attempt ends when the upstream turns unhealthy.
    pub is_repeatable: bool,
    /// If set, the request is sent only over a connection on which this path has answered 200.
    pub ready_path: Option<PathAndQuery>,
}

impl SendOptions {
    pub fn within(time_limit: Duration) -> Self {
        Self { time_limit, is_repeatable: false, ready_path: None }
    }
}

/// A guard that counts one request in [`Upstream::slow_requests`].
struct SlowRequest<'a>(&'a AtomicUsize);

impl<'a> SlowRequest<'a> {
    fn count_in(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Relaxed);
        Self(count)
    }
}

impl Drop for SlowRequest<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// A connection that is in use. It returns to the pool when the reply's body is dropped.
pub struct PooledConnection {
    upstream: Arc<Upstream>,
    connection: Option<Connection>,
}

impl Upstream {
    pub fn new(
        title: String,
        connector: Connector,
        connect_timeout: Duration,
        idle_timeout: Duration,
        limits: Limits,
        descriptors: Arc<Semaphore>,
    ) -> Arc<Self> {
        let slots = Arc::new(Semaphore::new(limits.connections as usize));
        Arc::new(Self {
            title,
            connector,
            connect_timeout,
            limits,
            slots,
            descriptors,
            pool: Pool::new(idle_timeout),
            gone: CancellationToken::new(),
            turned_unhealthy: Notify::new(),
            has_non_5xx_reply: AtomicBool::new(false),
            has_any_reply: AtomicBool::new(false),
            slow_requests: AtomicUsize::new(0),
            had_slow_request: AtomicBool::new(false),
        })
    }

    pub fn title(&self) -> &str {
        &self.title
    }

    /// Fails every request and reply that waits on this upstream. A frozen host would never close their sockets.
    pub fn abandon(&self) {
        self.gone.cancel();
    }

    /// Fails the waiting requests that can be sent elsewhere, because the upstream's app may have hung.
    pub fn give_up_on_repeatable(&self) {
        self.turned_unhealthy.notify_waiters();
    }

    /// Sends the request, and returns when the reply's headers arrive. If a pooled connection closes before any of
    /// the request is written, another connection is tried.
    pub async fn send(
        self: &Arc<Self>,
        request: &Outbound,
        options: &SendOptions,
    ) -> Result<Response<Reply>, Failure> {
        let time_limit = options.time_limit;
        let protocol = self.protocol_for(request);
        let mut message = request.to_http(protocol, || self.connector.scheme())?;
        loop {
            let pooled = self.pool.take(protocol);
            let is_reused = pooled.is_some();
            let mut connection = match pooled {
                Some(connection) => connection,
                None => Box::pin(self.connect(protocol, time_limit)).await?,
            };
            if let Some(path) =
                options.ready_path.as_ref().filter(|path| !connection.ready_for.contains(path))
            {
                connection = Box::pin(self.check_readiness(connection, path, time_limit)).await?;
            }
            let mut exchange = pin!(connection.send(message));
            let result = match timeout(USUAL_WAIT.min(time_limit), &mut exchange).await {
                Ok(result) => result,
                Err(_) => select! {
                    biased;
                    result = exchange => result,
                    failure = Box::pin(self.give_up(request, options)) => return Err(failure),
                },
            };
            match result {
                Ok(reply) => return self.accept_reply(request, reply, connection),
                Err(mut error) => match error.take_message() {
                    Some(unsent) if is_reused => message = unsent,
                    Some(_) => return Err(self.unreachable("it closed the connection at once")),
                    None => {
                        return Err(request.body.failure().unwrap_or_else(|| self.explain(error.error())));
                    }
                },
            }
        }
    }

    /// Sends `OPTIONS *` over a new connection, and sets `has_any_reply` if any reply arrives within `limit`.
    /// Closing the connection within `promptly` also counts, because some servers treat this request that way.
    pub(super) async fn probe(&self, promptly: Duration, limit: Duration) {
        let mut probe = Outbound::get(self.connector.host(), PathAndQuery::from_static("*"));
        probe.method = Method::OPTIONS;
        let protocol = self.protocol_for(&probe);
        let Ok(message) = probe.to_http(protocol, || self.connector.scheme()) else { return };
        let Ok(mut connection) = self.connect(protocol, limit).await else { return };
        let sent_at = Instant::now();
        let outcome = timeout(limit, connection.send(message)).await;
        if outcome.is_ok_and(|reply| reply.is_ok() || sent_at.elapsed() < promptly) {
            self.has_any_reply.store(true, Relaxed);
        }
    }

    /// Checks the readiness path on `connection`, and returns the connection to use for the request. Each
    /// connection is checked, because a new connection is the only sign that the app may have restarted.
    async fn check_readiness(
        &self,
        mut connection: Connection,
        path: &PathAndQuery,
        time_limit: Duration,
    ) -> Result<Connection, Failure> {
        let protocol = connection.protocol();
        let readiness_request = Outbound::get(self.connector.host(), path.clone())
            .to_http(protocol, || self.connector.scheme())?;
        let ask = async {
            let reply = connection
                .send(readiness_request)
                .await
                .ok()
                .filter(|reply| reply.status() == StatusCode::OK)?;
            let is_read = Limited::new(reply.into_body(), MAX_READY_REPLY).collect().await.is_ok();
            Some(is_read && connection.stays_open().await)
        };
        match timeout(time_limit, ask).await.ok().flatten() {
            Some(true) => {
                connection.ready_for.push(path.clone());
                Ok(connection)
            }
            // The app is ready, but the connection cannot be reused, as when the app closes it after each reply.
            Some(false) => self.connect(protocol, time_limit).await,
            None => Err(Failure::not_sent(
                Code::NotReady,
                format!("{} does not answer 200 at {path}", self.title),
            )),
        }
    }

    /// Chooses the HTTP version. A peer link uses the caller's version, because only HTTP/2 carries undeclared
    /// trailers.
    fn protocol_for(&self, request: &Outbound) -> Protocol {
        match &self.connector {
            _ if request.upgrade.is_some() => Protocol::Http1,
            Connector::App { protocol, .. } | Connector::Service { protocol, .. } => *protocol,
            Connector::Peer { .. } => request.protocol,
        }
    }

    async fn connect(&self, protocol: Protocol, time_limit: Duration) -> Result<Connection, Failure> {
        let take = |permits: &Arc<Semaphore>, limit: &str| {
            let refusal =
                |_| Failure::not_sent(Code::TooManyConnections, format!("{} has {limit}", self.title));
            permits.clone().try_acquire_owned().map_err(refusal)
        };
        let slot = [
            take(&self.slots, "reached its limit of connections")?,
            take(&self.descriptors, "all the connections that this node's limit on open files allows")?,
        ];
        let connect = async {
            let socket =
                UpstreamSocket::new(self.connector.open(protocol).await?, self.limits.stream_timeout, slot);
            self.connector.handshake(socket, protocol).await
        };
        match timeout(self.connect_timeout.min(time_limit), connect).await {
            Ok(connection) => connection.map_err(|error| self.unreachable(error)),
            Err(_) => Err(self.unreachable("connecting timed out")),
        }
    }

    /// Completes when the reply is no longer worth waiting for. Call it only after [`USUAL_WAIT`] has passed.
    async fn give_up(&self, request: &Outbound, options: &SendOptions) -> Failure {
        let time_limit = options.time_limit;
        let timed_out = async {
            let mut deadline = Instant::now() + time_limit.saturating_sub(USUAL_WAIT);
            loop {
                sleep_until(deadline).await;
                deadline = request.body.stalled_since().map_or(deadline, |since| since + time_limit);
                if deadline <= Instant::now() {
                    break;
                }
            }
        };
        let title = &self.title;
        let lost = |how| Failure::unknown(Code::ConnectionLost, format!("{title} {how} before it answered"));
        let waited = Span::from(time_limit);
        select! {
            () = timed_out => Failure::unknown(Code::Timeout, format!("{title} did not answer within {waited}")),
            () = self.turned_unhealthy.notified(), if options.is_repeatable => lost("turned unhealthy"),
            () = self.gone.cancelled() => lost("went away"),
            never = self.count_as_slow(request) => match never {},
        }
    }

    /// Counts the request as slow until this future is dropped. The request is not counted while it waits for the
    /// caller to send more of its body, because that delay is not the upstream's fault.
    async fn count_as_slow(&self, request: &Outbound) -> Infallible {
        loop {
            let is_upstreams_turn = !request.body.is_waiting_for_caller();
            self.had_slow_request.fetch_or(is_upstreams_turn, Relaxed);
            let _counted = is_upstreams_turn.then(|| SlowRequest::count_in(&self.slow_requests));
            runtime::sleep(Duration::from_secs(1)).await;
        }
    }

    /// Validates an upstream's reply, and prepares it for the next hop.
    fn accept_reply(
        self: &Arc<Self>,
        request: &Outbound,
        reply: Response<Incoming>,
        connection: Connection,
    ) -> Result<Response<Reply>, Failure> {
        let pooled_connection = PooledConnection { upstream: self.clone(), connection: Some(connection) };
        // Loading before storing keeps threads from contending for the cache line on every request.
        if !self.has_any_reply.load(Relaxed) {
            self.has_any_reply.store(true, Relaxed);
        }
        let (mut head, body) = reply.into_parts();
        if let Some(marker) = head.headers.remove(RINGWAY_FAILURE)
            && matches!(self.connector, Connector::Peer { .. })
        {
            return Err(Failure::from_peer(&marker));
        }
        let is_upgrade = head.status == StatusCode::SWITCHING_PROTOCOLS;
        if is_upgrade && !(request.upgrade.is_some() && headers::lists(&head.headers, &UPGRADE, "websocket"))
        {
            return Err(self.bad_reply("it switched to a protocol that was not asked for"));
        }
        if headers::has_other_transfer_coding(&head.headers) {
            return Err(self.bad_reply("it uses a transfer coding other than `chunked`"));
        }
        headers::remove_hop_by_hop(&mut head.headers);
        if is_upgrade {
            head.headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
            head.headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
        }
        // HTTP/1.1 can only carry trailers after chunks.
        let hides_length = head.version == Version::HTTP_2 && head.headers.contains_key(TRAILER);
        if hides_length || head.status == StatusCode::NO_CONTENT {
            head.headers.remove(CONTENT_LENGTH);
        } else if let Some(length) = body.size_hint().exact().filter(|length| *length > 0)
            && headers::elements(&head.headers, &CONTENT_LENGTH).nth(1).is_some()
        {
            // HTTP/1.1 tolerates a repeated `Content-Length`, but HTTP/2 does not.
            head.headers.insert(CONTENT_LENGTH, length.into());
        }
        head.version = Version::HTTP_11;
        if !head.status.is_server_error() && !self.has_non_5xx_reply.load(Relaxed) {
            self.has_non_5xx_reply.store(true, Relaxed);
        }
        Ok(Response::from_parts(head, Reply::streamed(body, pooled_connection, hides_length)))
    }

    /// Converts hyper's error into a failure. A refused HTTP/2 stream was not processed, so it counts as not sent.
    fn explain(&self, error: &hyper::Error) -> Failure {
        let reset =
            error.source().and_then(|source| source.downcast_ref::<h2::Error>()).and_then(h2::Error::reason);
        if reset == Some(h2::Reason::REFUSED_STREAM) {
            self.unreachable("it refused the stream")
        } else if error.is_parse() {
            self.bad_reply(error)
        } else {
            Failure::unknown(
                Code::ConnectionLost,
                format!("the connection to {} broke before it answered", self.title),
            )
        }
    }

    fn unreachable(&self, cause: impl std::fmt::Display) -> Failure {
        Failure::not_sent(Code::Unreachable, format!("cannot reach {}: {cause}", self.title))
    }

    fn bad_reply(&self, cause: impl std::fmt::Display) -> Failure {
        Failure::unknown(Code::BadReply, format!("the reply of {} is not valid: {cause}", self.title))
    }
}

impl PooledConnection {
    pub fn upstream_gone(&self) -> impl Future<Output = ()> + use<> {
        self.upstream.gone.clone().cancelled_owned()
    }
}

impl Drop for PooledConnection {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take() {
            self.upstream.pool.give_back(connection);
        }
    }
}
