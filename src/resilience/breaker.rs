//! A circuit breaker, written as a state machine that is given the time.
//!
//! The breaker opens only for what its failures had in common. If they were all for one key or one path, it refuses
//! that key or path, and other requests still reach the upstream. Each such scope has its own [`Circuit`].
//!
//! A refusal says why the breaker opened, because only an upstream that cannot be reached may be replaced by another.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::config;
use crate::runtime::Instant;

/// The most circuits that can be open or half-open. To open another, the oldest is closed.
const MAX_CIRCUITS: usize = 64;
/// The most distinct subjects in a streak. Beyond that, the two oldest are merged.
const MAX_STREAK: usize = 32;
/// A circuit for only some keys or paths is closed once it has been half-open for this long.
const FORGET_NARROW_AFTER: Duration = Duration::from_secs(60);
/// How often an upstream that cannot be reached is tried on behalf of requests that wait for it.
const RECONNECT_INTERVAL: Duration = Duration::from_millis(50);

/// Hashes of the traits of a request that could explain its failure. The first two are its key and its path.
///
/// A subject also serves as a circuit's scope, in which `None` matches anything. For example, the scope `[Some(k),
/// None, None, None]` covers every request whose key has the hash `k`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Subject(pub [Option<u32>; 4]);

impl Subject {
    const EVERYTHING: Self = Self([None; 4]);

    /// Keeps only the traits that both subjects have in common.
    fn shared_with(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].filter(|_| self.0[index] == other.0[index])))
    }

    fn has_key_or_path_of(self, other: Self) -> bool {
        self.shared_with(other).0[..2] != [None; 2]
    }

    /// Whether `other` falls within this scope.
    fn covers(self, other: Self) -> bool {
        self.shared_with(other) == self
    }
}

/// What a request's outcome shows about the upstream's health.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Healthy,
    /// The upstream timed out, or gave an invalid reply, a 502, a 503 or a 504. The fault may lie in this request.
    Failed,
    /// The connection broke. The fault may lie in this request, or the upstream may have crashed.
    ConnectionLost,
    /// Connecting failed. The fault cannot lie in this request, because it was never sent.
    Unreachable,
    /// The outcome shows nothing, as when the caller hung up.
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
    /// The upstream received requests, and failed them.
    Failing,
    /// The upstream could not be connected to.
    Unreachable,
}

/// What a request does when its upstream cannot be reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfUnreachable {
    /// The request fails, or goes to a stand-in. An open breaker saves it from trying to connect.
    Leaves,
    /// The request waits for this upstream, so it may be a probe before `open_for` has passed.
    Waits,
}

/// A breaker's state, as users see it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Reading {
    pub state: BreakerState,
    /// Whether the state holds only for some keys or paths.
    pub partial: bool,
}

/// The sequence number of an admitted request. It tells a circuit's probes from requests admitted before it opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

pub struct Breaker {
    settings: config::Breaker,
    /// The subjects that have failed since the last success, each with its number of failures.
    streak: Vec<(Subject, u32)>,
    /// The open and half-open circuits, oldest first. A circuit closes by being removed.
    circuits: Vec<Circuit>,
    /// The number of the latest ticket.
    tickets: u64,
    /// The latest ticket at the time when a lost connection was last counted. One crash breaks many connections, so
    /// only a request with a later ticket counts as another failure.
    lost_after: Ticket,
}

/// The breaker's state for one scope. It is open until `open_until`, and then half-open until enough probes
/// succeed.
struct Circuit {
    scope: Subject,
    cause: Cause,
    /// When the circuit opened, or last admitted a probe.
    tried_at: Instant,
    open_until: Instant,
    /// The latest ticket at the time when the circuit opened. Requests in its scope with later tickets are probes.
    opened_after: Ticket,
    /// The probes in flight, with their start times. A probe that takes longer than `open_for` is removed to make
    /// room for another, but its result still counts.
    probes: Vec<(Ticket, Instant)>,
    /// How many probes have succeeded since the circuit last opened.
    successes: u32,
    /// The subject of the probe that last failed. Requests with the same key or path wait an extra `open_for`
    /// before they may probe, so that one bad key cannot keep the circuit open for all other keys.
    last_failed_probe: Subject,
}

impl Breaker {
    pub fn new(settings: config::Breaker) -> Self {
        Self { settings, streak: Vec::new(), circuits: Vec::new(), tickets: 0, lost_after: Ticket(0) }
    }

    /// Whether the breaker is closed, with no failure since the last success. A success then changes nothing.
    pub fn is_calm(&self) -> bool {
        self.streak.is_empty() && self.circuits.is_empty()
    }

    /// Admits a request if every circuit that covers it has room for a probe. Otherwise returns why it is refused.
    pub fn admit(
        &mut self,
        subject: Subject,
        if_unreachable: IfUnreachable,
        now: Instant,
    ) -> Result<Ticket, Cause> {
        self.expire(now);
        let max_probes = self.settings.probes as usize;
        let admits_probe = |circuit: &Circuit| {
            if (circuit.cause, if_unreachable) == (Cause::Unreachable, IfUnreachable::Waits) {
                return now >= circuit.tried_at + RECONNECT_INTERVAL;
            }
            let extra_wait = if circuit.last_failed_probe.has_key_or_path_of(subject) {
                self.settings.open_for
            } else {
                Duration::ZERO
            };
            now >= circuit.open_until + extra_wait
                && circuit.probes.len() + (circuit.successes as usize) < max_probes
        };
        let refusing =
            self.circuits.iter().filter(|circuit| circuit.scope.covers(subject) && !admits_probe(circuit));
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

    /// Records the outcome of an admitted request, which may open, reopen or close circuits.
    pub fn record(&mut self, ticket: Ticket, subject: Subject, verdict: Verdict, now: Instant) {
        let latest = Ticket(self.tickets);
        let open_for = self.settings.open_for;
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
                    let last_failed_probe = if may_be_at_fault { subject } else { Subject::EVERYTHING };
                    *circuit = Circuit { last_failed_probe, ..reopened(cause) };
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

    /// Returns the state of the circuit that covers all requests, or else the worst state among the narrower
    /// circuits.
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
        // A failure that a circuit already covers says nothing about other requests.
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

    /// Adds a failure to the streak, and returns the scope to open a circuit for, if any.
    ///
    /// A subject that reaches the limit alone gets its own circuit. A wider circuit needs failures of many distinct
    /// subjects, because a few requests that fail repeatedly, as retries do, show only that those requests fail.
    /// For example, with a limit of 3, failures of A, B, A, A open a circuit for A. Failures of A, B, C open a
    /// circuit for what the three have in common.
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

    /// Closes stale narrow circuits, and frees the room that hung probes hold.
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
            last_failed_probe: Subject::EVERYTHING,
        }
    }
}
