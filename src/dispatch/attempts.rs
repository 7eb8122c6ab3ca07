//! Tries a request until it is answered, or must not be tried again. Only the entry node does this.
//!
//! One attempt walks down the key's preference list, and skips the members that cannot be reached. Skipping is safe
//! for any method and adds no load, because nothing was sent. Only a further attempt waits for a backoff and draws
//! on the retry budget. An owner that can be reached keeps its keys, even if it fails their requests.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use http::{Method, Response};
use tokio_util::sync::CancellationToken;

use super::destination::directory::Directory;
use super::destination::epochs::{KeyInUse, RINGWAY_POSITION};
use super::destination::services::Service;
use super::destination::{Admission, Destination, Kind, subject};
use super::holder::{Holder, Holders, Vacancy};
use super::routing::Routing;
use crate::config::{Config, FailureKind, Limits, Policy};
use crate::gossip::Membership;
use crate::mailbox::Activation;
use crate::problem::{Code, Outcome, PROXY_STATUS};
use crate::proxy::headers::RINGWAY_OWNER;
use crate::proxy::{Failure, Outbound, Reply, SendOptions};
use crate::resilience::{AttemptOutcome, Budget, Retries};
use crate::ring::Position;
use crate::runtime::{self, Instant};
use crate::telemetry::{Counters, Metrics};

/// The most members that one attempt tries to connect to.
const MAX_CONNECTS: usize = 3;
/// How often an unavailable leader or owner is tried again, if no change of roles or roster is seen sooner.
const HOLDER_POLL: Duration = Duration::from_millis(50);
/// The timeout of an attempt, unless the policy sets one or the request is a gRPC call.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// A reply, and the destination that gave it.
type Answer = (Response<Reply>, Arc<Destination>);

/// Where a request must go.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    /// The owner of the key at this position, or any app if there is no key. The key itself is given if its route has
    /// `on_release`.
    Apps(Option<Position>, Option<&'a Activation>),
    Service(&'a Service),
    /// A role's leader or an actor's owner, for which no other member may stand in.
    Holder(Holder<'a>),
}

impl<'a> From<&'a Routing<'a>> for Target<'a> {
    fn from(routing: &'a Routing<'a>) -> Self {
        let owner = routing
            .actor
            .as_ref()
            .map(|actor| Holder::OwnerOf { actor, is_concurrent: routing.is_concurrent });
        let holder = routing.role.map(Holder::LeaderOf).or(owner);
        holder
            .map(Self::Holder)
            .or(routing.service.map(Self::Service))
            .unwrap_or(Self::Apps(routing.position, routing.activation.as_ref()))
    }
}

impl Target<'_> {
    pub fn key(self) -> Option<Position> {
        if let Self::Apps(key, _) = self { key } else { None }
    }

    pub fn is_harmless_to_repeat(self, method: &Method) -> bool {
        match self {
            // Another turn may come between two attempts, and a repeated PUT would undo it.
            Self::Holder(Holder::OwnerOf { .. }) => method.is_safe(),
            _ => method.is_idempotent(),
        }
    }
}

/// Sends requests to their targets, with stand-ins and retries.
pub struct Sender {
    directory: Arc<Directory>,
    /// The handle through which gossip is told to probe a peer that failed to answer.
    membership: Membership,
    holders: Arc<Holders>,
    /// The retry budget that all apps share.
    budget: Budget,
    limits: Limits,
    retry_counts: Counters,
    /// A token that is cancelled when the node stops, to cut the WebSockets and event streams that the node
    /// carries.
    stop_streams: CancellationToken,
}

impl Sender {
    pub fn new(
        config: &Config,
        directory: Arc<Directory>,
        membership: Membership,
        holders: Arc<Holders>,
        stop_streams: CancellationToken,
        metrics: &Metrics,
    ) -> Arc<Self> {
        let help = "Further tries of a request, and those that the budget refused";
        Arc::new(Self {
            directory,
            membership,
            holders,
            budget: Budget::new(config.retry_budget),
            limits: config.limits,
            retry_counts: metrics.register("retries", help, Counters::default()),
            stop_streams,
        })
    }

    /// Sends a request, with retries. `is_repeatable` means that it may be sent again even after an app has seen
    /// it.
    pub(super) async fn send(
        &self,
        request: &mut Outbound,
        target: Target<'_>,
        policy: &Policy,
        is_repeatable: bool,
    ) -> Result<Response<Reply>, Failure> {
        request.keep_body(self.limits.replay_size);
        let (mut reply, answered_by) =
            Attempts::new(self, request, target, policy, is_repeatable).run().await?;
        if Reply::is_endless(&reply, request) {
            let key_moved = self.directory.moved_from(&answered_by.name, target.key());
            let in_use = reply.extensions_mut().remove::<KeyInUse>();
            let stop =
                self.stop_streams.child_token().run_until_cancelled_owned(key_moved).map(|_| drop(in_use));
            Reply::flow_until(&mut reply, request, stop);
        }
        Ok(reply)
    }

    fn count_retry(&self, kind: &'static str) {
        self.retry_counts.get_or_create(&[("kind", kind)]).inc();
    }
}

/// The attempts of one request.
struct Attempts<'a> {
    sender: &'a Sender,
    /// Whether the request can be sent again after an app has seen it, with its whole body.
    can_repeat: bool,
    request: &'a mut Outbound,
    target: Target<'a>,
    retries: Retries<'a>,
    /// The cached time. It is refreshed only after a wait, because reading the clock has a measurable cost.
    now: Instant,
    /// The destinations that [`Self::choose`] skips.
    skipped: Vec<Arc<Destination>>,
    /// The last destination whose connection broke during this request.
    lost_by: Option<Arc<Destination>>,
}

