//! The two commands around each delivery: [`ClaimBatch`] before it, and [`AckBatch`] after it.
//!
//! A batch is recorded in the store before it is sent. The record has three uses:
//! - A pause can tell whether any batch is still in flight.
//! - A key's new owner waits until the old owner's batch has ended.
//! - Events that a dead node may have sent are marked as possible duplicates.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::edit::{Queue, edit};
use super::records::{BatchId, Event, EventHeader, EventState, Grant, IN_FLIGHT, InFlightBatch};
use super::settings::MAX_BATCH_BYTES;
use crate::config::Name;
use crate::ring::Position;
use crate::store::{ApplyContext, Command, Hex, Rows, RowsMut, decode};
use crate::{role, roster, session};

/// Records a batch as in flight, if the node may deliver it.
#[derive(Debug, Serialize, Deserialize)]
pub struct ClaimBatch {
    pub queue: Name,
    pub node: Name,
    /// Identifies this start of the node.
    pub instance: u64,
    /// The id under which the batch is recorded.
    pub ticket: BatchId,
    /// The sequence number and key of each event to claim. Each key's events start from its first waiting event.
    ///
    /// In a serial queue, the store instead claims the same number of events from the head of the queue. In a queue
    /// that conflates by key, the store claims each key's newest event.
    pub wanted: Vec<(u64, Arc<str>)>,
}

/// Why a wanted event was left out of the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Miss {
    /// The consumer should forget the event. Either the event is no longer waiting, or a dead letter blocks it and
    /// a later epoch will find it again.
    Gone,
    /// The consumer should claim the event again later. For example, the key's previous owner still has a batch in
    /// flight, or this batch is full.
    Later,
}

impl Command for ClaimBatch {
    const NAME: &'static str = "take";
    /// The events that were left out, by their index in `wanted`. `None` means that the node may not deliver now.
    type Reply = Option<Vec<(usize, Miss)>>;

    fn flow(&self) -> &str {
        self.queue.as_str()
    }

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<Self::Reply> {
        let claim =
            |queue: &mut Queue<'_>| Ok(if self.is_allowed(queue)? { self.claim(queue)? } else { None });
        Ok(edit(rows, context, &self.queue, claim)?.ok().flatten())
    }
}

impl ClaimBatch {
    /// Whether the grant is still current and no hold applies to the node.
    fn is_allowed(&self, queue: &Queue<'_>) -> io::Result<bool> {
        let metadata = queue.metadata();
        let Grant { queue: id, epoch, fence, session } = self.ticket.grant;
        let is_current = match metadata.settings.leader_role() {
            Some(role) => role::is_granted(queue.rows, role, fence)?,
            None => roster::current_fence(queue.rows)? == fence,
        };
        Ok(is_current
            && (id, epoch) == (metadata.id, metadata.epoch)
            && metadata.lets_deliver(&self.node, self.instance)
            && session::is_open(queue.rows, session)?)
    }

    fn claim(&self, queue: &mut Queue<'_>) -> io::Result<Option<Vec<(usize, Miss)>>> {
        let settings = &queue.metadata().settings;
        let is_serial = settings.is_serial();
        let conflates = settings.conflate;
        // Other queues claim without reading the events, because the fetch that follows finds out which are gone.
        let must_read_rows = is_serial || conflates || settings.ttl.is_some();
        let mut busy = self.busy_keys(queue)?;
        if is_serial && !busy.is_empty() {
            return Ok(None);
        }
        let head = if is_serial { queue.head(self.wanted.len())? } else { Vec::new() };
        let has_more = (head.len() as u64) < queue.counters.count(EventState::Waiting);
        let mut batch = InFlightBatch {
            queue: self.queue.clone(),
            node: self.node.clone(),
            seqs: Vec::new(),
            keys: Vec::new(),
        };
        let mut misses = Vec::new();
        let mut size = 0;
        for (index, (seq, key)) in self.wanted.iter().enumerate() {
            let position = Position::of(queue.metadata().settings.fifo_of(key).as_bytes()).0;
            if busy.contains(&position) {
                misses.push((index, Miss::Later));
                continue;
            }
            let seq = match (is_serial, conflates) {
                (true, _) if index >= head.len() && has_more => {
                    misses.push((index, Miss::Later));
                    continue;
                }
                (true, _) => head.get(index).copied(),
                (_, true) => queue.metadata().newest().get(queue.rows, key)?,
                _ => Some(*seq),
            };
            let miss = match seq {
                Some(seq) if queue.metadata().is_blocked(queue.rows, &queue.counters, key, seq)? => {
                    Some(Miss::Gone)
                }
                Some(seq) if must_read_rows => queue.prepare_claim(seq, &mut size)?,
                Some(_) => None,
                None => Some(Miss::Gone),
            };
            if miss == Some(Miss::Later) {
                // The FIFO's later events must not overtake this event.
                busy.insert(position);
            }
            misses.extend(miss.map(|miss| (index, miss)));
            if miss.is_none() {
                batch.seqs.extend(seq);
                batch.keys.push(position);
            }
        }
        if !batch.seqs.is_empty() {
            batch.keys.dedup();
            IN_FLIGHT.put(queue.rows, self.ticket.key(), &batch);
        }
        Ok(Some(misses))
    }

