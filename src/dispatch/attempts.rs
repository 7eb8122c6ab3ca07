//! Tries a request until it is answered, or must not be tried again. Only the entry node does this.
//!
//! One attempt walks down the key's preference list past members that cannot be reached. That is free:
//! nothing was sent, so it is safe for any method and adds no load. Only further attempts wait, and
//! draw on the budget. An owner that can be reached keeps its keys, however it fails their requests.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use http::{Method, Response};
use tokio_util::sync::CancellationToken;

use super::destination::directory::Directory;
use super::destination::services::Service;
use super::destination::{Admission, Destination, Kind, subject};
use super::holder::{Holder, Holders, Vacancy};
use super::routing::Routing;
use crate::config::{Config, FailureKind, Limits, Policy};
use crate::gossip::Membership;
use crate::problem::{Code, Outcome, PROXY_STATUS};
use crate::proxy::headers::RINGWAY_OWNER;
use crate::proxy::{Failure, Outbound, Reply, SendOptions};
use crate::resilience::{Budget, Ending, Retries};
use crate::ring::Position;
use crate::telemetry::{Counters, Metrics};

/// The most members that one attempt tries to connect to.
const MAX_CONNECTS: usize = 3;
/// How often a leader or owner that refused is tried again, while nothing shows a change.
const HOLDER_POLL: Duration = Duration::from_millis(50);
const USUAL_TIMEOUT: Duration = Duration::from_secs(60);

/// A reply, and who gave it.
type Answer = (Response<Reply>, Arc<Destination>);

#[derive(Clone, Copy)]
pub enum Target<'a> {
    /// The key's owner, or with no key any app.
    Apps(Option<Position>),
    Service(&'a Service),
    Holder(Holder<'a>),
}

impl<'a> From<&'a Routing<'a>> for Target<'a> {
    fn from(routing: &'a Routing<'a>) -> Self {
        let holder = routing.role.map(Holder::LeaderOf).or(routing.actor.as_ref().map(Holder::OwnerOf));
        holder
            .map(Self::Holder)
            .or(routing.service.map(Self::Service))
            .unwrap_or(Self::Apps(routing.position))
    }
}

impl Target<'_> {
    pub fn key(self) -> Option<Position> {
        if let Self::Apps(key) = self { key } else { None }
    }

    pub fn is_harmless_to_repeat(self, method: &Method) -> bool {
        match self {
            // Another turn may come between two attempts, and a repeated PUT would undo it.
            Self::Holder(Holder::OwnerOf(_)) => method.is_safe(),
            _ => method.is_idempotent(),
        }
    }
}

/// Sends requests to their targets, with stand-ins and retries.
pub struct Sender {
    directory: Arc<Directory>,
    /// Gossip is told when a peer fails to answer, so that it probes that peer at once.
    membership: Membership,
    holders: Arc<Holders>,
    /// The retry budget that all apps share.
    budget: Budget,
    limits: Limits,
    retry_counts: Counters,
    /// Cancelled when the node stops, to cut the WebSockets and event streams that it carries.
    ending_streams: CancellationToken,
}

