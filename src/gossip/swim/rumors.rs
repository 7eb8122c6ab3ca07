//! Dissemination: news rides on every packet, least-told first, until it has surely reached everyone.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Instant;

use super::Swim;
use super::table::digest;
use crate::config::Name;
use crate::gossip::{Body, Packet, Rumor, State};

/// With the largest header and the seal, a packet stays within 1,400 bytes.
const ROOM_FOR_RUMORS: usize = 990;
/// While there is news, it goes to this many members five times per probe interval.
const FANOUT: usize = 3;

/// How often it was told, then how new it is.
type Priority = (u32, Reverse<u64>);

/// The members that there is news of. What is told is always their current record.
pub struct Rumors {
    queue: BTreeMap<Priority, Name>,
    places: BTreeMap<Name, Priority>,
    count: u64,
    next_round: Instant,
}

impl Rumors {
    pub fn new(now: Instant) -> Self {
        Self { queue: BTreeMap::new(), places: BTreeMap::new(), count: 0, next_round: now }
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn next_wake(&self) -> Option<Instant> {
        (!self.is_empty()).then_some(self.next_round)
    }

    pub fn clear(&mut self) {
        self.queue.clear();
        self.places.clear();
    }

    fn put(&mut self, name: Name, priority: Priority) {
        if let Some(old) = self.places.insert(name.clone(), priority) {
            self.queue.remove(&old);
        }
        self.queue.insert(priority, name);
    }

    fn pop(&mut self) -> Option<(Priority, Name)> {
        self.queue.pop_first().inspect(|(_, name)| {
            self.places.remove(name);
        })
    }
}

impl Swim {
    pub(super) fn spread(&mut self, name: &Name) {
        self.rumors.count += 1;
        self.rumors.put(name.clone(), (0, Reverse(self.rumors.count)));
    }

    pub(super) fn spread_rumors(&mut self) {
        if self.rumors.next_wake().is_none_or(|due| due > self.now) {
            return;
        }
        self.rumors.next_round = self.now + self.tuning.probe_interval / 5;
        let listeners = self.table.pick(FANOUT, &mut self.rng);
        if listeners.is_empty() {
            self.rumors.clear();
        }
        for listener in listeners {
            if !self.rumors.is_empty() {
                self.send(listener, Body::Gossip);
            }
        }
    }

    /// A packet with as much news as fits. Whatever is held against the recipient comes first.
    pub(super) fn compose(&mut self, to: &Name, body: Body) -> Packet {
        let accused =
            Some(to).filter(|name| self.table.get(name).is_some_and(|member| member.state != State::Alive));
        let mut rumors = Vec::from_iter(accused.and_then(|name| self.rumor_about(name)));
        let mut room = ROOM_FOR_RUMORS.saturating_sub(rumors.iter().map(Rumor::size).sum());

        // Each node tells a rumor 2·log2(n) times or more, so about one member in n² misses it.
        let tellings = 2 * (self.size().ilog2() + 1);
        let mut again = Vec::new();
        while let Some(((told, age), name)) = self.rumors.pop() {
            let Some(rumor) = self.rumor_about(&name) else { continue };
            let Some(left) = room.checked_sub(rumor.size()) else {
                again.push((name, (told, age)));
                break;
            };
            room = left;
            rumors.push(rumor);
            if told + 1 < tellings {
                again.push((name, (told + 1, age)));
            }
        }
        for (name, priority) in again {
            self.rumors.put(name, priority);
        }
        self.packet(body, rumors)
    }

    pub(super) fn packet(&self, body: Body, rumors: Vec<Rumor>) -> Packet {
        Packet {
            from: self.me.contact(),
            checksum: self.checksum(),
            store: self.me.profile.store.id,
            body,
            rumors,
        }
    }

    pub(super) fn checksum(&self) -> u64 {
        self.table.checksum().wrapping_add(digest(&self.me)) ^ self.damping_checksum()
    }

    pub(super) fn rumor_about(&self, name: &Name) -> Option<Rumor> {
        let is_me = *name == self.me.name;
        let mut rumor = Rumor::from(if is_me { &self.me } else { self.table.get(name)? }.clone());
        rumor.damping = self.flaps.of(name, self.now);
        if let Some(suspicion) = self.suspicions.get(name) {
            rumor.accusers.clone_from(&suspicion.accusers);
        } else if let Some(tombstone) = self.table.tombstone(name) {
            rumor.listed_for = tombstone.listed_until.saturating_duration_since(self.now);
        } else if rumor.member.state == State::Left {
            rumor.listed_for = self.tuning.forget_after;
        }
        Some(rumor)
    }
}
