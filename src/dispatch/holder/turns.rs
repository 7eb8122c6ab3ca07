//! Runs an actor's requests on the actor's owner, one turn at a time.
//!
//! A turn ends when the app's reply ends, even if the caller has gone.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::TRAILER;
use http::{HeaderMap, HeaderValue, Response};
use http_body::Body;

use super::forwarding::{ForwardedTurn, Forwarder};
use crate::config::Config;
use crate::dispatch::destination::directory::Directory;
use crate::dispatch::destination::notices::Notice;
use crate::dispatch::destination::{Admission, Destination, Kind, subject};
use crate::dispatch::plan::CurrentPlan;
use crate::mailbox::{
    Activation, ActiveKeys, Actor, ConcurrentRequests, MailboxSlot, Mailboxes, Refusal, Turn,
};
use crate::problem::{Code, Outcome};
use crate::process::run_to_completion;
use crate::proxy::headers::{RINGWAY_CHAIN, RINGWAY_EPOCH, RINGWAY_FENCE};
use crate::proxy::{Failure, Outbound, Read, Reply, SendOptions, grpc, headers};
use crate::ring::{Arcs, Position};
use crate::roster::Roster;
use crate::runtime::{self, Instant, sleep, timeout_at};
use crate::units::Span;

/// The longest chain of turns that may wait on each other, as listed in `Ringway-Chain`.
const MAX_CHAIN: usize = 64;
/// How long a request that was made from another turn waits for its own turn. The limit breaks the deadlock of two
/// turns that call each other's actors, which neither request's chain shows.
const CHAINED_WAIT: Duration = Duration::from_secs(10);
/// How long an app gets to notice that a turn's connection has broken, or that its gRPC deadline has passed.
const CUT_OFF_GRACE: Duration = Duration::from_secs(1);
/// An app's timer for a gRPC deadline may fire this much earlier than ours.
const DEADLINE_TOLERANCE: Duration = Duration::from_millis(5);
/// A reply up to this size is read into memory at once, so that a slow caller cannot prolong the turn.
const SMALL_REPLY: usize = 64 * 1024;

/// How a request came to a mailbox.
#[derive(Clone, Copy, PartialEq)]
pub enum Arrival {
    /// The request comes from its entry node. If the key moves, the request follows it to the new owner.
    Fresh,
    /// The request was passed on by the key's previous owner, and is not passed on again.
    Followed,
    /// The request is a queue's batch from this node's consumer, and is never passed on.
    Delivered,
}

pub struct Actors {
    pub(super) directory: Arc<Directory>,
    pub(super) roster: Arc<Roster>,
    mailboxes: Arc<Mailboxes>,
    pub(super) concurrent_requests: Arc<ConcurrentRequests>,
    pub active: Arc<ActiveKeys>,
    plan: Arc<CurrentPlan>,
    pub forwarder: Forwarder,
    /// The setting `actors.turn_limit`.
    turn_limit: Duration,
    /// A body of up to this size is read before its turn.
    replay_size: usize,
}

impl Actors {
    pub fn new(
        config: &Config,
        directory: Arc<Directory>,
        roster: Arc<Roster>,
        mailboxes: Arc<Mailboxes>,
        concurrent_requests: Arc<ConcurrentRequests>,
        plan: Arc<CurrentPlan>,
    ) -> Self {
        Self {
            directory,
            forwarder: Forwarder::new(roster.clone()),
            roster,
            active: mailboxes.active.clone(),
            plan,
            mailboxes,
            concurrent_requests,
            turn_limit: config.actors.turn_limit,
            replay_size: config.limits.replay_size,
        }
    }

    /// Returns the actor's owner according to the roster, if this node can reach that owner.
    pub(super) fn owner_of(&self, actor: &Actor) -> Option<Arc<Destination>> {
        let assignment = self.roster.assignment();
        let owner = assignment.owner(actor.position())?;
        self.directory.topology().destination(owner.node.as_str()).cloned()
    }

    /// Returns the key that a request for the actor makes active, if the actor has `on_release`. An earlier owner that
    /// still holds the key is asked to release it first.
    pub(super) fn activate(&self, actor: &Actor) -> Option<Activation> {
        let activation = self.plan.activation_of(actor)?;
        let (assignment, key) = (self.roster.assignment(), actor.position());
        for holder in assignment.earlier_holders(assignment.owner(key).map_or(0, |seat| seat.session), key) {
            match self.directory.topology().destination(holder.node.as_str()) {
                Some(peer) if peer.kind == Kind::Peer => {
                    self.directory.notify(peer, Notice::Waiting, Arcs::number_of(key))
                }
                _ => {}
            }
        }
        Some(activation)
    }

    pub(super) fn not_here(&self) -> Failure {
        let me = &self.directory.me;
        Failure::not_sent(Code::NoOwner, format!("{me} does not hold this key, or its lease has run out"))
    }

