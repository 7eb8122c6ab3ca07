//! One request and its reply on a caller's connection, and what they tell that connection's socket.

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
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

/// How long input that nobody wants is still read, so that the caller gets to see the reply.
pub const LINGER: Duration = Duration::from_secs(2);

tokio::task_local! {
    /// Since when the reply on this task's HTTP/2 stream has waited for the caller to read.
    static UNREAD_SINCE: Cell<Option<Instant>>;
}

#[derive(Default)]
pub struct Activity {
    /// How many [`Busy`] guards exist.
    pub holders: AtomicU32,
    /// Set by each request, and cleared by the socket once the reply has been written out.
    pub is_busy: AtomicBool,
    pub is_upgraded: AtomicBool,
    /// The socket takes no more just now. It wakes the connection's task when it does again.
    pub is_write_blocked: AtomicBool,
    /// The reply has no length and no chunks, so only a reset can show that it was cut off.
    pub ends_by_closing: AtomicBool,
    /// Cancelled to have the connection close once its requests are answered.
    pub closing: CancellationToken,
    /// The latest request has a body that has not been read to its end.
    is_uploading: AtomicBool,
}

impl Activity {
    pub fn new(closing: CancellationToken) -> Arc<Self> {
        Arc::new(Self { closing, ..Self::default() })
    }
}

/// Held for as long as a request, or either of its bodies, is under way.
struct Busy(Arc<Activity>);

impl Busy {
    fn new(activity: &Arc<Activity>) -> Self {
        activity.holders.fetch_add(1, Relaxed);
        activity.is_busy.store(true, Relaxed);
        Self(activity.clone())
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.holders.fetch_sub(1, Relaxed);
    }
}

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
        let (version, has_body) = (request.version(), !request.body().is_end_stream());
        let exchange = Self {
            busy: Busy::new(activity),
            version,
            is_head: request.method() == Method::HEAD,
            keep_alive,
        };
        activity.is_uploading.store(has_body, Relaxed);
        let is_http2 = version == Version::HTTP_2;
        (
            exchange,
            request.map(|body| CallerBody { rest: has_body.then(|| (body, Busy::new(activity))), is_http2 }),
        )
    }

    pub fn finish<B: Body>(self, mut reply: Response<B>) -> Response<Sending<B>> {
        let (activity, length) = (&self.busy.0, reply.body().size_hint().exact());
        // The rest of a refused body may never be read, or sent.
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
        reply.map(|body| Sending {
            body: (!self.is_head).then_some(body),
            is_http2: self.version == Version::HTTP_2,
            busy: self.busy,
        })
    }
}

/// A request's body, which keeps its connection from counting as idle.
pub struct CallerBody {
    /// `None` once it has ended.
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
        if frame
            .as_ref()
            .is_none_or(|frame| frame.as_ref().is_ok_and(|frame| frame.is_trailers() || body.is_end_stream()))
        {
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
    /// Dropping an unread HTTP/2 body resets its stream, and some clients then lose an early reply.
    fn drop(&mut self) {
        if let Some((mut body, _)) = self.rest.take().filter(|_| self.is_http2) {
            tokio::spawn(timeout(LINGER, async move { while let Some(Ok(_)) = body.frame().await {} }));
        }
    }
}

/// A reply's body, which does the same.
pub struct Sending<B> {
    body: Option<B>,
    is_http2: bool,
    busy: Busy,
}

impl<B: Body + Unpin> Body for Sending<B> {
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

/// Runs HTTP/2 streams, and drops one whose caller reads nothing for this long. The socket cannot
/// notice that, since flow control stalls a stream without blocking a write.
#[derive(Clone, Copy)]
pub struct StreamExecutor(pub Duration);

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for StreamExecutor {
    fn execute(&self, stream: F) {
        let limit = self.0;
        tokio::spawn(UNREAD_SINCE.scope(Cell::new(None), async move {
            let (mut stream, mut timer) = (pin!(stream), pin!(sleep_until(Instant::now())));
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
