//! A queue's timed work: delays, expiry, replay and cleanup. Each round does a bounded amount of work, and
//! schedules the next round.

use std::collections::HashSet;
use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::edit::{Queue, edit};
use super::records::{CONTENTS, EventHeader, EventState, id_size};
use crate::config::Name;
use crate::store::{ApplyContext, Command, Hex, RowsMut, Table, decode, set_timer};

const ROWS_PER_ROUND: usize = 1000;
const BYTES_PER_ROUND: usize = 4 << 20;
/// How often a replay checks whether the in-flight batches have ended, in milliseconds.
const IN_FLIGHT_POLL: u64 = 50;
/// The shortest wait for cleanup that is not yet due, in milliseconds. The slack lets one round handle many rows.
const TIMER_SLACK: u64 = 250;

/// Runs one round of every maintenance task of the named queue.
#[derive(Serialize, Deserialize)]
pub struct Maintenance(pub Name);

impl Command for Maintenance {
    const NAME: &'static str = "queue_chores";
    type Reply = ();

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<()> {
        let round = |queue: &mut Queue<'_>| {
            queue.counters.chores_at = None;
            let next_times = [
                queue.admit_delayed()?,
                queue.expire_waiting()?,
                queue.forget_ids()?,
                queue.forget_retained()?,
                queue.gather_replay()?,
            ];
            next_times.into_iter().flatten().for_each(|time| queue.schedule_maintenance(time));
            Ok(())
        };
        edit(rows, context, &self.0, round).map(drop)
    }
}

