//! Wraps a caller's socket, to do what hyper leaves to its user.
//!
//! The wrapper has four jobs:
//!
//! - It times out each phase of a connection.
//! - It adds a problem body to the empty error replies that hyper writes.
//! - It lingers before it closes, so that a TCP reset does not destroy the last reply.
//! - It resets the connection when a reply was cut off.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use super::exchange::{Activity, LINGER};
use crate::config::Limits;
use crate::peer::Stream;
use crate::problem::{Code, Problem};
use crate::proxy::Slot;
use crate::proxy::client::socket::write_pieces;
use crate::runtime::{Instant, Sleep, sleep};

pub const MAX_HEADERS: usize = 100;
/// The most bytes that one read returns. hyper doubles its buffer whenever a read fills it, up to 400 KiB for each
/// upload. Shorter reads keep the buffer at 32 KiB.
const MAX_READ: u64 = 31 << 10;

pub struct CallerSocket {
    stream: Stream,
    activity: Arc<Activity>,
    limits: Limits,
    /// The timer for every timeout. It is reset only when it would fire too late, or has fired too early, so most
    /// requests never touch it.
    timer: Pin<Box<Sleep>>,
    /// When the socket last read or wrote, or when a write last became blocked.
    last_progress: Instant,
    idle_since: Instant,
    /// When the first byte of the current request arrived. This starts `header_timeout`, which applies to HTTP/1.
    head_started_at: Option<Instant>,
    is_http2: bool,
    /// The first bytes, which were read to detect the protocol and have not yet been passed to hyper.
    unread: Bytes,
    is_flushed: bool,
    /// Whether the socket is set to reset on close, so that even a killed process cannot make a reply look
    /// complete.
    resets_if_killed: bool,
    /// The unwritten part of an error reply that ends the connection. `Some` means that the socket is closing.
    final_reply: Option<Bytes>,
    /// When to stop discarding input. It is set once this side has been shut down cleanly.
    linger_until: Option<Instant>,
    _slot: Slot,
}

impl CallerSocket {
    pub fn new(stream: Stream, activity: Arc<Activity>, limits: Limits, slot: Slot) -> Self {
        let now = Instant::now();
        Self {
            stream,
            activity,
            limits,
            timer: Box::pin(sleep(Duration::MAX)),
            last_progress: now,
            idle_since: now,
            head_started_at: None,
            is_http2: false,
            unread: Bytes::new(),
            is_flushed: true,
            resets_if_killed: false,
            final_reply: None,
            linger_until: None,
            _slot: slot,
        }
    }

