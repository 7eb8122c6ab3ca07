//! A circuit breaker, as a state machine with no clock.
//!
//! It opens only for what its failures had in common. If they were all for one key or one path, it
//! refuses that key or path, and everyone else keeps the upstream.
//!
//! A refusal says why the breaker opened, because only an upstream that cannot be reached may be replaced by another.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::config;

/// Past this many, the oldest is closed.
const MAX_CIRCUITS: usize = 64;
/// Distinct failing requests that are told apart.
const MAX_STREAK: usize = 32;
/// A key or path that nobody has asked for in this long is given a fresh start.
const FORGET_NARROW_AFTER: Duration = Duration::from_secs(60);
/// How often an upstream that cannot be reached is tried on behalf of requests that wait for it.
const RECONNECT_INTERVAL: Duration = Duration::from_millis(50);

/// The traits of a request that could be why it fails, as hashes, with its key and its path first.
/// As a scope, `None` matches anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Subject(pub [Option<u32>; 4]);

impl Subject {
    const EVERYTHING: Self = Self([None; 4]);

    fn shared_with(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].filter(|_| self.0[index] == other.0[index])))
    }

    fn has_key_or_path_of(self, other: Self) -> bool {
        self.shared_with(other).0[..2] != [None; 2]
    }

    fn covers(self, other: Self) -> bool {
        self.shared_with(other) == self
    }
}

/// What a request showed of the upstream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Healthy,
    /// The fault may lie in this request.
    Failed,
    /// The connection broke. The fault may lie in this request, or the upstream may have crashed.
    ConnectionLost,
    /// The fault cannot lie in this request, since it was never sent.
    Unreachable,
    /// Nothing, as when the caller hung up.
    Inconclusive,
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    ToSchema,
    strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum BreakerState {
    #[default]
    Closed,
    HalfOpen,
    Open,
}

/// Why a breaker is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// The upstream took requests, and failed them.
    Failing,
    Unreachable,
}

/// What a request does when its upstream cannot be reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfUnreachable {
    /// It fails, or goes to a stand-in. The breaker spares it the attempt to connect.
    Leaves,
    /// It waits for this upstream, so it may probe before `open_for` has passed.
    Waits,
}

/// A breaker as users see it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Reading {
    pub state: BreakerState,
    /// The state holds only for some keys or paths.
    pub partial: bool,
}

/// Numbers admitted requests in order, so that one from before a circuit opened is not taken for its probe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

pub struct Breaker {
    settings: config::Breaker,
    /// The requests that have failed since the last success, and how often each has.
    streak: Vec<(Subject, u32)>,
    /// Those that are not closed.
    circuits: Vec<Circuit>,
    tickets: u64,
    /// The last ticket that had been given out when a lost connection was last counted. One crash breaks many
    /// connections, so only a request that was admitted later counts as another failure.
    lost_after: Ticket,
}

struct Circuit {
    scope: Subject,
    cause: Cause,
    /// When it opened, or last admitted a probe.
    tried_at: Instant,
    open_until: Instant,
    /// The last ticket given out before it opened. Later ones in its scope are probes.
    opened_after: Ticket,
    /// The probes that hold a place. One that hangs loses its place, though its result still counts.
    probes: Vec<(Ticket, Instant)>,
    successes: u32,
    /// The request whose probe failed last. Its like goes last, so that one bad key cannot keep the rest out.
    spoiler: Subject,
}

impl Breaker {
    pub fn new(settings: config::Breaker) -> Self {
        Self { settings, streak: Vec::new(), circuits: Vec::new(), tickets: 0, lost_after: Ticket(0) }
    }

    /// Closed, with no failure since the last success. A success then changes nothing.
    pub fn is_calm(&self) -> bool {
        self.streak.is_empty() && self.circuits.is_empty()
    }

    pub fn admit(
        &mut self,
        subject: Subject,
        if_unreachable: IfUnreachable,
        now: Instant,
    ) -> Result<Ticket, Cause> {
        self.expire(now);
        let places = self.settings.probes as usize;
        let has_place = |circuit: &Circuit| {
            if (circuit.cause, if_unreachable) == (Cause::Unreachable, IfUnreachable::Waits) {
                return now >= circuit.tried_at + RECONNECT_INTERVAL;
            }
            let handicap = if circuit.spoiler.has_key_or_path_of(subject) {
                self.settings.open_for
            } else {
                Duration::ZERO
            };
            now >= circuit.open_until + handicap
                && circuit.probes.len() + (circuit.successes as usize) < places
        };
        let refusing =
            self.circuits.iter().filter(|circuit| circuit.scope.covers(subject) && !has_place(circuit));
        if let Some(cause) = refusing.map(|circuit| circuit.cause).max() {
            return Err(cause);
        }
        self.tickets += 1;
        for circuit in self.circuits.iter_mut().filter(|circuit| circuit.scope.covers(subject)) {
            circuit.probes.push((Ticket(self.tickets), now));
            circuit.tried_at = now;
        }
        Ok(Ticket(self.tickets))
    }

