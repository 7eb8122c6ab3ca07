//! A reply's body, which is either held in memory or streamed from an upstream.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, select};
use http::{HeaderMap, Method, Response, StatusCode};
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::sync::mpsc;

use super::{headers, tunnel};
use crate::proxy::Outbound;
use crate::proxy::client::PooledConnection;
use crate::runtime;

/// The error that ends a body early, so that the next hop cannot take the body for complete. The error has no
/// `source`, because hyper would pass on the reason of an HTTP/2 reset, and some clients read `NO_ERROR` as a clean
/// end.
#[derive(Debug, thiserror::Error)]
#[error("the body was cut off")]
pub struct CutOff;

pub struct Reply(Kind);

enum Kind {
    Whole(Bytes),
    Streamed(Streamed),
    /// Frames that [`Reply::peek_trailers`] has read, and the rest of the body.
    Peeked(Box<(VecDeque<Frame<Bytes>>, Reply)>),
    /// Frames that are fed by [`Reply::pipe`], and the remaining length. `None` marks a clean end. If the channel
    /// closes without `None`, the body was cut off.
    Piped(mpsc::Receiver<Option<Frame<Bytes>>>, SizeHint),
}

/// The result of [`Reply::read_up_to`].
pub enum Read {
    Whole(Bytes),
    /// The first bytes of a body that is larger than the limit.
    Beginning(Bytes),
    CutOff,
}

struct Streamed {
    body: Incoming,
    pooled_connection: PooledConnection,
    /// Whether to report the length as unknown, so that HTTP/1.1 uses chunks and can carry trailers.
    hides_length: bool,
    /// A future that cuts the body off when it completes. It is created lazily, because most bodies never wait.
    interruption: Option<BoxFuture<'static, ()>>,
}

impl From<Bytes> for Reply {
    fn from(bytes: Bytes) -> Self {
        Self(Kind::Whole(bytes))
    }
}

impl Reply {
    pub fn streamed(body: Incoming, pooled_connection: PooledConnection, hides_length: bool) -> Self {
        Self(Kind::Streamed(Streamed { body, pooled_connection, hides_length, interruption: None }))
    }

    pub fn is_in_memory(&self) -> bool {
        matches!(self.0, Kind::Whole(_))
    }

    /// Reads the body until it ends or more than `limit` bytes have been read. Trailers are discarded.
    pub async fn read_up_to(&mut self, limit: usize) -> Read {
        let mut pieces = Vec::<Bytes>::new();
        let mut size = 0;
        let joined = |mut pieces: Vec<Bytes>| {
            if pieces.len() == 1 { pieces.remove(0) } else { pieces.concat().into() }
        };
        while let Some(frame) = self.frame().await {
            let Ok(frame) = frame else { return Read::CutOff };
            pieces.extend(frame.into_data().inspect(|data| size += data.len()));
            if size > limit {
                return Read::Beginning(joined(pieces));
            }
        }
        Read::Whole(joined(pieces))
    }

    /// Returns the body's trailers, if they arrive within `limit` bytes and `wait`. The body loses none of its frames.
    pub async fn peek_trailers(&mut self, limit: usize, wait: Duration) -> Result<Option<HeaderMap>, CutOff> {
        let mut frames = VecDeque::new();
        let read = async {
            let mut size = 0;
            while size <= limit
                && let Some(frame) = self.frame().await.transpose()?
            {
                size += frame.data_ref().map_or(0, Bytes::len);
                frames.push_back(frame);
            }
            Ok(())
        };
        runtime::timeout(wait, read).await.unwrap_or(Ok(()))?;
        let trailers = frames.back().and_then(Frame::trailers_ref).cloned();
        if !frames.is_empty() {
            let rest = std::mem::replace(self, Bytes::new().into());
            self.0 = Kind::Peeked(Box::new((frames, rest)));
        }
        Ok(trailers)
    }

    /// Reads the first few kilobytes, to quote in a message. Returns nothing if they are slow to arrive.
    pub async fn read_opening(&mut self) -> Bytes {
        match runtime::timeout(Duration::from_millis(250), self.read_up_to(4096)).await {
            Ok(Read::Whole(bytes) | Read::Beginning(bytes)) => bytes,
            _ => Bytes::new(),
        }
    }

