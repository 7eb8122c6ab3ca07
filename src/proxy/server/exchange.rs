//! Tracks each request and its reply on a caller's connection, so that the socket knows which timeout applies.

use std::cell::Cell;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_LENGTH};
use http::{HeaderValue, Method, Request, Response, StatusCode, Version};
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio_util::sync::CancellationToken;

use crate::runtime::{self, Instant, sleep_until, timeout};

/// How long unwanted input is read and discarded, so that a reset does not keep the caller from seeing the reply.
pub const LINGER: Duration = Duration::from_secs(2);

tokio::task_local! {
    /// When the reply on this task's HTTP/2 stream began to wait for the caller to read.
    static UNREAD_SINCE: Cell<Option<Instant>>;
}

/// The state that one connection's socket shares with the requests on that connection.
#[derive(Default)]
pub struct Activity {
    /// How many [`Busy`] guards exist.
    pub busy_guards: AtomicU32,
    /// Whether a request is under way. Each request sets it, and the socket clears it once the reply is flushed.
    pub is_busy: AtomicBool,
    /// Whether the connection has become a WebSocket.
    pub is_upgraded: AtomicBool,
    /// Whether the socket's send buffer is full. The socket wakes the connection's task when there is room again.
    pub is_write_blocked: AtomicBool,
    /// Whether the reply has no length and no chunks. Only a reset can show that such a reply was cut off.
    pub ends_by_closing: AtomicBool,
    /// Cancelling this token closes the connection once its requests are answered.
    pub closing: CancellationToken,
    /// Whether the latest request has a body that has not been read to its end.
    is_uploading: AtomicBool,
}

impl Activity {
    pub fn new(closing: CancellationToken) -> Arc<Self> {
        Arc::new(Self { closing, ..Self::default() })
    }
}

/// A guard that keeps a connection from counting as idle. A request and each of its two bodies hold one.
struct Busy(Arc<Activity>);

impl Busy {
    fn new(activity: &Arc<Activity>) -> Self {
        activity.busy_guards.fetch_add(1, Relaxed);
        activity.is_busy.store(true, Relaxed);
        Self(activity.clone())
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.busy_guards.fetch_sub(1, Relaxed);
    }
}

/// One request on a caller's connection, from its arrival until its reply is ready.
pub struct Exchange {
    busy: Busy,
    version: Version,
    is_head: bool,
    keep_alive: bool,
}

impl Exchange {
    pub fn begin(
        request: Request<Incoming>,
        activity: &Arc<Activity>,
        keep_alive: bool,
    ) -> (Self, Request<CallerBody>) {
        let version = request.version();
        let has_body = !request.body().is_end_stream();
        let exchange = Self {
            busy: Busy::new(activity),
            version,
            is_head: request.method() == Method::HEAD,
            keep_alive,
        };
        activity.is_uploading.store(has_body, Relaxed);
        let is_http2 = version == Version::HTTP_2;
        let request =
            request.map(|body| CallerBody { rest: has_body.then(|| (body, Busy::new(activity))), is_http2 });
        (exchange, request)
    }

    /// Adapts the reply to the caller's HTTP version, and decides whether the connection stays open.
    pub fn finish<B: Body>(self, mut reply: Response<B>) -> Response<ReplyBody<B>> {
        let activity = &self.busy.0;
        let length = reply.body().size_hint().exact();
        // The rest of a refused body may never be sent or read, so the connection cannot carry another request.
        let has_refused_body = reply.status().as_u16() >= 300 && activity.is_uploading.load(Relaxed);
        if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
            activity.is_upgraded.store(true, Relaxed);
        } else if self.version == Version::HTTP_10 && length.is_none() && !reply.body().is_end_stream() {
            activity.ends_by_closing.store(true, Relaxed);
            *reply.version_mut() = Version::HTTP_10;
        } else if self.version < Version::HTTP_2 && (has_refused_body || !self.keep_alive) {
            reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        // Over HTTP/2, hyper would send a body even for HEAD.
        if let Some(length) = length.filter(|length| self.is_head && *length > 0) {
            reply.headers_mut().insert(CONTENT_LENGTH, length.into());
        }
        reply.map(|body| ReplyBody {
            body: (!self.is_head).then_some(body),
            is_http2: self.version == Version::HTTP_2,
            busy: self.busy,
        })
    }
}

/// A request's body, which keeps its connection from counting as idle.
pub struct CallerBody {
    /// The unread part of the body, or `None` once the body has ended.
    rest: Option<(Incoming, Busy)>,
    is_http2: bool,
}

impl Body for CallerBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some((body, busy)) = &mut self.rest else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(&mut *body).poll_frame(cx));
        let has_ended = frame.as_ref().is_none_or(|frame| {
            frame.as_ref().is_ok_and(|frame| frame.is_trailers() || body.is_end_stream())
        });
        if has_ended {
            busy.0.is_uploading.store(false, Relaxed);
            self.rest = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        self.rest.as_ref().map_or(SizeHint::with_exact(0), |(body, _)| body.size_hint())
    }
}

impl Drop for CallerBody {
    /// Drains an unread HTTP/2 body for up to [`LINGER`]. Dropping the body would reset its stream, and some
    /// clients would then lose an early reply.
    fn drop(&mut self) {
        if let Some((mut body, _)) = self.rest.take().filter(|_| self.is_http2) {
            runtime::spawn(timeout(LINGER, async move { while let Some(Ok(_)) = body.frame().await {} }));
        }
    }
}

/// A reply's body, which keeps its connection from counting as idle.
pub struct ReplyBody<B> {
    /// The body, or `None` in a reply to HEAD.
    body: Option<B>,
    is_http2: bool,
    busy: Busy,
}

impl<B: Body + Unpin> Body for ReplyBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        // hyper would otherwise queue 400 KiB for each caller that is slow to read.
        if !self.is_http2 && self.busy.0.is_write_blocked.load(Relaxed) {
            return Poll::Pending;
        }
        let frame = self.body.as_mut().map_or(Poll::Ready(None), |body| Pin::new(body).poll_frame(cx));
        if self.is_http2 {
            UNREAD_SINCE.with(|since| since.set(frame.is_ready().then(Instant::now)));
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint)
    }
}

/// Runs HTTP/2 streams, and drops a stream whose caller reads nothing for the given time. The socket cannot detect
/// such a caller, because flow control stalls a stream without blocking a write.
#[derive(Clone, Copy)]
pub struct StreamExecutor(pub Duration);

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for StreamExecutor {
    fn execute(&self, stream: F) {
        let limit = self.0;
        runtime::spawn(UNREAD_SINCE.scope(Cell::new(None), async move {
            let mut stream = pin!(stream);
            let mut timer = pin!(sleep_until(Instant::now()));
            std::future::poll_fn(|cx| {
                if stream.as_mut().poll(cx).is_ready() {
                    return Poll::Ready(());
                }
                let Some(since) = UNREAD_SINCE.with(Cell::get) else { return Poll::Pending };
                timer.as_mut().reset(since + limit);
                timer.as_mut().poll(cx)
            })
            .await;
        }));
    }
}
