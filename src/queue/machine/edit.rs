//! A queue that one command has opened for writing.
//!
//! Events change state only through [`Queue`], which keeps the counters and the index consistent with the rows.

use std::fmt::Display;
use std::io;
use std::rc::Rc;

use bytes::Bytes;

use super::index::Blocks;
use super::maintenance::Maintenance;
use super::records::{self, CATALOG, COUNTERS, Event, EventState, METADATA, QueueCounters, QueueMetadata};
use crate::config::Name;
use crate::ring::Position;
use crate::store::{
    ApplyContext, ApplyError, CommandResult, Hex, RowsMut, Table, cancel_timer, decode, encode, refusable,
    set_timer,
};

/// How many epochs [`QueueMetadata::reopened`] covers. A consumer that is further behind rescans every key.
const REMEMBERED_EPOCHS: u64 = 64;

/// An open queue. Events are written to `rows` at once. [`edit`] saves the counters, the metadata and the index at
/// the end.
pub struct Queue<'a> {
    pub rows: &'a mut dyn RowsMut,
    pub context: ApplyContext,
    pub name: &'a Name,
    pub counters: QueueCounters,
    metadata: Rc<QueueMetadata>,
    is_metadata_changed: bool,
    /// The table of waiting events. It is cached because nearly every command uses it for each event.
    waiting: Table<Event>,
    blocks: Blocks,
}

