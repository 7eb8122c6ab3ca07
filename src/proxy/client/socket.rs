//! Wraps an upstream's socket, to time out stalled writes and to keep a failed write from losing an early reply.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::sync::OwnedSemaphorePermit;

use crate::peer::Stream;
use crate::runtime::{Sleep, sleep};

/// The most bytes that one read returns, which keeps hyper's buffer at 64 KiB. A reply whose caller is slow to read
/// holds about three such buffers.
const MAX_READ: u64 = 63 << 10;

/// Writes `pieces`. A small head and body are joined first, because the copy costs less than the kernel's `writev`.
pub fn write_pieces(
    stream: Pin<&mut Stream>,
    cx: &mut Context<'_>,
    pieces: &[IoSlice<'_>],
) -> Poll<io::Result<usize>> {
    match pieces {
        [only] => stream.poll_write(cx, only),
        [head, body] if head.len() + body.len() <= 4096 => {
            stream.poll_write(cx, &[&**head, &**body].concat())
        }
        _ => stream.poll_write_vectored(cx, pieces),
    }
}

pub struct UpstreamSocket {
    pub stream: Stream,
    /// Whether a failed write is reported as a success. An upstream may refuse an upload and close without reading
    /// it, and hyper gives up at the first failed write. With the failure hidden, hyper goes on to read the reply.
    pub hides_failed_writes: bool,
    /// Whether a failed write has been hidden. Later writes are discarded.
    is_broken: bool,
    /// How long a write may stay blocked.
    max_stall: Duration,
    /// The timer for `max_stall`, which exists only while a write is blocked.
    stall: Option<Pin<Box<Sleep>>>,
    /// A permit for one of the upstream's connections, and a permit for one of the process's descriptors.
    _slot: [OwnedSemaphorePermit; 2],
}

impl UpstreamSocket {
    pub fn new(stream: Stream, max_stall: Duration, slot: [OwnedSemaphorePermit; 2]) -> Self {
        Self { stream, hides_failed_writes: true, is_broken: false, max_stall, stall: None, _slot: slot }
    }

    /// Runs `write`. Once a failure has been hidden, it returns `fake_result` instead.
    fn write_or<T>(
        &mut self,
        cx: &mut Context<'_>,
        fake_result: T,
        write: impl FnOnce(Pin<&mut Stream>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if self.is_broken {
            return Poll::Ready(Ok(fake_result));
        }
        let Poll::Ready(result) = write(Pin::new(&mut self.stream), cx) else {
            ready!(self.stall.get_or_insert_with(|| Box::pin(sleep(self.max_stall))).poll_unpin(cx));
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        };
        self.stall = None;
        self.is_broken = result.is_err() && self.hides_failed_writes;
        Poll::Ready(if self.is_broken { Ok(fake_result) } else { result })
    }
}

impl AsyncRead for UpstreamSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        ready!(Pin::new(&mut (&mut self.stream).take(MAX_READ)).poll_read(cx, buf))?;
        // The failed write consumed the socket's error, so this end of input is really a reset.
        if self.is_broken && buf.filled().len() == before {
            return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for UpstreamSocket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.write_or(cx, bufs.iter().map(|buf| buf.len()).sum(), |stream, cx| write_pieces(stream, cx, bufs))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.write_or(cx, (), AsyncWrite::poll_flush)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.write_or(cx, (), AsyncWrite::poll_shutdown)
    }
}
