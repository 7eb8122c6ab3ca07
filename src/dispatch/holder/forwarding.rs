//! Forwards a request for an actor to the node that has the actor's mailbox.
//!
//! When a caller goes away, its request's link normally closes, and the request leaves the mailbox. A request with
//! an idempotency key is different, because the sender must learn whether it ran. The sender keeps that link open,
//! and asks over a second link for the request to be withdrawn.

use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use http::{HeaderName, HeaderValue, Response};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use tokio_util::sync::CancellationToken;

use crate::dispatch::destination::{Admission, Destination, subject};
use crate::mailbox::Actor;
use crate::problem::Code;
use crate::proxy::{Failure, Outbound, Reply, SendOptions};
use crate::roster::Roster;
use crate::runtime::{self, HashMap, select, sleep, timeout};
use crate::store::RETRY_PAUSE;

/// The header that carries a [`ForwardedTurn`] between nodes.
pub const RINGWAY_MAILBOX: HeaderName = HeaderName::from_static("ringway-mailbox");
/// The header that asks a node to withdraw a request whose caller has gone. Its value is the request's ticket.
pub const RINGWAY_WITHDRAW: HeaderName = HeaderName::from_static("ringway-withdraw");
/// How long a node waits for its roster to catch up with the sender's.
const ROSTER_WAIT: Duration = Duration::from_secs(1);

/// What an actor's owner needs to know about a forwarded request.
///
/// The header holds the fields in order, separated by spaces. For example, `7 true 60000 carts alice` has fence 7,
/// may follow its key, has 60,000 ms, is for the key `alice` of the actor `carts`, and has no ticket.
pub struct ForwardedTurn {
    /// The fence of the sender's roster, which rises whenever a key moves.
    fence: u64,
    /// Whether the request may be forwarded again if the key has moved.
    pub may_follow: bool,
    /// How long the sender waits for the reply.
    time_limit: Duration,
    pub actor: Actor,
    /// A random id by which the request can be withdrawn. It is `None` if closing the link is enough.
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

    /// Returns a little less than the sender's time limit, so that the sender learns whether the request was sent.
    pub fn time_limit_on_owner(&self) -> Duration {
        self.time_limit - (self.time_limit / 10).min(Duration::from_millis(250))
    }

    fn write(&self) -> HeaderValue {
        let Self { fence, may_follow, time_limit, actor: Actor { name, key }, ticket } = self;
        let time_limit = time_limit.as_millis().min(u32::MAX.into());
        let key = percent_encode(key, NON_ALPHANUMERIC);
        let ticket = ticket.map(|ticket| format!(" {ticket}")).unwrap_or_default();
        format!("{fence} {may_follow} {time_limit} {name} {key}{ticket}").try_into().expect("plain text")
    }
}

/// Sends requests to their actors' owners, and receives the requests that other nodes forward to this node.
pub struct Forwarder {
    roster: Arc<Roster>,
    /// The forwarded requests that their senders may still withdraw, by ticket.
    withdrawable: Mutex<HashMap<u64, CancellationToken>>,
}

/// A guard that lets a request be withdrawn until the guard is dropped.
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
        // Do not forward the request if its caller has already gone.
        request.unless_abandoned(async {}).await?;
        let ticket = request.abandoned.as_ref().map(|_| runtime::random());
        let forwarded_turn = ForwardedTurn {
            fence: self.roster.assignment().fence(),
            may_follow,
            time_limit: options.time_limit,
            actor: actor.clone(),
            ticket,
        };
        request.headers.insert(RINGWAY_MAILBOX, forwarded_turn.write());
        let exchange =
            owner.send(request, Admission::Mailbox, || subject::of(request, Some(actor.position())), options);
        let result = match ticket.zip(request.abandoned.as_ref()) {
            None => exchange.await,
            Some((ticket, abandoned)) => select! {
                result = exchange => result,
                never = Box::pin(withdraw(owner, ticket, abandoned)) => match never {},
            },
        };
        request.headers.remove(RINGWAY_MAILBOX);
        result
    }

    /// Prepares a forwarded request for its turn. It waits briefly if the sender knows a later roster than this node.
    pub async fn receive(
        &self,
        forwarded: &ForwardedTurn,
        request: &mut Outbound,
    ) -> Option<Withdrawable<'_>> {
        request.headers.remove(RINGWAY_MAILBOX);
        let withdrawable = forwarded.ticket.map(|ticket| {
            self.withdrawable().insert(ticket, request.abandoned.get_or_insert_default().clone());
            Withdrawable { forwarder: self, ticket }
        });
        if self.roster.assignment().fence() < forwarded.fence {
            let _ = timeout(ROSTER_WAIT, self.roster.wait_for_fence(forwarded.fence)).await;
        }
        withdrawable
    }

    /// Takes a forwarded request out of its mailbox, because its caller has gone.
    pub fn withdraw(&self, ticket: &HeaderValue) -> Result<(), Failure> {
        let request =
            ticket.to_str().ok().and_then(|ticket| self.withdrawable().remove(&ticket.parse().ok()?));
        request.ok_or_else(|| Failure::not_sent(Code::NotFound, "that request is not here"))?.cancel();
        Ok(())
    }

    fn withdrawable(&self) -> MutexGuard<'_, HashMap<u64, CancellationToken>> {
        self.withdrawable.lock().expect("no holder panics")
    }
}

/// Waits until the caller has gone, and then asks `owner` to withdraw the request. It never completes.
async fn withdraw(owner: &Destination, ticket: u64, abandoned: &CancellationToken) -> Infallible {
    abandoned.cancelled().await;
    // The notice fails if it overtakes the request, so it is repeated until it succeeds.
    while owner.tell(RINGWAY_WITHDRAW, ticket.into()).await.is_err() {
        sleep(RETRY_PAUSE).await;
    }
    std::future::pending().await
}
