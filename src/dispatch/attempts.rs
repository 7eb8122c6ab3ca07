//! Tries a request until it is answered, or must not be tried again. Only the first node does this.
//!
//! One attempt walks down the key's preference list past members that cannot be reached. That is free:
//! nothing was sent, so it is safe for any method and adds no load. Only further attempts wait, and
//! draw on the budget.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::Response;

use super::leader::{RINGWAY_LEADER_OF, Vacancy};
use super::routes::Terms;
use super::{Destination, Dispatcher, Kind, Service, subject};
use crate::config::Mishap;
use crate::problem::{Code, Outcome, PROXY_STATUS};
use crate::proxy::headers::RINGWAY_OWNER;
use crate::proxy::{Failure, Outbound, Reply};
use crate::resilience::{Budget, Ending, Retries};
use crate::ring::Position;

/// The most members that one attempt tries to connect to.
const MAX_CONNECTS: usize = 3;
/// How often a leader that refused is tried again, while the role shows no change.
const LEADER_POLL: Duration = Duration::from_millis(100);
const USUAL_TIMEOUT: Duration = Duration::from_secs(60);

/// A reply, and who gave it.
pub type Answer = (Response<Reply>, Arc<Destination>);

#[derive(Clone, Copy)]
pub enum Target<'a> {
    /// The key's owner, or with no key any app.
    Apps(Option<Position>),
    Service(&'a Service),
    /// The leader of this role.
    Leader(&'a str),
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
        terms: &'a Terms,
    ) -> Self {
        let usual_timeout = if request.is_grpc { dispatcher.limits.stream_timeout } else { USUAL_TIMEOUT };
        let is_repeatable = terms.dedupes || request.method.is_idempotent();
        request.is_repeatable = is_repeatable
            && request.fits_replay(dispatcher.limits.replay_size)
            && terms.policy.max_attempts > 1;
        let now = request.arrived;
        let retries = Retries::new(&terms.policy, is_repeatable, usual_timeout, now);
        Self { dispatcher, request, target, retries, now, passed_over: Vec::new(), lost_by: None }
    }

    pub async fn run(mut self) -> Result<Answer, Failure> {
        self.budget().note_request();
        // Once the request has been sent, a later failure to send it must not tell the caller "not sent".
        let mut last_sent = None;
        loop {
            let (result, tried) = match self.target {
                Target::Leader(role) => Box::pin(self.attempt_leader(role)).await,
                _ => self.attempt().await,
            };
            let delay = self.plan_retry(&result, tried);
            let was_sent = !result.as_ref().is_err_and(|failure| failure.outcome == Outcome::NotSent);
            let Some(delay) = delay else { return last_sent.filter(|_| !was_sent).unwrap_or(result) };
            if was_sent {
                last_sent = Some(result);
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
            let patience = self.retries.patience(self.now);
            let failure = match destination.send(request, || subject::of(request, key), patience).await {
                Ok(reply) => return (Ok((reply, destination)), None),
                Err(failure) => failure,
            };
            self.now = Instant::now();
            if destination.kind == Kind::Peer
                && matches!(failure.code, Code::Unreachable | Code::ConnectionLost | Code::Timeout)
            {
                self.dispatcher.membership.doubt(&destination.name);
            }
            if !matches!(failure.code, Code::Unreachable | Code::BreakerOpen) || !self.may_fail_over() {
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
        (
            Err(unreachable.unwrap_or_else(|| {
                Failure::not_sent(
                    Code::NoOwner,
                    "no member is in the ring: none has a healthy app, or all are drained",
                )
            })),
            None,
        )
    }

    /// Waits out a failover, which like a stand-in is free because nothing is sent.
    async fn attempt_leader(&mut self, role: &str) -> (Result<Answer, Failure>, Option<Arc<Destination>>) {
        let (dispatcher, mut changes) = (self.dispatcher, self.dispatcher.roles.standings());
        let give_up_at = Instant::now() + dispatcher.leader_wait;
        loop {
            let (request, patience) = (&mut *self.request, self.retries.patience(Instant::now()));
            let failure = match dispatcher.find_leader(role) {
                Err(Vacancy::Lasting(failure)) => return (Err(failure), None),
                Err(Vacancy::Passing(failure)) => failure,
                Ok(leader) => {
                    let result = if leader.kind == Kind::App {
                        dispatcher.lead(role, request, patience).await
                    } else {
                        request.headers.insert(RINGWAY_LEADER_OF, role.try_into().expect("a checked name"));
                        leader.send(request, || subject::of(request, None), patience).await
                    };
                    match result {
                        Err(failure)
                            if matches!(
                                failure.code,
                                Code::NoLeader | Code::Unreachable | Code::BreakerOpen
                            ) =>
                        {
                            failure
                        }
                        result => return (result.map(|reply| (reply, leader.clone())), Some(leader)),
                    }
                }
            };
            let _ = tokio::time::timeout(LEADER_POLL, changes.changed()).await;
            self.now = Instant::now();
            if self.now >= give_up_at || !self.may_fail_over() {
                return (Err(Failure::not_sent(Code::NoLeader, failure.detail)), None);
            }
        }
    }

    fn may_fail_over(&self) -> bool {
        let has_time = !self.retries.patience(self.now).is_zero();
        has_time && self.retries.allows(Ending::Failed(Mishap::NotSent)) && self.request.can_be_sent()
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
        if ending == Ending::Failed(Mishap::Timeout) && is_paid_for {
            tried.clone().and_then(|slow| self.pass_over(slow));
        }
        let loser = tried.filter(|_| ending == Ending::Failed(Mishap::ConnectionLost));
        if !loser.map_or(is_paid_for, |loser| self.route_around(loser, is_paid_for)) {
            self.dispatcher.count_retry("over_budget");
            return None;
        }
        self.request.can_be_sent().then(|| self.dispatcher.count_retry("retried")).map(|()| delay)
    }

    /// A member that lost a connection gets one more chance to keep its key. With no budget for that, the
    /// request may still go once to a healthy member, so that a crash during a storm of errors loses nothing.
    fn route_around(&mut self, loser: Arc<Destination>, is_paid_for: bool) -> bool {
        if matches!(self.target, Target::Leader(_)) {
            return true;
        }
        let earlier = self.lost_by.replace(loser.clone());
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
            Target::Leader(_) => return None,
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
            Target::Apps(_) | Target::Leader(_) => &self.dispatcher.budget,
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
            (Outcome::NotSent, Code::Unreachable | Code::NoOwner) => Mishap::NotSent,
            (_, Code::ConnectionLost) => Mishap::ConnectionLost,
            (_, Code::Timeout) => Mishap::Timeout,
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
