//! Sends a request for an actor to the node that has its mailbox.
//!
//! When a caller goes, its request's link closes and the request leaves the mailbox. But the sender of one
//! with an idempotency key must learn whether it ran. So it keeps the link, and withdraws it over another.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use http::uri::PathAndQuery;
use http::{HeaderName, HeaderValue, Response};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::dispatch::destination::{Admission, Destination, subject};
use crate::mailbox::Actor;
use crate::problem::Code;
use crate::proxy::{Failure, Outbound, Reply, SendOptions};
use crate::roster::Roster;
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
    pub may_follow: bool,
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

    /// A little less than the sender waits, so that the sender learns whether the request was sent.
    pub fn time_limit_on_owner(&self) -> Duration {
        self.time_limit - (self.time_limit / 10).min(Duration::from_millis(250))
    }

    fn write(&self) -> HeaderValue {
        let Self { fence, may_follow, time_limit, actor: Actor { name, key }, ticket } = self;
        let (time_limit, key) =
            (time_limit.as_millis().min(u32::MAX.into()), percent_encode(key, NON_ALPHANUMERIC));
        let ticket = ticket.map(|ticket| format!(" {ticket}")).unwrap_or_default();
        format!("{fence} {may_follow} {time_limit} {name} {key}{ticket}").try_into().expect("plain text")
    }
}

/// Both ends of forwarding: it sends requests to their owners, and receives those that other nodes send here.
pub struct Forwarder {
    roster: Arc<Roster>,
    /// The requests that other nodes may withdraw from this one, by ticket.
    withdrawable: Mutex<HashMap<u64, CancellationToken>>,
}

/// A request can be withdrawn until this is dropped.
pub struct Withdrawable<'a> {
    forwarder: &'a Forwarder,
    ticket: u64,
}

impl Drop for Withdrawable<'_> {
    fn drop(&mut self) {
        self.forwarder.withdrawable().remove(&self.ticket);
    }
}

impl Forwarder {
    pub fn new(roster: Arc<Roster>) -> Self {
        Self { roster, withdrawable: Mutex::default() }
    }

    pub async fn send(
        &self,
        owner: &Destination,
        actor: &Actor,
        request: &mut Outbound,
        may_follow: bool,
        options: &SendOptions,
    ) -> Result<Response<Reply>, Failure> {
        request.unless_abandoned(async {}).await?;
        let ticket = request.abandoned.as_ref().map(|_| rand::random());
        let forwarded_turn = ForwardedTurn {
            fence: self.roster.assignment().fence(),
            may_follow,
            time_limit: options.time_limit,
            actor: actor.clone(),
            ticket,
        };
        request.headers.insert(RINGWAY_TURN, forwarded_turn.write());
        let exchange =
            owner.send(request, Admission::Mailbox, || subject::of(request, Some(actor.position())), options);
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

    /// Prepares a forwarded request for its turn. It waits briefly if the sender knows a later roster than this node.
    pub async fn receive(
        &self,
        forwarded: &ForwardedTurn,
        request: &mut Outbound,
    ) -> Option<Withdrawable<'_>> {
        request.headers.remove(RINGWAY_TURN);
        let withdrawable = forwarded.ticket.map(|ticket| {
            self.withdrawable().insert(ticket, request.abandoned.get_or_insert_default().clone());
            Withdrawable { forwarder: self, ticket }
        });
        if self.roster.assignment().fence() < forwarded.fence {
            let _ = timeout(ROSTER_WAIT, self.roster.until_fence(forwarded.fence)).await;
        }
        withdrawable
    }

    /// Takes a forwarded request out of its mailbox, because its caller has gone.
    pub fn withdraw(&self, ticket: &HeaderValue) -> Result<Response<Reply>, Failure> {
        let request =
            ticket.to_str().ok().and_then(|ticket| self.withdrawable().remove(&ticket.parse().ok()?));
        request.ok_or_else(|| Failure::not_sent(Code::NotFound, "that request is not here"))?.cancel();
        Ok(Response::new(Bytes::new().into()))
    }

    fn withdrawable(&self) -> MutexGuard<'_, HashMap<u64, CancellationToken>> {
        self.withdrawable.lock().expect("no holder panics")
    }
}

async fn withdraw(owner: &Destination, ticket: u64, abandoned: &CancellationToken) -> Infallible {
    abandoned.cancelled().await;
    let mut notice = Outbound::get(owner.upstream.connector.host(), PathAndQuery::from_static("/_ringway"));
    notice.headers.insert(RINGWAY_WITHDRAW, ticket.into());
    // It may overtake the request.
    while owner.upstream.send(&notice, &SendOptions::within(WITHDRAW_TIMEOUT)).await.is_err() {
        sleep(RETRY_PAUSE).await;
    }
    std::future::pending().await
}
