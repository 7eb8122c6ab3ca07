//! This node's own record: joining, refuting suspicions, resolving name conflicts, and leaving.

use std::sync::Arc;
use std::time::Duration;

use super::{Effect, Swim};
use crate::gossip::{Body, Contact, Member, Profile, State};
use crate::runtime::Instant;

/// How many members a leaving node notifies directly.
const LEAVE_FANOUT: usize = 16;

/// The state that decides which of two processes keeps a name.
pub struct Identity {
    /// The start of this process's uptime. A long stall resets the time, so a process that resumes after a freeze
    /// yields to its replacement.
    pub awake_since: Instant,
    /// The highest known incarnation of the other process with this node's name. It is `Some` only while a
    /// challenge is in flight.
    rival: Option<u64>,
}

impl Identity {
    pub fn new(awake_since: Instant) -> Self {
        Self { awake_since, rival: None }
    }
}

impl Swim {
    /// Whether this node has joined: it has merged another node's table, and has won any conflict over its name.
    ///
    /// Until then the node stays at incarnation 0, which overrides no other process. So a node whose name is taken
    /// never receives the keys of the name's holder.
    pub fn has_joined(&self) -> bool {
        self.me.incarnation > 0
    }

    /// Marks this node as joined after a sync, unless a challenge is in flight.
    pub(super) fn join(&mut self) {
        if !self.has_joined() && self.identity.rival.is_none() {
            self.raise_incarnation_above(0);
        }
    }

    pub(super) fn set_profile(&mut self, profile: Profile) {
        if profile != self.me.profile {
            Arc::make_mut(&mut self.me).profile = profile;
            self.republish();
        }
    }

    pub(super) fn leave(&mut self) {
        Arc::make_mut(&mut self.me).state = State::Left;
        self.republish();
        if self.has_joined() {
            for member in self.table.pick(LEAVE_FANOUT, &mut self.rng) {
                self.disseminate(&self.me.name.clone());
                self.send(member, Body::Gossip);
            }
        }
    }

    /// Handles an update about this node's name. The node challenges another live process that has the name, and
    /// refutes any other record that could override its own.
    pub(super) fn on_update_about_me(&mut self, record: &Member) {
        let is_current = record.incarnation >= self.me.incarnation;
        if self.me.state == State::Left {
            return;
        }
        if record.instance != self.me.instance && record.state.is_live() {
            if is_current {
                self.challenge(record);
            }
        } else if is_current && *record != *self.me {
            if record.state == State::Suspect {
                self.prober.raise_health_multiplier();
            }
            self.refutations +=
                u64::from(record.instance == self.me.instance && record.state != State::Alive);
            self.raise_incarnation_above(record.incarnation);
        } else if record.state != State::Alive {
            // The sender has missed this node's refutation, so spread the refutation again.
            self.disseminate(&record.name);
        }
    }

    /// Challenges another process that has this node's name. The rival is usually this node's previous process,
    /// which will not answer.
    fn challenge(&mut self, rival: &Member) {
        if self.identity.rival.is_none() {
            let packet = self.packet(Body::Challenge { uptime: self.uptime() }, Vec::new());
            self.call(rival.contact(), packet);
        }
        self.identity.rival = self.identity.rival.max(Some(rival.incarnation));
    }

    /// Returns whether the challenger keeps the name. The comparison uses uptimes, so clock skew cannot affect the
    /// result.
    pub(super) fn on_challenge(&mut self, challenger: &Contact, uptime: Duration) -> bool {
        // A node that restarts at its old address sends the challenge to itself.
        if challenger.instance == self.me.instance || challenger.name != self.me.name {
            return true;
        }
        let is_older = (uptime, challenger.instance) > (self.uptime(), self.me.instance);
        if is_older {
            self.effects.push(Effect::NameTaken { holder: challenger.address });
        }
        is_older
    }

    /// Ends the challenge in flight, if there is one, by overriding the rival's record.
    pub(super) fn win_challenge(&mut self) {
        if let Some(incarnation) = self.identity.rival.take() {
            self.raise_incarnation_above(incarnation);
        }
    }

    /// Publishes a change to this node's record. Before the node has joined, the change is only reported locally.
    fn republish(&mut self) {
        if self.has_joined() {
            self.raise_incarnation_above(self.me.incarnation);
        } else {
            self.effects.push(Effect::Changed(self.me.name.clone()));
        }
    }

    /// Raises this node's incarnation above both its current value and `incarnation`, and disseminates the new
    /// record.
    fn raise_incarnation_above(&mut self, incarnation: u64) {
        let me = Arc::make_mut(&mut self.me);
        me.incarnation = me.incarnation.max(incarnation) + 1;
        let name = me.name.clone();
        self.disseminate(&name);
        self.effects.push(Effect::Changed(name));
    }

    fn uptime(&self) -> Duration {
        self.now - self.identity.awake_since
    }
}
