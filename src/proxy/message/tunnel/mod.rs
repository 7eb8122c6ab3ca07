//! Copies a WebSocket's bytes both ways, and closes the WebSocket between two frames when it must move.

mod frames;

use std::io;
use std::pin::pin;
use std::time::Duration;

use frames::{Frames, restart_frame};
use futures_util::future::{Either, select};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy, sink, split};
use tokio_util::sync::CancellationToken;

use crate::proxy::client::socket::UpstreamSocket;
use crate::runtime::{self, select, sleep, timeout};

/// Once one side has closed, or both were told to, the rest of the closing may take this long.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
const BUFFER_SIZE: usize = 8 << 10;

/// Runs until both sides have closed. When `interruption` completes, each side gets a close frame with the code 1012.
/// If either side breaks, or is too slow to close, both sides are reset.
pub async fn run(caller: OnUpgrade, upstream: OnUpgrade, interruption: impl Future<Output = ()>) {
    let Ok((caller, upstream)) = tokio::try_join!(caller, upstream) else { return };
    let upstream = upstream
        .downcast::<TokioIo<UpstreamSocket>>()
        .expect("every upstream connection is an `UpstreamSocket`");
    let early_bytes = upstream.read_buf;
    let mut upstream = upstream.io.into_inner();
    upstream.hides_failed_writes = false;
    let stop = CancellationToken::new();
    let both_ways = async {
        let (from_caller, to_caller) = split(TokioIo::new(caller));
        let (from_upstream, to_upstream) = split(&mut upstream);
        let up = pin!(copy_frames(from_caller, to_upstream, &stop, Some(runtime::random())));
        let down = pin!(copy_frames(early_bytes.chain(from_upstream), to_caller, &stop, None));
        match select(up, down).await {
            Either::Left((first, rest)) => first.map(|()| timeout(CLOSE_TIMEOUT, rest))?.await?,
            Either::Right((first, rest)) => first.map(|()| timeout(CLOSE_TIMEOUT, rest))?.await?,
        }
    };
    let overdue = async {
        interruption.await;
        stop.cancel();
        sleep(CLOSE_TIMEOUT).await;
    };
    let has_ended_cleanly = select! {
        copied = both_ways => copied.is_ok(),
        () = overdue => false,
    };
    // The caller's socket resets itself when dropped, unless it was closed cleanly.
    upstream.stream.reset_on_close(!has_ended_cleanly);
}

/// Copies one direction until it ends, or until the first end of a frame after `stop` is cancelled. In that case the
/// receiver gets a close frame, which has `mask`.
async fn copy_frames(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    stop: &CancellationToken,
    mask: Option<[u8; 4]>,
) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_SIZE];
    let mut frames = Frames::default();
    let mut stopped = pin!(stop.cancelled());
    loop {
        let size = select! {
            biased;
            () = &mut stopped, if frames.is_between_frames() => break,
            size = from.read(&mut buffer) => size?,
        };
        if size == 0 {
            return to.shutdown().await;
        }
        let is_stopping = stop.is_cancelled();
        let mut passed = frames.advance(&buffer[..size]);
        while passed < size && !is_stopping {
            passed += frames.advance(&buffer[passed..size]);
        }
        to.write_all(&buffer[..passed]).await?;
        to.flush().await?;
    }
    if !frames.has_closed {
        to.write_all(&restart_frame(mask)).await?;
    }
    to.shutdown().await?;
    // Closing a socket that has unread bytes would reset it, and its peer might then never read the close frame.
    copy(&mut from, &mut sink()).await.map(drop)
}
