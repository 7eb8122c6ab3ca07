//! A request's body. It streams, and its first bytes are kept so that another attempt can send them.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use tokio::time::{Instant, Sleep, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::headers;
use super::reply::CutOff;
use super::upload_memory::{UploadMemory, needs_memory};
use crate::problem::Code;
use crate::proxy::Failure;
use crate::resilience::Account;

/// An upstream that ignores `Expect: 100-continue` gets the body after this long (RFC 9110, section 10.1.1).
const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);

/// `None` for a request with no body, which then costs nothing.
#[derive(Clone, Default)]
pub struct Upload(Option<Arc<Mutex<Source>>>);

struct Source {
    body: axum::body::Body,
    length: Option<u64>,
    /// All that has been read, until that is more than `keep_limit` or than there is memory for.
    kept: Option<Bytes>,
    keep_limit: usize,
    /// `None` for a body that is small, or is Ringway's own.
    memory: Option<Box<UploadMemory>>,
    /// Set at the end of the body, with its trailers.
    end: Option<Option<HeaderMap>>,
    /// Only the latest reader may read.
    readers: u32,
    waiting_reader: Option<Waker>,
    last_progress: Instant,
    max_pause: Duration,
    pause: Option<Pin<Box<Sleep>>>,
    failure: Option<Failure>,
}

impl Upload {
    pub fn new(
        body: impl Body<Data = Bytes, Error: Into<axum::BoxError>> + Send + 'static,
        max_pause: Duration,
    ) -> Self {
        Self((!body.is_end_stream()).then(|| {
            Arc::new(Mutex::new(Source {
                length: body.size_hint().exact(),
                body: axum::body::Body::new(body),
                kept: Some(Bytes::new()),
                keep_limit: 0,
                memory: None,
                end: None,
                readers: 0,
                waiting_reader: None,
                last_progress: Instant::now(),
                max_pause,
                pause: None,
                failure: None,
            }))
        }))
    }

    pub fn length(&self) -> Option<u64> {
        self.source().map_or(Some(0), |source| source.length)
    }

    pub fn hide_length(&mut self) {
        if let Some(mut source) = self.source() {
            source.length = None;
        }
    }

    /// Whether the body is, or may turn out to be, large enough to count against the node's memory for bodies.
    pub fn needs_memory(&self) -> bool {
        needs_memory(self.length())
    }

    pub async fn reserve_memory(
        &self,
        account: Account,
        keep_limit: usize,
        wait: Duration,
    ) -> Result<(), Failure> {
        let memory = UploadMemory::reserve(account, self.length(), keep_limit, wait).await?;
        if let Some(mut source) = self.source() {
            source.memory = Some(memory.into());
        }
        Ok(())
    }

    pub fn keep_up_to(&mut self, limit: usize) {
        if let Some(mut source) =
            self.source().filter(|source| source.length.is_none_or(|length| length <= limit as u64))
        {
            source.keep_limit = limit;
        }
    }

    /// Reads and keeps the body before anything is sent, unless it is larger than `limit`. Returns whether
    /// all of it is now at hand.
    pub async fn read_ahead(&self, limit: usize) -> Result<bool, Failure> {
        std::future::poll_fn(|cx| {
            let Some(mut source) = self.source() else { return Poll::Ready(Ok(true)) };
            while source.end.is_none() {
                let size = source.kept.as_ref().map_or(usize::MAX, Bytes::len);
                if size > limit || source.length.is_some_and(|length| length > limit as u64) {
                    return Poll::Ready(Ok(false));
                }
                let usual = std::mem::replace(&mut source.keep_limit, usize::MAX);
                let read = source.poll_data(cx);
                source.keep_limit = usual;
                ready!(read).map_err(|failure| Failure::not_sent(failure.code, failure.detail))?;
                // What was read is gone, so the body cannot stream instead.
                source.kept.as_ref().ok_or_else(Failure::no_memory)?;
            }
            Poll::Ready(Ok(source.kept.is_some()))
        })
        .await
    }

    pub fn with_kept<T>(&self, read: impl FnOnce(&[u8]) -> T) -> T {
        read(self.source().as_ref().and_then(|source| source.kept.as_deref()).unwrap_or_default())
    }

    /// Whether a new reader would get the whole body. Earlier readers are stopped, so that it stays so.
    pub fn is_whole(&self) -> bool {
        self.source().is_none_or(|mut source| {
            let is_whole = source.kept.is_some() && source.failure.is_none();
            if is_whole {
                source.stop_reader();
            }
            is_whole
        })
    }

    /// A body of its own with the same bytes, if all of them have been read and kept.
    pub fn copy(&self) -> Option<Self> {
        let Some(source) = self.source() else { return Some(Self::default()) };
        let kept = source
            .kept
            .clone()
            .filter(|kept| source.end.is_some() || source.length == Some(kept.len() as u64))?;
        Some(Self::new(axum::body::Body::from(kept), source.max_pause))
    }

    /// Why the caller's side of the body failed, if it did.
    pub fn failure(&self) -> Option<Failure> {
        self.source()?.failure.clone()
    }

    /// Whether some of the body has yet to be read from the caller.
    pub fn is_arriving(&self) -> bool {
        self.source().is_some_and(|source| source.end.is_none() && !source.body.is_end_stream())
    }

    pub fn is_waiting_for_caller(&self) -> bool {
        self.source().is_some_and(|source| source.pause.is_some())
    }

