//! Logs every change that is made through the API, and with the access log every other call too.

use std::net::IpAddr;

use http::Request;
use tracing::Level;

use super::kind::Kind;
use crate::json::excerpt;
use crate::telemetry::Access;

/// The entry and its message, unless the call gets no line.
pub fn begin<B>(
    kind: Kind,
    request: &Request<B>,
    from: IpAddr,
    logs_access: bool,
) -> Option<(Access, &'static str)> {
    let message = match kind {
        Kind::Traffic if !tracing::enabled!(target: "traffic", Level::INFO) => return None,
        Kind::Traffic | Kind::Admin => "change through the API",
        Kind::Page | Kind::Read | Kind::Service => logs_access.then_some("API request")?,
    };
    let mut entry = Access::begin(request, &from.to_string());
    // These say what an order does. Any other parameter might be a secret.
    let mut query = request.uri().query().filter(|_| kind == Kind::Admin).unwrap_or_default().split('&');
    let known = query.find(|pair| pair.starts_with("node=") || pair.starts_with("force="));
    entry.path.extend(known.map(|pair| format!("?{}", excerpt(pair))));
    Some((entry, message))
}
