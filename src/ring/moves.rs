//! Says when any key last moved, with no memory for each key.
//!
//! A key's owner is the member nearest to it. So the key last moved either when that owner joined the ring, or when a
//! nearer member left. Both times are kept for each member. The caller chooses what a time is, such as a fence, and the
//! times must rise.

use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use super::Position;
use super::points::{distance_to_next, points_of};
use crate::config::Name;

/// The most departures that are remembered. A departure matters only while a member that saw it is still in the ring.
const MAX_DEPARTURES: usize = 64;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Moves {
    /// The members of the ring, sorted by name, each with the time at which it joined.
    members: Vec<Change>,
    /// The members that have left, each with the time at which it left, oldest first.
    departures: Vec<Change>,
    /// The time of the latest departure that had to be forgotten. Any key may have moved then.
    pub horizon: u64,
}

/// A member's joining or leaving.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Change {
    name: Name,
    weight: u32,
    at: u64,
    /// The member's points, which are kept so that a lookup takes no lock.
    #[serde(skip)]
    points: OnceLock<Arc<[u32]>>,
}

impl Moves {
    /// Records that the ring has these `members`, sorted by name, from the time `now` on. A member for which
    /// `has_rejoined` is true counts as new even if it was in the last ring.
    pub fn update(&mut self, members: &[(Name, u32)], has_rejoined: impl Fn(&Name) -> bool, now: u64) {
        let mut before = std::mem::take(&mut self.members);
        for (name, weight) in members {
            let is_same = |other: &mut Change| (&other.name, other.weight) == (name, *weight);
            let stayed = before.extract_if(.., is_same).next().filter(|_| !has_rejoined(name));
            self.departures.retain_mut(|departure| !is_same(departure));
            let joined = || Change { name: name.clone(), weight: *weight, at: now, points: OnceLock::new() };
            self.members.push(stayed.unwrap_or_else(joined));
        }
        self.departures.extend(before.into_iter().map(|member| Change { at: now, ..member }));
        let first_joined = self.members.iter().map(|member| member.at).min().unwrap_or(now);
        self.departures.retain(|departure| departure.at > first_joined);
        let excess = self.departures.len().saturating_sub(MAX_DEPARTURES);
        self.horizon =
            self.departures.drain(..excess).map(|departure| departure.at).fold(self.horizon, u64::max);
    }

    /// Returns the key's owner. This takes longer than a lookup in a ring, but needs no ring to be built.
    pub fn owner(&self, key: Position) -> Option<&Name> {
        self.members.iter().min_by_key(|member| member.rank(key)).map(|member| &member.name)
    }

    /// Returns when the key came to `owner`, which must be its owner. Returns `None` if no member has that name.
    pub fn last_move(&self, key: Position, owner: &Name) -> Option<u64> {
        let owner = &self.members[self.members.binary_search_by(|member| member.name.cmp(owner)).ok()?];
        let mut later = self.departures.iter().rev().take_while(|departure| departure.at > owner.at);
        Some(later.find(|departure| departure.rank(key) < owner.rank(key)).unwrap_or(owner).at)
    }
}

impl Change {
    /// The member with the lowest rank owns the key.
    fn rank(&self, key: Position) -> (u32, &Name) {
        (distance_to_next(self.points.get_or_init(|| points_of(&self.name, self.weight)), key), &self.name)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::ring::Ring;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_keys_time_changes_exactly_when_its_owner_does(rings in prop::collection::vec(0..32_u32, 1..25)) {
            let keys = Vec::from_iter((0..40).map(|key: u32| Position::of(&key.to_le_bytes())));
            let mut expected = vec![(None, 0); keys.len()];
            let mut moves = Moves::default();
            for (now, present) in (1..).zip(rings) {
                let names = (0..5).filter(|bit| present >> bit & 1 == 1).map(|bit| format!("n{bit}").parse().unwrap());
                let ring = Ring::shared(names.map(|name| (name, 1)).collect());
                moves.update(ring.members(), |_| false, now);
                for (key, expected) in keys.iter().zip(&mut expected) {
                    let owner = ring.owners(*key).next().cloned();
                    if owner != expected.0 {
                        *expected = (owner.clone(), now);
                    }
                    prop_assert_eq!(moves.owner(*key), owner.as_ref());
                    prop_assert!(owner.is_none_or(|owner| moves.last_move(*key, &owner) == Some(expected.1)));
                }
            }
        }
    }

    #[test]
    fn a_departure_that_is_forgotten_moves_the_horizon() {
        let member = |name: String| (name.parse().unwrap(), 1);
        let mut moves = Moves::default();
        for now in 1..=MAX_DEPARTURES as u64 + 2 {
            assert_eq!(moves.horizon, 0);
            moves.update(&[member("a".into()), member(format!("n{now}"))], |_| false, now);
        }
        assert_eq!((moves.horizon, moves.departures.len()), (2, MAX_DEPARTURES));
    }
}
