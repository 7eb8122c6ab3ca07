//! Decides what to store of an app's reply, and replays the stored reply to a repeated request.

use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, RETRY_AFTER, TRAILER};
use http::{HeaderName, HeaderValue, Response, StatusCode};
use http_body::Body as _;
use serde::Deserialize;

use super::machine::Ending;
use crate::problem::{Code, Outcome, Problem};
use crate::proxy::{Failure, Read, Reply, grpc};
use crate::resilience::{Account, FREE_BODY_SIZE};
use crate::runtime;

const IDEMPOTENT_REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");
const MAX_REPLY_SIZE: usize = 256 << 10;
/// How long a reply waits unread while the node has no memory to buffer it. After this time the reply is passed on to
/// the caller without being stored.
const MEMORY_WAIT: Duration = Duration::from_secs(5);

/// The outcome to store, and the result to give to the caller. An outcome of `None` frees the key.
type EndingAndResult = (Option<Ending>, Result<Response<Reply>, Failure>);

/// Decides what to store for the result of a request. `reply_room` is the size of the largest reply that the store
/// would keep.
pub async fn read_ending(
    result: Result<Response<Reply>, Failure>,
    reply_room: u64,
    memory: &Account,
) -> EndingAndResult {
    let mut reply = match result {
        Ok(reply) => reply,
        Err(failure) => {
            return ((failure.outcome == Outcome::Unknown).then_some(Ending::Unknown), Err(failure));
        }
    };
    // Some statuses mean that the app did not act on the request. They free the key, so that the caller can try
    // again.
    match reply.status().as_u16() {
        401 | 403 | 408 | 429 => (None, Ok(reply)),
        503 if reply.headers().contains_key(RETRY_AFTER) => {
            match reply.body_mut().read_up_to(FREE_BODY_SIZE).await {
                Read::Whole(body) if says_outcome_is_unknown(&body) => {
                    buffer_for_storage(reply.map(|_| body.into()), reply_room, memory).await
                }
                Read::Whole(body) => (None, Ok(reply.map(|_| body.into()))),
                Read::Beginning(beginning) => (None, Ok(reassemble(reply, beginning))),
                Read::CutOff => cut_off(),
            }
        }
        _ => buffer_for_storage(reply, reply_room, memory).await,
    }
}

/// Whether the body is a problem whose `outcome` is `unknown`. Another Ringway cluster sends such a body when it may
/// have passed the request on.
fn says_outcome_is_unknown(body: &[u8]) -> bool {
    #[derive(Deserialize)]
    struct Body {
        outcome: Outcome,
    }
    serde_json::from_slice(body).is_ok_and(|Body { outcome }| outcome == Outcome::Unknown)
}

/// Buffers the reply so that it can be stored. Only the status is stored for a reply that is a stream, has trailers,
/// or does not fit.
async fn buffer_for_storage(
    mut reply: Response<Reply>,
    reply_room: u64,
    memory: &Account,
) -> EndingAndResult {
    let status = reply.status().as_u16();
    let has_trailers = reply.headers().contains_key(TRAILER) || grpc::is_call(reply.headers());
    let size = reply.body().size_hint().exact().map_or(MAX_REPLY_SIZE, |size| size as usize);
    if has_trailers || Reply::is_stream(&reply) || size > MAX_REPLY_SIZE {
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
            (Some(Ending::TooLarge { status }), Ok(reassemble(reply, counted(beginning))))
        }
        Read::CutOff => cut_off(),
    }
}

/// Reassembles a reply whose `beginning` has already been read from its body.
fn reassemble(reply: Response<Reply>, beginning: Bytes) -> Response<Reply> {
    reply.map(|rest| {
        let (piped, feed) = rest.pipe(beginning);
        runtime::spawn(feed);
        piped
    })
}

fn cut_off() -> EndingAndResult {
    (Some(Ending::Unknown), Err(Failure::unknown(Code::ConnectionLost, "the app's reply was cut off")))
}

/// Rebuilds the stored reply for a repeated request, or returns an error that says why no reply was stored.
pub fn replay(ending: Ending, memory: &Account) -> Result<Response<Reply>, Problem> {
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
