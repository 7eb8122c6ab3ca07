//! The rows of a queue.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::io;
use std::rc::Rc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::settings::{OnDeadLetter, Settings};
use crate::config::Name;
use crate::json::Verbatim;
use crate::problem::Code;
use crate::store::{ApplyError, Hex, Rows, RowsMut, Table, decode};
use crate::units::Moment;

/// By name.
pub const METADATA: Table<QueueMetadata> = Table::new("queue/");
/// One row, which changes with any [`QueueMetadata`].
pub const CATALOG: Table<u64> = Table::new("queues");
/// By queue id.
pub const COUNTERS: Table<QueueCounters> = Table::terse("q/tally/");
/// By queue id, fence, session and number.
pub const IN_FLIGHT: Table<InFlightBatch> = Table::new("q/flight/");
/// By id or shelf: all that grows with the number of events.
pub const CONTENTS: Table<()> = Table::new("q/");

pub const MAX_QUEUES: usize = 1000;

/// What seldom changes. Every node follows it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QueueMetadata {
    /// A queue that is deleted and declared again has another.
    pub id: u64,
    /// Where the waiting events are. A purge moves to an empty shelf, and the old one is swept later.
    pub shelf: u64,
    /// Rises when events come back behind those that couriers have seen, so that they look again.
    pub epoch: u64,
    /// The [index](super::index) is kept for the sequence numbers below this. Format 2 had none.
    #[serde(default)]
    pub indexed_below: u64,
    /// For the index's hashes.
    #[serde(default)]
    pub salt: u64,
    pub settings: Settings,
    pub paused_since: Option<Moment>,
    pub nodes: BTreeMap<Name, NodeHolds>,
    pub replaying_since: Option<Moment>,
    /// Any event from before a restore may have been delivered after its backup was taken.
    pub restored_at: Moment,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeHolds {
    /// The latest start of the node that is accounted for here.
    pub instance: u64,
    pub held_since: Option<Moment>,
    pub unready_since: Option<Moment>,
}

/// What changes with every event. It is stored by position, so changing its fields or theirs is a new format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct QueueCounters {
    /// The highest sequence number given out.
    pub last_seq: u64,
    /// No waiting event has a lower one.
    pub floor: u64,
    /// Numbers the rows that have no number of their own.
    pub serial: u64,
    /// By [`EventState`].
    pub piles: [Size; 4],
    pub totals: Totals,
    pub publishing: Rate,
    pub delivering: Rate,
    pub chores_at: Option<u64>,
    pub replay: Option<Selection>,
    /// Since the last acknowledgement.
    pub last_error: Option<String>,
    /// What the ids that are remembered for `id_window` take.
    #[serde(default)]
    pub id_bytes: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum EventState {
    /// By sequence number. An event stays here while it is in flight.
    Waiting,
    /// By when it falls due.
    Delayed,
    Dead,
    Retained,
}

/// Events, and their bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Size(pub u64, pub u64);

/// Counts of events since the queue was declared, by what became of them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    pub published: u64,
    pub duplicates: u64,
    pub delivered: u64,
    pub dead_lettered: u64,
    pub replayed: u64,
    pub conflated: u64,
    pub expired: u64,
    pub purged: u64,
    pub discarded: u64,
    pub forgotten: u64,
}

/// A window of time, and the counts in it and in the one before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rate(u64, u64, u64);

/// The retained events that a replay has yet to look at.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Selection {
    pub from_seq: u64,
    pub from_time: Moment,
    pub key: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub id: String,
    pub key: String,
    /// When it was published.
    pub time: Moment,
    /// The log time at which it joined its pile.
    pub since: u64,
    pub data: Verbatim,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trace: Option<String>,
    /// Set once the app may have seen it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub past: Option<Past>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Past {
    pub attempts: u32,
    pub error: Option<String>,
}

/// An [`Event`], read without copying it.
#[derive(Deserialize)]
pub struct EventHeader<'a> {
    pub key: &'a str,
    pub time: Moment,
    pub since: u64,
    pub past: Option<serde::de::IgnoredAny>,
}

/// A batch that a node may be delivering. It is written before the batch is sent.
#[derive(Debug, Serialize, Deserialize)]
pub struct InFlightBatch {
    pub queue: Name,
    pub node: Name,
    pub seqs: Vec<u64>,
    /// The positions of its keys.
    pub keys: Vec<u32>,
}

/// Names a [`InFlightBatch`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct BatchId {
    pub grant: Grant,
    pub number: u64,
}

/// What a node delivers under. The store refuses it once any part is out of date.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub queue: u64,
    pub epoch: u64,
    /// The roster's, or in a serial queue the role's.
    pub fence: u64,
    pub session: u64,
}

/// Every command reads this row, and decoding it would cost more than the rest of a publish.
pub fn metadata(rows: &dyn Rows, name: &Name) -> io::Result<Option<Rc<QueueMetadata>>> {
    thread_local!(static DECODED: RefCell<HashMap<Name, (Bytes, Rc<QueueMetadata>)>> = RefCell::default());
    let Some(row) = METADATA.raw(rows, name)? else { return Ok(None) };
    DECODED.with_borrow_mut(|decoded| {
        if let Some((_, metadata)) = decoded.get(name).filter(|(known, _)| *known == row) {
            return Ok(Some(metadata.clone()));
        }
        if decoded.len() > MAX_QUEUES {
            decoded.clear();
        }
        let metadata: Rc<QueueMetadata> = decode(&row)?;
        decoded.insert(name.clone(), (row, metadata.clone()));
        Ok(Some(metadata))
    })
}