    /// Serves a request that another node has forwarded. `is_concurrent` says whether this node's route for it takes no
    /// turn.
    pub async fn serve_forwarded(
        &self,
        forwarded: ForwardedTurn,
        is_concurrent: bool,
        request: &mut Outbound,
    ) -> Result<Response<Reply>, Failure> {
        let _withdrawable = self.forwarder.receive(&forwarded, request).await;
        let options = SendOptions::within(forwarded.time_limit_on_owner());
        if is_concurrent || request.asks_for_upgrade() {
            return Box::pin(self.serve_concurrently(&forwarded.actor, request, &options)).await;
        }
        let arrival = if forwarded.may_follow { Arrival::Fresh } else { Arrival::Followed };
        self.take_turn(&forwarded.actor, request, arrival, &options).await
    }

    /// Waits in the actor's mailbox, and then sends the request to the local app.
    ///
    /// If the key has moved by the time an [`Arrival::Fresh`] request reaches the front, the request is forwarded to
    /// the new owner. The requests behind it wait until its reply begins, and so keep their order.
    pub async fn take_turn(
        &self,
        actor: &Actor,
        request: &mut Outbound,
        arrival: Arrival,
        options: &SendOptions,
    ) -> Result<Response<Reply>, Failure> {
        let time_limit = options.time_limit;
        let not_here = || self.not_here();
        let app = self.directory.app.clone().ok_or_else(not_here)?;
        // Read the body before the turn, so that a slow caller delays no other request. gRPC is exempt, because its
        // caller may wait for a reply before it sends more.
        if !request.is_grpc {
            request.body.read_ahead(self.replay_size).await?;
        }
        let chain = chain_of(&request.headers);
        let deadline = Instant::now() + time_limit;
        let mut slot = self
            .mailboxes
            .join(actor, &chain, arrival == Arrival::Followed)
            .map_err(|refusal| explain(refusal, actor))?;
        slot.activation = self.activate(actor);
        if chain.len() >= MAX_CHAIN {
            return Err(Failure::not_sent(
                Code::Loop,
                format!("a chain of {MAX_CHAIN} turns waits on this request, which is the limit"),
            ));
        }
        let wait = if chain.is_empty() { time_limit } else { time_limit.min(CHAINED_WAIT) };
        let waited = |_| match wait < time_limit {
            true => Failure::not_sent(
                Code::Loop,
                format!(
                    "this request was made from another turn and has waited {} for its own, so the turns may be waiting for each other",
                    Span::from(wait)
                ),
            ),
            false => Failure::not_sent(
                Code::Overloaded,
                format!("its turn did not come within {}", Span::from(wait)),
            ),
        };
        let owner_if = |kind| self.owner_of(actor).filter(|owner| owner.kind == kind);
        let turn = loop {
            let turn = request.unless_abandoned(timeout_at(deadline - (time_limit - wait), slot.turn()));
            if let Some(turn) = turn.await?.map_err(waited)? {
                break turn;
            }
            let owner = owner_if(Kind::Peer).filter(|_| arrival == Arrival::Fresh).ok_or_else(not_here)?;
            let options = SendOptions {
                time_limit: deadline.saturating_duration_since(Instant::now()),
                ..options.clone()
            };
            let result = Box::pin(self.forwarder.send(&owner, actor, request, false, &options)).await;
            // If the key has moved back meanwhile, the request still has its slot in this mailbox, and waits again.
            let peer_lacks_key = result.as_ref().is_err_and(|failure| failure.code == Code::NoOwner);
            if !(peer_lacks_key && request.can_be_sent() && owner_if(Kind::App).is_some()) {
                return result;
            }
        };
        let mut turn_request = request.duplicate();
        let chain =
            chain.iter().chain([&turn.id]).map(|id| format!("{id:016x}")).collect::<Vec<_>>().join(", ");
        turn_request.headers.insert(RINGWAY_CHAIN, HeaderValue::try_from(chain).expect("digits and commas"));
        add_fence(&mut turn_request.headers, turn.fence);
        let running = RunningTurn {
            _slot: slot,
            key: actor.position(),
            turn,
            roster: self.roster.clone(),
            limit: Instant::now() + self.turn_limit,
            grpc_deadline: grpc::timeout(&request.headers)
                .filter(|_| request.is_grpc)
                .map(|timeout| request.arrived + timeout),
        };
        let too_slow = |_| {
            Failure::unknown(
                Code::Timeout,
                format!("{} did not answer within {}", self.directory.me, Span::from(time_limit)),
            )
        };
        let admission = if arrival == Arrival::Delivered { Admission::Delivery } else { Admission::Waiting };
        // The turn lasts until the app replies, even if the app turns unhealthy or the caller's time runs out.
        let options =
            SendOptions { ready_path: options.ready_path.clone(), ..SendOptions::within(self.turn_limit) };
        timeout_at(deadline, run_to_completion(running.run(app, turn_request, admission, options)))
            .await
            .map_err(too_slow)?
    }
}

