//! `Idempotency-Key`: a request runs once, and its reply is given again to whoever repeats it.
//!
//! - The key is claimed in the store before the request is sent, and the reply stored before it is passed on.
//! - A repeat of a key is a read, and writes nothing.
//! - A key is freed only when the app surely did nothing.
//! - A 307 or 308 admits the key once more, for the same request at its `Location`.
//! - All of it happens on the first node, and goes on if the caller hangs up.

mod machine;
mod query;
mod reply;
mod request;

use std::time::Duration;

use http::{HeaderValue, Response};
pub use machine::admin::{Clear, ClearRoute, Lookup};
use machine::usage::Budget;
use machine::{Claim, Claimed, Earlier, Ending, REDIRECT_MARK, Recall, Settle};
pub use query::{AllUsage, Status, UsageStatus, metrics};
use reply::{read_ending, replay};
use request::KeyedRequest;
use tokio::time::timeout;

use crate::config::{Idempotency, Name};
use crate::problem::{Code, Outcome, Problem};
use crate::process::see_through;
use crate::proxy::headers::IDEMPOTENCY_KEY;
use crate::proxy::{Failure, Outbound, Reply};
use crate::resilience::Account;
use crate::session::Lease;
use crate::store::{Machines, Store, StoreError};

const MAX_KEY_SIZE: usize = 256;
pub const MAX_REQUEST_SIZE: usize = 1 << 20;
/// The longest chain of redirects that one key is admitted along.
const MAX_REDIRECTS: usize = 10;
const SESSION_WAIT: Duration = Duration::from_secs(1);
/// How long a caller waits for a reply to be stored.
const STORE_WAIT: Duration = Duration::from_secs(10);

pub fn register(machines: &mut Machines) {
    machine::register(machines);
    query::register(machines);
}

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

    /// Runs `send` unless the key has been used.
    pub async fn run_once(
        &self,
        scope: &Scope<'_>,
        key: String,
        request: KeyedRequest,
        memory: Account,
        send: impl Future<Output = Result<Response<Reply>, Failure>> + Send + 'static,
    ) -> Result<Response<Reply>, Problem> {
        let Self { store, lease } = self;
        let no_store = || not_sent(StoreError::Unavailable(store.trouble()));
        let mut claim = Claim {
            row: machine::row(scope.route, &key, Some(&scope.routing_key)),
            routing_key: String::from_utf8_lossy(&scope.routing_key).into(),
            fingerprint: request.fingerprint(),
            session: timeout(SESSION_WAIT, lease.await_session()).await.map_err(|_| no_store())?,
            token: rand::random(),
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
        let (store, acting) = (store.clone(), lease.act());
        see_through(async move {
            let _acting = acting;
            run(claim, request, store, memory, send).await
        })
        .await
    }
}

/// What keeps the request from running, if anything. Each redirect that a key has followed has a row of its own, and
/// `claim` is left pointing at the one for this request.
async fn recall_along_redirects(
    claim: &mut Claim,
    request: &KeyedRequest,
    store: &Store,
) -> Result<Option<Earlier>, Problem> {
    let mut is_admitted = true;
    for _ in 0..=MAX_REDIRECTS {
        let (redirect, own_ending) = match recall(claim, store).await? {
            None if is_admitted => return Ok(None),
            None => break,
            Some(Earlier::Redirected { redirect, own_ending }) => (redirect, own_ending),
            earlier => return Ok(earlier),
        };
        is_admitted = redirect.fingerprint == claim.fingerprint
            && redirect.origin.is_none_or(|origin| origin == request.origin);
        if let Some(ending) = own_ending.filter(|_| !is_admitted) {
            return Ok(Some(Earlier::Ended(ending)));
        }
        claim.row.push(REDIRECT_MARK);
    }
    Ok(Some(Earlier::Different))
}

async fn recall(claim: &Claim, store: &Store) -> Result<Option<Earlier>, Problem> {
    store.read(&Recall(claim.clone())).await.map_err(not_sent)
}

async fn run(
    claim: Claim,
    request: KeyedRequest,
    store: Store,
    memory: Account,
    send: impl Future<Output = Result<Response<Reply>, Failure>>,
) -> Result<Response<Reply>, Problem> {
    let settle = |ending, redirect| {
        let store = store.clone();
        let settle = Settle { row: claim.row.clone(), token: claim.token, ending, redirect };
        see_through(async move { store.write_until_stored(&settle).await })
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
                tokio::spawn(settle(None, None));
            }
            return Err(not_sent(error));
        }
    };
    let (ending, result) = read_ending(send.await, reply_room, &memory).await;
    let redirect = result.as_ref().ok().and_then(|reply| request.redirect_in(reply));
    let is_reply = !matches!(ending, None | Some(Ending::Unknown));
    match timeout(STORE_WAIT, settle(ending, redirect)).await {
        Err(_) | Ok(Err(_)) if is_reply => {
            let detail = "the app answered, but the store has yet to keep its reply; repeat the request with the same key";
            Err(Code::StoreUnavailable.because(detail).with_outcome(Outcome::Unknown))
        }
        _ => Ok(result?),
    }
}

fn answer_repeat(earlier: Earlier, memory: &Account) -> Result<Response<Reply>, Problem> {
    match earlier {
        Earlier::Ended(ending) | Earlier::Redirected { own_ending: Some(ending), .. } => {
            replay(ending, memory)
        }
        Earlier::Running => {
            Err(Code::KeyInUse
                .because("a request with this `Idempotency-Key` is still running; try again later"))
        }
        Earlier::Different | Earlier::Redirected { own_ending: None, .. } => Err(Code::KeyReused
            .because("this `Idempotency-Key` was used with another method, target, body or caller")),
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