/// Opens the queue, runs `change`, and saves the queue unless `change` refuses.
pub fn edit<T>(
    rows: &mut dyn RowsMut,
    context: ApplyContext,
    name: &Name,
    change: impl FnOnce(&mut Queue<'_>) -> Result<T, ApplyError>,
) -> io::Result<CommandResult<T>> {
    refusable(|| {
        let (metadata, counters) = records::find(rows, name)?;
        let waiting = metadata.events(EventState::Waiting);
        let blocks = Blocks::default();
        let before = counters.clone();
        let mut queue =
            Queue { rows, context, name, counters, metadata, is_metadata_changed: false, waiting, blocks };
        let reply = change(&mut queue)?;
        queue.blocks.save(queue.rows, &queue.metadata);
        // A write of the counters wakes the consumers' long polls, so unchanged counters are not written.
        if queue.counters != before {
            COUNTERS.put(queue.rows, Hex(queue.metadata.id), &queue.counters);
        }
        if queue.is_metadata_changed {
            METADATA.put(queue.rows, name, &queue.metadata);
            next_version(queue.rows, context)?;
        }
        Ok(reply)
    })
}

/// Raises the catalog's version, which tells the nodes that a [`QueueMetadata`] has changed. Each version is
/// unique, so the result also serves as a queue id or a generation.
pub fn next_version(rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<u64> {
    let version = context.fence.max(CATALOG.get(rows, "")?.unwrap_or(0) + 1);
    CATALOG.put(rows, "", &version);
    Ok(version)
}

impl Queue<'_> {
    pub fn metadata(&self) -> &QueueMetadata {
        &self.metadata
    }

    pub fn metadata_mut(&mut self) -> &mut QueueMetadata {
        self.is_metadata_changed = true;
        Rc::make_mut(&mut self.metadata)
    }

    /// Switches to a new, empty generation of waiting and delayed events.
    pub fn start_generation(&mut self, generation: u64) {
        self.metadata_mut().shelf = generation;
        self.waiting = self.metadata.events(EventState::Waiting);
        self.blocks = Blocks::default();
    }

    /// Starts a new epoch, which makes consumers rescan the events of `keys`. With `None`, they rescan every key.
    pub fn next_epoch(&mut self, keys: Option<&[String]>) {
        self.metadata_mut().epoch += 1;
        let epoch = self.metadata.epoch;
        let reopened = self.metadata.reopened();
        if let Some(keys) = keys {
            let positions = keys.iter().map(|key| Position::of(key.as_bytes()).0).collect();
            reopened.put(self.rows, Hex(epoch), &positions);
        }
        if let Some(forgotten) = epoch.checked_sub(REMEMBERED_EPOCHS) {
            reopened.remove(self.rows, Hex(forgotten));
        }
    }

    /// Returns a unique row key that sorts by `time`.
    pub fn unique_time_key(&mut self, time: u64) -> String {
        self.counters.serial += 1;
        format!("{}/{}", Hex(time), Hex(self.counters.serial))
    }

    /// Stores an event under a key that must be unused. For a waiting event, use [`Self::enqueue`].
    pub fn add(&mut self, state: EventState, key: impl Display, event: &Event) {
        debug_assert!(!matches!(state, EventState::Waiting));
        self.insert_row(state, self.metadata.events(state).key(key), event);
    }

    /// Removes an event and returns its row. For a waiting event, use [`Self::dequeue`].
    pub fn remove(&mut self, state: EventState, key: impl Display) -> io::Result<Option<Bytes>> {
        debug_assert!(!matches!(state, EventState::Waiting));
        self.remove_row(state, self.metadata.events(state).key(key))
    }

    pub fn waiting_row(&self, seq: u64) -> io::Result<Option<Bytes>> {
        self.waiting.raw(self.rows, Hex(seq))
    }

    /// Removes a waiting event and its index entry, and returns the event's row. Unlike [`Self::withdraw`], this
    /// method does not update [`QueueMetadata::newest`].
    pub fn dequeue(&mut self, seq: u64) -> io::Result<Option<Bytes>> {
        let row = self.remove_row(EventState::Waiting, self.waiting.key(Hex(seq)))?;
        if row.is_some() {
            self.blocks.remove(self.rows, &self.metadata, seq)?;
        }
        Ok(row)
    }

    pub fn index(&mut self, seq: u64, key: &str) -> io::Result<()> {
        self.blocks.insert(self.rows, &self.metadata, seq, key)
    }

    fn insert_row(&mut self, state: EventState, full_key: String, event: &Event) {
        let row = encode(event);
        let size = &mut self.counters.piles[state as usize];
        size.0 += 1;
        size.1 += row.len() as u64;
        self.rows.write(full_key, Some(row));
    }

    fn remove_row(&mut self, state: EventState, full_key: String) -> io::Result<Option<Bytes>> {
        let Some(row) = self.rows.read(&full_key)? else { return Ok(None) };
        self.rows.write(full_key, None);
        let size = &mut self.counters.piles[state as usize];
        size.0 -= 1;
        size.1 -= row.len() as u64;
        Ok(Some(row))
    }

    pub fn remove_and_decode(&mut self, state: EventState, key: impl Display) -> io::Result<Option<Event>> {
        self.remove(state, key)?.map(|row| decode(&row)).transpose()
    }

    /// Removes a waiting event, its index entry and its row in [`QueueMetadata::newest`], and returns the event.
    pub fn withdraw(&mut self, seq: u64) -> io::Result<Option<Event>> {
        let event: Option<Event> = self.dequeue(seq)?.map(|row| decode(&row)).transpose()?;
        if let Some(event) = event.as_ref().filter(|_| self.metadata.settings.conflate)
            && self.metadata.newest().get(self.rows, &event.key)? == Some(seq)
        {
            self.metadata.newest().remove(self.rows, &event.key);
        }
        Ok(event)
    }

    /// Puts an event at the end of the order, and returns its new sequence number.
    pub fn append(&mut self, event: Event) -> io::Result<u64> {
        self.counters.last_seq += 1;
        self.enqueue(self.counters.last_seq, &Event { since: self.context.now, ..event })?;
        Ok(self.counters.last_seq)
    }

    /// Puts a dead letter or a retained event back at its original place in the order, and resets its attempts.
    pub fn requeue(&mut self, seq: u64, mut event: Event) -> io::Result<()> {
        event.past = event.past.map(|_| Default::default());
        self.counters.floor = self.counters.floor.min(seq);
        self.enqueue(seq, &Event { since: self.context.now, ..event })
    }

    /// Stores a waiting event. If the queue conflates and the key has another waiting event that is not in flight,
    /// the older of the two is dropped.
    pub fn enqueue(&mut self, seq: u64, event: &Event) -> io::Result<()> {
        if self.metadata.settings.conflate {
            let newest = self.metadata.newest();
            if let Some(other) = newest.get(self.rows, &event.key)?.filter(|other| *other != seq) {
                self.counters.totals.conflated += 1;
                if other > seq {
                    return Ok(());
                }
                self.dequeue(other)?;
            }
            newest.put(self.rows, &event.key, &seq);
        }
        self.insert_row(EventState::Waiting, self.waiting.key(Hex(seq)), event);
        self.index(seq, &event.key)?;
        if let Some(ttl) = self.metadata.settings.ttl {
            self.schedule_maintenance(event.since + ttl.0);
        }
        Ok(())
    }

    pub fn is_expired(&self, since: u64) -> bool {
        self.metadata.settings.ttl.is_some_and(|ttl| since + ttl.0 <= self.context.now)
    }

    pub fn expire(&mut self, seq: u64) -> io::Result<()> {
        self.counters.totals.expired += u64::from(self.withdraw(seq)?.is_some());
        Ok(())
    }

    /// Returns the sequence numbers of the first `count` waiting events, or of fewer if the events are large. Also
    /// raises [`QueueCounters::floor`] to the first of them.
    pub fn head(&mut self, count: usize) -> io::Result<Vec<u64>> {
        let keys = self.waiting.key_page(self.rows, Hex(self.counters.floor), count)?;
        let seqs = keys.iter().map(|key| Ok(Hex::split(key)?.0)).collect::<io::Result<Vec<_>>>()?;
        self.counters.floor = seqs.first().copied().unwrap_or(self.counters.last_seq + 1);
        Ok(seqs)
    }

    /// Ensures that [`Maintenance`] runs no later than the log time `time`.
    pub fn schedule_maintenance(&mut self, time: u64) {
        if self.counters.chores_at.is_none_or(|planned| time < planned) {
            if let Some(planned) = self.counters.chores_at.replace(time) {
                cancel_timer::<Maintenance>(self.rows, planned, self.name);
            }
            set_timer(self.rows, time, self.name, &Maintenance(self.name.clone()));
        }
    }
}