/// A turn that has started. Dropping it ends the turn, and lets the actor's next request run.
struct RunningTurn {
    _slot: MailboxSlot,
    key: Position,
    turn: Turn,
    roster: Arc<Roster>,
    /// When the turn reaches `actors.turn_limit`.
    limit: Instant,
    grpc_deadline: Option<Instant>,
}

impl RunningTurn {
    /// Sends the request to the app. The turn outlasts this call if the reply streams, or the app may still be
    /// working.
    async fn run(
        self,
        app: Arc<Destination>,
        request: Outbound,
        admission: Admission,
        options: SendOptions,
    ) -> Result<Response<Reply>, Failure> {
        // The flag in the result says whether the whole reply has been read.
        let exchange = async {
            let mut reply =
                app.send(&request, admission, || subject::of(&request, Some(self.key)), &options).await?;
            let is_small = reply.body().size_hint().exact().is_some_and(|size| size <= SMALL_REPLY as u64);
            if !is_small || request.is_grpc || reply.headers().contains_key(TRAILER) {
                return Ok((reply, false));
            }
            match reply.body_mut().read_up_to(SMALL_REPLY).await {
                Read::Whole(body) => Ok((reply.map(|_| body.into()), true)),
                _ => Err(Failure::unknown(Code::ConnectionLost, "the app's reply was cut off")),
            }
        };
        let stuck = || Failure::unknown(Code::Timeout, "the turn reached `actors.turn_limit`");
        match timeout_at(self.limit, exchange).await.unwrap_or_else(|_| Err(stuck())) {
            Ok((reply, true)) => Ok(reply),
            Ok((reply, false)) => Ok(reply.map(|body| {
                let (piped, feed) = body.pipe(Bytes::new());
                runtime::spawn(async move {
                    let is_whole = timeout_at(self.limit, feed).await.unwrap_or(false);
                    if !is_whole || self.is_past_grpc_deadline() {
                        self.give_up_after(CUT_OFF_GRACE).await;
                    }
                });
                piped
            })),
            Err(failure) => {
                // The app may still be at work, even if it was the app's server that closed the connection.
                if failure.outcome == Outcome::Unknown {
                    let is_app_told = matches!(failure.code, Code::ConnectionLost | Code::BadReply)
                        || request.body.failure().is_some()
                        || self.is_past_grpc_deadline();
                    runtime::spawn(self.give_up_after(if is_app_told {
                        CUT_OFF_GRACE
                    } else {
                        Duration::MAX
                    }));
                }
                Err(failure)
            }
        }
    }

    /// At a call's deadline the app's gRPC library ends the reply, although the handler may still run. So the end of
    /// such a reply does not show that the turn is over.
    fn is_past_grpc_deadline(&self) -> bool {
        self.grpc_deadline.is_some_and(|deadline| Instant::now() + DEADLINE_TOLERANCE >= deadline)
    }

    /// Keeps the key for `grace` or until the turn's limit, whichever comes first. The key then stays blocked until the
    /// next turn is sure to have a higher fence.
    async fn give_up_after(self, grace: Duration) {
        sleep(grace.min(self.limit.saturating_duration_since(Instant::now()))).await;
        tracing::warn!(
            fence = self.turn.fence,
            "gave up on a turn that reached `actors.turn_limit` or its gRPC deadline, or whose connection broke"
        );
        self.roster.raise(self.key, self.turn.fence).await;
    }
}

/// Tells the app an actor's fence and epoch. The two change together, so they have the same value.
pub(super) fn add_fence(headers: &mut HeaderMap, fence: u64) {
    let value = HeaderValue::from(fence);
    headers.insert(RINGWAY_EPOCH, value.clone());
    headers.insert(RINGWAY_FENCE, value);
}

/// Parses the ids of the turns in `Ringway-Chain`. Elements that are not ids are dropped.
fn chain_of(headers: &HeaderMap) -> Vec<u64> {
    let id = |text| u64::from_str_radix(str::from_utf8(text).ok()?, 16).ok();
    headers::elements(headers, &RINGWAY_CHAIN).filter_map(id).collect()
}

fn explain(refusal: Refusal, actor: &Actor) -> Failure {
    let name = &actor.name;
    match refusal {
        Refusal::Full => Failure::not_sent(Code::MailboxFull, format!("this {name}'s mailbox is full")),
        Refusal::Cycle => Failure::not_sent(
            Code::Loop,
            format!("this {name}'s running turn is waiting for this request, according to `Ringway-Chain`"),
        ),
    }
}
