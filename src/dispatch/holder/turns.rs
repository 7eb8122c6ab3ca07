//! Runs an actor's requests on the actor's owner, one turn at a time.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderValue, Response};

use super::forwarding::{ForwardedTurn, Forwarder};
use super::running::{RunningTurn, TurnContext};
use super::transaction::MailboxBatch;
use crate::config::Config;
use crate::dispatch::destination::directory::Directory;
use crate::dispatch::destination::notices::Notice;
use crate::dispatch::destination::{Destination, Kind};
use crate::dispatch::plan::CurrentPlan;
use crate::mailbox::{Activation, ActiveKeys, Actor, ConcurrentRequests, Mailboxes, Refusal};
use crate::problem::Code;
use crate::process::run_to_completion;
use crate::proxy::headers::{RINGWAY_CHAIN, RINGWAY_EPOCH, RINGWAY_FENCE, RINGWAY_TURN};
use crate::proxy::{Failure, Outbound, Reply, SendOptions, grpc, headers};
use crate::ring::Arcs;
use crate::runtime::{Instant, timeout_at};
use crate::units::Span;

/// The longest chain of turns that may wait on each other, as listed in `Ringway-Chain`.
const MAX_CHAIN: usize = 64;
/// How long a request that was made from another turn waits for its own turn. The limit breaks the deadlock of two
/// turns that call each other's actors, which neither request's chain shows.
const CHAINED_WAIT: Duration = Duration::from_secs(10);

/// How a request came to a mailbox.
pub enum Arrival {
    /// The request comes from its entry node. If the key moves, the request follows it to the new owner.
    Fresh,
    /// The request was passed on by the key's previous owner, and is not passed on again.
    Followed,
    /// The request is a queue's batch from this node's consumer, and is never passed on.
    Delivered(MailboxBatch),
}

pub struct Actors {
    pub(super) directory: Arc<Directory>,
    pub context: Arc<TurnContext>,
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
        context: TurnContext,
        mailboxes: Arc<Mailboxes>,
        concurrent_requests: Arc<ConcurrentRequests>,
        plan: Arc<CurrentPlan>,
    ) -> Self {
        Self {
            directory,
            forwarder: Forwarder::new(context.roster.clone()),
            context: context.into(),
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
        let assignment = self.context.roster.assignment();
        let owner = assignment.owner(actor.position())?;
        self.directory.topology().destination(owner.node.as_str()).cloned()
    }

    /// Returns the key that a request for the actor makes active, if the actor has `on_release`. An earlier owner that
    /// still holds the key is asked to release it first.
    pub(super) fn activate(&self, actor: &Actor) -> Option<Activation> {
        let activation = self.plan.activation_of(actor)?;
        let (assignment, key) = (self.context.roster.assignment(), actor.position());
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
            .join(actor, &chain, matches!(arrival, Arrival::Followed))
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
            let owner =
                owner_if(Kind::Peer).filter(|_| matches!(arrival, Arrival::Fresh)).ok_or_else(not_here)?;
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
        add_turn(&mut turn_request.headers, &chain, turn.id);
        add_fence(&mut turn_request.headers, turn.fence);
        let running = RunningTurn {
            context: self.context.clone(),
            slot,
            actor: actor.clone(),
            turn,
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
        let batch = if let Arrival::Delivered(batch) = arrival { Some(batch) } else { None };
        // The turn lasts until the app replies, even if the app turns unhealthy or the caller's time runs out.
        let options =
            SendOptions { ready_path: options.ready_path.clone(), ..SendOptions::within(self.turn_limit) };
        timeout_at(deadline, run_to_completion(running.run(app, turn_request, batch, options)))
            .await
            .map_err(too_slow)?
    }
}

/// Tells the app an actor's fence and epoch. The two change together, so they have the same value.
pub(super) fn add_fence(headers: &mut HeaderMap, fence: u64) {
    let value = HeaderValue::from(fence);
    headers.insert(RINGWAY_EPOCH, value.clone());
    headers.insert(RINGWAY_FENCE, value);
}

/// Tells the app the turn's id, and the chain of turns that ends in this turn.
fn add_turn(headers: &mut HeaderMap, chain: &[u64], id: u64) {
    let list = |ids: &[u64]| {
        let texts = Vec::from_iter(ids.iter().map(|id| format!("{id:016x}")));
        HeaderValue::try_from(texts.join(", ")).expect("digits and commas")
    };
    let turn = list(&[id]);
    headers
        .insert(RINGWAY_CHAIN, if chain.is_empty() { turn.clone() } else { list(&[chain, &[id]].concat()) });
    headers.insert(RINGWAY_TURN, turn);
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
