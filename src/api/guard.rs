//! Who may call the API.
//!
//! With a token, whoever has it. Without one the port is on loopback, where the danger is a web page
//! in the user's browser: calling from its own origin, or rebinding its DNS name to this address.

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

/// The address that a request came from, in its extensions.
#[derive(Clone, Copy)]
pub struct CallerAddress(pub IpAddr);

/// Has each of the router's requests authorised and logged, as the kind of call that `kind_of` says it is.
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
    let verdict = {
        let tokens = api.tokens.load();
        refuse_other_sites(&tokens, kind, &request).and_then(|()| require_token(&tokens, kind, &request))
    };
    let reply = match verdict {
        // The metrics are needed most when memory is short.
        Ok(()) if kind == Kind::Read && request.uri().path() != "/metrics" => {
            charge_memory(next.run(request).await, &api.memory).await
        }
        Ok(()) => next.run(request).await,
        Err(problem) => problem.reply(),
    };
    entry.inspect(|(entry, message)| entry.end(message, &reply));
    reply
}

/// A large answer stays in memory for as long as its caller is slow to read it.
async fn charge_memory(reply: Response, memory: &ApiMemory) -> Response {
    let size = reply.body().size_hint().exact().unwrap_or(0) as usize;
    if size <= FREE_BODY_SIZE {
        return reply;
    }
    let (head, body) = reply.into_parts();
    match (memory.for_answer(size), axum::body::to_bytes(body, size).await) {
        (Ok(held), Ok(bytes)) => Response::from_parts(head, held.attach_to(bytes).into()),
        (Err(problem), _) => problem.reply(),
        (_, Err(error)) => Code::InternalError.because(format!("cannot build the answer: {error}")).reply(),
    }
}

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
    // A link from another site may open a page, which says nothing of the cluster.
    if is_cross_site && kind != Kind::Page {
        return Err(Code::Forbidden.because("the API takes no requests from the pages of other sites"));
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
    // A browser must load a page to be given the token.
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