impl<'a> Attempts<'a> {
    fn new(
        sender: &'a Sender,
        request: &'a mut Outbound,
        target: Target<'a>,
        policy: &'a Policy,
        is_repeatable: bool,
    ) -> Self {
        let default_timeout = if request.is_grpc { sender.limits.stream_timeout } else { DEFAULT_TIMEOUT };
        let can_repeat =
            is_repeatable && request.fits_replay(sender.limits.replay_size) && policy.max_attempts > 1;
        let now = request.arrived;
        let retries = Retries::new(policy, is_repeatable, default_timeout, now);
        Self { sender, can_repeat, request, target, retries, now, skipped: Vec::new(), lost_by: None }
    }

    /// Returns the options for an attempt that starts now.
    fn options(&self) -> SendOptions {
        SendOptions {
            is_repeatable: self.can_repeat,
            ..SendOptions::within(self.retries.time_limit(self.now))
        }
    }

    async fn run(mut self) -> Result<Answer, Failure> {
        self.budget().note_request();
        // Once the request has been sent, a later failure to send it must not tell the caller "not sent".
        let mut last_sent = None;
        loop {
            let (result, tried) = match self.target {
                Target::Holder(holder) => Box::pin(self.attempt_holder(holder)).await,
                _ => self.attempt().await,
            };
            let delay = self.plan_retry(&result, tried);
            let was_sent = !result.as_ref().is_err_and(|failure| failure.outcome == Outcome::NotSent);
            let Some(delay) = delay else { return last_sent.filter(|_| !was_sent).unwrap_or(result) };
            if was_sent {
                // The retries now continue even if the caller goes away. Giving up would store a transient failure
                // as the reply to an idempotency key.
                last_sent = Some(result);
                self.request.abandoned = None;
            }
            Box::pin(runtime::sleep(delay)).await;
            self.now = Instant::now();
        }
    }

