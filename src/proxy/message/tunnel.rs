//! Copies a WebSocket's bytes both ways.

use std::io;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy, split};

use crate::proxy::client::socket::UpstreamSocket;
use crate::runtime::{select, timeout};

/// Once one side has closed, the other side has this long to close too.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// Runs until both sides have closed. If either side breaks, or `interruption` completes, both sides are reset.
pub async fn run(caller: OnUpgrade, upstream: OnUpgrade, interruption: impl Future<Output = ()>) {
    let Ok((caller, upstream)) = tokio::try_join!(caller, upstream) else { return };
    let upstream = upstream
        .downcast::<TokioIo<UpstreamSocket>>()
        .expect("every upstream connection is an `UpstreamSocket`");
    let early_bytes = upstream.read_buf;
    let mut upstream = upstream.io.into_inner();
    upstream.hides_failed_writes = false;
    let both_ways = async {
        let (from_caller, to_caller) = split(TokioIo::new(caller));
        let (from_upstream, to_upstream) = split(&mut upstream);
        let up = pin!(copy_and_close(from_caller, to_upstream));
        let down = pin!(copy_and_close(early_bytes.chain(from_upstream), to_caller));
        match select(up, down).await {
            Either::Left((first, rest)) => first.map(|()| timeout(CLOSE_TIMEOUT, rest))?.await?,
            Either::Right((first, rest)) => first.map(|()| timeout(CLOSE_TIMEOUT, rest))?.await?,
        }
    };
    let has_ended_cleanly = select! {
        copied = both_ways => copied.is_ok(),
        () = interruption => false,
    };
    // The caller's socket resets itself when dropped, unless it was closed cleanly.
    upstream.stream.reset_on_close(!has_ended_cleanly);
}

async fn copy_and_close(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    copy(&mut from, &mut to).await?;
    to.shutdown().await
}