    pub fn record(&mut self, ticket: Ticket, subject: Subject, verdict: Verdict, now: Instant) {
        let (latest, open_for) = (Ticket(self.tickets), self.settings.open_for);
        for circuit in self
            .circuits
            .iter_mut()
            .filter(|circuit| circuit.scope.covers(subject) && ticket > circuit.opened_after)
        {
            circuit.probes.retain(|(probe, _)| *probe != ticket);
            let reopened = |cause| Circuit::open(circuit.scope, cause, now, open_for, latest);
            match (verdict, circuit.cause) {
                // Even an error shows that the upstream can be reached again.
                (Verdict::Healthy, _) | (Verdict::Failed, Cause::Unreachable) => circuit.successes += 1,
                (Verdict::Failed | Verdict::ConnectionLost, cause) => {
                    let may_be_at_fault = !circuit.scope.has_key_or_path_of(subject);
                    let spoiler = if may_be_at_fault { subject } else { Subject::EVERYTHING };
                    *circuit = Circuit { spoiler, ..reopened(cause) };
                }
                (Verdict::Unreachable, _) => *circuit = reopened(Cause::Unreachable),
                (Verdict::Inconclusive, _) => {}
            }
        }
        self.circuits.retain(|circuit| circuit.successes < self.settings.probes);
        match verdict {
            Verdict::Healthy => self.streak.clear(),
            Verdict::Failed => self.count_failure(subject, Cause::Failing, now),
            Verdict::ConnectionLost if self.streak.is_empty() || ticket > self.lost_after => {
                self.lost_after = latest;
                self.count_failure(subject, Cause::Failing, now);
            }
            Verdict::Unreachable => self.count_failure(Subject::EVERYTHING, Cause::Unreachable, now),
            Verdict::ConnectionLost | Verdict::Inconclusive => {}
        }
    }

    pub fn read(&mut self, now: Instant) -> Reading {
        self.expire(now);
        let state_of = |circuit: &Circuit| {
            if now < circuit.open_until { BreakerState::Open } else { BreakerState::HalfOpen }
        };
        match self.circuits.iter().find(|circuit| circuit.scope == Subject::EVERYTHING) {
            Some(whole) => Reading { state: state_of(whole), partial: false },
            None => self
                .circuits
                .iter()
                .map(state_of)
                .max()
                .map(|state| Reading { state, partial: true })
                .unwrap_or_default(),
        }
    }

    fn count_failure(&mut self, subject: Subject, cause: Cause, now: Instant) {
        // What is already shut out says nothing about the rest.
        if self.circuits.iter().any(|circuit| circuit.scope.covers(subject)) {
            return;
        }
        let Some(scope) = self.extend_streak(subject) else { return };
        self.streak.retain(|(failed, _)| !scope.covers(*failed));
        self.circuits.retain(|narrower| !scope.covers(narrower.scope));
        if self.circuits.len() == MAX_CIRCUITS {
            self.circuits.remove(0);
        }
        self.circuits.push(Circuit::open(scope, cause, now, self.settings.open_for, Ticket(self.tickets)));
    }

    /// What to open for, if anything. A few requests that fail again and again, as retries do, show only
    /// that those requests fail.
    fn extend_streak(&mut self, subject: Subject) -> Option<Subject> {
        let index = self.streak.iter().position(|(failed, _)| *failed == subject).unwrap_or_else(|| {
            self.streak.push((subject, 0));
            self.streak.len() - 1
        });
        self.streak[index].1 += 1;
        let limit = self.settings.failures;
        if self.streak[index].1 >= limit {
            return Some(subject);
        }
        if self.streak.len() > MAX_STREAK {
            let (oldest, count) = self.streak.remove(0);
            self.streak[0] = (self.streak[0].0.shared_with(oldest), self.streak[0].1 + count);
        }
        let is_broad = self.streak.len() >= MAX_STREAK.min(limit as usize)
            && self.streak.iter().map(|(_, count)| count).sum::<u32>() >= limit;
        self.streak.iter().map(|(failed, _)| *failed).reduce(Subject::shared_with).filter(|_| is_broad)
    }

    fn expire(&mut self, now: Instant) {
        self.circuits.retain(|circuit| {
            circuit.scope == Subject::EVERYTHING || now < circuit.open_until + FORGET_NARROW_AFTER
        });
        for circuit in &mut self.circuits {
            circuit.probes.retain(|(_, started)| now < *started + self.settings.open_for);
        }
    }
}

impl Circuit {
    fn open(scope: Subject, cause: Cause, now: Instant, open_for: Duration, opened_after: Ticket) -> Self {
        Self {
            scope,
            cause,
            tried_at: now,
            open_until: now + open_for,
            opened_after,
            probes: Vec::new(),
            successes: 0,
            spoiler: Subject::EVERYTHING,
        }
    }
}
