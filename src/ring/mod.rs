//! The consistent-hash ring, which decides the owner of each key and the members that would inherit the key.
//!
//! A ring is a pure function of its members' names and weights. It does not depend on the join order or the CPU.
//! When a member joins or leaves, only that member's keys move.

mod arcs;
mod hash;
mod moves;
mod points;
mod sieve;
#[cfg(test)]
mod tests;

pub use arcs::Arcs;
pub use hash::fingerprint32;
pub use moves::Moves;
pub use points::distance;
pub use sieve::Sieve;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crate::config::Name;

/// A key's position on the ring, which is the hash of the key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position(pub u32);

impl Position {
    pub fn of(key: &[u8]) -> Self {
        Self(fingerprint32(key))
    }
}

#[derive(Debug, Default)]
pub struct Ring {
    /// Each member's name and weight, sorted by name. Lookups return indexes into this list.
    members: Vec<(Name, u32)>,
    /// Each point's position and member index, sorted. Points at the same position are therefore in name order.
    points: Vec<(u32, u32)>,
}

impl Ring {
    pub fn new(mut members: Vec<(Name, u32)>) -> Self {
        members.sort();
        let mut points = Vec::new();
        for (index, (name, weight)) in (0..).zip(&members) {
            points.extend(points::points_of(name, *weight).iter().map(|point| (*point, index)));
        }
        points.sort_unstable();
        Self { members, points }
    }

    /// Works like [`Self::new`], but caches the last few rings, because building a ring is slow.
    pub fn shared(mut members: Vec<(Name, u32)>) -> Arc<Self> {
        const CACHE_SIZE: usize = 8;
        static CACHE: Mutex<VecDeque<Arc<Ring>>> = Mutex::new(VecDeque::new());
        let lock_cache = || CACHE.lock().expect("no holder panics");
        members.sort();
        let cached = lock_cache().iter().find(|ring| ring.members == members).cloned();
        cached.unwrap_or_else(|| {
            let ring = Arc::new(Self::new(members));
            let mut cache = lock_cache();
            cache.truncate(CACHE_SIZE - 1);
            cache.push_front(ring.clone());
            ring
        })
    }

    pub fn members(&self) -> &[(Name, u32)] {
        &self.members
    }

    /// Returns a hash of the members and their weights. Nodes with equal checksums agree on every key's owner.
    pub fn checksum(&self) -> u32 {
        let listing: String = self.members.iter().map(|(name, weight)| format!("{name}*{weight};")).collect();
        fingerprint32(listing.as_bytes())
    }

    /// Returns the fraction of all positions that each member owns, in the order of [`Self::members`].
    pub fn shares(&self) -> Vec<f64> {
        let mut shares = vec![0.0; self.members.len()];
        let mut previous = self.points.last().map_or(0, |last| last.0);
        for (position, member) in &self.points {
            shares[*member as usize] += f64::from(position.wrapping_sub(previous)) / 2f64.powi(32);
            previous = *position;
        }
        shares
    }

    /// Returns a key's preference list, as member indexes. The owner comes first, and then each other member in the
    /// order in which it would inherit the key.
    pub fn preference(&self, Position(position): Position) -> impl Iterator<Item = usize> {
        let (before, from) = self.points.split_at(self.points.partition_point(|(at, _)| *at < position));
        // The last member returned is kept outside the vector, so that finding only the owner allocates nothing.
        let mut latest = None;
        let mut earlier = Vec::new();
        from.iter()
            .chain(before)
            .map(|(_, member)| *member as usize)
            .filter(move |member| {
                let is_new = latest != Some(*member) && !earlier.contains(member);
                if is_new {
                    earlier.extend(latest.replace(*member));
                }
                is_new
            })
            .take(self.members.len())
    }

    /// Works like [`Self::preference`], but returns the members' names.
    pub fn owners(&self, position: Position) -> impl Iterator<Item = &Name> {
        self.preference(position).map(|member| &self.members[member].0)
    }
}
