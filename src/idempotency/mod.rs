//! `Idempotency-Key`: a request runs once, and its reply is given again to whoever repeats it.
//!
//! - The key is claimed in the store before the request is sent, and the reply stored before it is passed on.
//! - A repeat of a key is a read, and writes nothing.
//! - A key is freed only when the app surely did nothing.
//! - All of it happens on the first node, and goes on if the caller hangs up.

mod operate;
mod records;
#[cfg(test)]
mod tests;
mod usage;

use std::borrow::Cow;
use std::time::Duration;

use aws_lc_rs::digest::{Context, SHA256};
use bytes::Bytes;
use http::header::{CONTENT_LENGTH, TRAILER};
use http::{HeaderName, HeaderValue, Response, StatusCode};
use http_body::Body as _;
pub use operate::{Clear, ClearRoute, Lookup, Status};
pub use records::register;
use records::{Claim, Claimed, Earlier, Ending, Recall, Settle};
use tokio::time::timeout;
use usage::Budget;
pub use usage::{AllUsage, UsageStatus, metrics};

use crate::config::{Idempotency, Name};
use crate::lease::Lease;
use crate::problem::{Code, Outcome, Problem};
use crate::process::see_through;
use crate::proxy::headers::{self, IDEMPOTENCY_KEY};
use crate::proxy::{Failure, Outbound, Read, Reply};
use crate::resilience::{Account, FREE_BODY_SIZE};
use crate::store::{Store, StoreError};

const IDEMPOTENT_REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");
const MAX_KEY_SIZE: usize = 256;
pub const MAX_REQUEST_SIZE: usize = 1 << 20;
const MAX_REPLY_SIZE: usize = 256 << 10;
const SESSION_WAIT: Duration = Duration::from_secs(1);
/// How long a caller waits for a reply to be stored.
const STORE_WAIT: Duration = Duration::from_secs(10);
/// How long a reply is left unread while the node has no memory for it. After that it is passed on, and not kept.
const MEMORY_WAIT: Duration = Duration::from_secs(5);

/// Where a key means something.
pub struct Scope<'a> {
    pub route: &'a Name,
    pub routing_key: Vec<u8>,
    pub settings: &'a Idempotency,
    pub dedupes: bool,
}

impl Scope<'_> {
    /// The request's key, without its quotes. A safe method needs none, and is never replayed.
    pub fn key_of(&self, request: &Outbound) -> Result<Option<String>, Problem> {
        let mut values = request.headers.get_all(IDEMPOTENCY_KEY).iter();
        let fault = match (values.next(), values.next()) {
            _ if request.method.is_safe() => return Ok(None),
            (None, _) if !self.settings.required => return Ok(None),
            (None, _) => "this route needs an `Idempotency-Key` header".into(),
            (Some(value), None) if let Some(key) = unquote(value) => return Ok(Some(key)),
            _ => {
                format!("send one `Idempotency-Key` of 1 to {MAX_KEY_SIZE} ASCII characters, quoted or bare")
            }
        };
        Err(Code::BadRequest.because(fault))
    }

    /// Reads the whole body. `caller` is what was found where the route says, unless that says `none`.
    pub async fn fingerprint(
        &self,
        request: &Outbound,
        caller: Option<&[Cow<'_, [u8]>]>,
    ) -> Result<Bytes, Problem> {
        if let Some((source, found)) = self.settings.caller.0.as_ref().zip(caller)
            && found.iter().all(|value| value.is_empty())
        {
            return Err(Code::BadRequest
                .because(format!("a request with an `Idempotency-Key` must name its caller in {source}")));
        }
        if !request.body.read_ahead(MAX_REQUEST_SIZE).await? {
            return Err(Code::BodyTooLarge.because(format!(
                "a request with an `Idempotency-Key` may have at most {MAX_REQUEST_SIZE} bytes"
            )));
        }
        let mut hash = Context::new(&SHA256);
        let mut add = |part: &[u8]| {
            [&(part.len() as u64).to_be_bytes(), part].iter().for_each(|bytes| hash.update(bytes))
        };
        add(request.method.as_str().as_bytes());
        add(request.target.to_string().as_bytes());
        request.body.with_kept(&mut add);
        caller.into_iter().flatten().for_each(|value| add(value));
        Ok(Bytes::copy_from_slice(hash.finish().as_ref()))
    }

    /// Runs `send` unless the key has been used.
    pub async fn run_once(
        &self,
        key: String,
        fingerprint: Bytes,
        store: &Store,
        lease: &Lease,
        memory: Account,
        send: impl Future<Output = Result<Response<Reply>, Failure>> + Send + 'static,
    ) -> Result<Response<Reply>, Problem> {
        let no_store = || not_sent(StoreError::Unavailable(store.trouble()));
        let claim = Claim {
            row: records::row(self.route, &key, Some(&self.routing_key)),
            routing_key: String::from_utf8_lossy(&self.routing_key).into(),
            fingerprint,
            session: timeout(SESSION_WAIT, lease.await_session()).await.map_err(|_| no_store())?,
            token: rand::random(),
            expiry: self.settings.expiry.into(),
            dedupes: self.dedupes,
            budget: Some(Budget {
                max_bytes: self.settings.max_bytes as u64,
                max_keys: self.settings.max_keys.into(),
            }),
        };
        if let Some(earlier) = recall(&claim, store).await? {
            return answer_repeat(earlier, &memory);
        }
        let (store, acting) = (store.clone(), lease.act());
        see_through(async move {
            let _acting = acting;
            run(claim, store, memory, send).await
        })
        .await
    }
}

