//! This node's record of every other member, live or dead.

use std::collections::BTreeMap;
use std::sync::Arc;

use rand::Rng;
use rand::seq::IndexedRandom;

use crate::config::Name;
use crate::gossip::{Contact, Member, State};
use crate::runtime::Instant;

const MAX_LIVE: usize = 10_000;
const MAX_DEAD: usize = 4096;

#[derive(Default)]
pub struct Table {
    live: BTreeMap<Name, Arc<Member>>,
    /// The keys of `live`, in a form that allows random sampling.
    live_names: Vec<Name>,
    dead: BTreeMap<Name, Tombstone>,
    /// The wrapping sum of the [`digest`] of every member in `live`.
    checksum: u64,
}

/// The record of a faulty or departed member.
///
/// A tombstone is listed until `listed_until`. After that time it is left out of views and syncs. An unlisted
/// tombstone still overrides stale updates, and still gives an address to reconnect to after a long partition.
pub struct Tombstone {
    pub member: Arc<Member>,
    pub listed_until: Instant,
    pub is_listed: bool,
}

/// A member's term in the checksum. The digest omits the state, because a suspicion resolves itself without a sync.
pub fn digest(member: &Member) -> u64 {
    let (incarnation, instance) = member.revision();
    farmhash::fingerprint64([incarnation.to_le_bytes(), instance.to_le_bytes()].as_flattened())
}

impl Table {
    /// A member's record, even if the record is an unlisted tombstone.
    pub fn get(&self, name: &Name) -> Option<&Arc<Member>> {
        self.live.get(name).or_else(|| Some(&self.dead.get(name)?.member))
    }

    pub fn get_live(&self, name: &Name) -> Option<&Arc<Member>> {
        self.live.get(name)
    }

    pub fn get_listed(&self, name: &Name) -> Option<&Arc<Member>> {
        self.live.get(name).or_else(|| Some(&self.dead.get(name).filter(|dead| dead.is_listed)?.member))
    }

    pub fn tombstone(&self, name: &Name) -> Option<&Tombstone> {
        self.dead.get(name)
    }

    pub fn listed(&self) -> impl Iterator<Item = &Arc<Member>> {
        self.live().chain(self.dead.values().filter(|dead| dead.is_listed).map(|dead| &dead.member))
    }

    pub fn live(&self) -> impl Iterator<Item = &Arc<Member>> {
        self.live.values()
    }

    pub fn faulty(&self) -> impl Iterator<Item = &Tombstone> {
        self.dead.values().filter(|dead| dead.member.state == State::Faulty)
    }

    pub fn live_names(&self) -> &[Name] {
        &self.live_names
    }

    pub fn checksum(&self) -> u64 {
        self.checksum
    }

    pub fn is_full(&self) -> bool {
        self.live.len() >= MAX_LIVE
    }

    /// Picks up to `count` distinct live members at random.
    pub fn pick(&self, count: usize, rng: &mut impl Rng) -> Vec<Contact> {
        self.live_names.sample(rng, count).map(|name| self.live[name].contact()).collect()
    }

    pub fn put_live(&mut self, member: Arc<Member>) {
        self.dead.remove(&member.name);
        self.checksum = self.checksum.wrapping_add(digest(&member));
        match self.live.insert(member.name.clone(), member.clone()) {
            Some(old) => self.checksum = self.checksum.wrapping_sub(digest(&old)),
            None => self.live_names.push(member.name.clone()),
        }
    }

    pub fn put_dead(&mut self, tombstone: Tombstone) {
        let name = tombstone.member.name.clone();
        if let Some(old) = self.live.remove(&name) {
            self.checksum = self.checksum.wrapping_sub(digest(&old));
            self.live_names.retain(|live| *live != name);
        }
        self.dead.insert(name, tombstone);
    }

    /// Unlists the tombstones whose time is up, and drops the oldest tombstones beyond [`MAX_DEAD`]. Returns the
    /// names of both kinds.
    pub fn forget(&mut self, now: Instant) -> Vec<Name> {
        let mut forgotten = Vec::new();
        for (name, dead) in
            self.dead.iter_mut().filter(|(_, dead)| dead.is_listed && dead.listed_until <= now)
        {
            dead.is_listed = false;
            forgotten.push(name.clone());
        }
        while self.dead.len() > MAX_DEAD
            && let Some(oldest) = self.dead.values().min_by_key(|dead| dead.listed_until)
        {
            let name = oldest.member.name.clone();
            self.dead.remove(&name);
            forgotten.push(name);
        }
        forgotten
    }
}