impl Sender {
    pub fn new(
        config: &Config,
        directory: Arc<Directory>,
        membership: Membership,
        holders: Arc<Holders>,
        ending_streams: CancellationToken,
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
            ending_streams,
        })
    }

    /// `is_repeatable` says that the request may be sent again even after an app has seen it.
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
            let stop = self.ending_streams.child_token().run_until_cancelled_owned(key_moved).map(drop);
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
    /// Read again only after a wait, since a look at the clock is a cost that shows.
    now: Instant,
    /// Those that the next choice passes over.
    passed_over: Vec<Arc<Destination>>,
    /// The last that lost this request's connection.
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
        let usual_timeout = if request.is_grpc { sender.limits.stream_timeout } else { USUAL_TIMEOUT };
        let can_repeat =
            is_repeatable && request.fits_replay(sender.limits.replay_size) && policy.max_attempts > 1;
        let now = request.arrived;
        let retries = Retries::new(policy, is_repeatable, usual_timeout, now);
        Self { sender, can_repeat, request, target, retries, now, passed_over: Vec::new(), lost_by: None }
    }

    /// The options of an attempt that starts now.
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
                // Giving up now would store a passing failure as the reply to an idempotency key.
                (last_sent, self.request.abandoned) = (Some(result), None);
            }
            Box::pin(tokio::time::sleep(delay)).await;
            self.now = Instant::now();
        }
    }

    /// Also gives the last destination that was tried.
    async fn attempt(&mut self) -> (Result<Answer, Failure>, Option<Arc<Destination>>) {
        let (request, key) = (&*self.request, self.target.key());
        let (mut unreachable, mut connects) = (None, 0);
        while let Some(destination) = self.choose() {
            let options = self.options();
            let failure = match destination
                .send(request, Admission::Ordinary, || subject::of(request, key), &options)
                .await
            {
                Ok(reply) => return (Ok((reply, destination)), None),
                Err(failure) => failure,
            };
            self.now = Instant::now();
            if destination.kind == Kind::Peer
                && matches!(failure.code, Code::Unreachable | Code::ConnectionLost | Code::Timeout)
            {
                self.sender.membership.doubt(&destination.name);
            }
            let may_go_elsewhere =
                failure.is_unreachable || (key.is_none() && failure.code == Code::BreakerOpen);
            if !may_go_elsewhere || !self.may_fail_over() {
                return (Err(failure), Some(destination));
            }
            self.passed_over.push(destination);
            connects += usize::from(failure.code == Code::Unreachable);
            // A failure to connect is worth a retry, where open breakers alone are not.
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
            self.passed_over.clear();
        }
        let nobody = "no member is in the ring: none has a healthy app, or all are drained";
        (Err(unreachable.unwrap_or_else(|| Failure::not_sent(Code::NoOwner, nobody))), None)
    }

    /// Waits out a failover, which like a stand-in is free because nothing is sent.
    async fn attempt_holder(
        &mut self,
        holder: Holder<'_>,
    ) -> (Result<Answer, Failure>, Option<Arc<Destination>>) {
        use Code::{BreakerOpen, NoLeader, NoOwner, Unreachable};
        let holders = &self.sender.holders;
        let began = self.now;
        loop {
            let failure = match holders.find(holder) {
                Err(Vacancy::Lasting(failure)) => return (Err(failure), None),
                Err(Vacancy::Passing(failure)) => failure,
                Ok(found) => match holders.send(holder, &found, self.request, &self.options()).await {
                    Err(failure)
                        if matches!(failure.code, NoLeader | NoOwner | Unreachable | BreakerOpen) =>
                    {
                        failure
                    }
                    result => return (result.map(|reply| (reply, found.clone())), Some(found)),
                },
            };
            let change = tokio::time::timeout(HOLDER_POLL, holders.next_change());
            if let Err(gone) = self.request.unless_abandoned(change).await {
                return (Err(gone), None);
            }
            self.now = Instant::now();
            let waited = self.now - began;
            if let Err(no_store) = holders.check_lease(holder, waited) {
                return (Err(no_store), None);
            }
            if waited >= holders.max_wait || !self.may_fail_over() {
                // The request has had its wait, so it gets a code that no policy retries.
                let code = if matches!(holder, Holder::OwnerOf(_)) { Code::NotReady } else { NoLeader };
                return (Err(Failure::not_sent(code, failure.detail)), None);
            }
        }
    }

    fn may_fail_over(&self) -> bool {
        let has_time = !self.retries.time_limit(self.now).is_zero();
        has_time && self.retries.allows(Ending::Failed(FailureKind::NotSent)) && self.request.can_be_sent()
    }

    /// The wait before another attempt, if there is to be one.
    fn plan_retry(
        &mut self,
        result: &Result<Answer, Failure>,
        tried: Option<Arc<Destination>>,
    ) -> Option<Duration> {
        let ending = ending_of(result)?;
        let delay = self.retries.next_delay(ending, Instant::now(), rand::random())?;
        let is_paid_for = self.budget().take_retry();
        if ending == Ending::Failed(FailureKind::Timeout) && is_paid_for && self.target.key().is_none() {
            tried.clone().and_then(|slow| self.pass_over(slow));
        }
        let loser = tried.filter(|_| ending == Ending::Failed(FailureKind::ConnectionLost));
        if !loser.map_or(is_paid_for, |loser| self.route_around(loser, is_paid_for)) {
            self.sender.count_retry("over_budget");
            return None;
        }
        self.request.can_be_sent().then(|| self.sender.count_retry("retried")).map(|()| delay)
    }

    /// Whether to try again after a lost connection. The first such retry needs no budget, so that a crash during a
    /// storm of errors loses nothing. A request with a key goes back to its owner, and finds out there whether that
    /// has crashed. One with no key leaves a member that has lost it twice.
    fn route_around(&mut self, loser: Arc<Destination>, is_paid_for: bool) -> bool {
        if matches!(self.target, Target::Holder(_)) {
            return true;
        }
        let earlier = self.lost_by.replace(loser.clone());
        if self.target.key().is_some() {
            return is_paid_for || earlier.is_none();
        }
        if is_paid_for && !earlier.as_ref().is_some_and(|earlier| Arc::ptr_eq(earlier, &loser)) {
            return true;
        }
        let next = self.pass_over(loser);
        is_paid_for || (earlier.is_none() && next.is_some_and(|next| next.guard.is_calm()))
    }

    /// Returns who is next. If nobody is, all get another chance.
    fn pass_over(&mut self, destination: Arc<Destination>) -> Option<Arc<Destination>> {
        self.passed_over.push(destination);
        let next = self.choose();
        if next.is_none() {
            self.passed_over.clear();
        }
        next
    }

    /// Looks the owner up afresh. Every node walks the same list, so all agree on who stands in.
    fn choose(&self) -> Option<Arc<Destination>> {
        let is_open = |candidate: &&Arc<Destination>| {
            !self.passed_over.iter().any(|passed| Arc::ptr_eq(passed, candidate))
        };
        let key = match self.target {
            Target::Service(service) => return Some(&service.destination).filter(is_open).cloned(),
            Target::Apps(key) => key,
            Target::Holder(_) => return None,
        };
        let directory = &self.sender.directory;
        let topology = directory.topology();
        let local = if key.is_none() { topology.owner_named(&directory.me).filter(is_open) } else { None };
        local
            .or_else(|| topology.preference(key.unwrap_or_else(|| Position(rand::random()))).find(is_open))
            .cloned()
    }

    fn budget(&self) -> &Budget {
        match self.target {
            Target::Apps(_) | Target::Holder(_) => &self.sender.budget,
            Target::Service(service) => &service.budget,
        }
    }
}

/// `None` for what no policy retries: a success, the caller's own fault, or a guard's refusal.
fn ending_of(result: &Result<Answer, Failure>) -> Option<Ending> {
    match result {
        Ok((reply, _)) if reply.status().as_u16() < 400 => None,
        Ok((reply, from)) if from.kind == Kind::Service && was_retried_there(reply) => None,
        Ok((reply, _)) => Some(Ending::answered(reply.status().as_u16(), reply.headers())),
        Err(failure) => Some(Ending::Failed(match (failure.outcome, failure.code) {
            (Outcome::NotSent, Code::Unreachable | Code::NoOwner) => FailureKind::NotSent,
            (_, Code::ConnectionLost) => FailureKind::ConnectionLost,
            (_, Code::Timeout) => FailureKind::Timeout,
            _ => return None,
        })),
    }
}

/// Whether the service is another Ringway cluster that has made its own attempts.
fn was_retried_there(reply: &Response<Reply>) -> bool {
    let is_ringways =
        reply.headers().get(PROXY_STATUS).is_some_and(|status| status.as_bytes().starts_with(b"ringway;"));
    reply.headers().contains_key(RINGWAY_OWNER) || is_ringways
}
