//! Checks the local app's health.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::StatusCode;
use tokio::io::AsyncReadExt;
use tracing::{info, warn};

use crate::config::App;
use crate::proxy::{Outbound, SendOptions, Upstream};
use crate::runtime::{sleep, timeout};

/// A port forwarder accepts connections even while the app behind it is down, and closes them within this time.
const FORWARDER_DELAY: Duration = Duration::from_millis(20);
/// The most bytes of an app's reply that a message quotes.
const MAX_QUOTE_SIZE: usize = 160;

/// Why a check failed.
struct CheckError {
    /// The status of the app's reply, or `None` if the app did not answer.
    status: Option<StatusCode>,
    message: String,
}

/// Checks the app's health for ever, and calls `report` with the first result and with each change. `report`
/// receives the error, or `None` if the app is healthy. One successful check makes an app healthy.
pub async fn watch_health(app: Arc<Upstream>, settings: App, report: impl Fn(Option<String>)) {
    // This is the last result that was reported. An error holds the status that the app answered with, if any.
    let mut reported = None::<Result<(), Option<StatusCode>>>;
    let mut failures = 0;
    loop {
        if reported.is_some() {
            // An app that is starting, or whose last check failed, is checked again sooner.
            sleep(if failures == 0 { settings.health_interval } else { settings.health_interval / 4 }).await;
        }
        let Err(CheckError { status, message: cause }) = check(&app, &settings).await else {
            failures = 0;
            if reported.replace(Ok(())) != Some(Ok(())) {
                info!("the app is healthy");
                report(None);
            }
            continue;
        };
        failures += 1;
        match reported {
            None => info!(%cause, "waiting for the app; this node owns no keys until it is healthy"),
            Some(Ok(())) if failures >= settings.health_failures => {
                warn!(%cause, "the app is not healthy, so this node gives up its keys");
            }
            Some(Err(earlier)) if earlier != status => info!(%cause, "the app is still not healthy"),
            Some(_) => continue,
        }
        reported = Some(Err(status));
        report(Some(cause));
    }
}

async fn check(app: &Arc<Upstream>, settings: &App) -> Result<(), CheckError> {
    app.has_non_5xx_reply.store(false, Relaxed);
    let no_answer = |message| Err(CheckError { status: None, message });
    let result = timeout(settings.health_timeout, query_app(app, settings)).await.unwrap_or_else(|_| {
        no_answer(format!("no answer within {}", humantime::format_duration(settings.health_timeout)))
    });
    match result {
        // An app that answered requests in the meantime is busy, not dead.
        Err(CheckError { status: None, .. }) if app.has_non_5xx_reply.load(Relaxed) => Ok(()),
        result => result,
    }
}

/// Requests the health path. If there is no health path, it checks only that the app accepts a connection.
async fn query_app(app: &Arc<Upstream>, settings: &App) -> Result<(), CheckError> {
    let no_answer = |message| CheckError { status: None, message };
    let Some(path) = &settings.health_path else {
        let opened = app.connector.open(settings.protocol).await;
        let mut socket = opened.map_err(|error| no_answer(format!("cannot connect: {error}")))?;
        return match timeout(FORWARDER_DELAY.min(settings.health_timeout / 2), socket.read_u8()).await {
            Ok(Err(_)) => Err(no_answer("it closes each connection at once".into())),
            _ => Ok(()),
        };
    };
    let request = Outbound::get(app.connector.host(), path.clone());
    let mut reply = app
        .send(&request, &SendOptions::within(settings.health_timeout))
        .await
        .map_err(|failure| no_answer(failure.detail))?;
    if reply.status().is_success() {
        return Ok(());
    }
    let body = reply.body_mut().read_opening().await;
    Err(CheckError {
        status: Some(reply.status()),
        message: describe_refusal(path.path(), reply.status(), &body),
    })
}

/// Whether web frameworks or servers are known to answer an unknown `Host` with this status.
pub fn may_refuse_host(status: StatusCode) -> bool {
    status.is_redirection() || matches!(status.as_u16(), 400 | 403 | 404 | 421)
}

/// Quotes the app's answer to one of Ringway's own calls in one short line. For an HTML page it quotes the title.
pub fn describe_refusal(path: &str, status: StatusCode, body: &[u8]) -> String {
    let body = String::from_utf8_lossy(body);
    let title = body.split_once("<title>").and_then(|(_, rest)| rest.split_once("</title>"));
    let quote = title.map_or(&*body, |(title, _)| title).split_whitespace().collect::<Vec<_>>().join(" ");
    let quote = &quote[..quote.floor_char_boundary(MAX_QUOTE_SIZE)];
    let path = &path[..path.floor_char_boundary(MAX_QUOTE_SIZE / 2)];
    let separator = if quote.is_empty() { "" } else { ": " };
    let advice = if may_refuse_host(status) {
        ". If the app checks `Host`, set `[app] host` to a name that it allows"
    } else {
        ""
    };
    format!("{path} answered {}{separator}{quote}{advice}", status.as_u16())
}
