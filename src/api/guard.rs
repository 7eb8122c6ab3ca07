//! Who may call the API.
//!
//! With a token, whoever has it. Without one the port is on loopback, where the danger is a web page
//! in the user's browser: calling from its own origin, or rebinding its DNS name to this address.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http::header::{AUTHORIZATION, HOST, ORIGIN};
use http::uri::Authority;
use subtle::ConstantTimeEq;

use super::Api;
use crate::problem::{Code, Problem};

pub async fn refuse_other_sites(
    State(api): State<Arc<Api>>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let headers = request.headers();
    let header = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let host = request.uri().authority().map(Authority::as_str).or(header(HOST));
    if api.token.is_none() && !host.is_none_or(is_loopback) {
        return Err(Code::Forbidden.because(
            "with no RINGWAY_API_TOKEN, the API answers only to `localhost` and loopback addresses",
        ));
    }
    let is_cross_site = match header(http::HeaderName::from_static("sec-fetch-site")) {
        Some(site) => !matches!(site, "same-origin" | "none"),
        None => header(ORIGIN).is_some_and(|origin| {
            origin.split_once("://").map(|(_, origin)| origin) != host || host.is_none()
        }),
    };
    if is_cross_site {
        return Err(Code::Forbidden.because("the API takes no requests from the pages of other sites"));
    }
    Ok(next.run(request).await)
}

pub async fn require_token(
    State(api): State<Arc<Api>>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    if let Some(token) = &api.token {
        let offered =
            request.headers().get(AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
        let offered = offered.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "));
        if !offered.is_some_and(|(_, offered)| offered.trim_ascii().ct_eq(token.expose().as_bytes()).into()) {
            return Err(Code::Unauthorized
                .because("send the node's RINGWAY_API_TOKEN as `Authorization: Bearer TOKEN`"));
        }
    }
    Ok(next.run(request).await)
}

fn is_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost")
            || host.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
    })
}
