//! Who may call the API.
//!
//! With a token, whoever has it. Without one the port is on loopback, where the danger is a web page
//! in the user's browser: calling from its own origin, or rebinding its DNS name to this address.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Router;
use axum::response::{IntoResponse, Response};
use http::header::{AUTHORIZATION, HOST, ORIGIN, X_CONTENT_TYPE_OPTIONS};
use http::uri::Authority;
use http::{HeaderValue, Method, Request};
use subtle::ConstantTimeEq;
use tower::ServiceExt;

use super::{Api, services};
use crate::config::{Secret, Tokens};
use crate::json::excerpt;
use crate::problem::{Code, Problem};
use crate::proxy::CallerBody;
use crate::telemetry::{Access, REQUEST_ID, request_id};

/// The one layer around the router. It also logs every change that is asked for.
pub async fn admit(
    api: Arc<Api>,
    router: Router,
    from: IpAddr,
    mut request: Request<CallerBody>,
) -> Response {
    let id = request_id(request.headers_mut());
    let is_change = is_order(request.method(), request.uri().path());
    let mut entry = (is_change || api.logs_access).then(|| Access::begin(&request, &from.to_string()));
    if let Some((entry, query)) = entry.as_mut().filter(|_| is_change).zip(request.uri().query()) {
        let known = query.split('&').filter(|pair| pair.starts_with("node=") || pair.starts_with("force="));
        entry.path.extend(known.take(1).map(|pair| format!("?{}", excerpt(pair))));
    }
    let verdict = {
        let tokens = api.tokens.load();
        refuse_other_sites(&tokens, &request).and_then(|()| require_token(&tokens, &request))
    };
    let mut reply = match verdict {
        Ok(()) => router.oneshot(request).await.into_response(),
        Err(problem) => problem.reply(),
    };
    reply.headers_mut().entry(X_CONTENT_TYPE_OPTIONS).or_insert(HeaderValue::from_static("nosniff"));
    reply.headers_mut().entry(REQUEST_ID).or_insert(id);
    entry
        .inspect(|entry| entry.end(if is_change { "change through the API" } else { "API request" }, &reply));
    reply
}

/// An app's own traffic is too much to log, unless the access log is on.
fn is_order(method: &Method, path: &str) -> bool {
    let is_traffic = match *method {
        Method::POST => path.ends_with("/events") || path.ends_with("/batch"),
        Method::PUT => path.starts_with("/v1/actors/") || path.starts_with("/v1/sagas/"),
        _ => false,
    };
    path == super::cluster::BACKUP || !(method.is_safe() || is_traffic || path.starts_with(services::PREFIX))
}

fn refuse_other_sites<B>(tokens: &Tokens, request: &Request<B>) -> Result<(), Problem> {
    let headers = request.headers();
    let header = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let host = request.uri().authority().map(Authority::as_str).or(header(HOST));
    if tokens.full.is_empty() && !host.is_none_or(is_loopback) {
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
    // A link from another site may open a page, which says nothing of the cluster.
    if is_cross_site && !is_page(request) {
        return Err(Code::Forbidden.because("the API takes no requests from the pages of other sites"));
    }
    Ok(())
}

fn require_token<B>(tokens: &Tokens, request: &Request<B>) -> Result<(), Problem> {
    let offered = request.headers().get(AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
    let offered = offered
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "))
        .map(|(_, token)| token.trim_ascii());
    let is_among = |tokens: &[Secret]| {
        offered
            .is_some_and(|offered| tokens.iter().any(|token| offered.ct_eq(token.expose().as_bytes()).into()))
    };
    if tokens.full.is_empty() || is_among(&tokens.full) || is_page(request) {
        return Ok(());
    }
    if !is_among(&tokens.read_only) {
        return Err(
            Code::Unauthorized.because("send the node's RINGWAY_API_TOKEN as `Authorization: Bearer TOKEN`")
        );
    }
    let path = request.uri().path();
    if request.method().is_safe() && path != super::cluster::BACKUP && !path.starts_with(services::PREFIX) {
        return Ok(());
    }
    Err(Code::Forbidden.because("this token is read-only"))
}

/// The console and the docs. A browser must load them to be given the token.
fn is_page<B>(request: &Request<B>) -> bool {
    let first = request.uri().path().split('/').nth(1);
    request.method().is_safe()
        && matches!(first, Some("" | "console" | "docs" | "openapi.json" | "openapi-3.0.json"))
}

fn is_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost")
            || host.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
    })
}