    /// Reads enough of the first request to tell HTTP/2 from HTTP/1.
    pub async fn speaks_http2(&mut self) -> io::Result<bool> {
        const PREFACE: &[u8] = b"PRI * ";
        let mut first = Vec::with_capacity(1024);
        while first.len() < PREFACE.len() && PREFACE.starts_with(&first) {
            if self.read_buf(&mut first).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        self.is_http2 = first.starts_with(PREFACE);
        self.head_started_at.take_if(|_| self.is_http2);
        self.unread = first.into();
        Ok(self.is_http2)
    }

    fn is_busy(&self) -> bool {
        self.activity.is_busy.load(Relaxed)
    }

    fn is_upgraded(&self) -> bool {
        self.activity.is_upgraded.load(Relaxed)
    }

    /// Marks the connection as idle if no request is under way and the last reply has been flushed.
    fn mark_if_idle(&mut self) {
        if self.is_busy()
            && self.is_flushed
            && self.activity.busy_guards.load(Relaxed) == 0
            && !self.is_upgraded()
        {
            self.activity.is_busy.store(false, Relaxed);
            self.idle_since = self.last_progress;
            self.head_started_at = None;
        }
    }

    /// Returns when the connection's current phase times out.
    fn deadline(&self) -> Instant {
        match self.head_started_at {
            _ if self.activity.is_write_blocked.load(Relaxed) => {
                self.last_progress + self.limits.body_timeout
            }
            _ if self.is_busy() => self.last_progress + self.limits.stream_timeout,
            Some(since) => since + self.limits.header_timeout,
            None => self.idle_since + self.limits.idle_timeout,
        }
    }

    fn poll_timer(&mut self, cx: &mut Context<'_>, due: Instant) -> Poll<()> {
        if due < self.timer.deadline() || (self.timer.is_elapsed() && self.timer.deadline() < due) {
            self.timer.as_mut().reset(due);
        }
        ready!(self.timer.as_mut().poll(cx));
        if self.timer.deadline() < due { self.poll_timer(cx, due) } else { Poll::Ready(()) }
    }

    fn poll_final_reply(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while let Some(unwritten) = self.final_reply.as_mut().filter(|unwritten| !unwritten.is_empty()) {
            let written = ready!(Pin::new(&mut self.stream).poll_write(cx, unwritten))?;
            unwritten.advance(written);
        }
        Poll::Ready(Ok(()))
    }

    /// Writes any final reply and shuts down this side. Then it discards input until the caller closes or
    /// [`LINGER`] passes. Closing with unread input would reset the connection, which could destroy a reply in
    /// transit.
    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.linger_until.is_none() {
            ready!(self.bounded_write(cx, |this, cx| {
                ready!(this.poll_final_reply(cx))?;
                Pin::new(&mut this.stream).poll_shutdown(cx)
            }))?;
            if self.resets_if_killed {
                self.stream.reset_on_close(false);
            }
        }
        let linger_until = *self.linger_until.get_or_insert_with(|| Instant::now() + LINGER);
        while !self.is_upgraded() && self.poll_timer(cx, linger_until).is_pending() {
            let mut discarded = [0; 4096];
            let mut discarded = ReadBuf::new(&mut discarded);
            if ready!(Pin::new(&mut self.stream).poll_read(cx, &mut discarded)).is_err()
                || discarded.filled().is_empty()
            {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Runs `write`, and fails it if the caller leaves it blocked for longer than `body_timeout`.
    fn bounded_write<T>(
        &mut self,
        cx: &mut Context<'_>,
        write: impl FnOnce(&mut Self, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let result = write(self, cx);
        if self.activity.is_write_blocked.load(Relaxed) != result.is_pending() {
            self.activity.is_write_blocked.store(result.is_pending(), Relaxed);
            self.last_progress = Instant::now();
            if result.is_ready() {
                cx.waker().wake_by_ref();
            }
        }
        if result.is_pending() {
            ready!(self.poll_timer(cx, self.deadline()));
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        result
    }

    /// Converts the status line that hyper wrote for an unparsable request into a problem.
    fn refusal(&self, status_line: &[u8]) -> Problem {
        match status_line.get(9..12) {
            Some(b"414") => Code::TargetTooLong.because("the request's target is too long"),
            Some(b"431") => headers_too_large(&self.limits),
            _ => Code::BadRequest
                .because("the request is not valid HTTP; check its first line, its headers and its length"),
        }
    }
}

pub fn headers_too_large(limits: &Limits) -> Problem {
    let size = limits.header_size;
    Code::HeadersTooLarge
        .because(format!("a request may have {MAX_HEADERS} headers, and {size} bytes with its target"))
}

impl AsyncRead for CallerSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = &mut *self;
        if this.final_reply.is_some() {
            return this.poll_close(cx);
        }
        if !this.unread.is_empty() {
            buf.put_slice(&this.unread.split_to(this.unread.len().min(buf.remaining())));
            return Poll::Ready(Ok(()));
        }
        this.mark_if_idle();
        if Pin::new(&mut (&mut this.stream).take(MAX_READ)).poll_read(cx, buf)?.is_ready() {
            this.last_progress = Instant::now();
            if !this.is_http2 {
                this.head_started_at.get_or_insert(this.last_progress);
            }
            return Poll::Ready(Ok(()));
        }
        ready!(this.poll_timer(cx, this.deadline()));
        if this.is_busy() {
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        if this.is_http2 && !this.activity.closing.is_cancelled() {
            // Close with a GOAWAY, which tells the caller that a request already in transit was not processed.
            this.activity.closing.cancel();
            this.idle_since = Instant::now();
            return this.poll_timer(cx, this.deadline()).map(Ok);
        }
        let timeout_reply = |_| {
            let limit = humantime::format_duration(this.limits.header_timeout);
            Code::RequestTimeout
                .because(format!("the request's headers took longer than {limit}"))
                .to_closing_reply()
        };
        this.final_reply = Some(this.head_started_at.map(timeout_reply).unwrap_or_default());
        this.poll_close(cx)
    }
}

impl AsyncWrite for CallerSocket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        // Over HTTP/1, hyper writes outside a request only to refuse one that it cannot parse. Replace that reply.
        if !self.is_busy() && !self.is_http2 && bufs.first().is_some_and(|head| head.starts_with(b"HTTP/1."))
        {
            self.final_reply = Some(self.refusal(&bufs[0]).to_closing_reply());
            return Poll::Ready(Ok(bufs.iter().map(|buf| buf.len()).sum()));
        }
        if !self.resets_if_killed && self.activity.ends_by_closing.load(Relaxed) {
            self.resets_if_killed = true;
            self.stream.reset_on_close(true);
        }
        self.is_flushed = false;
        let written =
            ready!(self.bounded_write(cx, |this, cx| write_pieces(Pin::new(&mut this.stream), cx, bufs)));
        self.last_progress = Instant::now();
        Poll::Ready(written)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.is_flushed {
            ready!(self.bounded_write(cx, |this, cx| Pin::new(&mut this.stream).poll_flush(cx)))?;
            self.is_flushed = true;
        }
        self.mark_if_idle();
        // hyper flushes whenever it is woken, but does not always read, so the timer is polled here too.
        let due = self.deadline();
        let is_timer_stale =
            (due < self.timer.deadline() || self.timer.is_elapsed()) && self.final_reply.is_none();
        if is_timer_stale && self.linger_until.is_none() && self.poll_timer(cx, due).is_ready() {
            if self.is_busy() {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
            cx.waker().wake_by_ref();
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_close(cx)
    }
}

impl Drop for CallerSocket {
    /// Resets the connection unless it was closed cleanly, so that the caller sees that it broke.
    fn drop(&mut self) {
        if self.linger_until.is_none() {
            self.stream.reset_on_close(true);
        }
    }
}
