//! Sends a request for an actor to the node that has its mailbox.
//!
//! When a caller goes, its request's link closes and the request leaves the mailbox. But the sender of one
//! with an idempotency key must learn whether it ran. So it keeps the link, and withdraws it over another.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use http::uri::PathAndQuery;
use http::{HeaderName, HeaderValue, Response};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::turns::Arrival;
use crate::dispatch::destination::subject;
use crate::dispatch::{Admission, Destination, Dispatcher};
use crate::mailbox::Actor;
use crate::problem::Code;
use crate::proxy::{Failure, Outbound, Reply};
use crate::store::RETRY_PAUSE;

/// Between nodes: a [`ForwardedTurn`].
pub const RINGWAY_TURN: HeaderName = HeaderName::from_static("ringway-turn");
/// Between nodes: the ticket of a request whose caller has gone.
pub const RINGWAY_WITHDRAW: HeaderName = HeaderName::from_static("ringway-withdraw");
const WITHDRAW_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a node waits to hear of the roster that the sender goes by.
const ROSTER_WAIT: Duration = Duration::from_secs(1);

pub struct ForwardedTurn {
    /// Of the sender's roster.
    fence: u64,
    /// Whether the request may be passed on if the key has moved.
    may_follow: bool,
    /// How long the sender waits.
    time_limit: Duration,
    pub actor: Actor,
    /// For a request that can be withdrawn.
    ticket: Option<u64>,
}

impl ForwardedTurn {
    pub fn read(header: &HeaderValue) -> Option<Self> {
        let mut words = header.to_str().ok()?.split(' ');
        let (fence, may_follow) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
        let time_limit = Duration::from_millis(words.next()?.parse::<u32>().ok()?.into());
        let actor =
            Actor { name: words.next()?.parse().ok()?, key: percent_decode_str(words.next()?).collect() };
        Some(Self {
            fence,
            may_follow,
            time_limit,
            actor,
            ticket: words.next().and_then(|word| word.parse().ok()),
        })
    }

    fn write(&self) -> HeaderValue {
        let Self { fence, may_follow, time_limit, actor: Actor { name, key }, ticket } = self;
        let (time_limit, key) =
            (time_limit.as_millis().min(u32::MAX.into()), percent_encode(key, NON_ALPHANUMERIC));
        let ticket = ticket.map(|ticket| format!(" {ticket}")).unwrap_or_default();
        format!("{fence} {may_follow} {time_limit} {name} {key}{ticket}").try_into().expect("plain text")
    }
}

/// The requests that other nodes may withdraw from this one.
#[derive(Default)]
pub struct Tickets(Mutex<HashMap<u64, CancellationToken>>);

/// Takes a ticket off the list when it is dropped.
struct Listed<'a>(&'a Tickets, u64);

impl Tickets {
    pub fn withdraw(&self, ticket: &HeaderValue) -> Result<Response<Reply>, Failure> {
        let request = ticket.to_str().ok().and_then(|ticket| self.open().remove(&ticket.parse().ok()?));
        request.ok_or_else(|| Failure::not_sent(Code::NotFound, "that request is not here"))?.cancel();
        Ok(Response::new(Bytes::new().into()))
    }

    fn list(&self, ticket: u64, request: &mut Outbound) -> Listed<'_> {
        self.open().insert(ticket, request.abandoned.get_or_insert_default().clone());
        Listed(self, ticket)
    }

    fn open(&self) -> MutexGuard<'_, HashMap<u64, CancellationToken>> {
        self.0.lock().expect("no holder panics")
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.0.open().remove(&self.1);
    }
}

impl Dispatcher {
    pub async fn forward(
        &self,
        owner: &Destination,
        actor: &Actor,
        request: &mut Outbound,
        may_follow: bool,
        time_limit: Duration,
    ) -> Result<Response<Reply>, Failure> {
        request.unless_abandoned(async {}).await?;
        let (fence, ticket) =
            (self.mailboxes.roster.assignment().fence(), request.abandoned.as_ref().map(|_| rand::random()));
        let forwarded_turn = ForwardedTurn { fence, may_follow, time_limit, actor: actor.clone(), ticket };
        request.headers.insert(RINGWAY_TURN, forwarded_turn.write());
        let exchange = owner.send(
            request,
            Admission::Mailbox,
            || subject::of(request, Some(actor.position())),
            time_limit,
        );
        let result = match ticket.zip(request.abandoned.as_ref()) {
            None => exchange.await,
            Some((ticket, abandoned)) => tokio::select! {
                result = exchange => result,
                never = Box::pin(withdraw(owner, ticket, abandoned)) => match never {},
            },
        };
        request.headers.remove(RINGWAY_TURN);
        result
    }

    /// For a request that another node forwarded.
    pub async fn handle_forwarded(
        &self,
        forwarded_turn: ForwardedTurn,
        request: &mut Outbound,
    ) -> Result<Response<Reply>, Failure> {
        request.headers.remove(RINGWAY_TURN);
        let _listed = forwarded_turn.ticket.map(|ticket| self.tickets.list(ticket, request));
        let roster = &self.mailboxes.roster;
        if roster.assignment().fence() < forwarded_turn.fence {
            let _ = timeout(ROSTER_WAIT, roster.until_fence(forwarded_turn.fence)).await;
        }
        // A little less, so that the sender learns whether the request was sent.
        let time_limit =
            forwarded_turn.time_limit - (forwarded_turn.time_limit / 10).min(Duration::from_millis(250));
        let arrival = if forwarded_turn.may_follow { Arrival::Fresh } else { Arrival::Followed };
        self.take_turn(&forwarded_turn.actor, request, arrival, time_limit).await
    }
}

async fn withdraw(owner: &Destination, ticket: u64, abandoned: &CancellationToken) -> Infallible {
    abandoned.cancelled().await;
    let mut notice = Outbound::get(owner.upstream.connector.host(), PathAndQuery::from_static("/_ringway"));
    notice.headers.insert(RINGWAY_WITHDRAW, ticket.into());
    // It may overtake the request.
    while owner.upstream.send(&notice, WITHDRAW_TIMEOUT).await.is_err() {
        sleep(RETRY_PAUSE).await;
    }
    std::future::pending().await
}
