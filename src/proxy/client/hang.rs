//! Detects an app that accepts connections but answers nothing. This is for apps that have no health path.
//!
//! A working app may keep every request waiting, as with long polls. So an app counts as hung only if it also fails
//! to answer a probe.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tracing::{info, warn};

use crate::config::App;
use crate::proxy::Upstream;
use crate::runtime::{self, AbortOnDropHandle, sleep};
use crate::units::Span;

/// Calls `report(true)` when the app hangs, and `report(false)` when the app answers again.
pub async fn watch_for_hang(app: Arc<Upstream>, settings: App, hung_after: Duration, report: impl Fn(bool)) {
    let interval = settings.health_interval.min(hung_after / 4);
    // `waited` is how long requests have waited since the app last answered anything.
    let mut waited = Duration::ZERO;
    // `gap` is how long no request has been waiting. A short gap is added to `waited`, because timeouts open the
    // breaker, and no request reaches the app between the breaker's probes.
    let mut gap = Duration::ZERO;
    let mut probe = None::<AbortOnDropHandle<()>>;
    loop {
        sleep(interval).await;
        let was_hung = waited >= hung_after;
        let is_waiting = app.had_slow_request.swap(false, Relaxed) || app.slow_requests.load(Relaxed) > 0;
        if app.has_any_reply.swap(false, Relaxed) {
            waited = Duration::ZERO;
            probe = None;
        } else if is_waiting {
            let is_short_gap = !waited.is_zero() && gap <= hung_after / 8;
            waited += if is_short_gap { gap + interval } else { interval };
        }
        gap = if is_waiting { Duration::ZERO } else { gap + interval };
        let is_hung = waited >= hung_after;
        // A hung app gets no more requests, so only a probe can show that it has recovered.
        let needs_probe = is_hung || (is_waiting && waited >= hung_after / 2);
        if needs_probe && probe.as_ref().is_none_or(AbortOnDropHandle::is_finished) {
            let app = app.clone();
            let probing = async move { app.probe(settings.health_timeout, hung_after).await };
            probe = Some(AbortOnDropHandle::new(runtime::spawn(probing)));
        }
        match (was_hung, is_hung) {
            (false, true) => warn!(
                "the app has answered nothing for {}, so this node gives up its keys unless no other app is healthy",
                Span::from(hung_after)
            ),
            (true, false) => info!("the app answers again"),
            _ => continue,
        }
        report(is_hung);
    }
}