    /// Since when the upstream, and not the caller, has been the one to wait for.
    pub fn stalled_since(&self) -> Option<Instant> {
        self.source().map(|source| if source.pause.is_some() { Instant::now() } else { source.last_progress })
    }

    pub fn reader(&self) -> Reader {
        let (number, remaining) = self.source().map_or((0, Some(0)), |mut source| {
            source.stop_reader();
            (source.readers, source.length)
        });
        Reader {
            upload: self.clone(),
            number,
            remaining,
            has_started: false,
            has_ended: self.0.is_none(),
            hold: None,
        }
    }

    fn source(&self) -> Option<MutexGuard<'_, Source>> {
        Some(self.0.as_ref()?.lock().expect("no holder panics"))
    }
}

impl Source {
    fn stop_reader(&mut self) {
        self.readers += 1;
        self.pause = None;
        if let Some(reader) = self.waiting_reader.take() {
            reader.wake();
        }
    }

    /// The next data from the caller, or `None` once `end` is set.
    fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Failure>> {
        if self.end.is_some() {
            return Poll::Ready(Ok(None));
        }
        if let Some(memory) = &mut self.memory {
            self.waiting_reader = Some(cx.waker().clone());
            ready!(memory.poll_room(cx))?;
        }
        let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(cx) else {
            self.waiting_reader = Some(cx.waker().clone());
            if let Some(memory) = &mut self.memory {
                memory.note_pause();
            }
            ready!(self.pause.get_or_insert_with(|| Box::pin(sleep(self.max_pause))).poll_unpin(cx));
            let detail =
                format!("the request's body paused for {}", humantime::format_duration(self.max_pause));
            return Poll::Ready(Err(Failure::unknown(Code::RequestTimeout, detail)));
        };
        (self.pause, self.last_progress) = (None, Instant::now());
        let frame = frame
            .transpose()
            .map_err(|_| Failure::unknown(Code::BadRequest, "the request's body was cut off or malformed"))?;
        match frame.map(Frame::into_data) {
            Some(Ok(data)) => {
                self.keep(&data);
                if let Some(memory) = &mut self.memory {
                    memory.note_read(data.len(), self.body.is_end_stream());
                }
                return Poll::Ready(Ok(Some(data)));
            }
            Some(Err(frame)) => {
                let mut trailers = frame.into_trailers().unwrap_or_default();
                headers::remove_where(&mut trailers, |name| {
                    headers::is_reserved(name) || headers::is_forwarding(name)
                });
                self.end = Some(Some(trailers));
            }
            None => self.end = Some(None),
        }
        if let Some(memory) = &mut self.memory {
            memory.note_read(0, true);
        }
        Poll::Ready(Ok(None))
    }

    fn keep(&mut self, data: &Bytes) {
        let Some(kept) = self.kept.take() else { return };
        let size = Some(kept.len() + data.len()).filter(|size| *size <= self.keep_limit);
        let size = if let Some(memory) = &mut self.memory { memory.cover_kept(size) } else { size };
        if let Some(size) = size {
            // This copies nothing, unless an earlier attempt still holds the bytes.
            let mut kept = BytesMut::from(kept);
            kept.reserve(self.length.map_or(size, |length| size.max(length as usize)) - kept.len());
            kept.extend_from_slice(data);
            self.kept = Some(kept.freeze());
        }
    }
}

/// One attempt's view of the body: what was kept, then the rest as it arrives.
pub struct Reader {
    upload: Upload,
    number: u32,
    remaining: Option<u64>,
    has_started: bool,
    has_ended: bool,
    hold: Option<BoxFuture<'static, ()>>,
}

impl Reader {
    /// Asks the caller for nothing until the token is cancelled, so that the upstream can refuse first.
    pub fn hold_back(&mut self) -> CancellationToken {
        let go_ahead = CancellationToken::new();
        let signal = go_ahead.clone().cancelled_owned();
        self.hold = Some(async { drop(timeout(CONTINUE_TIMEOUT, signal).await) }.boxed());
        go_ahead
    }
}

impl Body for Reader {
    type Data = Bytes;
    type Error = CutOff;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, CutOff>>> {
        let this = &mut *self;
        if let Some(hold) = &mut this.hold {
            ready!(hold.poll_unpin(cx));
            this.hold = None;
        }
        let Some(mut source) = this.upload.source().filter(|_| !this.has_ended) else {
            return Poll::Ready(None);
        };
        let is_first_read = !std::mem::replace(&mut this.has_started, true);
        if source.readers != this.number
            || source.failure.is_some()
            || (is_first_read && source.kept.is_none())
        {
            return Poll::Ready(Some(Err(CutOff)));
        }
        let data = match source.kept.as_ref().filter(|kept| is_first_read && !kept.is_empty()) {
            Some(kept) => Ok(Some(kept.clone())),
            None => ready!(source.poll_data(cx)),
        };
        Poll::Ready(match data {
            Ok(Some(data)) => {
                this.remaining = this.remaining.map(|remaining| remaining.saturating_sub(data.len() as u64));
                Some(Ok(Frame::data(data)))
            }
            Ok(None) => {
                this.has_ended = true;
                source.end.clone().flatten().map(Frame::trailers).map(Ok)
            }
            Err(failure) => {
                source.failure = Some(failure);
                Some(Err(CutOff))
            }
        })
    }

    fn is_end_stream(&self) -> bool {
        self.has_ended
    }

    fn size_hint(&self) -> SizeHint {
        self.remaining.map(SizeHint::with_exact).unwrap_or_default()
    }
}
