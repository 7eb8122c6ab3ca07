//! A queue that one command has open. Events move between piles only through it, so the tally and the
//! index stay true.

use std::fmt::Display;
use std::io;
use std::rc::Rc;

use bytes::Bytes;

use super::index::Blocks;
use super::maintenance::Maintenance;
use super::records;
use super::records::{CATALOG, COUNTERS, Event, EventState, METADATA, QueueCounters, QueueMetadata};
use crate::config::Name;
use crate::ring::Position;
use crate::store::{
    ApplyContext, ApplyError, CommandResult, Hex, RowsMut, Table, cancel_timer, decode, encode, refusable,
    set_timer,
};

const REMEMBERED_EPOCHS: u64 = 64;

pub struct Queue<'a> {
    pub rows: &'a mut dyn RowsMut,
    pub stamp: ApplyContext,
    pub name: &'a Name,
    pub counters: QueueCounters,
    metadata: Rc<QueueMetadata>,
    is_control_changed: bool,
    /// Nearly every command uses it for each event.
    waiting: Table<Event>,
    blocks: Blocks,
}

/// Opens the queue for `change`, and saves it unless that refuses.
pub fn edit<T>(
    rows: &mut dyn RowsMut,
    stamp: ApplyContext,
    name: &Name,
    change: impl FnOnce(&mut Queue<'_>) -> Result<T, ApplyError>,
) -> io::Result<CommandResult<T>> {
    refusable(|| {
        let (metadata, counters) = records::find(rows, name)?;
        let (waiting, blocks, before) =
            (metadata.pile(EventState::Waiting), Blocks::default(), counters.clone());
        let mut queue =
            Queue { rows, stamp, name, counters, metadata, is_control_changed: false, waiting, blocks };
        let reply = change(&mut queue)?;
        queue.blocks.save(queue.rows, &queue.metadata);
        // Writing it wakes the couriers.
        if queue.counters != before {
            COUNTERS.put(queue.rows, Hex(queue.metadata.id), &queue.counters);
        }
        if queue.is_control_changed {
            METADATA.put(queue.rows, name, &queue.metadata);
            next_version(queue.rows, stamp)?;
        }
        Ok(reply)
    })
}

/// Tells the nodes that a [`QueueMetadata`] has changed. The number is new, so it also serves as an id.
pub fn next_version(rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<u64> {
    let version = stamp.fence.max(CATALOG.get(rows, "")?.unwrap_or(0) + 1);
    CATALOG.put(rows, "", &version);
    Ok(version)
}

impl Queue<'_> {
    pub fn metadata(&self) -> &QueueMetadata {
        &self.metadata
    }

    pub fn metadata_mut(&mut self) -> &mut QueueMetadata {
        self.is_control_changed = true;
        Rc::make_mut(&mut self.metadata)
    }

    pub fn move_to_shelf(&mut self, shelf: u64) {
        self.metadata_mut().shelf = shelf;
        (self.waiting, self.blocks) = (self.metadata.pile(EventState::Waiting), Blocks::default());
    }

    /// Has the couriers look again for these keys' events, or with `None` for all.
    pub fn next_epoch(&mut self, keys: Option<&[String]>) {
        self.metadata_mut().epoch += 1;
        let (epoch, reopened) = (self.metadata.epoch, self.metadata.reopened());
        if let Some(keys) = keys {
            let lines = keys.iter().map(|key| Position::of(key.as_bytes()).0).collect();
            reopened.put(self.rows, Hex(epoch), &lines);
        }
        if let Some(forgotten) = epoch.checked_sub(REMEMBERED_EPOCHS) {
            reopened.remove(self.rows, Hex(forgotten));
        }
    }

    /// A key that sorts by this time, and that no other row has.
    pub fn key_at(&mut self, time: u64) -> String {
        self.counters.serial += 1;
        format!("{}/{}", Hex(time), Hex(self.counters.serial))
    }

    /// For any pile but the waiting one, which has [`Self::enqueue`]. It must have no such row.
    pub fn add(&mut self, pile: EventState, key: impl Display, event: &Event) {
        debug_assert!(!matches!(pile, EventState::Waiting));
        self.put(pile, self.metadata.pile(pile).key(key), event);
    }

    /// For any pile but the waiting one, which has [`Self::dequeue`].
    pub fn remove(&mut self, pile: EventState, key: impl Display) -> io::Result<Option<Bytes>> {
        debug_assert!(!matches!(pile, EventState::Waiting));
        self.take(pile, self.metadata.pile(pile).key(key))
    }

    pub fn waiting_row(&self, seq: u64) -> io::Result<Option<Bytes>> {
        self.waiting.raw(self.rows, Hex(seq))
    }

    pub fn dequeue(&mut self, seq: u64) -> io::Result<Option<Bytes>> {
        let row = self.take(EventState::Waiting, self.waiting.key(Hex(seq)))?;
        if row.is_some() {
            self.blocks.remove(self.rows, &self.metadata, seq)?;
        }
        Ok(row)
    }

    pub fn index(&mut self, seq: u64, key: &str) -> io::Result<()> {
        self.blocks.insert(self.rows, &self.metadata, seq, key)
    }

    fn put(&mut self, pile: EventState, whole_key: String, event: &Event) {
        let (row, size) = (encode(event), &mut self.counters.piles[pile as usize]);
        (size.0, size.1) = (size.0 + 1, size.1 + row.len() as u64);
        self.rows.write(whole_key, Some(row));
    }

    fn take(&mut self, pile: EventState, whole_key: String) -> io::Result<Option<Bytes>> {
        let Some(row) = self.rows.read(&whole_key)? else { return Ok(None) };
        self.rows.write(whole_key, None);
        let size = &mut self.counters.piles[pile as usize];
        (size.0, size.1) = (size.0 - 1, size.1 - row.len() as u64);
        Ok(Some(row))
    }

    pub fn pull(&mut self, pile: EventState, key: impl Display) -> io::Result<Option<Event>> {
        self.remove(pile, key)?.map(|row| decode(&row)).transpose()
    }

    /// Takes a waiting event out for good.
    pub fn withdraw(&mut self, seq: u64) -> io::Result<Option<Event>> {
        let event: Option<Event> = self.dequeue(seq)?.map(|row| decode(&row)).transpose()?;
        if let Some(event) = event.as_ref().filter(|_| self.metadata.settings.conflate)
            && self.metadata.newest().get(self.rows, &event.key)? == Some(seq)
        {
            self.metadata.newest().remove(self.rows, &event.key);
        }
        Ok(event)
    }

    /// Puts an event at the end of the order.
    pub fn append(&mut self, event: Event) -> io::Result<u64> {
        self.counters.last_seq += 1;
        self.enqueue(self.counters.last_seq, &Event { since: self.stamp.now, ..event })?;
        Ok(self.counters.last_seq)
    }

    /// Puts an event that was dead or delivered back in its old place, with all its attempts.
    pub fn revive(&mut self, seq: u64, mut event: Event) -> io::Result<()> {
        event.past = event.past.map(|_| Default::default());
        self.counters.floor = self.counters.floor.min(seq);
        self.enqueue(seq, &Event { since: self.stamp.now, ..event })
    }

    /// Makes the event wait, unless it is conflated with a newer one.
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
        self.put(EventState::Waiting, self.waiting.key(Hex(seq)), event);
        self.index(seq, &event.key)?;
        if let Some(ttl) = self.metadata.settings.ttl {
            self.maintain_by(event.since + ttl.0);
        }
        Ok(())
    }

    pub fn is_expired(&self, since: u64) -> bool {
        self.metadata.settings.ttl.is_some_and(|ttl| since + ttl.0 <= self.stamp.now)
    }

    pub fn expire(&mut self, seq: u64) -> io::Result<()> {
        self.counters.totals.expired += u64::from(self.withdraw(seq)?.is_some());
        Ok(())
    }

    /// The first waiting events, but few if they are large.
    pub fn head(&mut self, count: usize) -> io::Result<Vec<u64>> {
        let keys = self.waiting.some_keys(self.rows, Hex(self.counters.floor), count)?;
        let seqs = keys.iter().map(|key| Ok(Hex::split(key)?.0)).collect::<io::Result<Vec<_>>>()?;
        self.counters.floor = seqs.first().copied().unwrap_or(self.counters.last_seq + 1);
        Ok(seqs)
    }

    pub fn maintain_by(&mut self, time: u64) {
        if self.counters.chores_at.is_none_or(|planned| time < planned) {
            if let Some(planned) = self.counters.chores_at.replace(time) {
                cancel_timer::<Maintenance>(self.rows, planned, self.name);
            }
            set_timer(self.rows, time, self.name, &Maintenance(self.name.clone()));
        }
    }
}
