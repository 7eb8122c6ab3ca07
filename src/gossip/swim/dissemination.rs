//! SWIM's infection-style dissemination. Updates are piggybacked on outgoing packets, and the least transmitted
//! updates go first. An update is dropped once it has very probably reached every member.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Swim;
use super::table::digest;
use crate::config::Name;
use crate::gossip::{Body, Packet, State, Update};
use crate::runtime::Instant;

/// The most bytes of updates in one datagram. With the largest header and the seal, the datagram stays within 1,400
/// bytes.
const MAX_PIGGYBACK_SIZE: usize = 990;
/// The number of members that each gossip round sends to. While updates are queued, there are five rounds in each
/// probe interval.
const FANOUT: usize = 3;

/// An update's transmit count, and then its sequence number. The least transmitted update sorts first, and the
/// newest wins a tie.
type Priority = (u32, Reverse<u64>);

/// The members whose records are waiting to be disseminated. The queue holds only names, so a packet always carries
/// the current record.
pub struct UpdateQueue {
    queue: BTreeMap<Priority, Name>,
    /// The inverse of `queue`. A member is queued at most once.
    priorities: BTreeMap<Name, Priority>,
    /// The sequence number of the newest update.
    last_sequence: u64,
    next_round: Instant,
}

impl UpdateQueue {
    pub fn new(now: Instant) -> Self {
        Self { queue: BTreeMap::new(), priorities: BTreeMap::new(), last_sequence: 0, next_round: now }
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn next_wake(&self) -> Option<Instant> {
        (!self.is_empty()).then_some(self.next_round)
    }

    pub fn clear(&mut self) {
        self.queue.clear();
        self.priorities.clear();
    }

    fn put(&mut self, name: Name, priority: Priority) {
        if let Some(old) = self.priorities.insert(name.clone(), priority) {
            self.queue.remove(&old);
        }
        self.queue.insert(priority, name);
    }

    fn pop(&mut self) -> Option<(Priority, Name)> {
        self.queue.pop_first().inspect(|(_, name)| {
            self.priorities.remove(name);
        })
    }
}

impl Swim {
    /// Queues a member's record for dissemination, and resets its transmit count.
    pub(super) fn disseminate(&mut self, name: &Name) {
        self.updates.last_sequence += 1;
        self.updates.put(name.clone(), (0, Reverse(self.updates.last_sequence)));
    }

    /// Sends the queued updates to a few random members, if a gossip round is due.
    pub(super) fn run_gossip_round(&mut self) {
        if self.updates.next_wake().is_none_or(|due| due > self.now) {
            return;
        }
        self.updates.next_round = self.now + self.tuning.probe_interval / 5;
        let recipients = self.table.pick(FANOUT, &mut self.rng);
        if recipients.is_empty() {
            self.updates.clear();
        }
        for recipient in recipients {
            if !self.updates.is_empty() {
                self.send(recipient, Body::Gossip);
            }
        }
    }

    /// Builds a packet with as many updates as fit.
    ///
    /// If the recipient is suspect or dead in this node's table, the recipient's own record goes first so that it
    /// can refute the record. This is Lifeguard's buddy system.
    pub(super) fn packet_with_updates(&mut self, to: &Name, body: Body) -> Packet {
        let must_refute =
            Some(to).filter(|name| self.table.get(name).is_some_and(|member| member.state != State::Alive));
        let mut updates = Vec::from_iter(must_refute.and_then(|name| self.update_about(name)));
        let mut room = MAX_PIGGYBACK_SIZE.saturating_sub(updates.iter().map(Update::size).sum());

        // Each node transmits an update at least 2·log2(n) times, so about one member in n² misses the update.
        let max_transmits = 2 * (self.live_count().ilog2() + 1);
        let mut requeue = Vec::new();
        while let Some(((transmits, sequence), name)) = self.updates.pop() {
            let Some(update) = self.update_about(&name) else { continue };
            let Some(left) = room.checked_sub(update.size()) else {
                requeue.push((name, (transmits, sequence)));
                break;
            };
            room = left;
            updates.push(update);
            if transmits + 1 < max_transmits {
                requeue.push((name, (transmits + 1, sequence)));
            }
        }
        for (name, priority) in requeue {
            self.updates.put(name, priority);
        }
        self.packet(body, updates)
    }

    /// Builds a packet with exactly these updates.
    pub(super) fn packet(&self, body: Body, updates: Vec<Update>) -> Packet {
        Packet {
            from: self.me.contact(),
            checksum: self.checksum(),
            store: self.me.profile.store.id,
            body,
            updates,
        }
    }

    pub(super) fn checksum(&self) -> u64 {
        self.table.checksum().wrapping_add(digest(&self.me)) ^ self.damping_checksum()
    }

    /// Builds an update from a member's current record. The member may be this node, or an unlisted dead member.
    pub(super) fn update_about(&self, name: &Name) -> Option<Update> {
        let is_me = *name == self.me.name;
        let mut update = Update::from(if is_me { &self.me } else { self.table.get(name)? }.clone());
        update.damping = self.flaps.of(name, self.now);
        if let Some(suspicion) = self.suspicions.get(name) {
            update.suspected_by.clone_from(&suspicion.suspected_by);
        } else if let Some(tombstone) = self.table.tombstone(name) {
            update.listed_for = tombstone.listed_until.saturating_duration_since(self.now);
        } else if update.member.state == State::Left {
            update.listed_for = self.tuning.forget_after;
        }
        Some(update)
    }
}