async fn recall(claim: &Claim, store: &Store) -> Result<Option<Earlier>, Problem> {
    store.read(&Recall(claim.clone())).await.map_err(not_sent)
}

async fn run(
    claim: Claim,
    store: Store,
    memory: Account,
    send: impl Future<Output = Result<Response<Reply>, Failure>>,
) -> Result<Response<Reply>, Problem> {
    let settle = |ending| {
        let (store, settle) = (store.clone(), Settle { row: claim.row.clone(), token: claim.token, ending });
        see_through(async move { store.insist(&settle).await })
    };
    let reply_room = match store.write(&claim).await {
        Ok(Claimed::Granted { reply_room }) => reply_room,
        // Another request has come between the read and the claim. If that has freed the key again, it was running.
        Ok(Claimed::Taken) => {
            return answer_repeat(recall(&claim, &store).await?.unwrap_or(Earlier::Running), &memory);
        }
        Ok(Claimed::OverBudget) => {
            let detail = "this route has its limit of idempotency keys, set by `max_keys` and by the free disk space, until some expire";
            return Err(Failure::not_sent(Code::TooManyKeys, detail).into());
        }
        Ok(Claimed::NoSession) => {
            return Err(not_sent(StoreError::Unavailable("this node's session has expired".into())));
        }
        Err(error) => {
            if matches!(error, StoreError::Unavailable(_)) {
                // The claim may take effect all the same.
                tokio::spawn(settle(None));
            }
            return Err(not_sent(error));
        }
    };
    let (ending, result) = read_ending(send.await, reply_room, &memory).await;
    let is_reply = !matches!(ending, None | Some(Ending::Unknown));
    match timeout(STORE_WAIT, settle(ending)).await {
        Err(_) | Ok(Err(_)) if is_reply => {
            let detail = "the app answered, but the store has yet to keep its reply; repeat the request with the same key";
            Err(Code::StoreUnavailable.because(detail).with_outcome(Outcome::Unknown))
        }
        _ => Ok(result?),
    }
}

