//! Checks the local app's health.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use http::StatusCode;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{Outbound, Upstream};
use crate::config::App;

/// Calls `report` with the first result, and with each change. One success makes an app healthy.
pub async fn watch_health(app: Arc<Upstream>, settings: App, report: impl Fn(bool)) {
    let (mut is_healthy, mut failures) = (None, 0);
    loop {
        if is_healthy.is_some() {
            // An app that is starting, or has just failed once, is asked sooner.
            sleep(if failures == 0 { settings.health_interval } else { settings.health_interval / 4 }).await;
        }
        match check(&app, &settings).await {
            Ok(()) => {
                failures = 0;
                if is_healthy.replace(true) != Some(true) {
                    info!("the app is healthy");
                    report(true);
                }
            }
            Err(cause) => {
                failures += 1;
                match is_healthy {
                    None => info!(%cause, "waiting for the app; this node owns no keys until it is healthy"),
                    Some(true) if failures >= settings.health_failures => {
                        warn!(%cause, "the app is not healthy, so this node gives up its keys");
                    }
                    Some(_) => continue,
                }
                is_healthy = Some(false);
                report(false);
            }
        }
    }
}

async fn check(app: &Arc<Upstream>, settings: &App) -> Result<(), String> {
    app.has_answered.store(false, Relaxed);
    let silence = match timeout(settings.health_timeout, ask(app, settings)).await {
        Ok(Ok(None)) => return Ok(()),
        Ok(Ok(Some(status))) if status.is_success() => return Ok(()),
        Ok(Ok(Some(status))) => return Err(format!("its health path answered {status}")),
        Ok(Err(cause)) => cause,
        Err(_) => format!("no answer within {}", humantime::format_duration(settings.health_timeout)),
    };
    // An app that answered requests in the meantime is busy, not dead.
    if app.has_answered.load(Relaxed) { Ok(()) } else { Err(silence) }
}

/// The status of the health path, if there is one.
async fn ask(app: &Arc<Upstream>, settings: &App) -> Result<Option<StatusCode>, String> {
    let Some(path) = &settings.health_path else {
        return app.connector.open(settings.protocol).await.map(|_| None).map_err(|error| error.to_string());
    };
    let reply = app.send(&Outbound::get(app.connector.host(), path.clone()), settings.health_timeout).await;
    reply.map(|reply| Some(reply.status())).map_err(|failure| failure.detail)
}
