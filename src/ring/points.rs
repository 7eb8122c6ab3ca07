//! Each member's points on the ring. The points are cached, because hashing and sorting them is slow.

use std::sync::{Arc, LazyLock, Mutex};

use super::{Position, fingerprint32};
use crate::config::Name;
use crate::runtime::HashMap;

const POINTS_PER_WEIGHT: u32 = 1024;
/// The cache is cleared once it holds more than this many points, which take 8 MiB.
const MAX_CACHED_POINTS: usize = 2 << 20;

#[derive(Default)]
struct Cache {
    /// The sorted points for each name and weight.
    by_member: HashMap<(Name, u32), Arc<[u32]>>,
    point_count: usize,
}

/// Returns a member's points in ascending order.
pub fn points_of(name: &Name, weight: u32) -> Arc<[u32]> {
    static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(Mutex::default);
    let lock_cache = || CACHE.lock().expect("no holder panics");
    let member = (name.clone(), weight);
    if let Some(points) = lock_cache().by_member.get(&member) {
        return points.clone();
    }
    let point = |i| fingerprint32(format!("{name}#{i}").as_bytes());
    let mut points: Vec<_> = (0..weight * POINTS_PER_WEIGHT).map(point).collect();
    points.sort_unstable();
    let points = Arc::<[u32]>::from(points);
    let mut cache = lock_cache();
    if cache.point_count > MAX_CACHED_POINTS {
        *cache = Cache::default();
    }
    cache.point_count += points.len();
    cache.by_member.insert(member, points.clone());
    points
}

/// Returns the distance from a key to the member's next point, wrapping around the ring.
///
/// In any ring, the key belongs to the member with the smallest distance, and ties go to the first name. So a
/// caller can find one key's owner without building the ring.
pub fn distance(name: &Name, weight: u32, key: Position) -> u32 {
    distance_to_next(&points_of(name, weight), key)
}

/// Returns the distance from the key to the next of `points`, which must be sorted.
pub fn distance_to_next(points: &[u32], Position(key): Position) -> u32 {
    let next = points.get(points.partition_point(|point| *point < key)).or(points.first());
    next.map_or(u32::MAX, |next| next.wrapping_sub(key))
}
