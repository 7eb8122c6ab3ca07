//! A caller's socket, with the duties that hyper leaves to its user.
//!
//! It times out each phase of a connection, gives hyper's bare refusals a problem body, lingers before
//! it closes so that the last reply is not lost to a reset, and resets when a reply was cut off.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep};

use super::exchange::{Activity, LINGER};
use crate::config::Limits;
use crate::peer::Stream;
use crate::problem::{Code, Problem};
use crate::proxy::Slot;
use crate::proxy::client::socket::write_pieces;

pub const MAX_HEADERS: usize = 100;
/// hyper doubles its buffer whenever a read fills it, up to 400 KiB for each upload. This stops it at 32 KiB.
const MAX_READ: u64 = 31 << 10;

pub struct CallerSocket {
    stream: Stream,
    activity: Arc<Activity>,
    limits: Limits,
    /// Moved only when it would fire too late, or has fired too early, so most requests never touch it.
    timer: Pin<Box<Sleep>>,
    last_progress: Instant,
    idle_since: Instant,
    head_since: Option<Instant>,
    is_http2: bool,
    /// The first bytes, which were read to learn the protocol.
    unread: Bytes,
    is_flushed: bool,
    resets_if_killed: bool,
    last_words: Option<Bytes>,
    /// Set once our side has been closed in order.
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
            head_since: None,
            is_http2: false,
            unread: Bytes::new(),
            is_flushed: true,
            resets_if_killed: false,
            last_words: None,
            linger_until: None,
            _slot: slot,
        }
    }

    /// Waits for enough of the first request to tell.
    pub async fn speaks_http2(&mut self) -> io::Result<bool> {
        const PREFACE: &[u8] = b"PRI * ";
        let mut first = Vec::with_capacity(1024);
        while first.len() < PREFACE.len() && PREFACE.starts_with(&first) {
            if self.read_buf(&mut first).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        self.is_http2 = first.starts_with(PREFACE);
        self.head_since.take_if(|_| self.is_http2);
        self.unread = first.into();
        Ok(self.is_http2)
    }

    fn is_busy(&self) -> bool {
        self.activity.is_busy.load(Relaxed)
    }

    fn is_upgraded(&self) -> bool {
        self.activity.is_upgraded.load(Relaxed)
    }

    fn notice_if_idle(&mut self) {
        if self.is_busy()
            && self.is_flushed
            && self.activity.holders.load(Relaxed) == 0
            && !self.is_upgraded()
        {
            self.activity.is_busy.store(false, Relaxed);
            (self.idle_since, self.head_since) = (self.last_progress, None);
        }
    }

    fn deadline(&self) -> Instant {
        match self.head_since {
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

    fn poll_last_words(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while let Some(words) = self.last_words.as_mut().filter(|words| !words.is_empty()) {
            let written = ready!(Pin::new(&mut self.stream).poll_write(cx, words))?;
            words.advance(written);
        }
        Poll::Ready(Ok(()))
    }

    /// Closing with unread input would reset the connection, and could destroy the reply on its way.
    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.linger_until.is_none() {
            ready!(self.bounded_write(cx, |this, cx| {
                ready!(this.poll_last_words(cx))?;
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

    /// Fails a write that the caller leaves blocked for too long.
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

    /// What hyper meant by the status line that it wrote for a request it could not parse.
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
        if this.last_words.is_some() {
            return this.poll_close(cx);
        }
        if !this.unread.is_empty() {
            buf.put_slice(&this.unread.split_to(this.unread.len().min(buf.remaining())));
            return Poll::Ready(Ok(()));
        }
        this.notice_if_idle();
        if Pin::new(&mut (&mut this.stream).take(MAX_READ)).poll_read(cx, buf)?.is_ready() {
            this.last_progress = Instant::now();
            if !this.is_http2 {
                this.head_since.get_or_insert(this.last_progress);
            }
            return Poll::Ready(Ok(()));
        }
        ready!(this.poll_timer(cx, this.deadline()));
        if this.is_busy() {
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        if this.is_http2 && !this.activity.closing.is_cancelled() {
            // A GOAWAY tells a request that crosses it that it was not processed.
            this.activity.closing.cancel();
            this.idle_since = Instant::now();
            return this.poll_timer(cx, this.deadline()).map(Ok);
        }
        let complaint = |_| {
            let limit = humantime::format_duration(this.limits.header_timeout);
            Code::RequestTimeout
                .because(format!("the request's headers took longer than {limit}"))
                .last_words()
        };
        this.last_words = Some(this.head_since.map(complaint).unwrap_or_default());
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
        // Over HTTP/1, the only thing that hyper writes outside a request is a refusal.
        if !self.is_busy() && !self.is_http2 && bufs.first().is_some_and(|head| head.starts_with(b"HTTP/1."))
        {
            self.last_words = Some(self.refusal(&bufs[0]).last_words());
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
        self.notice_if_idle();
        // hyper flushes whenever it is woken, but does not always read, so the timer is minded here too.
        let due = self.deadline();
        let needs_a_look =
            (due < self.timer.deadline() || self.timer.is_elapsed()) && self.last_words.is_none();
        if needs_a_look && self.linger_until.is_none() && self.poll_timer(cx, due).is_ready() {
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
    /// Anything but an orderly close shows as a break.
    fn drop(&mut self) {
        if self.linger_until.is_none() {
            self.stream.reset_on_close(true);
        }
    }
}
