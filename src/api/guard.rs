//! Decides who may call the API.
//!
//! If the node has a token, callers must send that token. If the node has no token, the API listens only on loopback.
//! The remaining danger is then a web page in the user's browser. Such a page can call the API from its own origin,
//! or rebind its DNS name to the loopback address, so both kinds of request are refused.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use axum::response::Response;
use axum::{Extension, Router};
use http::header::{AUTHORIZATION, HOST, ORIGIN};
use http::uri::Authority;
use http_body::Body as _;
use subtle::ConstantTimeEq;

use super::Api;
use super::kind::Kind;
use super::log;
use super::memory::ApiMemory;
use crate::config::{Secret, Tokens};
use crate::problem::{Code, Problem};
use crate::resilience::FREE_BODY_SIZE;

/// A request extension that holds the caller's IP address.
#[derive(Clone, Copy)]
pub struct CallerAddress(pub IpAddr);

/// Wraps `router` so that every request is authorised and logged. `kind_of` gives each request's [`Kind`].
pub fn guarded(
    router: Router,
    api: &Arc<Api>,
    kind_of: impl Fn(&Request) -> Kind + Clone + Send + Sync + 'static,
) -> Router {
    let api = api.clone();
    router.layer(from_fn(move |Extension(CallerAddress(from)), request: Request, next: Next| {
        admit(api.clone(), kind_of(&request), from, request, next)
    }))
}

async fn admit(api: Arc<Api>, kind: Kind, from: IpAddr, request: Request, next: Next) -> Response {
    let entry = log::begin(kind, &request, from, api.logs_access);
    let authorised = {
        let tokens = api.tokens.load();
        refuse_other_sites(&tokens, kind, &request).and_then(|()| require_token(&tokens, kind, &request))
    };
    let reply = match authorised {
        // `/metrics` is not charged for memory, because the metrics are needed most when memory is short.
        Ok(()) if kind == Kind::Read && request.uri().path() != "/metrics" => {
            charge_memory(next.run(request).await, &api.memory).await
        }
        Ok(()) => next.run(request).await,
        Err(problem) => problem.reply(),
    };
    entry.inspect(|(entry, message)| entry.end(message, &reply));
    reply
}

/// Reserves memory for a large reply, which stays in memory until the caller has read it. If there is no room, the
/// caller gets an error instead of the reply.
async fn charge_memory(reply: Response, memory: &ApiMemory) -> Response {
    let size = reply.body().size_hint().exact().unwrap_or(0) as usize;
    if size <= FREE_BODY_SIZE {
        return reply;
    }
    let (head, body) = reply.into_parts();
    match (memory.for_answer(size), axum::body::to_bytes(body, size).await) {
        (Ok(reservation), Ok(bytes)) => Response::from_parts(head, reservation.attach_to(bytes).into()),
        (Err(problem), _) => problem.reply(),
        (_, Err(error)) => Code::InternalError.because(format!("cannot build the answer: {error}")).reply(),
    }
}

/// Refuses cross-site requests. If the node has no token, also refuses any `Host` but loopback, to stop DNS
/// rebinding.
fn refuse_other_sites(tokens: &Tokens, kind: Kind, request: &Request) -> Result<(), Problem> {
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
    // A link on another site may open a page, because a page holds no data about the cluster.
    if is_cross_site && kind != Kind::Page {
        return Err(Code::Forbidden.because("the API refuses requests that come from another site's page"));
    }
    Ok(())
}

fn require_token(tokens: &Tokens, kind: Kind, request: &Request) -> Result<(), Problem> {
    let offered = request.headers().get(AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
    let offered = offered
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "))
        .map(|(_, token)| token.trim_ascii());
    let is_among = |tokens: &[Secret]| {
        offered
            .is_some_and(|offered| tokens.iter().any(|token| offered.ct_eq(token.expose().as_bytes()).into()))
    };
    // A page needs no token, because the browser must load the page before the user can enter the token.
    if tokens.full.is_empty() || is_among(&tokens.full) || kind == Kind::Page {
        return Ok(());
    }
    if !is_among(&tokens.read_only) {
        return Err(
            Code::Unauthorized.because("send the node's RINGWAY_API_TOKEN as `Authorization: Bearer TOKEN`")
        );
    }
    if kind == Kind::Read {
        return Ok(());
    }
    Err(Code::Forbidden.because("this token is read-only"))
}

fn is_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost")
            || host.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
    })
}
