//! The two commands around each delivery.
//!
//! A batch is recorded before it is sent. So a pause knows what is in flight, a key's new owner waits for
//! its old one, and whatever a dead node may have sent is marked as a possible duplicate.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::edit::{Queue, edit};
use super::records::{BatchId, Event, EventHeader, EventState, Grant, IN_FLIGHT, InFlightBatch};
use super::settings::MAX_BATCH_SIZE;
use crate::config::Name;
use crate::ring::Position;
use crate::store::{ApplyContext, Command, Hex, Rows, RowsMut, decode};
use crate::{role, roster, session};

#[derive(Debug, Serialize, Deserialize)]
pub struct ClaimBatch {
    pub queue: Name,
    pub node: Name,
    pub instance: u64,
    pub ticket: BatchId,
    /// Sequence numbers and keys, each key's from its first. In a serial queue the store takes as many from
    /// the head instead, and in one that conflates each key's newest.
    pub wanted: Vec<(u64, Arc<str>)>,
}

/// Why a wanted event is not in the flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Miss {
    /// It no longer waits, or will be found again in a later epoch.
    Gone,
    Later,
}

impl Command for ClaimBatch {
    const NAME: &'static str = "take";
    /// The misses by their place in `wanted`, or `None` if the node may not deliver.
    type Reply = Option<Vec<(usize, Miss)>>;

    fn flow(&self) -> &str {
        self.queue.as_str()
    }

    fn apply(self, rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<Self::Reply> {
        let take = |queue: &mut Queue<'_>| Ok(if self.is_allowed(queue)? { self.take(queue)? } else { None });
        Ok(edit(rows, stamp, &self.queue, take)?.ok().flatten())
    }
}

impl ClaimBatch {
    fn is_allowed(&self, queue: &Queue<'_>) -> io::Result<bool> {
        let (metadata, Grant { queue: id, epoch, fence, session }) = (queue.metadata(), self.ticket.grant);
        let is_current = match metadata.settings.leader_of() {
            Some(role) => role::is_granted(queue.rows, role, fence)?,
            None => roster::current_fence(queue.rows)? == fence,
        };
        Ok(is_current
            && (id, epoch) == (metadata.id, metadata.epoch)
            && metadata.lets_deliver(&self.node, self.instance)
            && session::is_open(queue.rows, session)?)
    }

    fn take(&self, queue: &mut Queue<'_>) -> io::Result<Option<Vec<(usize, Miss)>>> {
        let settings = &queue.metadata().settings;
        let (is_serial, conflates) = (settings.is_serial(), settings.conflate);
        // Otherwise no row need be read: fetching finds out what is gone.
        let must_look = is_serial || conflates || settings.ttl.is_some();
        let mut busy = self.busy_keys(queue)?;
        if is_serial && !busy.is_empty() {
            return Ok(None);
        }
        let head = if is_serial { queue.head(self.wanted.len())? } else { Vec::new() };
        let has_more = (head.len() as u64) < queue.counters.count(EventState::Waiting);
        let mut flight = InFlightBatch {
            queue: self.queue.clone(),
            node: self.node.clone(),
            seqs: Vec::new(),
            keys: Vec::new(),
        };
        let (mut misses, mut size) = (Vec::new(), 0);
        for (place, (seq, key)) in self.wanted.iter().enumerate() {
            let position = Position::of(queue.metadata().settings.line_of(key).as_bytes()).0;
            if busy.contains(&position) {
                misses.push((place, Miss::Later));
                continue;
            }
            let seq = match (is_serial, conflates) {
                (true, _) if place >= head.len() && has_more => {
                    misses.push((place, Miss::Later));
                    continue;
                }
                (true, _) => head.get(place).copied(),
                (_, true) => queue.metadata().newest().get(queue.rows, key)?,
                _ => Some(*seq),
            };
            let miss = match seq {
                Some(seq) if queue.metadata().is_blocked(queue.rows, &queue.counters, key, seq)? => {
                    Some(Miss::Gone)
                }
                Some(seq) if must_look => queue.look_at(seq, &mut size)?,
                Some(_) => None,
                None => Some(Miss::Gone),
            };
            if miss == Some(Miss::Later) {
                busy.insert(position);
            }
            misses.extend(miss.map(|miss| (place, miss)));
            if miss.is_none() {
                flight.seqs.extend(seq);
                flight.keys.push(position);
            }
        }
        if !flight.seqs.is_empty() {
            flight.keys.dedup();
            IN_FLIGHT.put(queue.rows, self.ticket.key(), &flight);
        }
        Ok(Some(misses))
    }

