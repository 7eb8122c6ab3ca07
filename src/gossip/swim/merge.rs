//! Decides what to believe of what other nodes say.

use std::sync::Arc;
use std::time::Duration;

use super::table::Tombstone;
use super::{Effect, Swim};
use crate::config::Name;
use crate::gossip::{Body, Member, Packet, Rumor, State};

impl Swim {
    pub(super) fn hear(&mut self, packet: &Packet) {
        if packet.from.instance == self.me.instance {
            return; // A seed that names this node.
        }
        if self.me.profile.store.id == 0 && packet.store != 0 {
            let mut profile = self.me.profile.clone();
            profile.store.id = packet.store;
            self.describe(profile);
        }
        let is_whole_table = matches!(packet.body, Body::Sync | Body::SyncReply);
        let store = self.me.profile.store.id;
        for rumor in packet.rumors.iter().filter(|rumor| [0, store].contains(&rumor.member.profile.store.id))
        {
            if rumor.member.name == self.me.name {
                self.hear_of_me(&rumor.member);
            } else if self.merge(rumor) {
                // What a joiner is told is news to nobody else.
                if self.has_joined() || packet.body != Body::SyncReply {
                    self.spread(&rumor.member.name);
                }
            } else if is_whole_table {
                self.invite_back(&rumor.member);
            }
            if self.member(&rumor.member.name).is_some()
                && self.merge_damping(&rumor.member.name, rumor.damping)
            {
                self.spread(&rumor.member.name);
            }
        }
        if is_whole_table { self.join() } else { self.sync_if_out_of_step(packet) }
    }

    pub(super) fn is_of_other_store(&self, packet: &Packet) -> bool {
        let (ours, theirs) = (self.me.profile.store.id, packet.store);
        ours != 0 && theirs != 0 && ours != theirs
    }

    /// Returns whether the rumor was news that is worth passing on.
    fn merge(&mut self, rumor: &Rumor) -> bool {
        let member = &rumor.member;
        let Some(known) = self.table.get(&member.name).cloned() else {
            if member.state.is_live() && self.table.is_full() {
                return false;
            }
            self.record(rumor);
            return member.state.is_live();
        };
        if known.state == State::Suspect
            && member.state == State::Suspect
            && member.edition() == known.edition()
        {
            return self.confirm(&member.name, &rumor.accusers);
        }
        // A process that has not joined yet displaces nobody, not even one that is only just joining.
        let is_premature = member.incarnation == 0 && member.instance != known.instance;
        if !member.outranks(&known) || is_premature {
            return false;
        }
        match (known.state, member.state) {
            (_, State::Alive) | (State::Alive | State::Suspect, State::Suspect | State::Left) => {
                self.record(rumor);
                true
            }
            (State::Alive | State::Suspect, State::Faulty) => {
                self.weigh_verdict(&known, rumor);
                false
            }
            // Only its own word brings a dead member back.
            (State::Faulty | State::Left, State::Suspect) => false,
            (State::Faulty | State::Left, State::Faulty | State::Left) => {
                self.record(rumor);
                member.state == State::Left
            }
        }
    }

    /// Another node has declared faulty a member that is live here. That node may be the one at fault.
    fn weigh_verdict(&mut self, known: &Member, verdict: &Rumor) {
        if known.state == State::Suspect && known.edition() == verdict.member.edition() {
            self.hasten_suspicion(&known.name);
        } else {
            if known.edition() != verdict.member.edition() {
                self.record(&Arc::new(verdict.member.in_state(known.state)).into());
            }
            self.tell(verdict.clone());
            self.doubt(&known.name);
        }
    }

    /// Another node holds live a member that is dead here. If it lives, it will refute the tombstone.
    fn invite_back(&mut self, member: &Member) {
        if member.state == State::Alive
            && self.table.tombstone(&member.name).is_some()
            && let Some(tombstone) = self.rumor_about(&member.name)
        {
            let packet = self.packet(Body::Gossip, vec![tombstone]);
            self.effects.push(Effect::Send(member.contact(), packet));
        }
    }

    /// Lets a member know what is being said of it.
    pub(super) fn tell(&mut self, rumor: Rumor) {
        let subject = rumor.member.contact();
        let packet = self.packet(Body::Gossip, vec![rumor]);
        self.effects.push(Effect::Send(subject, packet));
    }

    /// The one place where another member's record changes.
    pub(super) fn record(&mut self, rumor: &Rumor) {
        let (member, name) = (rumor.member.clone(), &rumor.member.name);
        self.score_change(&member);
        self.suspicions.remove(name);
        if member.state.is_live() {
            if self.table.get_live(name).is_none() {
                self.prober.add_to_round(name.clone(), &mut self.rng);
            }
            self.table.put_live(member);
        } else {
            let listed_for = rumor.listed_for.min(self.tuning.forget_after);
            let is_listed = listed_for > Duration::ZERO;
            self.table.put_dead(Tombstone { member, listed_until: self.now + listed_for, is_listed });
        }
        if rumor.member.state == State::Suspect {
            self.start_suspicion(name, &rumor.accusers);
        }
        self.effects.push(Effect::Changed(name.clone()));
    }

    /// An operator says that a dead member will not return, so it is no longer listed or looked for.
    pub(super) fn forget(&mut self, name: &Name) {
        if let Some(dead) = self.table.tombstone(name) {
            let member =
                Member { incarnation: dead.member.incarnation + 1, ..dead.member.in_state(State::Left) };
            self.record(&Arc::new(member).into());
            self.spread(name);
        }
    }

    /// After a stall so long that the others may have forgotten members that are live here, nothing in
    /// the table can be passed on. Those that still live will refute their tombstones.
    pub(super) fn distrust_table(&mut self) {
        let tombstones: Vec<_> =
            self.table.live().map(|member| Arc::new(member.in_state(State::Faulty))).collect();
        for member in tombstones {
            self.record(&member.into());
        }
        self.rumors.clear();
    }
}
