//! Streams a request's body, and keeps a copy of a small body so that another attempt can send it again.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use tokio_util::sync::CancellationToken;

use super::headers;
use super::reply::CutOff;
use super::upload_memory::{UploadMemory, needs_memory};
use crate::problem::Code;
use crate::proxy::Failure;
use crate::resilience::Account;
use crate::runtime::{Instant, Sleep, sleep, timeout};

/// An upstream that ignores `Expect: 100-continue` gets the body after this long (RFC 9110, section 10.1.1).
const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);

/// A request's body, which all clones share. It holds `None` if there is no body, which avoids an allocation.
#[derive(Clone, Default)]
pub struct Upload(Option<Arc<Mutex<Source>>>);

/// The body as it arrives from the caller, with the state that its readers share.
struct Source {
    body: axum::body::Body,
    /// The body's total length, if that is known and not hidden.
    length: Option<u64>,
    /// All the bytes read so far. This becomes `None` for good once they exceed `keep_limit` or the available
    /// memory.
    kept: Option<Bytes>,
    keep_limit: usize,
    /// The body's reserved memory. It is `None` for a small body, and for a request that Ringway itself makes.
    memory: Option<Box<UploadMemory>>,
    /// `Some` once the body has ended. The inner value holds the trailers, if any.
    end: Option<Option<HeaderMap>>,
    /// The number of the latest [`Reader`]. A reader with any other number is cut off.
    latest_reader: u32,
    waiting_reader: Option<Waker>,
    /// When the caller last sent a frame, or else when the body was created.
    last_progress: Instant,
    /// How long the caller may send nothing.
    max_pause: Duration,
    /// The timer for `max_pause`, which exists only while a read waits for the caller.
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
                latest_reader: 0,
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

    /// Keeps up to `limit` bytes for replay. A body that is known to be longer is not kept at all.
    pub fn keep_up_to(&mut self, limit: usize) {
        if let Some(mut source) =
            self.source().filter(|source| source.length.is_none_or(|length| length <= limit as u64))
        {
            source.keep_limit = limit;
        }
    }

    /// Reads and keeps the body before anything is sent, unless it is larger than `limit`. Returns whether the
    /// whole body is now in memory.
    pub async fn read_ahead(&self, limit: usize) -> Result<bool, Failure> {
        std::future::poll_fn(|cx| {
            let Some(mut source) = self.source() else { return Poll::Ready(Ok(true)) };
            while source.end.is_none() {
                let size = source.kept.as_ref().map_or(usize::MAX, Bytes::len);
                if size > limit || source.length.is_some_and(|length| length > limit as u64) {
                    return Poll::Ready(Ok(false));
                }
                let keep_limit = std::mem::replace(&mut source.keep_limit, usize::MAX);
                let read = source.poll_data(cx);
                source.keep_limit = keep_limit;
                ready!(read).map_err(|failure| Failure::not_sent(failure.code, failure.detail))?;
                // If there was no memory to keep the bytes, they are lost, so the body can no longer be streamed
                // either.
                source.kept.as_ref().ok_or_else(Failure::no_memory)?;
            }
            Poll::Ready(Ok(source.kept.is_some()))
        })
        .await
    }

    pub fn with_kept<T>(&self, read: impl FnOnce(&[u8]) -> T) -> T {
        read(self.source().as_ref().and_then(|source| source.kept.as_deref()).unwrap_or_default())
    }

    /// Whether a new reader would get the whole body. If so, earlier readers are stopped, so that this stays true.
    pub fn is_whole(&self) -> bool {
        self.source().is_none_or(|mut source| {
            let is_whole = source.kept.is_some() && source.failure.is_none();
            if is_whole {
                source.stop_reader();
            }
            is_whole
        })
    }

    /// Returns an independent body with the same bytes, if all of them have been read and kept.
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

    /// Returns when the request began to wait for the upstream. While it waits for the caller, that time is now.
    pub fn stalled_since(&self) -> Option<Instant> {
        self.source().map(|source| if source.pause.is_some() { Instant::now() } else { source.last_progress })
    }

    /// Returns a reader that starts at the body's first byte. Any earlier reader is cut off.
    pub fn reader(&self) -> Reader {
        let (number, remaining) = self.source().map_or((0, Some(0)), |mut source| {
            source.stop_reader();
            (source.latest_reader, source.length)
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
        self.latest_reader += 1;
        self.pause = None;
        if let Some(reader) = self.waiting_reader.take() {
            reader.wake();
        }
    }

    /// Reads the next data from the caller. Returns `None` once the body has ended.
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
        self.pause = None;
        self.last_progress = Instant::now();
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

    /// Appends `data` to `kept`, or discards `kept` if the result would not fit.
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

/// One attempt's view of the body. It yields the kept bytes, and then the rest as it arrives.
pub struct Reader {
    upload: Upload,
    /// This reader may read only while its number equals [`Source::latest_reader`].
    number: u32,
    remaining: Option<u64>,
    has_started: bool,
    has_ended: bool,
    /// The wait for `100 Continue`, which must end before the first read.
    hold: Option<BoxFuture<'static, ()>>,
}

impl Reader {
    /// Delays reading until the returned token is cancelled or [`CONTINUE_TIMEOUT`] passes. The upstream can then
    /// refuse the request before the caller sends the body.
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
        if source.latest_reader != this.number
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
