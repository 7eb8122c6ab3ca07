//! A reply's body: Ringway's own, or an upstream's as it streams.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, select};
use http::{Response, StatusCode};
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;

use super::upstream::Lease;
use super::{Outbound, headers, tunnel};

/// Ends a body so that the next hop cannot take it for complete. It has no source, since hyper would
/// pass on an HTTP/2 reset's reason, and some clients read `NO_ERROR` as a proper end.
#[derive(Debug, thiserror::Error)]
#[error("the body was cut off")]
pub struct CutOff;

pub struct Reply(Kind);

enum Kind {
    Whole(Bytes),
    Streamed(Streamed),
}

struct Streamed {
    body: Incoming,
    lease: Lease,
    hides_length: bool,
    /// Cuts the body off when it completes. Made at the first wait, which most replies never have.
    interruption: Option<BoxFuture<'static, ()>>,
}

impl From<Bytes> for Reply {
    fn from(bytes: Bytes) -> Self {
        Self(Kind::Whole(bytes))
    }
}

impl Reply {
    pub(super) fn streamed(body: Incoming, lease: Lease, hides_length: bool) -> Self {
        Self(Kind::Streamed(Streamed { body, lease, hides_length, interruption: None }))
    }

    /// Whether the reply is a WebSocket or an event stream, which has no end of its own.
    pub fn is_endless(reply: &Response<Self>) -> bool {
        reply.status() == StatusCode::SWITCHING_PROTOCOLS
            || headers::has_media_type(reply.headers(), "text/event-stream")
    }

    /// Lets a reply flow until `stop` completes, or its upstream is gone.
    pub fn flow_until(
        reply: &mut Response<Self>,
        request: &mut Outbound,
        stop: impl Future<Output = ()> + Send + 'static,
    ) {
        let is_upgrade = reply.status() == StatusCode::SWITCHING_PROTOCOLS;
        let sides =
            request.upgrade.take_if(|_| is_upgrade).map(|caller| (caller, hyper::upgrade::on(&mut *reply)));
        let Kind::Streamed(streamed) = &mut reply.body_mut().0 else { return };
        let interruption = select(
            stop.boxed(),
            streamed.interruption.take().unwrap_or_else(|| streamed.lease.upstream_gone().boxed()),
        )
        .map(drop);
        match sides {
            Some((caller, upstream)) => drop(tokio::spawn(tunnel::run(caller, upstream, interruption))),
            None => streamed.interruption = Some(interruption.boxed()),
        }
    }
}

impl Streamed {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, CutOff>>> {
        if let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(cx) {
            return Poll::Ready(frame.map(|frame| frame.map_err(|_| CutOff)));
        }
        ready!(self.interruption.get_or_insert_with(|| self.lease.upstream_gone().boxed()).poll_unpin(cx));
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
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Kind::Whole(bytes) => bytes.is_empty(),
            Kind::Streamed(streamed) => streamed.body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Kind::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Kind::Streamed(streamed) if streamed.hides_length => SizeHint::default(),
            Kind::Streamed(streamed) => streamed.body.size_hint(),
        }
    }
}
