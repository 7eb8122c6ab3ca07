//! The time that a suspect has to refute, which shrinks as others confirm the suspicion (Lifeguard).

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Swim;
use crate::config::Name;
use crate::gossip::{Body, Contact, Rumor, State};

/// With this many confirmations, a suspect gets only the shortest time.
const CONFIRMATIONS: usize = 2;
/// With none, it gets this many times as long.
const LONGEST_FACTOR: f64 = 6.0;

pub struct Suspicion {
    started: Instant,
    shortest: Duration,
    /// Fewer than [`CONFIRMATIONS`] in a cluster too small to give them.
    wanted: usize,
    pub accusers: Vec<Name>,
}

impl Suspicion {
    pub fn deadline(&self) -> Instant {
        let confirmations = self.accusers.len().saturating_sub(1);
        if confirmations >= self.wanted {
            return self.started + self.shortest;
        }
        let certainty = (confirmations as f64).ln_1p() / (self.wanted as f64).ln_1p();
        self.started + self.shortest.mul_f64(LONGEST_FACTOR - (LONGEST_FACTOR - 1.0) * certainty)
    }

    pub fn extend(&mut self, by: Duration) {
        self.started += by;
    }
}

impl Swim {
    /// This node's own probe has failed.
    pub(super) fn accuse(&mut self, target: &Contact) {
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
            self.spread(&target.name);
            // The suspect hears first, since only it can refute.
            self.send(target.clone(), Body::Gossip);
        }
    }

    pub(super) fn start_suspicion(&mut self, name: &Name, accusers: &[Name]) {
        let suspicion = Suspicion {
            started: self.now,
            shortest: self.scaled(self.tuning.suspicion),
            wanted: CONFIRMATIONS.min(self.size().saturating_sub(2)),
            accusers: Vec::new(),
        };
        self.suspicions.insert(name.clone(), suspicion);
        self.confirm(name, accusers);
    }

    /// Returns whether any of the accusers is new and still matters.
    pub(super) fn confirm(&mut self, name: &Name, accusers: &[Name]) -> bool {
        let Some(Suspicion { accusers: known, .. }) = self.suspicions.get_mut(name) else { return false };
        let before = known.len();
        for accuser in accusers {
            if known.len() <= CONFIRMATIONS && !known.contains(accuser) {
                known.push(accuser.clone());
            }
        }
        known.len() > before
    }

    /// Another node has given up on the suspect, so no more confirmations will come.
    pub(super) fn hasten_suspicion(&mut self, name: &Name) {
        if let Some(suspicion) = self.suspicions.get_mut(name) {
            suspicion.wanted = 0;
        }
    }

    pub(super) fn expire_suspicions(&mut self) {
        let expired = self.suspicions.iter().filter(|(_, suspicion)| suspicion.deadline() <= self.now);
        let faulty: Vec<_> = expired.filter_map(|(name, _)| self.table.get_live(name).cloned()).collect();
        for suspect in faulty {
            let member = Arc::new(suspect.in_state(State::Faulty));
            self.record(&Rumor { listed_for: self.tuning.forget_after, ..member.into() });
            self.spread(&suspect.name);
        }
    }
}
