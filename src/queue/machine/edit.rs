//! A queue that one command has open. Events move between piles only through it, so the tally and the
//! index stay true.

use std::fmt::Display;
use std::io;
use std::rc::Rc;

use bytes::Bytes;

use super::index::Blocks;
use super::maintenance::Chores;
use super::records;
use super::records::{CATALOG, CONTROLS, Control, Event, Pile, TALLIES, Tally};
use crate::config::Name;
use crate::ring::Position;
use crate::store::{
    Halt, Hex, RowsMut, Stamp, Table, Verdict, cancel_timer, decode, encode, refusable, set_timer,
};

const REMEMBERED_EPOCHS: u64 = 64;

pub struct Queue<'a> {
    pub rows: &'a mut dyn RowsMut,
    pub stamp: Stamp,
    pub name: &'a Name,
    pub tally: Tally,
    control: Rc<Control>,
    is_control_changed: bool,
    /// Nearly every command uses it for each event.
    waiting: Table<Event>,
    blocks: Blocks,
}

/// Opens the queue for `change`, and saves it unless that refuses.
pub fn edit<T>(
    rows: &mut dyn RowsMut,
    stamp: Stamp,
    name: &Name,
    change: impl FnOnce(&mut Queue<'_>) -> Result<T, Halt>,
) -> io::Result<Verdict<T>> {
    refusable(|| {
        let (control, tally) = records::find(rows, name)?;
        let (waiting, blocks, before) = (control.pile(Pile::Waiting), Blocks::default(), tally.clone());
        let mut queue =
            Queue { rows, stamp, name, tally, control, is_control_changed: false, waiting, blocks };
        let reply = change(&mut queue)?;
        queue.blocks.save(queue.rows, &queue.control);
        // Writing it wakes the couriers.
        if queue.tally != before {
            TALLIES.put(queue.rows, Hex(queue.control.id), &queue.tally);
        }
        if queue.is_control_changed {
            CONTROLS.put(queue.rows, name, &queue.control);
            next_version(queue.rows, stamp)?;
        }
        Ok(reply)
    })
}

/// Tells the nodes that a [`Control`] has changed. The number is new, so it also serves as an id.
pub fn next_version(rows: &mut dyn RowsMut, stamp: Stamp) -> io::Result<u64> {
    let version = stamp.fence.max(CATALOG.get(rows, "")?.unwrap_or(0) + 1);
    CATALOG.put(rows, "", &version);
    Ok(version)
}

impl Queue<'_> {
    pub fn control(&self) -> &Control {
        &self.control
    }

    pub fn control_mut(&mut self) -> &mut Control {
        self.is_control_changed = true;
        Rc::make_mut(&mut self.control)
    }

    pub fn move_to_shelf(&mut self, shelf: u64) {
        self.control_mut().shelf = shelf;
        (self.waiting, self.blocks) = (self.control.pile(Pile::Waiting), Blocks::default());
    }

    /// Has the couriers look again for these keys' events, or with `None` for all.
    pub fn next_epoch(&mut self, keys: Option<&[String]>) {
        self.control_mut().epoch += 1;
        let (epoch, reopened) = (self.control.epoch, self.control.reopened());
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
        self.tally.serial += 1;
        format!("{}/{}", Hex(time), Hex(self.tally.serial))
    }

    /// For any pile but the waiting one, which has [`Self::enqueue`]. It must have no such row.
    pub fn add(&mut self, pile: Pile, key: impl Display, event: &Event) {
        debug_assert!(!matches!(pile, Pile::Waiting));
        self.put(pile, self.control.pile(pile).key(key), event);
    }

    /// For any pile but the waiting one, which has [`Self::dequeue`].
    pub fn remove(&mut self, pile: Pile, key: impl Display) -> io::Result<Option<Bytes>> {
        debug_assert!(!matches!(pile, Pile::Waiting));
        self.take(pile, self.control.pile(pile).key(key))
    }

    pub fn waiting_row(&self, seq: u64) -> io::Result<Option<Bytes>> {
        self.waiting.raw(self.rows, Hex(seq))
    }

    pub fn dequeue(&mut self, seq: u64) -> io::Result<Option<Bytes>> {
        let row = self.take(Pile::Waiting, self.waiting.key(Hex(seq)))?;
        if row.is_some() {
            self.blocks.remove(self.rows, &self.control, seq)?;
        }
        Ok(row)
    }

    pub fn index(&mut self, seq: u64, key: &str) -> io::Result<()> {
        self.blocks.insert(self.rows, &self.control, seq, key)
    }

    fn put(&mut self, pile: Pile, whole_key: String, event: &Event) {
        let (row, size) = (encode(event), &mut self.tally.piles[pile as usize]);
        (size.0, size.1) = (size.0 + 1, size.1 + row.len() as u64);
        self.rows.write(whole_key, Some(row));
    }

    fn take(&mut self, pile: Pile, whole_key: String) -> io::Result<Option<Bytes>> {
        let Some(row) = self.rows.read(&whole_key)? else { return Ok(None) };
        self.rows.write(whole_key, None);
        let size = &mut self.tally.piles[pile as usize];
        (size.0, size.1) = (size.0 - 1, size.1 - row.len() as u64);
        Ok(Some(row))
    }

    pub fn pull(&mut self, pile: Pile, key: impl Display) -> io::Result<Option<Event>> {
        self.remove(pile, key)?.map(|row| decode(&row)).transpose()
    }

    /// Takes a waiting event out for good.
    pub fn withdraw(&mut self, seq: u64) -> io::Result<Option<Event>> {
        let event: Option<Event> = self.dequeue(seq)?.map(|row| decode(&row)).transpose()?;
        if let Some(event) = event.as_ref().filter(|_| self.control.settings.conflate)
            && self.control.newest().get(self.rows, &event.key)? == Some(seq)
        {
            self.control.newest().remove(self.rows, &event.key);
        }
        Ok(event)
    }

    /// Puts an event at the end of the order.
    pub fn append(&mut self, event: Event) -> io::Result<u64> {
        self.tally.last_seq += 1;
        self.enqueue(self.tally.last_seq, &Event { since: self.stamp.now, ..event })?;
        Ok(self.tally.last_seq)
    }

    /// Puts an event that was dead or delivered back in its old place, with all its attempts.
    pub fn revive(&mut self, seq: u64, mut event: Event) -> io::Result<()> {
        event.past = event.past.map(|_| Default::default());
        self.tally.floor = self.tally.floor.min(seq);
        self.enqueue(seq, &Event { since: self.stamp.now, ..event })
    }

    /// Makes the event wait, unless it is conflated with a newer one.
    pub fn enqueue(&mut self, seq: u64, event: &Event) -> io::Result<()> {
        if self.control.settings.conflate {
            let newest = self.control.newest();
            if let Some(other) = newest.get(self.rows, &event.key)?.filter(|other| *other != seq) {
                self.tally.totals.conflated += 1;
                if other > seq {
                    return Ok(());
                }
                self.dequeue(other)?;
            }
            newest.put(self.rows, &event.key, &seq);
        }
        self.put(Pile::Waiting, self.waiting.key(Hex(seq)), event);
        self.index(seq, &event.key)?;
        if let Some(ttl) = self.control.settings.ttl {
            self.do_chores_by(event.since + ttl.0);
        }
        Ok(())
    }

    pub fn is_expired(&self, since: u64) -> bool {
        self.control.settings.ttl.is_some_and(|ttl| since + ttl.0 <= self.stamp.now)
    }

    pub fn expire(&mut self, seq: u64) -> io::Result<()> {
        self.tally.totals.expired += u64::from(self.withdraw(seq)?.is_some());
        Ok(())
    }

    /// The first waiting events, but few if they are large.
    pub fn head(&mut self, count: usize) -> io::Result<Vec<u64>> {
        let keys = self.waiting.some_keys(self.rows, Hex(self.tally.floor), count)?;
        let seqs = keys.iter().map(|key| Ok(Hex::split(key)?.0)).collect::<io::Result<Vec<_>>>()?;
        self.tally.floor = seqs.first().copied().unwrap_or(self.tally.last_seq + 1);
        Ok(seqs)
    }

    pub fn do_chores_by(&mut self, time: u64) {
        if self.tally.chores_at.is_none_or(|planned| time < planned) {
            if let Some(planned) = self.tally.chores_at.replace(time) {
                cancel_timer::<Chores>(self.rows, planned, self.name);
            }
            set_timer(self.rows, time, self.name, &Chores(self.name.clone()));
        }
    }
}
