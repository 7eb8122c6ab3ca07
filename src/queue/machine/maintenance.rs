//! What falls due in a queue. Each round does a bounded amount, and plans the next.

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
/// Milliseconds between looks at something that waits for a flight to end.
const FLIGHT_POLL: u64 = 50;
/// What needs no punctuality is gathered for this many milliseconds.
const SLACK: u64 = 250;

#[derive(Serialize, Deserialize)]
pub struct Maintenance(pub Name);

impl Command for Maintenance {
    const NAME: &'static str = "queue_chores";
    type Reply = ();

    fn apply(self, rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<()> {
        let round = |queue: &mut Queue<'_>| {
            queue.counters.chores_at = None;
            let next = [
                queue.admit_delayed()?,
                queue.expire_waiting()?,
                queue.forget_ids()?,
                queue.forget_retained()?,
                queue.gather_replay()?,
            ];
            next.into_iter().flatten().for_each(|time| queue.maintain_by(time));
            Ok(())
        };
        edit(rows, stamp, &self.0, round).map(drop)
    }
}

/// Each chore returns when it next has work.
impl Queue<'_> {
    fn admit_delayed(&mut self) -> io::Result<Option<u64>> {
        let keys = self.metadata().pile(EventState::Delayed).some_keys(self.rows, "", ROWS_PER_ROUND)?;
        for key in &keys {
            let (due, _) = Hex::split(key)?;
            if due > self.stamp.now {
                return Ok(Some(due));
            }
            self.pull(EventState::Delayed, key)?.map(|event| self.append(event)).transpose()?;
        }
        Ok(keys.last().map(|_| self.stamp.now))
    }

    fn expire_waiting(&mut self) -> io::Result<Option<u64>> {
        let Some(ttl) = self.metadata().settings.ttl else { return Ok(None) };
        let flights = self.metadata().flights().all(self.rows)?;
        let flying: HashSet<u64> = flights.into_iter().flat_map(|(_, flight)| flight.seqs).collect();
        let (now, mut expired, mut next, mut count, mut size) = (self.stamp.now, Vec::new(), u64::MAX, 0, 0);
        self.head(1)?;
        self.metadata().pile(EventState::Waiting).scan(self.rows, Hex(self.counters.floor), |key, row| {
            let (seq, EventHeader { since, past, .. }) = (Hex::split(key)?.0, decode(row)?);
            // What is in flight plans its own expiry, if it comes back.
            if flying.contains(&seq) {
                return Ok(true);
            }
            (count, size) = (count + 1, size + row.len());
            if self.is_expired(since) {
                expired.push(seq)
            } else {
                next = next.min((since + ttl.0).max(now + SLACK))
            }
            // Only one that was retried or replayed can be younger than those behind it.
            Ok((self.is_expired(since) || past.is_some()) && count < ROWS_PER_ROUND && size < BYTES_PER_ROUND)
        })?;
        expired.iter().try_for_each(|seq| self.expire(*seq))?;
        let is_cut_short = !expired.is_empty() && (count == ROWS_PER_ROUND || size >= BYTES_PER_ROUND);
        Ok(if is_cut_short { Some(now) } else { Some(next).filter(|next| *next < u64::MAX) })
    }

    fn forget_ids(&mut self) -> io::Result<Option<u64>> {
        let (metadata, seen) = (self.metadata(), self.metadata().seen());
        self.forget(&metadata.seen_by_time(), metadata.settings.id_window.0, |queue, at, id| {
            queue.counters.id_bytes = queue.counters.id_bytes.saturating_sub(id_size(&id));
            if seen.get(queue.rows, &id)?.is_some_and(|(latest, _)| latest == at) {
                seen.remove(queue.rows, id);
            }
            Ok(())
        })
    }

    fn forget_retained(&mut self) -> io::Result<Option<u64>> {
        let (metadata, retained) = (self.metadata(), self.metadata().pile(EventState::Retained));
        let lifetime = metadata.settings.retain.unwrap_or_default().0;
        self.forget(&metadata.retained_by_time(), lifetime, |queue, at, seq| {
            // A replay may have delivered it again since.
            if let Some(row) = retained.raw(queue.rows, Hex(seq))?
                && decode::<EventHeader<'_>>(&row)?.since == at
            {
                queue.remove(EventState::Retained, Hex(seq))?;
                queue.counters.totals.forgotten += 1;
            }
            Ok(())
        })
    }

    /// Calls `drop_one` for each entry of an index by time that has outlived `lifetime`.
    fn forget<T: Serialize + DeserializeOwned>(
        &mut self,
        index: &Table<Vec<T>>,
        lifetime: u64,
        mut drop_one: impl FnMut(&mut Self, u64, T) -> io::Result<()>,
    ) -> io::Result<Option<u64>> {
        let (now, mut count, mut from) = (self.stamp.now, 0, String::new());
        while let Some((key, entries)) = index.page(self.rows, &from, 1)?.pop() {
            let (at, _) = Hex::split(&key)?;
            if at + lifetime > now {
                return Ok(Some((at + lifetime).max(now + SLACK)));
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

    /// Nothing is delivered meanwhile, so each key's events come again in their order.
    fn gather_replay(&mut self) -> io::Result<Option<u64>> {
        let Some(mut selection) = self.counters.replay.clone() else { return Ok(None) };
        if !self.metadata().flights().keys(self.rows, "", 1)?.is_empty() {
            return Ok(Some(self.stamp.now + FLIGHT_POLL));
        }
        let (mut chosen, mut count, mut size) = (Vec::new(), 0, 0);
        self.metadata().pile(EventState::Retained).scan(self.rows, Hex(selection.from_seq), |key, row| {
            let (seq, event) = (Hex::split(key)?.0, decode::<EventHeader<'_>>(row)?);
            if event.time >= selection.from_time && selection.key.as_ref().is_none_or(|key| key == event.key)
            {
                chosen.push(seq);
            }
            (selection.from_seq, count, size) = (seq + 1, count + 1, size + row.len());
            Ok(count < ROWS_PER_ROUND && size < BYTES_PER_ROUND)
        })?;
        for seq in chosen {
            if let Some(mut event) = self.pull(EventState::Retained, Hex(seq))? {
                event.past.get_or_insert_default();
                self.revive(seq, event)?;
                self.counters.totals.replayed += 1;
            }
        }
        if count == 0 {
            self.end_replay();
            return Ok(None);
        }
        self.counters.replay = Some(selection);
        Ok(Some(self.stamp.now))
    }

    pub fn end_replay(&mut self) {
        self.counters.replay = None;
        self.metadata_mut().replaying_since = None;
        self.next_epoch(None);
    }
}

/// Removes the rows of a shelf or a deleted queue, a few at a time.
#[derive(Serialize, Deserialize)]
pub struct Sweep {
    owner: u64,
    from: String,
}

pub fn sweep(rows: &mut dyn RowsMut, stamp: ApplyContext, owner: u64) {
    set_timer(rows, stamp.now, owner, &Sweep { owner, from: String::new() });
}

impl Command for Sweep {
    const NAME: &'static str = "queue_sweep";
    type Reply = ();

    fn apply(self, rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<()> {
        let table = CONTENTS.below::<()>(format_args!("{:x}", self.owner));
        let mut keys = table.some_keys(rows, &self.from, ROWS_PER_ROUND)?;
        keys.iter().for_each(|key| table.remove(rows, key));
        if let Some(from) = keys.pop() {
            set_timer(rows, stamp.now, self.owner, &Self { from, ..self });
        }
        Ok(())
    }
}