    /// Returns a new body for the caller, and a future that feeds it `beginning` and then the rest of this body.
    ///
    /// The future reads to the end even if the caller has gone, and returns whether the body ended cleanly.
    /// Dropping the future cuts the new body off.
    pub fn pipe(mut self, beginning: Bytes) -> (Self, impl Future<Output = bool> + Send + use<>) {
        let (pipe, frames) = mpsc::channel(8);
        let length = self.size_hint().exact().map(|rest| SizeHint::with_exact(rest + beginning.len() as u64));
        // A reply that ended with its headers must do so on the next hop too, or gRPC clients miss its status.
        let is_empty = beginning.is_empty() && self.is_end_stream();
        let piped = if is_empty {
            Kind::Whole(Bytes::new())
        } else {
            Kind::Piped(frames, length.unwrap_or_default())
        };
        let feed = async move {
            if !beginning.is_empty() {
                let _ = pipe.send(Some(Frame::data(beginning))).await;
            }
            while let Ok(frame) = self.frame().await.transpose() {
                let is_end = frame.is_none();
                let _ = pipe.send(frame).await;
                if is_end {
                    return true;
                }
            }
            false
        };
        (Self(piped), feed)
    }

    /// Whether the reply is a WebSocket or an event stream.
    pub fn is_stream(reply: &Response<Self>) -> bool {
        reply.status() == StatusCode::SWITCHING_PROTOCOLS
            || headers::has_media_type(reply.headers(), "text/event-stream")
    }

    /// Whether the reply is a stream that never ends by itself, and whose client reconnects when it is cut. An
    /// event stream counts only in reply to GET. For any other method it is one long answer, and the client would
    /// not reconnect.
    pub fn is_endless(reply: &Response<Self>, request: &Outbound) -> bool {
        reply.status() == StatusCode::SWITCHING_PROTOCOLS
            || (request.method == Method::GET && Self::is_stream(reply))
    }

    /// Cuts the reply off when `stop` completes or the upstream is gone. For a WebSocket, this also starts the
    /// tunnel.
    pub fn flow_until(
        reply: &mut Response<Self>,
        request: &mut Outbound,
        stop: impl Future<Output = ()> + Send + 'static,
    ) {
        let is_upgrade = reply.status() == StatusCode::SWITCHING_PROTOCOLS;
        let sides =
            request.upgrade.take_if(|_| is_upgrade).map(|caller| (caller, hyper::upgrade::on(&mut *reply)));
        let Kind::Streamed(streamed) = &mut reply.body_mut().0 else { return };
        let stop = stop.boxed();
        let earlier = streamed
            .interruption
            .take()
            .unwrap_or_else(|| streamed.pooled_connection.upstream_gone().boxed());
        let interruption = select(stop, earlier).map(drop);
        match sides {
            Some((caller, upstream)) => drop(runtime::spawn(tunnel::run(caller, upstream, interruption))),
            None => streamed.interruption = Some(interruption.boxed()),
        }
    }
}

impl Streamed {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, CutOff>>> {
        if let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(cx) {
            return Poll::Ready(frame.map(|frame| frame.map_err(|_| CutOff)));
        }
        ready!(
            self.interruption
                .get_or_insert_with(|| self.pooled_connection.upstream_gone().boxed())
                .poll_unpin(cx)
        );
        // A finished future must not be polled again, so replace it with one that is ready.
        self.interruption = Some(std::future::ready(()).boxed());
        Poll::Ready(Some(Err(CutOff)))
    }
}

impl Body for Reply {
    type Data = Bytes;
    type Error = CutOff;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, CutOff>>> {
        match &mut self.0 {
            Kind::Whole(bytes) => {
                Poll::Ready((!bytes.is_empty()).then(|| Ok(Frame::data(std::mem::take(bytes)))))
            }
            Kind::Streamed(streamed) => streamed.poll_frame(cx),
            Kind::Peeked(peeked) => match peeked.0.pop_front() {
                Some(frame) => Poll::Ready(Some(Ok(frame))),
                None => Pin::new(&mut peeked.1).poll_frame(cx),
            },
            Kind::Piped(frames, length) => {
                let frame = ready!(frames.poll_recv(cx)).ok_or(CutOff)?;
                match (&frame, length.exact()) {
                    (None, _) => self.0 = Kind::Whole(Bytes::new()),
                    (Some(frame), Some(left)) => {
                        length.set_exact(left.saturating_sub(frame.data_ref().map_or(0, Bytes::len) as u64))
                    }
                    _ => {}
                }
                Poll::Ready(frame.map(Ok))
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Kind::Whole(bytes) => bytes.is_empty(),
            Kind::Streamed(streamed) => streamed.body.is_end_stream(),
            Kind::Peeked(_) | Kind::Piped(..) => false,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Kind::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Kind::Streamed(streamed) if streamed.hides_length => SizeHint::default(),
            Kind::Streamed(streamed) => streamed.body.size_hint(),
            Kind::Peeked(_) => SizeHint::default(),
            Kind::Piped(_, length) => *length,
        }
    }
}
