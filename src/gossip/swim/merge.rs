//! Merges the updates from other nodes into this node's table.

use std::sync::Arc;
use std::time::Duration;

use super::table::Tombstone;
use super::{Effect, Swim};
use crate::config::Name;
use crate::gossip::{Body, Member, Packet, State, Update};

impl Swim {
    /// Merges a packet's updates, and queues the new ones for dissemination. A node that knows no store adopts the
    /// sender's store.
    pub(super) fn merge_packet(&mut self, packet: &Packet) {
        if packet.from.instance == self.me.instance {
            // One of the seeds is this node's own address.
            return;
        }
        if self.me.profile.store.id == 0 && packet.store != 0 {
            let mut profile = self.me.profile.clone();
            profile.store.id = packet.store;
            self.set_profile(profile);
        }
        let is_whole_table = matches!(packet.body, Body::Sync | Body::SyncReply);
        let store = self.me.profile.store.id;
        let fits_our_store = |update: &&Update| [0, store].contains(&update.member.profile.store.id);
        for update in packet.updates.iter().filter(fits_our_store) {
            if update.member.name == self.me.name {
                self.on_update_about_me(&update.member);
            } else if self.merge(update) {
                // A joining node does not disseminate the table that it receives, because the cluster already knows
                // it.
                if self.has_joined() || packet.body != Body::SyncReply {
                    self.disseminate(&update.member.name);
                }
            } else if is_whole_table {
                self.send_tombstone(&update.member);
            }
            if self.member(&update.member.name).is_some()
                && self.merge_damping(&update.member.name, update.damping)
            {
                self.disseminate(&update.member.name);
            }
        }
        if is_whole_table { self.join() } else { self.sync_if_out_of_step(packet) }
    }

    pub(super) fn is_of_other_store(&self, packet: &Packet) -> bool {
        let ours = self.me.profile.store.id;
        let theirs = packet.store;
        ours != 0 && theirs != 0 && ours != theirs
    }

    /// Merges an update about another member. Returns whether this node should disseminate the result.
    fn merge(&mut self, update: &Update) -> bool {
        let member = &update.member;
        let Some(known) = self.table.get(&member.name).cloned() else {
            if member.state.is_live() && self.table.is_full() {
                return false;
            }
            self.record(update);
            return member.state.is_live();
        };
        if known.state == State::Suspect
            && member.state == State::Suspect
            && member.revision() == known.revision()
        {
            return self.confirm(&member.name, &update.suspected_by);
        }
        // A process that has not joined never replaces another process, even if that process has not joined either.
        let is_premature = member.incarnation == 0 && member.instance != known.instance;
        if !member.overrides(&known) || is_premature {
            return false;
        }
        match (known.state, member.state) {
            (_, State::Alive) | (State::Alive | State::Suspect, State::Suspect | State::Left) => {
                self.record(update);
                true
            }
            (State::Alive | State::Suspect, State::Faulty) => {
                self.on_faulty_update(&known, update);
                false
            }
            // Only an alive update, which the member itself originates, revives a dead member.
            (State::Faulty | State::Left, State::Suspect) => false,
            (State::Faulty | State::Left, State::Faulty | State::Left) => {
                self.record(update);
                member.state == State::Left
            }
        }
    }

    /// Handles another node's claim that a member is faulty, when the member is live in this node's table.
    ///
    /// The sender may be the unhealthy node, so the claim is not accepted. If this node already suspects the
    /// member, the suspicion timeout drops to its minimum. Otherwise this node forwards the claim to the member and
    /// probes the member.
    fn on_faulty_update(&mut self, known: &Member, update: &Update) {
        if known.state == State::Suspect && known.revision() == update.member.revision() {
            self.minimize_suspicion_timeout(&known.name);
        } else {
            if known.revision() != update.member.revision() {
                self.record(&Arc::new(update.member.in_state(known.state)).into());
            }
            self.send_to_subject(update.clone());
            self.probe_now(&known.name);
        }
    }

    /// Sends a member its own tombstone, when another node lists the member as alive. A member that is running will
    /// refute the tombstone.
    fn send_tombstone(&mut self, member: &Member) {
        if member.state == State::Alive
            && self.table.tombstone(&member.name).is_some()
            && let Some(tombstone) = self.update_about(&member.name)
        {
            let packet = self.packet(Body::Gossip, vec![tombstone]);
            self.effects.push(Effect::Send(member.contact(), packet));
        }
    }

    /// Sends an update to the member that it describes, so that the member can refute it.
    pub(super) fn send_to_subject(&mut self, update: Update) {
        let subject = update.member.contact();
        let packet = self.packet(Body::Gossip, vec![update]);
        self.effects.push(Effect::Send(subject, packet));
    }

    /// Stores another member's record, and starts or ends its suspicion timer. Every change to such a record goes
    /// through this method.
    pub(super) fn record(&mut self, update: &Update) {
        let member = update.member.clone();
        let name = &update.member.name;
        self.score_change(&member);
        self.suspicions.remove(name);
        if member.state.is_live() {
            if self.table.get_live(name).is_none() {
                self.prober.add_to_round(name.clone(), &mut self.rng);
            }
            self.table.put_live(member);
        } else {
            let listed_for = update.listed_for.min(self.tuning.forget_after);
            let is_listed = listed_for > Duration::ZERO;
            self.table.put_dead(Tombstone { member, listed_until: self.now + listed_for, is_listed });
        }
        if update.member.state == State::Suspect {
            self.start_suspicion(name, &update.suspected_by);
        }
        self.effects.push(Effect::Changed(name.clone()));
    }

    /// Marks a dead member as left and unlisted, because an operator says that it will not return. Nodes then stop
    /// trying to reconnect to the member.
    pub(super) fn forget(&mut self, name: &Name) {
        if let Some(dead) = self.table.tombstone(name) {
            let member =
                Member { incarnation: dead.member.incarnation + 1, ..dead.member.in_state(State::Left) };
            self.record(&Arc::new(member).into());
            self.disseminate(name);
        }
    }

    /// Replaces every live member with an unlisted tombstone, after a stall of at least `forget_after`.
    ///
    /// During such a stall a member may have died and been forgotten, and gossip from this node's table would
    /// revive it. The members that are still running will refute their tombstones.
    pub(super) fn distrust_table(&mut self) {
        let tombstones: Vec<_> =
            self.table.live().map(|member| Arc::new(member.in_state(State::Faulty))).collect();
        for member in tombstones {
            self.record(&member.into());
        }
        self.updates.clear();
    }
}
