//! Handles `Idempotency-Key`: a request runs once, and a repeat of the request gets the stored reply.
//!
//! - The key is claimed in the store before the request is sent to the app. The reply is stored before the caller
//!   gets it.
//! - A repeated request only reads from the store.
//! - A key is freed only when the app is known to have done nothing.
//! - A 307 or 308 allows the key to be used once more, for the same request at the reply's `Location`.
//! - This work happens on the node that the request reached first, and continues if the caller hangs up. The exception
//!   is an actor's turn that holds a save, whose owner stores the reply.

mod handover;
mod machine;
mod query;
mod reply;
mod request;

use std::time::Duration;

pub use handover::{RINGWAY_CLAIM, TurnClaim};
use http::{HeaderValue, Response};
pub use machine::TurnOutcome;
pub use machine::admin::{Clear, ClearRoute, Lookup, MAX_LISTED};
use machine::usage::Budget;
use machine::{Claim, ClaimResult, EarlierUse, Ending, REDIRECT_MARK, Recall, Settle};
pub use query::{AllUsage, Status, UsageStatus, metrics};
use reply::{read_ending, replay};
use request::KeyedRequest;

use crate::config::{Idempotency, Name};
use crate::problem::{Code, Outcome, Problem};
use crate::process::run_to_completion;
use crate::proxy::headers::IDEMPOTENCY_KEY;
use crate::proxy::{Failure, Outbound, Reply};
use crate::resilience::Account;
use crate::runtime::{self, timeout};
use crate::session::Lease;
use crate::store::{Machines, Store, StoreError};

const MAX_KEY_SIZE: usize = 256;
pub const MAX_REQUEST_SIZE: usize = 1 << 20;
/// The longest chain of redirects that a request may follow with one key.
const MAX_REDIRECTS: usize = 10;
/// How long a request waits for this node to have a valid lease.
const SESSION_WAIT: Duration = Duration::from_secs(1);
/// How long a caller waits for a reply to be stored.
const STORE_WAIT: Duration = Duration::from_secs(10);

pub fn register(machines: &mut Machines) {
    machine::register(machines);
    query::register(machines);
}

/// The scope within which an idempotency key is unique, which is one route and one routing key, and that route's
/// settings.
pub struct Scope<'a> {
    pub route: &'a Name,
    pub routing_key: Vec<u8>,
    pub settings: &'a Idempotency,
    /// Whether the route says that the app deduplicates requests. A request whose outcome is unknown may then run
    /// again.
    pub dedupes: bool,
}

impl Scope<'_> {
    /// Returns the request's idempotency key, without its quotes. A request with a safe method needs no key, and is
    /// never replayed.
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

    /// Reads the request's whole body, so that the request can be fingerprinted. `caller` holds the values found at
    /// the route's `caller` setting, and is `None` if that setting is `none`.
    pub async fn read_request(
        &self,
        request: &Outbound,
        caller: Option<Vec<Vec<u8>>>,
    ) -> Result<KeyedRequest, Problem> {
        if let Some((source, found)) = self.settings.caller.0.as_ref().zip(caller.as_ref())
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
        Ok(KeyedRequest::new(request, caller.unwrap_or_default()))
    }
}

/// Claims keys and stores their replies, for the requests that enter at this node.
pub struct IdempotencyKeys {
    store: Store,
    lease: Lease,
}

impl IdempotencyKeys {
    pub fn new(store: Store, lease: Lease) -> Self {
        Self { store, lease }
    }

    /// Runs `send` if the key is unused. Otherwise replays the earlier reply, or returns an error that says why the
    /// request cannot run. `send` gets the value of [`RINGWAY_CLAIM`], for a request that takes a turn.
    pub async fn run_once<F: Future<Output = Result<Response<Reply>, Failure>> + Send>(
        &self,
        scope: &Scope<'_>,
        key: String,
        request: KeyedRequest,
        memory: Account,
        send: impl FnOnce(HeaderValue) -> F + Send + 'static,
    ) -> Result<Response<Reply>, Problem> {
        let Self { store, lease } = self;
        let no_store = || not_sent(StoreError::Unavailable(store.unavailable_reason()));
        let mut claim = Claim {
            row: machine::row(scope.route, &key, Some(&scope.routing_key)),
            routing_key: String::from_utf8_lossy(&scope.routing_key).into(),
            fingerprint: request.fingerprint(),
            session: timeout(SESSION_WAIT, lease.await_session()).await.map_err(|_| no_store())?,
            token: runtime::random(),
            expiry: scope.settings.expiry.into(),
            dedupes: scope.dedupes,
            budget: Some(Budget {
                max_bytes: scope.settings.max_bytes as u64,
                max_keys: scope.settings.max_keys.into(),
            }),
        };
        if let Some(earlier) = recall_along_redirects(&mut claim, &request, store).await? {
            return answer_repeat(earlier, &memory);
        }
        let store = store.clone();
        let acting = lease.act();
        run_to_completion(async move {
            let _acting = acting;
            run(claim, request, store, memory, send).await
        })
        .await
    }
}

