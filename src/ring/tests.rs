use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn ring_of(members: &[(&str, u32)]) -> Ring {
    Ring::new(members.iter().map(|(name, weight)| (name.parse().unwrap(), *weight)).collect())
}

fn owners(ring: &Ring, key: &[u8]) -> Vec<Name> {
    ring.owners(Position::of(key)).cloned().collect()
}

/// The hashes come from Google's C++ FarmHash.
#[test]
fn hashes_and_owners_match_the_reference() {
    let ring = ring_of(&[("n1", 1), ("n2", 1), ("n3", 1), ("n4", 1), ("n5", 1)]);
    for (key, hash, expected) in [
        ("a", 1016544589, "n2 n3 n5"),
        ("42", 3897401646, "n5 n4 n3"),
        ("é", 1973972843, "n3 n4 n5"),
        ("ü1", 3219500232, "n1 n2 n3"),
        ("日", 1307265683, "n5 n4 n2"),
        ("😀", 1664697074, "n1 n5 n4"),
        ("cart", 2963679326, "n4 n3 n1"),
        ("alice", 603346334, "n4 n3 n5"),
        ("user-1234", 365998335, "n1 n3 n2"),
        ("n2#7", 2515278655, "n2 n5 n4"),
        ("aaaaaaaaeoRlaaaa", 1744473819, "n1 n4 n2"),
        ("José Núñez", 1854060461, "n1 n4 n2"),
        ("orders/2026/00017", 502050370, "n1 n2 n4"),
        ("550e8400-e29b-41d4-a716-446655440000", 1851843252, "n2 n4 n1"),
        (&"k".repeat(24), 3328410378, "n5 n3 n1"),
        (&"k".repeat(25), 3202160928, "n1 n3 n5"),
        (&"x".repeat(128), 4173196029, "n5 n2 n4"),
    ] {
        assert_eq!(fingerprint32(key.as_bytes()), hash, "hash of {key}");
        let first_three: Vec<_> = ring.owners(Position(hash)).take(3).map(Name::as_str).collect();
        assert_eq!(first_three.join(" "), expected, "owners of {key}");
    }
}

#[test]
fn the_nearest_member_is_the_owner_that_the_ring_gives() {
    let ring = ring_of(&[("n1", 1), ("n2", 3), ("n3", 1)]);
    let around_points = ring.points.iter().flat_map(|(point, _)| [*point, point.wrapping_add(1)]);
    for position in around_points.chain([0, u32::MAX]).map(Position) {
        let nearest = ring.members().iter().min_by_key(|(name, weight)| distance(name, *weight, position));
        assert_eq!(nearest.map(|(name, _)| name), ring.owners(position).next());
    }
}

#[test]
fn an_empty_ring_has_no_owner() {
    assert!(owners(&Ring::default(), b"key").is_empty());
}

#[test]
fn a_share_follows_its_weight() {
    let ring = ring_of(&[("heavy", 3), ("light", 1)]);
    let heavy = (0..10_000).filter(|key| owners(&ring, format!("{key}").as_bytes())[0].as_str() == "heavy");
    assert!((7_200..7_800).contains(&heavy.count()));
}

#[test]
fn the_checksum_tells_weights_apart() {
    assert_ne!(ring_of(&[("a", 1), ("b", 2)]).checksum(), ring_of(&[("a", 2), ("b", 1)]).checksum());
}

fn shuffled_members() -> impl Strategy<Value = Vec<(Name, u32)>> {
    btree_map("[a-z0-9]{1,12}", 1..3u32, 2..8)
        .prop_map(|members| {
            members.into_iter().map(|(name, weight)| (name.parse().unwrap(), weight)).collect::<Vec<_>>()
        })
        .prop_shuffle()
}

fn keys() -> impl Strategy<Value = Vec<Vec<u8>>> {
    vec(vec(any::<u8>(), 0..40), 100)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn join_order_does_not_matter(members in shuffled_members(), keys in keys()) {
        let reversed = Ring::new(members.iter().rev().cloned().collect());
        let ring = Ring::new(members);
        prop_assert_eq!(ring.checksum(), reversed.checksum());
        for key in keys {
            prop_assert_eq!(owners(&ring, &key), owners(&reversed, &key));
        }
    }

    #[test]
    fn a_sieve_passes_all_that_its_member_owns_and_little_else(members in shuffled_members()) {
        let ring = Ring::new(members);
        let sieve = Sieve::of_member(&ring, 0);
        let owns = |at| ring.preference(Position(at)).next() == Some(0);
        let edges = ring.points.iter().flat_map(|(at, _)| [*at, at.wrapping_add(1)]).chain([0, u32::MAX]);
        let spread = (0..=u32::MAX).step_by(1_000_003);
        prop_assert!(edges.chain(spread.clone()).all(|at| !owns(at) || sieve.passes(Position(at))));
        let false_positives = spread.clone().filter(|at| !owns(*at) && sieve.passes(Position(*at)));
        prop_assert!(false_positives.count() < spread.count() / 20);
    }

    #[test]
    fn a_join_or_leave_moves_only_that_members_keys(members in shuffled_members(), keys in keys()) {
        let with = Ring::new(members.clone());
        let without = Ring::new(members[1..].to_vec());
        for key in keys {
            let mut preference = owners(&with, &key);
            prop_assert_eq!(preference.len(), members.len());
            preference.retain(|name| *name != members[0].0);
            prop_assert_eq!(preference, owners(&without, &key));
        }
    }
}
