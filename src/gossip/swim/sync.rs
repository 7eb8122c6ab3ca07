//! Full exchanges of the table over TCP, and the search for lost members that heals a partition.

use std::net::SocketAddr;
use std::time::Instant;

use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, RngExt};

use super::{Effect, Swim};
use crate::config::{Gossip, Name};
use crate::gossip::{Body, Contact, Packet, State};

/// Tried each time the seeds are resolved.
const SEEDS_AT_ONCE: usize = 8;
/// Members that are no longer listed are looked for in one search of this many.
const SEARCHES_PER_WIDE_SEARCH: u64 = 5;
/// No probe has this id, so its ack settles none.
const KNOCK: Body = Body::Ping { probe: 0 };

pub struct Syncs {
    next_periodic: Instant,
    /// Until then, a disagreement prompts no further sync.
    quiet_until: Instant,
    next_search: Instant,
    searches: u64,
}

impl Syncs {
    pub fn new(now: Instant, tuning: &Gossip, rng: &mut impl Rng) -> Self {
        let next_periodic = now + tuning.sync_interval.mul_f64(rng.random());
        Self { next_periodic, quiet_until: now, next_search: now, searches: 0 }
    }

    pub fn next_wake(&self) -> Instant {
        self.next_periodic.min(self.next_search)
    }
}

impl Swim {
    pub(super) fn run_syncs(&mut self) {
        if self.syncs.next_periodic <= self.now {
            let stretch = (self.size() as f64 / 16.0).log2().max(1.0);
            self.syncs.next_periodic = self.now + self.tuning.sync_interval.mul_f64(stretch);
            if let Some(partner) = self.table.pick(1, &mut self.rng).pop() {
                self.sync_with(partner);
            }
        }
        if self.syncs.next_search <= self.now {
            self.syncs.next_search = self.now + self.tuning.probe_interval * 2;
            self.effects.extend(self.table.forget(self.now).into_iter().map(Effect::Changed));
            self.search_for_the_lost();
            self.review_flaps();
        }
    }

    /// A seed that is not a live member may be in another part of the cluster.
    pub(super) fn contact_seeds(&mut self, mut seeds: Vec<SocketAddr>) {
        seeds.retain(|seed| self.table.live().chain([&self.me]).all(|member| member.profile.peer != *seed));
        seeds.shuffle(&mut self.rng);
        for address in seeds.into_iter().take(SEEDS_AT_ONCE) {
            let is_alone = self.size() == 1;
            let packet =
                if is_alone { self.whole_table(None, Body::Sync) } else { self.packet(KNOCK, Vec::new()) };
            self.effects.push(Effect::Call { address, name: None, packet });
        }
    }

    /// Syncs with a sender that is not live here, or that disagrees when neither has news left to tell.
    pub(super) fn sync_if_out_of_step(&mut self, packet: &Packet) {
        let from = &packet.from;
        if from.name == self.me.name || self.now < self.syncs.quiet_until {
            return;
        }
        let out_of_step = match self.table.get(&from.name).filter(|member| member.instance == from.instance) {
            Some(member) if member.state.is_live() => {
                packet.checksum != self.checksum() && packet.rumors.is_empty() && self.rumors.is_empty()
            }
            Some(member) => member.state == State::Faulty,
            None => true,
        };
        if out_of_step {
            self.syncs.quiet_until = self.now + self.scaled(self.tuning.probe_interval);
            self.sync_with(from.clone());
        }
    }

    /// With the partner's own tombstone, even one that is no longer listed, so that it can refute it.
    pub(super) fn whole_table(&self, partner: Option<&Name>, body: Body) -> Packet {
        let unlisted = partner.filter(|name| self.member(name).is_none());
        let names = self.members().map(|member| &member.name).chain(unlisted);
        self.packet(body, names.filter_map(|name| self.rumor_about(name)).collect())
    }

    fn sync_with(&mut self, partner: Contact) {
        let packet = self.whole_table(Some(&partner.name), Body::Sync);
        self.call(partner, packet);
    }

    /// The odds are set so that the whole cluster knocks about once per lost member and search.
    fn search_for_the_lost(&mut self) {
        self.syncs.searches += 1;
        let is_wide = self.syncs.searches.is_multiple_of(SEARCHES_PER_WIDE_SEARCH);
        let lost: Vec<_> = self.table.faulty().filter(|dead| dead.is_listed || is_wide).collect();
        if self.rng.random_range(0..self.size()) < lost.len()
            && let Some(contact) = lost.choose(&mut self.rng).map(|dead| dead.member.contact())
        {
            let packet = self.packet(KNOCK, Vec::new());
            self.call(contact, packet);
        }
    }
}
