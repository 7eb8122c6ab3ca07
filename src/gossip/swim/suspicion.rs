//! Lifeguard's local health aware suspicion. A suspect member has a limited time to refute the suspicion. That
//! timeout shrinks as other nodes confirm the suspicion with failed probes of their own.

use std::sync::Arc;
use std::time::Duration;

use super::Swim;
use crate::config::Name;
use crate::gossip::{Body, Contact, State, Update};
use crate::runtime::Instant;

/// The number of confirmations that reduces the timeout to its minimum. Lifeguard calls this K.
const CONFIRMATIONS: usize = 2;
/// The ratio of the maximum timeout, with no confirmations, to the minimum timeout. Lifeguard calls this β.
const MAX_TIMEOUT_FACTOR: f64 = 6.0;

/// The suspicion timer for one member.
pub struct Suspicion {
    /// When the suspicion began, moved later by the time for which this node has stalled since.
    started: Instant,
    min_timeout: Duration,
    /// The number of confirmations that gives the minimum timeout. It is below [`CONFIRMATIONS`] in a cluster that
    /// is too small to supply so many, and 0 once another node has declared the member faulty.
    confirmations_needed: usize,
    /// The nodes whose own probes of the member failed. Each node after the first is a confirmation.
    pub suspected_by: Vec<Name>,
}

impl Suspicion {
    /// When the member becomes faulty. With C confirmations, the timeout is `max - (max - min) × log(C + 1) / log(K
    /// + 1)`.
    ///
    /// For example, with a minimum of 1.5 s, the timeouts for 0, 1 and 2 confirmations are 9 s, 4.3 s and 1.5 s.
    pub fn deadline(&self) -> Instant {
        let confirmations = self.suspected_by.len().saturating_sub(1);
        if confirmations >= self.confirmations_needed {
            return self.started + self.min_timeout;
        }
        let certainty = (confirmations as f64).ln_1p() / (self.confirmations_needed as f64).ln_1p();
        self.started + self.min_timeout.mul_f64(MAX_TIMEOUT_FACTOR - (MAX_TIMEOUT_FACTOR - 1.0) * certainty)
    }

    pub fn extend(&mut self, by: Duration) {
        self.started += by;
    }
}

impl Swim {
    /// Suspects a member, or confirms an existing suspicion, because this node's own probe of the member failed.
    pub(super) fn suspect(&mut self, target: &Contact) {
        let Some(member) =
            self.table.get_live(&target.name).filter(|member| member.instance == target.instance)
        else {
            return;
        };
        if member.state == State::Alive {
            self.record(&Arc::new(member.in_state(State::Suspect)).into());
        }
        let me = self.me.name.clone();
        if self.confirm(&target.name, &[me]) {
            self.disseminate(&target.name);
            // Notify the suspect first, because only the suspect can refute the suspicion.
            self.send(target.clone(), Body::Gossip);
        }
    }

    pub(super) fn start_suspicion(&mut self, name: &Name, suspected_by: &[Name]) {
        let suspicion = Suspicion {
            started: self.now,
            min_timeout: self.scaled(self.tuning.suspicion),
            confirmations_needed: CONFIRMATIONS.min(self.live_count().saturating_sub(2)),
            suspected_by: Vec::new(),
        };
        self.suspicions.insert(name.clone(), suspicion);
        self.confirm(name, suspected_by);
    }

    /// Adds independent suspicions of a member, and returns whether any was added. Duplicates are ignored, as are
    /// suspicions beyond the last confirmation that can shorten the timeout.
    pub(super) fn confirm(&mut self, name: &Name, suspected_by: &[Name]) -> bool {
        let Some(Suspicion { suspected_by: known, .. }) = self.suspicions.get_mut(name) else { return false };
        let before = known.len();
        for node in suspected_by {
            if known.len() <= CONFIRMATIONS && !known.contains(node) {
                known.push(node.clone());
            }
        }
        known.len() > before
    }

    /// Reduces the timeout to its minimum. Another node has declared the member faulty, so no more confirmations
    /// will come.
    pub(super) fn minimize_suspicion_timeout(&mut self, name: &Name) {
        if let Some(suspicion) = self.suspicions.get_mut(name) {
            suspicion.confirmations_needed = 0;
        }
    }

    /// Marks as faulty each member whose suspicion has timed out.
    pub(super) fn expire_suspicions(&mut self) {
        let expired = self.suspicions.iter().filter(|(_, suspicion)| suspicion.deadline() <= self.now);
        let faulty: Vec<_> = expired.filter_map(|(name, _)| self.table.get_live(name).cloned()).collect();
        for suspect in faulty {
            let member = Arc::new(suspect.in_state(State::Faulty));
            self.record(&Update { listed_for: self.tuning.forget_after, ..member.into() });
            self.disseminate(&suspect.name);
        }
    }
}
