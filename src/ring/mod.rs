//! The consistent-hash ring: which member owns a key, and who is next.
//!
//! A ring is a pure function of its members' names and weights. Join order and CPU play no part, and
//! a join or leave moves only that member's keys.

mod hash;
mod points;
mod sieve;
#[cfg(test)]
mod tests;

pub use hash::fingerprint32;
pub use points::distance;
pub use sieve::Sieve;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crate::config::Name;

/// A key's place on the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position(pub u32);

impl Position {
    pub fn of(key: &[u8]) -> Self {
        Self(fingerprint32(key))
    }
}

#[derive(Debug, Default)]
pub struct Ring {
    /// Names and weights, sorted by name. Lookups answer with indexes into this list.
    members: Vec<(Name, u32)>,
    /// Position and member index. Sorting these breaks ties by name.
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

    /// Like [`Self::new`], but the latest few are remembered, since building one takes a while.
    pub fn shared(mut members: Vec<(Name, u32)>) -> Arc<Self> {
        const REMEMBERED: usize = 8;
        static LATEST: Mutex<VecDeque<Arc<Ring>>> = Mutex::new(VecDeque::new());
        let latest = || LATEST.lock().expect("no holder panics");
        members.sort();
        let known = latest().iter().find(|ring| ring.members == members).cloned();
        known.unwrap_or_else(|| {
            let (ring, mut latest) = (Arc::new(Self::new(members)), latest());
            latest.truncate(REMEMBERED - 1);
            latest.push_front(ring.clone());
            ring
        })
    }

    pub fn members(&self) -> &[(Name, u32)] {
        &self.members
    }

    /// Equal on two nodes when they agree on every key's owner.
    pub fn checksum(&self) -> u32 {
        let listing: String = self.members.iter().map(|(name, weight)| format!("{name}*{weight};")).collect();
        fingerprint32(listing.as_bytes())
    }

    /// Each member's fraction of all positions.
    pub fn shares(&self) -> Vec<f64> {
        let (mut shares, mut previous) =
            (vec![0.0; self.members.len()], self.points.last().map_or(0, |last| last.0));
        for (position, member) in &self.points {
            shares[*member as usize] += f64::from(position.wrapping_sub(previous)) / 2f64.powi(32);
            previous = *position;
        }
        shares
    }

    /// Every member once, the owner first: the order in which they would inherit the key.
    pub fn preference(&self, Position(position): Position) -> impl Iterator<Item = usize> {
        let (before, from) = self.points.split_at(self.points.partition_point(|(at, _)| *at < position));
        // The latest member is kept apart so that asking for the owner alone allocates nothing.
        let (mut latest, mut earlier) = (None, Vec::new());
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

    /// The names of [`Self::preference`].
    pub fn owners(&self, position: Position) -> impl Iterator<Item = &Name> {
        self.preference(position).map(|member| &self.members[member].0)
    }
}
