//! This node's own record: joining, refuting, keeping its name, and leaving.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Effect, Swim};
use crate::gossip::{Body, Contact, Member, Profile, State};

/// How many members hear a goodbye first-hand.
const GOODBYES: usize = 16;

pub struct Identity {
    /// A long stall resets it, so a process that thaws gives way to the one that replaced it.
    pub awake_since: Instant,
    /// While a challenge is out: the highest incarnation of the other process with this node's name.
    rival: Option<u64>,
}

impl Identity {
    pub fn new(awake_since: Instant) -> Self {
        Self { awake_since, rival: None }
    }
}

impl Swim {
    /// Whether this node has seen another's table, with no live namesake in it. Until then it stays at
    /// incarnation 0, which outranks no member, so a node with a taken name never gets any of its keys.
    pub fn has_joined(&self) -> bool {
        self.me.incarnation > 0
    }

    pub(super) fn join(&mut self) {
        if !self.has_joined() && self.identity.rival.is_none() {
            self.outrank(0);
        }
    }

    pub(super) fn describe(&mut self, profile: Profile) {
        if profile != self.me.profile {
            Arc::make_mut(&mut self.me).profile = profile;
            self.republish();
        }
    }

    pub(super) fn leave(&mut self) {
        Arc::make_mut(&mut self.me).state = State::Left;
        self.republish();
        if self.has_joined() {
            for member in self.table.pick(GOODBYES, &mut self.rng) {
                self.spread(&self.me.name.clone());
                self.send(member, Body::Gossip);
            }
        }
    }

    pub(super) fn hear_of_me(&mut self, said: &Member) {
        let is_current = said.incarnation >= self.me.incarnation;
        if self.me.state == State::Left {
            return;
        }
        if said.instance != self.me.instance && said.state.is_live() {
            if is_current {
                self.challenge(said);
            }
        } else if is_current && *said != *self.me {
            if said.state == State::Suspect {
                self.prober.note_trouble();
            }
            self.outrank(said.incarnation);
        } else if said.state != State::Alive {
            // The speaker has missed the refutation.
            self.spread(&said.name);
        }
    }

    /// Another process has this name: usually this node's past self, which will not answer.
    fn challenge(&mut self, rival: &Member) {
        if self.identity.rival.is_none() {
            let packet = self.packet(Body::Challenge { uptime: self.uptime() }, Vec::new());
            self.call(rival.contact(), packet);
        }
        self.identity.rival = self.identity.rival.max(Some(rival.incarnation));
    }

    /// Returns whether the challenger keeps the name. Uptimes are compared, so no clock can mislead.
    pub(super) fn judge_challenge(&mut self, challenger: &Contact, uptime: Duration) -> bool {
        // A restart at the old address ends up challenging itself.
        if challenger.instance == self.me.instance || challenger.name != self.me.name {
            return true;
        }
        let is_elder = (uptime, challenger.instance) > (self.uptime(), self.me.instance);
        if is_elder {
            self.effects.push(Effect::NameTaken { holder: challenger.address });
        }
        is_elder
    }

    pub(super) fn win_challenge(&mut self) {
        if let Some(incarnation) = self.identity.rival.take() {
            self.outrank(incarnation);
        }
    }

    fn republish(&mut self) {
        if self.has_joined() {
            self.outrank(self.me.incarnation);
        } else {
            self.effects.push(Effect::Changed(self.me.name.clone()));
        }
    }

    fn outrank(&mut self, incarnation: u64) {
        let me = Arc::make_mut(&mut self.me);
        me.incarnation = me.incarnation.max(incarnation) + 1;
        let name = me.name.clone();
        self.spread(&name);
        self.effects.push(Effect::Changed(name));
    }

    fn uptime(&self) -> Duration {
        self.now - self.identity.awake_since
    }
}
