//! Anti-entropy. A sync exchanges two nodes' whole tables over TCP. Nodes also keep trying to reconnect to seeds
//! and faulty members, which heals a partition.

use std::net::SocketAddr;

use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, RngExt};

use super::{Effect, Swim};
use crate::config::{Gossip, Name};
use crate::gossip::{Body, Contact, Packet, State};
use crate::runtime::Instant;

/// The most seed addresses that are called after each lookup.
const SEEDS_AT_ONCE: usize = 8;
/// One reconnect round in this many also considers the faulty members that are no longer listed.
const ROUNDS_PER_UNLISTED_RECONNECT: u64 = 5;
/// A ping that only makes contact. No probe has the id 0, so the ack completes no probe.
const RECONNECT_PING: Body = Body::Ping { probe: 0 };

/// The timers for syncs and reconnect rounds.
pub struct Syncs {
    next_periodic: Instant,
    /// Before this time, a mismatch with another node starts no further sync.
    quiet_until: Instant,
    next_reconnect: Instant,
    /// The number of reconnect rounds so far.
    reconnect_rounds: u64,
}

impl Syncs {
    pub fn new(now: Instant, tuning: &Gossip, rng: &mut impl Rng) -> Self {
        let next_periodic = now + tuning.sync_interval.mul_f64(rng.random());
        Self { next_periodic, quiet_until: now, next_reconnect: now, reconnect_rounds: 0 }
    }

    pub fn next_wake(&self) -> Instant {
        self.next_periodic.min(self.next_reconnect)
    }
}

impl Swim {
    /// Runs the periodic sync and the reconnect round, if they are due. A reconnect round also expires tombstones
    /// and reviews flap scores.
    pub(super) fn run_syncs(&mut self) {
        if self.syncs.next_periodic <= self.now {
            let stretch = (self.live_count() as f64 / 16.0).log2().max(1.0);
            self.syncs.next_periodic = self.now + self.tuning.sync_interval.mul_f64(stretch);
            if let Some(partner) = self.table.pick(1, &mut self.rng).pop() {
                self.sync_with(partner);
            }
        }
        if self.syncs.next_reconnect <= self.now {
            self.syncs.next_reconnect = self.now + self.tuning.probe_interval * 2;
            self.effects.extend(self.table.forget(self.now).into_iter().map(Effect::Changed));
            self.reconnect_to_faulty();
            self.review_flaps();
        }
    }

    /// Calls the seeds that are not live members, because they may be on the other side of a partition. A node that
    /// is alone sends a sync, which is how it joins.
    pub(super) fn contact_seeds(&mut self, mut seeds: Vec<SocketAddr>) {
        seeds.retain(|seed| self.table.live().chain([&self.me]).all(|member| member.profile.peer != *seed));
        seeds.shuffle(&mut self.rng);
        for address in seeds.into_iter().take(SEEDS_AT_ONCE) {
            let is_alone = self.live_count() == 1;
            let packet = if is_alone {
                self.whole_table(None, Body::Sync)
            } else {
                self.packet(RECONNECT_PING, Vec::new())
            };
            self.effects.push(Effect::Call { address, name: None, packet });
        }
    }

    /// Starts a sync with the sender of `packet` in either of two cases:
    ///
    /// - The sender is unknown or faulty in this node's table.
    /// - The checksums differ, and neither node has updates left to send.
    pub(super) fn sync_if_out_of_step(&mut self, packet: &Packet) {
        let from = &packet.from;
        if from.name == self.me.name || self.now < self.syncs.quiet_until {
            return;
        }
        let out_of_step = match self.table.get(&from.name).filter(|member| member.instance == from.instance) {
            Some(member) if member.state.is_live() => {
                packet.checksum != self.checksum() && packet.updates.is_empty() && self.updates.is_empty()
            }
            Some(member) => member.state == State::Faulty,
            None => true,
        };
        if out_of_step {
            self.syncs.quiet_until = self.now + self.scaled(self.tuning.probe_interval);
            self.sync_with(from.clone());
        }
    }

    /// Builds a packet with every listed member. The packet also has the partner's own tombstone, even an unlisted
    /// one, so that the partner can refute it.
    pub(super) fn whole_table(&self, partner: Option<&Name>, body: Body) -> Packet {
        let unlisted = partner.filter(|name| self.member(name).is_none());
        let names = self.members().map(|member| &member.name).chain(unlisted);
        self.packet(body, names.filter_map(|name| self.update_about(name)).collect())
    }

    fn sync_with(&mut self, partner: Contact) {
        let packet = self.whole_table(Some(&partner.name), Body::Sync);
        self.call(partner, packet);
    }

    /// Sometimes pings a random faulty member over TCP. The probability is `faulty members / live members`, so the
    /// whole cluster pings each faulty member about once in each round.
    fn reconnect_to_faulty(&mut self) {
        self.syncs.reconnect_rounds += 1;
        let includes_unlisted = self.syncs.reconnect_rounds.is_multiple_of(ROUNDS_PER_UNLISTED_RECONNECT);
        let candidates: Vec<_> =
            self.table.faulty().filter(|dead| dead.is_listed || includes_unlisted).collect();
        if self.rng.random_range(0..self.live_count()) < candidates.len()
            && let Some(contact) = candidates.choose(&mut self.rng).map(|dead| dead.member.contact())
        {
            let packet = self.packet(RECONNECT_PING, Vec::new());
            self.call(contact, packet);
        }
    }
}
