//! Logs every change that is made through the API, and with the access log every other call too.

use std::net::IpAddr;

use http::Request;
use tracing::Level;

use super::kind::Kind;
use crate::json::excerpt;
use crate::telemetry::AccessLogEntry;

/// Starts the log entry for a call, and returns the entry with its message. Returns `None` if the call is not logged.
pub fn begin<B>(
    kind: Kind,
    request: &Request<B>,
    from: IpAddr,
    logs_access: bool,
) -> Option<(AccessLogEntry, &'static str)> {
    let message = match kind {
        Kind::Traffic if !tracing::enabled!(target: "traffic", Level::INFO) => return None,
        Kind::Traffic | Kind::Admin => "change through the API",
        Kind::Page | Kind::Read | Kind::Service => logs_access.then_some("API request")?,
    };
    let mut entry = AccessLogEntry::begin(request, &from.to_string());
    // Only `node` and `force` are logged, because they alter what a change does. Other parameters might hold secrets.
    let mut query = request.uri().query().filter(|_| kind == Kind::Admin).unwrap_or_default().split('&');
    let logged = query.find(|pair| pair.starts_with("node=") || pair.starts_with("force="));
    entry.path.extend(logged.map(|pair| format!("?{}", excerpt(pair))));
    Some((entry, message))
}
