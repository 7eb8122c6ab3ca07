//! Each member's points on the ring. They are remembered, since hashing and sorting them takes a while.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex};

use super::{Position, fingerprint32};
use crate::config::Name;

const POINTS_PER_WEIGHT: u32 = 1024;
/// All are forgotten once there are this many points, which take 8 MiB.
const MAX_REMEMBERED: usize = 2 << 20;

#[derive(Default)]
struct Remembered {
    by_member: HashMap<(Name, u32), Arc<[u32]>>,
    count: usize,
}

/// In rising order.
pub fn points_of(name: &Name, weight: u32) -> Arc<[u32]> {
    static REMEMBERED: LazyLock<Mutex<Remembered>> = LazyLock::new(Mutex::default);
    let (remembered, member) = (|| REMEMBERED.lock().expect("no holder panics"), (name.clone(), weight));
    if let Some(points) = remembered().by_member.get(&member) {
        return points.clone();
    }
    let point = |i| fingerprint32(format!("{name}#{i}").as_bytes());
    let mut points: Vec<_> = (0..weight * POINTS_PER_WEIGHT).map(point).collect();
    points.sort_unstable();
    let (points, mut remembered) = (Arc::<[u32]>::from(points), remembered());
    if remembered.count > MAX_REMEMBERED {
        *remembered = Remembered::default();
    }
    remembered.count += points.len();
    remembered.by_member.insert(member, points.clone());
    points
}

/// How far it is from the key to the member's next point. In any ring the key belongs to the nearest member, and
/// among equally near ones to the first by name. So one key's owner can be found without building the ring.
pub fn distance(name: &Name, weight: u32, Position(key): Position) -> u32 {
    let points = points_of(name, weight);
    let next = points.get(points.partition_point(|point| *point < key)).or(points.first());
    next.map_or(u32::MAX, |next| next.wrapping_sub(key))
}