/// What to remember, and what to give the caller.
async fn read_ending(
    result: Result<Response<Reply>, Failure>,
    reply_room: u64,
    memory: &Account,
) -> (Option<Ending>, Result<Response<Reply>, Failure>) {
    let mut reply = match result {
        Ok(reply) => reply,
        Err(failure) => {
            return ((failure.outcome == Outcome::Unknown).then_some(Ending::Unknown), Err(failure));
        }
    };
    let status = reply.status().as_u16();
    if matches!(status, 401 | 403 | 408 | 429) {
        return (None, Ok(reply));
    }
    let has_trailers =
        reply.headers().contains_key(TRAILER) || headers::has_media_type(reply.headers(), "application/grpc");
    let size = reply.body().size_hint().exact().map_or(MAX_REPLY_SIZE, |size| size as usize);
    if has_trailers || Reply::is_endless(&reply) || size > MAX_REPLY_SIZE {
        return (Some(Ending::TooLarge { status }), Ok(reply));
    }
    if reply.body().size_hint().lower() > reply_room {
        return (Some(Ending::OverBudget { status }), Ok(reply));
    }
    let reservation = match size {
        ..=FREE_BODY_SIZE => None,
        _ if let Some(reservation) = memory.reserve(size, MEMORY_WAIT).await => Some(reservation),
        _ => return (Some(Ending::OverBudget { status }), Ok(reply)),
    };
    let counted = |bytes| match reservation {
        Some(reservation) => reservation.attach_to(bytes),
        None => bytes,
    };
    match reply.body_mut().read_up_to(MAX_REPLY_SIZE).await {
        Read::Whole(body) if body.len() as u64 > reply_room => {
            (Some(Ending::OverBudget { status }), Ok(reply.map(|_| counted(body).into())))
        }
        Read::Whole(body) => {
            let body = counted(body);
            let kept = reply.headers().iter().filter(|(name, _)| **name != CONTENT_LENGTH);
            let headers = kept
                .map(|(name, value)| (name.to_string(), Bytes::copy_from_slice(value.as_bytes())))
                .collect();
            (Some(Ending::Replied { status, headers, body: body.clone() }), Ok(reply.map(|_| body.into())))
        }
        Read::Beginning(beginning) => {
            let pass_on = |rest: Reply| {
                let (piped, feed) = rest.pipe(counted(beginning));
                tokio::spawn(feed);
                piped
            };
            (Some(Ending::TooLarge { status }), Ok(reply.map(pass_on)))
        }
        Read::CutOff => (
            Some(Ending::Unknown),
            Err(Failure::unknown(Code::ConnectionLost, "the app's reply was cut off")),
        ),
    }
}

fn answer_repeat(earlier: Earlier, memory: &Account) -> Result<Response<Reply>, Problem> {
    match earlier {
        Earlier::Ended(ending) => replay(ending, memory),
        Earlier::Running => {
            Err(Code::KeyInUse
                .because("a request with this `Idempotency-Key` is still running; try again later"))
        }
        Earlier::Different => Err(Code::KeyReused
            .because("this `Idempotency-Key` was used with another method, target, body or caller")),
    }
}

fn replay(ending: Ending, memory: &Account) -> Result<Response<Reply>, Problem> {
    match ending {
        Ending::Replied { status, headers, mut body } => {
            if body.len() > FREE_BODY_SIZE {
                body = memory.try_reserve(body.len()).ok_or_else(Failure::no_memory)?.attach_to(body);
            }
            let mut reply = Response::new(body.into());
            *reply.status_mut() = StatusCode::from_u16(status).unwrap_or_default();
            let parse = |(name, value): (String, Bytes)| Some((HeaderName::try_from(name).ok()?, HeaderValue::from_maybe_shared(value).ok()?));
            reply.headers_mut().extend(headers.into_iter().filter_map(parse));
            reply.headers_mut().insert(IDEMPOTENT_REPLAYED, HeaderValue::from_static("true"));
            Ok(reply)
        }
        Ending::TooLarge { status } => Err(Code::ReplyNotKept.because(format!(
            "this request is done, and the app answered {status}; the reply was a stream or larger than {MAX_REPLY_SIZE} bytes, so it was not kept"
        ))),
        Ending::OverBudget { status } => Err(Code::ReplyNotKept.because(format!(
            "this request is done, and the app answered {status}; there was no room to keep the reply, which the route's `max_bytes` limits"
        ))),
        Ending::Unknown => Err(Code::OutcomeUnknown
            .because("the first request with this `Idempotency-Key` may have been acted on, and its outcome is unknown, so it was not run again; an operator can clear the key")
            .with_outcome(Outcome::Unknown)),
    }
}

fn not_sent(error: StoreError) -> Problem {
    Failure::from(Problem::from(error)).into()
}

/// A quoted value is a string of RFC 9651, in which `\` escapes a quote or itself.
fn unquote(value: &HeaderValue) -> Option<String> {
    let text = value.to_str().ok()?;
    let key = if text.starts_with('"') { serde_json::from_str(text).ok()? } else { text.to_owned() };
    (1..=MAX_KEY_SIZE).contains(&key.len()).then_some(key)
}