    /// Under one fence no two nodes have the same key, so only earlier fences' flights can be in the way.
    fn busy_keys(&self, queue: &Queue<'_>) -> io::Result<HashSet<u32>> {
        let mut busy = HashSet::new();
        queue.metadata().flights().scan(queue.rows, "", |key, row| {
            let is_earlier = Hex::split(key)?.0 < self.ticket.grant.fence;
            if is_earlier {
                busy.extend(decode::<InFlightBatch>(row)?.keys);
            }
            Ok(is_earlier)
        })?;
        Ok(busy)
    }
}

impl Queue<'_> {
    /// Readies the event to join a flight that has `size` bytes so far.
    fn look_at(&mut self, seq: u64, size: &mut usize) -> io::Result<Option<Miss>> {
        let Some(row) = self.waiting_row(seq)? else { return Ok(Some(Miss::Gone)) };
        let EventHeader { key, since, .. } = decode(&row)?;
        if self.is_expired(since) {
            return self.expire(seq).map(|()| Some(Miss::Gone));
        }
        if *size + row.len() > MAX_BATCH_SIZE {
            return Ok(Some(Miss::Later));
        }
        *size += row.len();
        if self.metadata().settings.conflate {
            self.metadata().newest().remove(self.rows, key);
        }
        Ok(None)
    }
}

/// Ends a flight. It does nothing if that has already ended, so a late reply acknowledges nothing.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct AckBatch {
    /// From [`BatchId::key`].
    pub flight: String,
    pub was_sent: bool,
    pub acknowledged: Vec<u64>,
    /// The events that lose an attempt, and why.
    pub charged: Vec<(u64, String)>,
    pub error: Option<String>,
}

impl Command for AckBatch {
    const NAME: &'static str = "finish";
    /// The events that became dead letters.
    type Reply = Vec<u64>;

    fn apply(self, rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<Vec<u64>> {
        let Some(flight) = IN_FLIGHT.get(rows, &self.flight)? else { return Ok(Vec::new()) };
        IN_FLIGHT.remove(rows, &self.flight);
        let (id, _) = Hex::split(&self.flight)?;
        let finish = |queue: &mut Queue<'_>| {
            if queue.metadata().id != id {
                return Ok(Vec::new());
            }
            queue.acknowledge(&self.acknowledged)?;
            if self.error.is_some() || !self.acknowledged.is_empty() {
                queue.counters.last_error.clone_from(&self.error);
            }
            let mut buried = Vec::new();
            for &seq in flight.seqs.iter().filter(|_| flight.seqs.len() > self.acknowledged.len()) {
                let charge = self.charged.iter().find(|(charged, _)| *charged == seq).map(|(_, error)| error);
                buried.extend(queue.put_back(seq, self.was_sent, charge)?.then_some(seq));
            }
            Ok(buried)
        };
        Ok(edit(rows, stamp, &flight.queue, finish)?.unwrap_or_default())
    }
}

impl Queue<'_> {
    fn acknowledge(&mut self, seqs: &[u64]) -> io::Result<()> {
        let (retain, conflates, now) =
            (self.metadata().settings.retain, self.metadata().settings.conflate, self.stamp.now);
        let (mut count, mut kept) = (0, Vec::new());
        for &seq in seqs {
            if retain.is_none() && !conflates {
                count += u64::from(self.dequeue(seq)?.is_some());
            } else if let Some(event) = self.withdraw(seq)? {
                count += 1;
                if retain.is_some() {
                    self.add(EventState::Retained, Hex(seq), &Event { since: now, ..event });
                    kept.push(seq);
                }
            }
        }
        if let Some(retain) = retain.filter(|_| !kept.is_empty()) {
            let key = self.key_at(now);
            self.metadata().retained_by_time().put(self.rows, key, &kept);
            self.maintain_by(now + retain.0);
        }
        self.counters.totals.delivered += count;
        self.counters.delivering.add(now, count);
        Ok(())
    }

    /// Returns whether the event has become a dead letter.
    fn put_back(&mut self, seq: u64, was_sent: bool, charge: Option<&String>) -> io::Result<bool> {
        let Some(mut event) = self.withdraw(seq)? else { return Ok(false) };
        if was_sent {
            let past = event.past.get_or_insert_default();
            if let Some(error) = charge {
                (past.attempts, past.error) = (past.attempts + 1, Some(error.clone()));
                if past.attempts >= self.metadata().settings.max_attempts {
                    return self.bury(seq, event).map(|()| true);
                }
            }
        }
        self.enqueue(seq, &event).map(|()| false)
    }
}

/// Ends the flights of the sessions that have closed.
pub fn orphans(rows: &dyn Rows) -> io::Result<Vec<AckBatch>> {
    let mut orphans = Vec::new();
    for flight in IN_FLIGHT.keys(rows, "", usize::MAX)? {
        let (_, rest) = Hex::split(Hex::split(&flight)?.1)?;
        if !session::is_open(rows, Hex::split(rest)?.0)? {
            orphans.push(AckBatch { flight, was_sent: true, ..AckBatch::default() });
        }
    }
    Ok(orphans)
}