    /// Returns the positions of the FIFOs that are in flight under an earlier fence. Batches under the same fence
    /// cannot conflict, because each key has one owner under a fence.
    fn busy_keys(&self, queue: &Queue<'_>) -> io::Result<HashSet<u32>> {
        let mut busy = HashSet::new();
        queue.metadata().in_flight_batches().scan(queue.rows, "", |key, row| {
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
    /// Prepares an event to join a batch of `size` bytes, and adds the event's size. Returns the reason if the
    /// event cannot join.
    fn prepare_claim(&mut self, seq: u64, size: &mut usize) -> io::Result<Option<Miss>> {
        let Some(row) = self.waiting_row(seq)? else { return Ok(Some(Miss::Gone)) };
        let EventHeader { key, since, .. } = decode(&row)?;
        if self.is_expired(since) {
            return self.expire(seq).map(|()| Some(Miss::Gone));
        }
        if *size + row.len() > MAX_BATCH_BYTES {
            return Ok(Some(Miss::Later));
        }
        *size += row.len();
        if self.metadata().settings.conflate {
            self.metadata().newest().remove(self.rows, key);
        }
        Ok(None)
    }
}

/// Ends an in-flight batch. Acknowledged events leave the queue, and the others wait again or become dead letters.
///
/// The command does nothing if the batch has already ended, so a late reply acknowledges nothing.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct AckBatch {
    /// The batch's key, from [`BatchId::key`].
    pub flight: String,
    /// Whether the app may have received the batch. If so, the unacknowledged events become possible duplicates.
    pub was_sent: bool,
    pub acknowledged: Vec<u64>,
    /// The events whose failure counts towards `max_attempts`, each with its error.
    pub charged: Vec<(u64, String)>,
    /// The error to show as the queue's `last_error`.
    pub error: Option<String>,
}

impl AckBatch {
    /// Whether the batch has not ended yet, so that this command would have an effect.
    pub fn is_in_flight(&self, rows: &dyn Rows) -> io::Result<bool> {
        IN_FLIGHT.has(rows, &self.flight)
    }
}

impl Command for AckBatch {
    const NAME: &'static str = "finish";
    /// The sequence numbers of the events that became dead letters.
    type Reply = Vec<u64>;

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<Vec<u64>> {
        let Some(batch) = IN_FLIGHT.get(rows, &self.flight)? else { return Ok(Vec::new()) };
        IN_FLIGHT.remove(rows, &self.flight);
        let (id, _) = Hex::split(&self.flight)?;
        let ack = |queue: &mut Queue<'_>| {
            // The queue may have been deleted and created again since the claim.
            if queue.metadata().id != id {
                return Ok(Vec::new());
            }
            queue.acknowledge(&self.acknowledged)?;
            if self.error.is_some() || !self.acknowledged.is_empty() {
                queue.counters.last_error.clone_from(&self.error);
            }
            let mut dead_lettered = Vec::new();
            let has_unacknowledged = batch.seqs.len() > self.acknowledged.len();
            for &seq in batch.seqs.iter().filter(|_| has_unacknowledged) {
                let charge = self.charged.iter().find(|(charged, _)| *charged == seq).map(|(_, error)| error);
                dead_lettered.extend(queue.put_back(seq, self.was_sent, charge)?.then_some(seq));
            }
            Ok(dead_lettered)
        };
        Ok(edit(rows, context, &batch.queue, ack)?.unwrap_or_default())
    }
}

impl Queue<'_> {
    fn acknowledge(&mut self, seqs: &[u64]) -> io::Result<()> {
        let retain = self.metadata().settings.retain;
        let conflates = self.metadata().settings.conflate;
        let now = self.context.now;
        let mut count = 0;
        let mut kept = Vec::new();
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
            let key = self.unique_time_key(now);
            self.metadata().retained_by_time().put(self.rows, key, &kept);
            self.schedule_maintenance(now + retain.0);
        }
        self.counters.totals.delivered += count;
        self.counters.delivering.add(now, count);
        Ok(())
    }

    /// Makes an unacknowledged event wait again. `charge` is the error of a failure that counts as an attempt.
    /// Returns `true` if the event used its last attempt and became a dead letter instead.
    fn put_back(&mut self, seq: u64, was_sent: bool, charge: Option<&String>) -> io::Result<bool> {
        let Some(mut event) = self.withdraw(seq)? else { return Ok(false) };
        if was_sent {
            let past = event.past.get_or_insert_default();
            if let Some(error) = charge {
                past.attempts += 1;
                past.error = Some(error.clone());
                if past.attempts >= self.metadata().settings.max_attempts {
                    return self.add_dead_letter(seq, event).map(|()| true);
                }
            }
        }
        self.enqueue(seq, &event).map(|()| false)
    }
}

/// Returns the commands that end the in-flight batches of closed sessions. The app may have received those batches.
pub fn ack_orphaned_batches(rows: &dyn Rows) -> io::Result<Vec<AckBatch>> {
    let mut acks = Vec::new();
    for key in IN_FLIGHT.keys(rows, "", usize::MAX)? {
        let (_queue_id, rest) = Hex::split(&key)?;
        let (_fence, rest) = Hex::split(rest)?;
        let (session, _) = Hex::split(rest)?;
        if !session::is_open(rows, session)? {
            acks.push(AckBatch { flight: key, was_sent: true, ..AckBatch::default() });
        }
    }
    Ok(acks)
}

/// Returns how many batches of all queues a node is delivering.
pub fn batches_in_flight_on(rows: &dyn Rows, node: &Name) -> io::Result<u64> {
    Ok(IN_FLIGHT.all(rows)?.iter().filter(|(_, batch)| batch.node == *node).count() as u64)
}