    /// Makes one attempt, and fails over past unreachable members. If the attempt ends at a destination that failed
    /// the request, that destination is returned too.
    async fn attempt(&mut self) -> (Result<Answer, Failure>, Option<Arc<Destination>>) {
        let key = self.target.key();
        let mut unreachable = None;
        let mut connects = 0;
        while let Some(destination) = self.choose() {
            let failure = match self.send_to(&destination).await {
                Ok(reply) => return (Ok((reply, destination)), None),
                Err(failure) => failure,
            };
            self.now = Instant::now();
            if destination.kind == Kind::Peer
                && matches!(failure.code, Code::Unreachable | Code::ConnectionLost | Code::Timeout)
            {
                self.sender.membership.probe_now(&destination.name);
            }
            let may_go_elsewhere =
                failure.is_unreachable || (key.is_none() && failure.code == Code::BreakerOpen);
            if !may_go_elsewhere || !self.may_fail_over() {
                return (Err(failure), Some(destination));
            }
            self.skipped.push(destination);
            connects += usize::from(failure.code == Code::Unreachable);
            // Prefer to report a failure to connect, because that can be retried and an open breaker cannot.
            unreachable =
                unreachable.filter(|first: &Failure| first.code == Code::Unreachable).or(Some(failure));
            if connects == MAX_CONNECTS {
                break;
            }
            if self.choose().is_some() {
                self.sender.count_retry("failover");
            }
        }
        if self.choose().is_none() {
            self.skipped.clear();
        }
        let nobody = "no member is in the ring: none has a healthy app, or all are drained";
        (Err(unreachable.unwrap_or_else(|| Failure::not_sent(Code::NoOwner, nobody))), None)
    }

    async fn send_to(&mut self, destination: &Destination) -> Result<Response<Reply>, Failure> {
        let options = self.options();
        match self.target {
            Target::Apps(Some(key), activation) if destination.kind == Kind::App => {
                return self
                    .sender
                    .directory
                    .send_sticky(destination, self.request, key, activation, &options)
                    .await;
            }
            Target::Apps(Some(key), _) if self.request.is_own_call() => {
                self.request.headers.insert(RINGWAY_POSITION, key.0.into());
            }
            _ => {}
        }
        let request = &*self.request;
        destination
            .send(request, Admission::Ordinary, || subject::of(request, self.target.key()), &options)
            .await
    }

    /// Makes one attempt on a leader or an actor's owner, and waits if a failover is under way. The wait needs no
    /// retry budget, because nothing has been sent.
    async fn attempt_holder(
        &mut self,
        holder: Holder<'_>,
    ) -> (Result<Answer, Failure>, Option<Arc<Destination>>) {
        use Code::{BreakerOpen, NoLeader, NoOwner, Unreachable};
        let holders = &self.sender.holders;
        let began = self.now;
        loop {
            let failure = match holders.find(holder) {
                Err(Vacancy::Permanent(failure)) => return (Err(failure), None),
                Err(Vacancy::Transient(failure)) => failure,
                Ok(found) => match holders.send(holder, &found, self.request, &self.options()).await {
                    Err(failure)
                        if matches!(failure.code, NoLeader | NoOwner | Unreachable | BreakerOpen) =>
                    {
                        failure
                    }
                    result => return (result.map(|reply| (reply, found.clone())), Some(found)),
                },
            };
            let change = runtime::timeout(HOLDER_POLL, holders.next_change());
            if let Err(gone) = self.request.unless_abandoned(change).await {
                return (Err(gone), None);
            }
            self.now = Instant::now();
            let waited = self.now - began;
            if let Err(no_store) = holders.check_lease(holder, waited) {
                return (Err(no_store), None);
            }
            if waited >= holders.max_wait || !self.may_fail_over() {
                // The request has already waited. Policies retry `NoOwner`, so an actor's request fails with `NotReady`.
                let code = if matches!(holder, Holder::OwnerOf { .. }) { Code::NotReady } else { NoLeader };
                return (Err(Failure::not_sent(code, failure.detail)), None);
            }
        }
    }

    fn may_fail_over(&self) -> bool {
        let has_time = !self.retries.time_limit(self.now).is_zero();
        has_time
            && self.retries.allows(AttemptOutcome::Failed(FailureKind::NotSent))
            && self.request.can_be_sent()
    }

    /// Returns the delay before another attempt, or `None` if there will be no retry.
    fn plan_retry(
        &mut self,
        result: &Result<Answer, Failure>,
        tried: Option<Arc<Destination>>,
    ) -> Option<Duration> {
        let ending = ending_of(result)?;
        let delay = self.retries.next_delay(ending, Instant::now(), runtime::random())?;
        let has_budget = self.budget().take_retry();
        if ending == AttemptOutcome::Failed(FailureKind::Timeout) && has_budget && self.target.key().is_none()
        {
            tried.clone().and_then(|slow| self.skip(slow));
        }
        let lost_by = tried.filter(|_| ending == AttemptOutcome::Failed(FailureKind::ConnectionLost));
        let may_retry =
            lost_by.map_or(has_budget, |lost_by| self.retry_after_lost_connection(lost_by, has_budget));
        if !may_retry {
            self.sender.count_retry("over_budget");
            return None;
        }
        if !self.request.can_be_sent() {
            return None;
        }
        self.sender.count_retry("retried");
        Some(delay)
    }

