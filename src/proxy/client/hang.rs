//! Notices an app that accepts connections and answers nothing, where there is no health path to ask.
//!
//! An app may rightly keep every request waiting, as with long polls. So it counts as hung only if it does not
//! answer a probe either.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use crate::config::App;
use crate::proxy::Upstream;
use crate::units::Span;

/// Calls `report` whenever the app turns hung, and when it answers again.
pub async fn watch_for_hang(app: Arc<Upstream>, settings: App, hung_after: Duration, report: impl Fn(bool)) {
    let interval = settings.health_interval.min(hung_after / 4);
    // How long requests have waited since the app last answered anything. A time with no request counts only if it is
    // short, as between the probes of a breaker that timeouts have opened.
    let (mut waited, mut gap) = (Duration::ZERO, Duration::ZERO);
    let mut probe = None::<AbortOnDropHandle<()>>;
    loop {
        sleep(interval).await;
        let was_hung = waited >= hung_after;
        let is_waiting = app.had_slow_request.swap(false, Relaxed) || app.slow_requests.load(Relaxed) > 0;
        if app.has_responded.swap(false, Relaxed) {
            (waited, probe) = (Duration::ZERO, None);
        } else if is_waiting {
            let is_short_gap = !waited.is_zero() && gap <= hung_after / 8;
            waited += if is_short_gap { gap + interval } else { interval };
        }
        gap = if is_waiting { Duration::ZERO } else { gap + interval };
        let is_hung = waited >= hung_after;
        // A hung app gets no more requests, so only a probe can show that it is back.
        let needs_probe = is_hung || (is_waiting && waited >= hung_after / 2);
        if needs_probe && probe.as_ref().is_none_or(AbortOnDropHandle::is_finished) {
            let app = app.clone();
            let probing = async move { app.probe(settings.health_timeout, hung_after).await };
            probe = Some(AbortOnDropHandle::new(tokio::spawn(probing)));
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
