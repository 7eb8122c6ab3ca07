//! Copies a WebSocket's bytes both ways.

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncWriteExt, copy_bidirectional};

use super::connect::UpstreamSocket;

/// Runs until both sides have closed. If either breaks off, or `interruption` completes, both are reset.
pub async fn run(caller: OnUpgrade, upstream: OnUpgrade, interruption: impl Future<Output = ()>) {
    let Ok((caller, upstream)) = tokio::try_join!(caller, upstream) else { return };
    let upstream = upstream.downcast::<TokioIo<UpstreamSocket>>().expect("every upstream connection is one");
    let (early_bytes, mut upstream) = (upstream.read_buf, upstream.io.into_inner().into_stream());
    let mut caller = TokioIo::new(caller);
    let copy = async {
        caller.write_all(&early_bytes).await?;
        caller.flush().await?;
        copy_bidirectional(&mut caller, &mut upstream).await
    };
    let has_ended_in_order = tokio::select! {
        copied = copy => copied.is_ok(),
        () = interruption => false,
    };
    // The caller's socket resets by itself unless it was closed in order.
    if !has_ended_in_order {
        upstream.break_off();
    }
}