    /// Decides whether to retry after the connection to `broken` broke, and whether the retry skips `broken`.
    ///
    /// The first such retry needs no budget, so that a crash during a storm of errors loses no requests.
    ///
    /// - A request for a leader or an actor never needs budget here.
    /// - A request with a key returns to its owner. If the owner has crashed, connecting fails and a stand-in
    ///   serves.
    /// - A request with no key skips a member that has broken its connection twice in a row. Without budget it
    ///   skips the member at once, and is retried only if the next member has no recent failures.
    fn retry_after_lost_connection(&mut self, broken: Arc<Destination>, has_budget: bool) -> bool {
        if matches!(self.target, Target::Holder(_)) {
            return true;
        }
        let earlier = self.lost_by.replace(broken.clone());
        if self.target.key().is_some() {
            return has_budget || earlier.is_none();
        }
        if has_budget && !earlier.as_ref().is_some_and(|earlier| Arc::ptr_eq(earlier, &broken)) {
            return true;
        }
        let next = self.skip(broken);
        has_budget || (earlier.is_none() && next.is_some_and(|next| next.guard.is_calm()))
    }

    /// Skips `destination` from now on, and returns the next choice. If none is left, all become eligible again.
    fn skip(&mut self, destination: Arc<Destination>) -> Option<Arc<Destination>> {
        self.skipped.push(destination);
        let next = self.choose();
        if next.is_none() {
            self.skipped.clear();
        }
        next
    }

    /// Chooses the next destination from the current ring. Every node walks the same preference list, so all nodes
    /// agree on the stand-in. A request with no key prefers the local app.
    fn choose(&self) -> Option<Arc<Destination>> {
        let is_eligible = |candidate: &&Arc<Destination>| {
            !self.skipped.iter().any(|skipped| Arc::ptr_eq(skipped, candidate))
        };
        let key = match self.target {
            Target::Service(service) => return Some(&service.destination).filter(is_eligible).cloned(),
            Target::Apps(key, _) => key,
            Target::Holder(_) => return None,
        };
        let directory = &self.sender.directory;
        let topology = directory.topology();
        let local =
            if key.is_none() { topology.owner_named(&directory.me).filter(is_eligible) } else { None };
        local
            .or_else(|| {
                topology.preference(key.unwrap_or_else(|| Position(runtime::random()))).find(is_eligible)
            })
            .cloned()
    }

    fn budget(&self) -> &Budget {
        match self.target {
            Target::Apps(..) | Target::Holder(_) => &self.sender.budget,
            Target::Service(service) => &service.budget,
        }
    }
}

/// Classifies a result for the retry policy. Returns `None` for a result that no policy retries, such as a success,
/// a fault of the caller's or a guard's refusal.
fn ending_of(result: &Result<Answer, Failure>) -> Option<AttemptOutcome> {
    match result {
        Ok((reply, _)) if reply.status().as_u16() < 400 => None,
        Ok((reply, from)) if from.kind == Kind::Service && was_retried_there(reply) => None,
        Ok((reply, _)) => Some(AttemptOutcome::answered(reply.status().as_u16(), reply.headers())),
        Err(failure) => Some(AttemptOutcome::Failed(match (failure.outcome, failure.code) {
            (Outcome::NotSent, Code::Unreachable | Code::NoOwner) => FailureKind::NotSent,
            (_, Code::ConnectionLost) => FailureKind::ConnectionLost,
            (_, Code::Timeout) => FailureKind::Timeout,
            _ => return None,
        })),
    }
}

/// Whether the reply comes from another Ringway cluster, which has already made its own retries.
fn was_retried_there(reply: &Response<Reply>) -> bool {
    let is_ringways =
        reply.headers().get(PROXY_STATUS).is_some_and(|status| status.as_bytes().starts_with(b"ringway;"));
    reply.headers().contains_key(RINGWAY_OWNER) || is_ringways
}
