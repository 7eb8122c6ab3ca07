//! Tries a request until it is answered, or must not be tried again. Only the first node does this.
//!
//! One attempt walks down the key's preference list past members that cannot be reached. That is free:
//! nothing was sent, so it is safe for any method and adds no load. Only further attempts wait, and
//! draw on the budget. An owner that can be reached keeps its keys, however it fails their requests.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::Response;

use super::destination::subject;
use super::holder::{Holder, Vacancy};
use super::routing::Routing;
use super::routing::table::RoutePolicy;
use super::{Admission, Destination, Dispatcher, Kind, Service};
use crate::config::FailureKind;
use crate::problem::{Code, Outcome, PROXY_STATUS};
use crate::proxy::headers::RINGWAY_OWNER;
use crate::proxy::{Failure, Outbound, Reply};
use crate::resilience::{Budget, Ending, Retries};
use crate::ring::Position;

/// The most members that one attempt tries to connect to.
const MAX_CONNECTS: usize = 3;
/// How often a leader or owner that refused is tried again, while nothing shows a change.
const HOLDER_POLL: Duration = Duration::from_millis(50);
/// How long a request for an actor waits for this node to have a lease.
const LEASE_WAIT: Duration = Duration::from_secs(1);
const USUAL_TIMEOUT: Duration = Duration::from_secs(60);

/// A reply, and who gave it.
pub type Answer = (Response<Reply>, Arc<Destination>);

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
}

pub struct Attempts<'a> {
    dispatcher: &'a Dispatcher,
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
    pub fn new(
        dispatcher: &'a Dispatcher,
        request: &'a mut Outbound,
        target: Target<'a>,
        route_policy: &'a RoutePolicy,
    ) -> Self {
        let usual_timeout = if request.is_grpc { dispatcher.limits.stream_timeout } else { USUAL_TIMEOUT };
        // Another turn may come between two attempts, and a repeated PUT would undo it.
        let is_harmless = if matches!(target, Target::Holder(Holder::OwnerOf(_))) {
            request.method.is_safe()
        } else {
            request.method.is_idempotent()
        };
        let is_repeatable = route_policy.dedupes || (is_harmless && !request.is_keyed);
        request.is_repeatable = is_repeatable
            && request.fits_replay(dispatcher.limits.replay_size)
            && route_policy.policy.max_attempts > 1;
        let now = request.arrived;
        let retries = Retries::new(&route_policy.policy, is_repeatable, usual_timeout, now);
        Self { dispatcher, request, target, retries, now, passed_over: Vec::new(), lost_by: None }
    }

    pub async fn run(mut self) -> Result<Answer, Failure> {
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
            let time_limit = self.retries.time_limit(self.now);
            let failure = match destination
                .send(request, Admission::Ordinary, || subject::of(request, key), time_limit)
                .await
            {
                Ok(reply) => return (Ok((reply, destination)), None),
                Err(failure) => failure,
            };
            self.now = Instant::now();
            if destination.kind == Kind::Peer
                && matches!(failure.code, Code::Unreachable | Code::ConnectionLost | Code::Timeout)
            {
                self.dispatcher.membership.doubt(&destination.name);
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
                self.dispatcher.count_retry("failover");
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
        let (dispatcher, began) = (self.dispatcher, self.now);
        loop {
            let failure = match holder.find(dispatcher) {
                Err(Vacancy::Lasting(failure)) => return (Err(failure), None),
                Err(Vacancy::Passing(failure)) => failure,
                Ok(found) => {
                    match holder
                        .send(dispatcher, &found, self.request, self.retries.time_limit(self.now))
                        .await
                    {
                        Err(failure)
                            if matches!(failure.code, NoLeader | NoOwner | Unreachable | BreakerOpen) =>
                        {
                            failure
                        }
                        result => return (result.map(|reply| (reply, found.clone())), Some(found)),
                    }
                }
            };
            let (mut roles, mut roster) =
                (dispatcher.roles.standings(), dispatcher.mailboxes.roster.changes());
            let change = async {
                tokio::select! { _ = roles.changed() => {} _ = roster.changed() => {} }
            };
            if let Err(gone) = self.request.unless_abandoned(tokio::time::timeout(HOLDER_POLL, change)).await
            {
                return (Err(gone), None);
            }
            self.now = Instant::now();
            let (waited, is_actors) = (self.now - began, matches!(holder, Holder::OwnerOf(_)));
            if is_actors && waited >= LEASE_WAIT && dispatcher.lease.live_session().is_none() {
                let detail = format!("actors need the store, and {}", dispatcher.store.trouble());
                return (Err(Failure::not_sent(Code::StoreUnavailable, detail)), None);
            }
            if waited >= dispatcher.leader_wait || !self.may_fail_over() {
                // It has had its wait, so this code is one that no policy retries.
                let code = if is_actors { Code::NotReady } else { NoLeader };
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
            self.dispatcher.count_retry("over_budget");
            return None;
        }
        self.request.can_be_sent().then(|| self.dispatcher.count_retry("retried")).map(|()| delay)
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
        let directory = &self.dispatcher.directory;
        let topology = directory.topology();
        let local = if key.is_none() { topology.owner_named(&directory.me).filter(is_open) } else { None };
        local
            .or_else(|| topology.preference(key.unwrap_or_else(|| Position(rand::random()))).find(is_open))
            .cloned()
    }

    fn budget(&self) -> &Budget {
        match self.target {
            Target::Apps(_) | Target::Holder(_) => &self.dispatcher.budget,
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