/// The maintenance tasks. Each task returns the log time at which it next has work, if any.
impl Queue<'_> {
    /// Appends the delayed events that have fallen due to the queue's order.
    fn admit_delayed(&mut self) -> io::Result<Option<u64>> {
        let keys = self.metadata().events(EventState::Delayed).key_page(self.rows, "", ROWS_PER_ROUND)?;
        for key in &keys {
            let (due, _) = Hex::split(key)?;
            if due > self.context.now {
                return Ok(Some(due));
            }
            self.remove_and_decode(EventState::Delayed, key)?.map(|event| self.append(event)).transpose()?;
        }
        Ok(keys.last().map(|_| self.context.now))
    }

    /// Drops the waiting events that have outlived `ttl`.
    fn expire_waiting(&mut self) -> io::Result<Option<u64>> {
        let Some(ttl) = self.metadata().settings.ttl else { return Ok(None) };
        let batches = self.metadata().in_flight_batches().all(self.rows)?;
        let in_flight: HashSet<u64> = batches.into_iter().flat_map(|(_, batch)| batch.seqs).collect();
        let now = self.context.now;
        let mut expired = Vec::new();
        let mut next = u64::MAX;
        let mut count = 0;
        let mut size = 0;
        // This call raises the floor, where the scan starts.
        self.head(1)?;
        let waiting = self.metadata().events(EventState::Waiting);
        waiting.scan(self.rows, Hex(self.counters.floor), |key, row| {
            let seq = Hex::split(key)?.0;
            let EventHeader { since, past, .. } = decode(row)?;
            // An in-flight event schedules its own expiry if it is put back.
            if in_flight.contains(&seq) {
                return Ok(true);
            }
            count += 1;
            size += row.len();
            if self.is_expired(since) {
                expired.push(seq)
            } else {
                next = next.min((since + ttl.0).max(now + TIMER_SLACK))
            }
            // The scan stops at the first unexpired event that has no history, because the later events are
            // younger. An event that was retried or replayed can be younger than the events behind it.
            Ok((self.is_expired(since) || past.is_some()) && count < ROWS_PER_ROUND && size < BYTES_PER_ROUND)
        })?;
        expired.iter().try_for_each(|seq| self.expire(*seq))?;
        let is_cut_short = !expired.is_empty() && (count == ROWS_PER_ROUND || size >= BYTES_PER_ROUND);
        Ok(if is_cut_short { Some(now) } else { Some(next).filter(|next| *next < u64::MAX) })
    }

    /// Forgets the ids that have outlived `id_window`.
    fn forget_ids(&mut self) -> io::Result<Option<u64>> {
        let metadata = self.metadata();
        let seen = self.metadata().seen();
        self.forget(&metadata.seen_by_time(), metadata.settings.id_window.0, |queue, at, id| {
            queue.counters.id_bytes = queue.counters.id_bytes.saturating_sub(id_size(&id));
            if seen.get(queue.rows, &id)?.is_some_and(|(latest, _)| latest == at) {
                seen.remove(queue.rows, id);
            }
            Ok(())
        })
    }

    /// Drops the retained events that have outlived `retain`.
    fn forget_retained(&mut self) -> io::Result<Option<u64>> {
        let metadata = self.metadata();
        let retained = self.metadata().events(EventState::Retained);
        let lifetime = metadata.settings.retain.unwrap_or_default().0;
        self.forget(&metadata.retained_by_time(), lifetime, |queue, at, seq| {
            // A replay may have delivered the event again, in which case a later entry covers it.
            if let Some(row) = retained.raw(queue.rows, Hex(seq))?
                && decode::<EventHeader<'_>>(&row)?.since == at
            {
                queue.remove(EventState::Retained, Hex(seq))?;
                queue.counters.totals.forgotten += 1;
            }
            Ok(())
        })
    }

    /// Removes the entries that have outlived `lifetime` from an index that is sorted by time. Calls `drop_one`
    /// with the time and value of each removed entry.
    fn forget<T: Serialize + DeserializeOwned>(
        &mut self,
        index: &Table<Vec<T>>,
        lifetime: u64,
        mut drop_one: impl FnMut(&mut Self, u64, T) -> io::Result<()>,
    ) -> io::Result<Option<u64>> {
        let now = self.context.now;
        let mut count = 0;
        let mut from = String::new();
        while let Some((key, entries)) = index.page(self.rows, &from, 1)?.pop() {
            let (at, _) = Hex::split(&key)?;
            if at + lifetime > now {
                return Ok(Some((at + lifetime).max(now + TIMER_SLACK)));
            }
            if count >= ROWS_PER_ROUND {
                return Ok(Some(now));
            }
            count += entries.len();
            entries.into_iter().try_for_each(|entry| drop_one(self, at, entry))?;
            index.remove(self.rows, &key);
            from = key;
        }
        Ok(None)
    }

    /// Requeues the next retained events that the replay selects. Nothing is delivered until the replay has
    /// gathered all its events, so each key's events are delivered again in order.
    fn gather_replay(&mut self) -> io::Result<Option<u64>> {
        let Some(mut selection) = self.counters.replay.clone() else { return Ok(None) };
        if !self.metadata().in_flight_batches().keys(self.rows, "", 1)?.is_empty() {
            return Ok(Some(self.context.now + IN_FLIGHT_POLL));
        }
        let mut chosen = Vec::new();
        let mut count = 0;
        let mut size = 0;
        let retained = self.metadata().events(EventState::Retained);
        retained.scan(self.rows, Hex(selection.from_seq), |key, row| {
            let seq = Hex::split(key)?.0;
            let event = decode::<EventHeader<'_>>(row)?;
            if event.time >= selection.from_time && selection.key.as_ref().is_none_or(|key| key == event.key)
            {
                chosen.push(seq);
            }
            selection.from_seq = seq + 1;
            count += 1;
            size += row.len();
            Ok(count < ROWS_PER_ROUND && size < BYTES_PER_ROUND)
        })?;
        for seq in chosen {
            if let Some(mut event) = self.remove_and_decode(EventState::Retained, Hex(seq))? {
                event.past.get_or_insert_default();
                self.requeue(seq, event)?;
                self.counters.totals.replayed += 1;
            }
        }
        if count == 0 {
            self.end_replay();
            return Ok(None);
        }
        self.counters.replay = Some(selection);
        Ok(Some(self.context.now))
    }

    pub fn end_replay(&mut self) {
        self.counters.replay = None;
        self.metadata_mut().replaying_since = None;
        self.next_epoch(None);
    }
}

/// Removes the rows of an old generation or a deleted queue, a bounded number in each round.
#[derive(Serialize, Deserialize)]
pub struct Sweep {
    /// The generation or queue id under which the rows lie.
    owner: u64,
    /// The key at which this round starts.
    from: String,
}

/// Schedules the removal of every row under `owner`, which is a generation or a queue id.
pub fn sweep(rows: &mut dyn RowsMut, context: ApplyContext, owner: u64) {
    set_timer(rows, context.now, owner, &Sweep { owner, from: String::new() });
}

impl Command for Sweep {
    const NAME: &'static str = "queue_sweep";
    type Reply = ();

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<()> {
        let table = CONTENTS.below::<()>(format_args!("{:x}", self.owner));
        let mut keys = table.key_page(rows, &self.from, ROWS_PER_ROUND)?;
        keys.iter().for_each(|key| table.remove(rows, key));
        if let Some(from) = keys.pop() {
            set_timer(rows, context.now, self.owner, &Self { from, ..self });
        }
        Ok(())
    }
}