/// Returns the earlier use of the key that keeps this request from running, if there is one.
///
/// Each request in a chain of redirects has its own row. This function walks the chain, and leaves `claim.row` at the
/// row for this request. For example, suppose that `POST /a` got a 307 to `/b`. A repeat of `POST /a` gets the stored
/// 307, `POST /b` may claim the next row, and `POST /c` is refused.
async fn recall_along_redirects(
    claim: &mut Claim,
    request: &KeyedRequest,
    store: &Store,
) -> Result<Option<EarlierUse>, Problem> {
    // Whether this request may claim the current row. Any request may claim the first row, but a later row is only
    // for the request that the previous redirect asked for.
    let mut is_admitted = true;
    for _ in 0..=MAX_REDIRECTS {
        let (redirect, own_ending) = match recall(claim, store).await? {
            None if is_admitted => return Ok(None),
            None => break,
            Some(EarlierUse::Redirected { redirect, own_ending }) => (redirect, own_ending),
            earlier => return Ok(earlier),
        };
        is_admitted = redirect.fingerprint == claim.fingerprint
            && redirect.origin.is_none_or(|origin| origin == request.origin);
        if let Some(ending) = own_ending.filter(|_| !is_admitted) {
            return Ok(Some(EarlierUse::Ended(ending)));
        }
        claim.row.push(REDIRECT_MARK);
    }
    Ok(Some(EarlierUse::Different))
}

async fn recall(claim: &Claim, store: &Store) -> Result<Option<EarlierUse>, Problem> {
    store.read(&Recall(claim.clone())).await.map_err(not_sent)
}

/// Claims the key, runs `send`, and stores the outcome.
async fn run<F: Future<Output = Result<Response<Reply>, Failure>>>(
    claim: Claim,
    request: KeyedRequest,
    store: Store,
    memory: Account,
    send: impl FnOnce(HeaderValue) -> F,
) -> Result<Response<Reply>, Problem> {
    let settle = |ending, redirect| {
        let store = store.clone();
        let settle = Settle { row: claim.row.clone(), token: claim.token, ending, redirect };
        run_to_completion(async move { store.write_until_stored(&settle).await })
    };
    let reply_room = match store.write(&claim).await {
        Ok(ClaimResult::Granted { reply_room }) => reply_room,
        // Another request claimed the key between the read and this claim. If the record is already gone again,
        // report that the other request was running.
        Ok(ClaimResult::Taken) => {
            return answer_repeat(recall(&claim, &store).await?.unwrap_or(EarlierUse::Running), &memory);
        }
        Ok(ClaimResult::OverBudget) => {
            let detail = "this route has reached its limit of idempotency keys, set by `max_keys` and by the free disk space; try again after some keys expire";
            return Err(Failure::not_sent(Code::TooManyKeys, detail).into());
        }
        Ok(ClaimResult::NoSession) => {
            return Err(not_sent(StoreError::Unavailable("this node's session has expired".into())));
        }
        Err(error) => {
            if matches!(error, StoreError::Unavailable(_)) {
                // The claim may still take effect, so free the key in the background.
                runtime::spawn(settle(None, None));
            }
            return Err(not_sent(error));
        }
    };
    let mut result = send(claim.to_header(reply_room)).await;
    let is_committed = result.as_mut().is_ok_and(|reply| claim.is_committed_by(reply));
    let redirect = result.as_ref().ok().and_then(|reply| request.redirect_in(reply));
    let (ending, result) = match is_committed {
        true if redirect.is_none() => return Ok(result?),
        true => (None, result),
        false => read_ending(result, reply_room, &memory).await,
    };
    let is_reply = is_committed || !matches!(ending, None | Some(Ending::Unknown));
    let not_stored = |cause: &str| {
        let detail = format!("the app answered, but {cause}; repeat the request with the same key");
        Code::StoreUnavailable.because(detail).with_outcome(Outcome::Unknown)
    };
    match timeout(STORE_WAIT, settle(ending, redirect)).await {
        // An attempt whose reply was lost has committed, so its reply is the request's reply.
        Ok(Ok(true)) if !is_committed => match recall(&claim, &store).await {
            Ok(Some(earlier)) => answer_repeat(earlier, &memory),
            _ => Err(not_stored("its stored reply cannot be read")),
        },
        Err(_) | Ok(Err(_)) if is_reply => Err(not_stored("the reply has not been stored yet")),
        _ => Ok(result?),
    }
}

/// Answers a request whose key has already been used.
fn answer_repeat(earlier: EarlierUse, memory: &Account) -> Result<Response<Reply>, Problem> {
    match earlier {
        EarlierUse::Ended(ending) | EarlierUse::Redirected { own_ending: Some(ending), .. } => {
            replay(ending, memory)
        }
        EarlierUse::Running => {
            Err(Code::KeyInUse
                .because("a request with this `Idempotency-Key` is still running; try again later"))
        }
        EarlierUse::Different | EarlierUse::Redirected { own_ending: None, .. } => Err(Code::KeyReused
            .because("this `Idempotency-Key` was used with another method, target, body or caller")),
    }
}

/// Converts a store error to a problem that tells the caller that the app did not get the request.
fn not_sent(error: StoreError) -> Problem {
    Failure::from(Problem::from(error)).into()
}

/// Returns the key in a header's value, or `None` if the key is malformed, empty or too long. A quoted value is an
/// RFC 9651 string, in which `\` escapes a quote or a backslash.
fn unquote(value: &HeaderValue) -> Option<String> {
    let text = value.to_str().ok()?;
    let key = if text.starts_with('"') { serde_json::from_str(text).ok()? } else { text.to_owned() };
    (1..=MAX_KEY_SIZE).contains(&key.len()).then_some(key)
}