pub fn find(rows: &dyn Rows, name: &Name) -> Result<(Rc<QueueMetadata>, QueueCounters), ApplyError> {
    let unknown = || {
        Code::NotFound
            .because(format!("there is no queue {name}; declare it with PUT or `ringway queue create`"))
    };
    let metadata = metadata(rows, name)?.ok_or_else(unknown)?;
    let counters = COUNTERS.get(rows, Hex(metadata.id))?.unwrap_or_default();
    Ok((metadata, counters))
}

impl QueueMetadata {
    pub fn pile(&self, pile: EventState) -> Table<Event> {
        match pile {
            EventState::Waiting => table(self.shelf, "e"),
            EventState::Delayed => table(self.shelf, "delayed"),
            EventState::Dead => table(self.id, "dead"),
            EventState::Retained => table(self.id, "kept"),
        }
    }

    /// By block: the [entries](super::index::Entry) of its waiting events.
    pub fn index(&self) -> Table<()> {
        table(self.shelf, "index")
    }

    pub fn is_indexed(&self) -> bool {
        self.indexed_below == u64::MAX
    }

    /// In a queue that conflates: each key's one event that waits and is not in flight.
    pub fn newest(&self) -> Table<u64> {
        table(self.shelf, "newest")
    }

    /// By line: the dead letters that hold it up.
    pub fn blocked(&self) -> Table<Vec<u64>> {
        table(self.id, "blocked")
    }

    /// By recent epoch: the positions of the only lines that it concerns. One that concerns all has no row.
    pub fn reopened(&self) -> Table<Vec<u32>> {
        table(self.id, "reopened")
    }

    /// By an event's `id`: when it was published, and its sequence number.
    pub fn seen(&self) -> Table<(u64, Option<u64>)> {
        table(self.id, "seen")
    }

    /// The ids in [`Self::seen`], by when they were published.
    pub fn seen_by_time(&self) -> Table<Vec<String>> {
        table(self.id, "seen-at")
    }

    /// The retained events, by when they were delivered.
    pub fn retained_by_time(&self) -> Table<Vec<u64>> {
        table(self.id, "kept-at")
    }

    pub fn flights(&self) -> Table<InFlightBatch> {
        IN_FLIGHT.below(Hex(self.id))
    }

    pub fn is_blocked(
        &self,
        rows: &dyn Rows,
        counters: &QueueCounters,
        key: &str,
        seq: u64,
    ) -> io::Result<bool> {
        let may_be =
            counters.count(EventState::Dead) > 0 && self.settings.on_dead_letter == OnDeadLetter::Hold;
        Ok(may_be
            && self
                .blocked()
                .get(rows, self.settings.line_of(key))?
                .into_iter()
                .flatten()
                .any(|dead| dead < seq))
    }

    /// Whether this start of the node is held for being a start, and the store has yet to hear of it.
    pub fn is_new_start(&self, node: &Name, instance: u64) -> bool {
        !self.settings.resume_on_start && self.nodes.get(node).is_none_or(|holds| holds.instance != instance)
    }

    pub fn holds_node(&self, node: &Name, instance: u64) -> bool {
        self.is_new_start(node, instance)
            || self.nodes.get(node).is_some_and(|holds| holds.held_since.is_some())
    }

    pub fn lets_deliver(&self, node: &Name, instance: u64) -> bool {
        self.paused_since.is_none() && self.replaying_since.is_none() && !self.holds_node(node, instance)
    }
}

/// About what remembering an id takes, in [`QueueMetadata::seen`] and [`QueueMetadata::seen_by_time`] together.
pub fn id_size(id: &str) -> u64 {
    64 + 2 * id.len() as u64
}

/// Formats before 4 did not count the remembered ids.
pub fn count_id_bytes(rows: &mut dyn RowsMut) -> io::Result<()> {
    for (_, metadata) in METADATA.all(rows)? {
        let mut id_bytes = 0;
        metadata.seen_by_time().scan(rows, "", |_, ids| {
            id_bytes += decode::<Vec<&str>>(ids)?.into_iter().map(id_size).sum::<u64>();
            Ok(true)
        })?;
        let counters = COUNTERS.get(rows, Hex(metadata.id))?.unwrap_or_default();
        COUNTERS.put(rows, Hex(metadata.id), &QueueCounters { id_bytes, ..counters });
    }
    Ok(())
}

fn table<T>(owner: u64, name: &str) -> Table<T> {
    CONTENTS.below(format_args!("{owner:x}/{name}"))
}

impl QueueCounters {
    pub fn count(&self, pile: EventState) -> u64 {
        self.piles[pile as usize].0
    }

    pub fn bytes(&self) -> u64 {
        self.id_bytes + self.piles.iter().map(|size| size.1).sum::<u64>()
    }
}

impl Rate {
    const WINDOW: u64 = 5000;

    pub fn add(&mut self, now: u64, count: u64) {
        *self = self.at(now);
        self.1 += count;
    }

    pub fn per_second(self, now: u64) -> f64 {
        let Self(_, current, previous) = self.at(now);
        (current + previous) as f64 * 1000.0 / (Self::WINDOW + now % Self::WINDOW) as f64
    }

    fn at(self, now: u64) -> Self {
        let window = now / Self::WINDOW;
        match window.saturating_sub(self.0) {
            0 => self,
            1 => Self(window, 0, self.1),
            _ => Self(window, 0, 0),
        }
    }
}

impl BatchId {
    pub fn key(&self) -> String {
        let Grant { queue, fence, session, .. } = self.grant;
        format!("{}/{}/{}/{}", Hex(queue), Hex(fence), Hex(session), self.number)
    }
}
