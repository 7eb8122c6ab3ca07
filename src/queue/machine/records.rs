//! The tables and rows in which the store keeps a queue.
//!
//! Some stored names differ from the words in the code. A `shelf` is a generation, `piles` are the sizes by event
//! state, and `chores` are maintenance. In table prefixes, `tally` means counters and `flight` means an in-flight
//! batch.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::io;
use std::rc::Rc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::settings::{OnDeadLetter, Settings};
use crate::config::Name;
use crate::json::RawJson;
use crate::problem::Code;
use crate::store::{ApplyError, Hex, Rows, Table, decode};
use crate::units::Timestamp;

/// Each queue's metadata, by queue name.
pub const METADATA: Table<QueueMetadata> = Table::new("queue/");
/// A single row with the catalog's version, which rises whenever any [`QueueMetadata`] changes.
pub const CATALOG: Table<u64> = Table::new("queues");
/// Each queue's counters, by queue id.
pub const COUNTERS: Table<QueueCounters> = Table::positional("q/tally/");
/// The in-flight batches of every queue, by [`BatchId::key`].
pub const IN_FLIGHT: Table<InFlightBatch> = Table::new("q/flight/");
/// The parent of every table that grows with the number of events. Each such table lies under a queue's id or under
/// a generation.
pub const CONTENTS: Table<()> = Table::new("q/");

pub const MAX_QUEUES: usize = 1000;

/// The part of a queue's state that seldom changes. Every node keeps a copy, through the catalog.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QueueMetadata {
    /// The queue's id. A queue that is deleted and created again gets a new id.
    pub id: u64,
    /// The current generation, under which the waiting and delayed events are stored. A purge starts an empty
    /// generation, and the rows of the old generation are swept later.
    pub shelf: u64,
    /// A counter that makes consumers rescan. It rises when events may have become deliverable behind the
    /// consumers' cursors, as when a dead letter is retried. It also rises when the settings change.
    pub epoch: u64,
    /// The [index](super::index) covers the sequence numbers below this value, which is `u64::MAX` once the index
    /// is complete. A queue from format 2 had no index, and starts at 0.
    #[serde(default)]
    pub indexed_below: u64,
    /// The salt of the key hashes in the index.
    #[serde(default)]
    pub salt: u64,
    pub settings: Settings,
    /// When the cluster hold began, if the queue is paused.
    pub paused_since: Option<Timestamp>,
    /// The holds on single nodes, by node name.
    pub nodes: BTreeMap<Name, NodeHolds>,
    /// When the current replay began to gather its events. Nothing is delivered while this field is set.
    pub replaying_since: Option<Timestamp>,
    /// When the store was last restored from a backup, or 0. An event that was published earlier is a possible
    /// duplicate, because the old store may have delivered it after the backup was taken.
    pub restored_at: Timestamp,
}

/// The holds that stop a queue's delivery to one node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeHolds {
    /// The latest start of the node that this record accounts for.
    pub instance: u64,
    /// When the node hold began, if there is one.
    pub held_since: Option<Timestamp>,
    /// When the readiness hold began, if there is one. The node enforces this hold itself, and reports it only so
    /// that users can see it.
    pub unready_since: Option<Timestamp>,
}

/// The part of a queue's state that changes with every event.
///
/// The fields are stored by position. Any change to them, or to the fields of their types, needs a new format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct QueueCounters {
    /// The highest sequence number that has been assigned.
    pub last_seq: u64,
    /// A lower bound on the sequence numbers of the waiting events. Scans start no lower than this value.
    pub floor: u64,
    /// A counter that makes row keys unique in the tables that are sorted by time.
    pub serial: u64,
    /// The size of the events in each state, indexed by [`EventState`].
    pub piles: [Size; 4],
    pub totals: Totals,
    pub publishing: Rate,
    pub delivering: Rate,
    /// The log time for which the queue's maintenance timer is set, if there is such a timer.
    pub chores_at: Option<u64>,
    /// The retained events that the current replay has yet to examine.
    pub replay: Option<ReplaySelection>,
    /// The latest delivery error. A batch that has acknowledgements and no error clears it, as does a purge.
    pub last_error: Option<String>,
    /// The bytes used by the ids that are remembered for `id_window`.
    #[serde(default)]
    pub id_bytes: u64,
}

/// The state of a stored event. Each state has its own table.
#[derive(Clone, Copy, Debug)]
pub enum EventState {
    /// The event is due, and is stored by sequence number. An event stays in this state while it is in flight.
    Waiting,
    /// The event's `delay` has not passed. The event is stored by due time, and has no sequence number yet.
    Delayed,
    /// The event is a dead letter, and is stored by sequence number.
    Dead,
    /// The event was delivered and is kept for replay. It is stored by sequence number.
    Retained,
}

/// A number of events, and their total size in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Size(pub u64, pub u64);

/// Counts of events since the queue was created, by what became of them.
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

/// A meter of events per second. The fields are the number of the current time window, the count in that window,
/// and the count in the previous window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rate(u64, u64, u64);

/// Selects the retained events to replay. An event must match every field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReplaySelection {
    /// The lowest sequence number to replay. It advances as the replay proceeds.
    pub from_seq: u64,
    pub from_time: Timestamp,
    pub key: Option<String>,
}

/// An event as it is stored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub id: String,
    pub key: String,
    /// When the event was published.
    pub time: Timestamp,
    /// The log time from which `ttl` or `retain` is measured. It is reset when the event starts to wait, is retried
    /// or replayed, or is retained.
    pub since: u64,
    pub data: RawJson,
    /// The `traceparent` header with which the event was published.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trace: Option<String>,
    /// The event's delivery history. It is set once the app may have seen the event, and so marks a possible
    /// duplicate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub past: Option<DeliveryHistory>,
}

/// The result of an event's earlier deliveries.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DeliveryHistory {
    /// The failures that have counted towards `max_attempts`.
    pub attempts: u32,
    /// The error of the last counted failure, or the reason why the event became a dead letter.
    pub error: Option<String>,
}

/// The few fields of an [`Event`] that scans need, decoded without copying the event.
#[derive(Deserialize)]
pub struct EventHeader<'a> {
    pub key: &'a str,
    pub time: Timestamp,
    pub since: u64,
    pub past: Option<serde::de::IgnoredAny>,
}

/// A batch that a node may be delivering. The row is written before the batch is sent.
#[derive(Debug, Serialize, Deserialize)]
pub struct InFlightBatch {
    pub queue: Name,
    pub node: Name,
    pub seqs: Vec<u64>,
    /// The ring positions of the FIFOs that have events in the batch.
    pub keys: Vec<u32>,
}

/// Identifies an [`InFlightBatch`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct BatchId {
    pub grant: Grant,
    /// The consumer's own count of the batches that it has started.
    pub number: u64,
}

/// A node's authority to deliver from a queue. The store refuses a claim once any field is out of date.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// The queue's id.
    pub queue: u64,
    pub epoch: u64,
    /// The roster's fence, or the role's fence in a serial queue.
    pub fence: u64,
    pub session: u64,
}

/// Reads a queue's metadata through a cache. Every command reads this row, and decoding it each time would cost
/// more than the rest of a publish.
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

/// Reads a queue's metadata and counters, or refuses with `NotFound`.
pub fn find(rows: &dyn Rows, name: &Name) -> Result<(Rc<QueueMetadata>, QueueCounters), ApplyError> {
    let unknown = || {
        Code::NotFound
            .because(format!("there is no queue {name}; create it with PUT or `ringway queue create`"))
    };
    let metadata = metadata(rows, name)?.ok_or_else(unknown)?;
    let counters = COUNTERS.get(rows, Hex(metadata.id))?.unwrap_or_default();
    Ok((metadata, counters))
}

impl QueueMetadata {
    /// The table of the events that are in `state`.
    pub fn events(&self, state: EventState) -> Table<Event> {
        match state {
            EventState::Waiting => table(self.shelf, "e"),
            EventState::Delayed => table(self.shelf, "delayed"),
            EventState::Dead => table(self.id, "dead"),
            EventState::Retained => table(self.id, "kept"),
        }
    }

    /// The [index entries](super::index::Entry) of the waiting events, by block number.
    pub fn index(&self) -> Table<()> {
        table(self.shelf, "index")
    }

    pub fn is_indexed(&self) -> bool {
        self.indexed_below == u64::MAX
    }

    /// The sequence number of each key's newest event, in a queue that conflates. A key has a row only while that
    /// event is waiting and is not in flight.
    pub fn newest(&self) -> Table<u64> {
        table(self.shelf, "newest")
    }

    /// The sequence numbers of the dead letters that block each FIFO, by FIFO key.
    pub fn blocked(&self) -> Table<Vec<u64>> {
        table(self.id, "blocked")
    }

    /// The ring positions of the keys that each recent epoch affects, by epoch. An epoch that affects every key has
    /// no row.
    pub fn reopened(&self) -> Table<Vec<u32>> {
        table(self.id, "reopened")
    }

    /// The log time of publication and the sequence number of each remembered event, by the event's `id`.
    pub fn seen(&self) -> Table<(u64, Option<u64>)> {
        table(self.id, "seen")
    }

    /// The ids in [`Self::seen`], by when they were published.
    pub fn seen_by_time(&self) -> Table<Vec<String>> {
        table(self.id, "seen-at")
    }

    /// The sequence numbers of the retained events, by when the events were delivered.
    pub fn retained_by_time(&self) -> Table<Vec<u64>> {
        table(self.id, "kept-at")
    }

    pub fn in_flight_batches(&self) -> Table<InFlightBatch> {
        IN_FLIGHT.below(Hex(self.id))
    }

    /// Whether the event must wait because its FIFO has an earlier dead letter.
    pub fn is_blocked(
        &self,
        rows: &dyn Rows,
        counters: &QueueCounters,
        key: &str,
        seq: u64,
    ) -> io::Result<bool> {
        let can_be_blocked =
            counters.count(EventState::Dead) > 0 && self.settings.on_dead_letter == OnDeadLetter::Hold;
        Ok(can_be_blocked
            && self
                .blocked()
                .get(rows, self.settings.fifo_of(key))?
                .into_iter()
                .flatten()
                .any(|dead| dead < seq))
    }

    /// Whether `resume_on_start: false` holds this start of the node, and the store has not yet recorded the hold.
    pub fn is_new_start(&self, node: &Name, instance: u64) -> bool {
        !self.settings.resume_on_start && self.nodes.get(node).is_none_or(|holds| holds.instance != instance)
    }

    pub fn holds_node(&self, node: &Name, instance: u64) -> bool {
        self.is_new_start(node, instance)
            || self.nodes.get(node).is_some_and(|holds| holds.held_since.is_some())
    }

    /// Whether the node is free of cluster, replay and node holds. The node checks its own readiness.
    pub fn lets_deliver(&self, node: &Name, instance: u64) -> bool {
        self.paused_since.is_none() && self.replaying_since.is_none() && !self.holds_node(node, instance)
    }
}

/// The approximate bytes that one remembered id uses in [`QueueMetadata::seen`] and [`QueueMetadata::seen_by_time`]
/// together.
pub fn id_size(id: &str) -> u64 {
    64 + 2 * id.len() as u64
}

/// A table under `owner`, which is a queue's id or a generation.
fn table<T>(owner: u64, name: &str) -> Table<T> {
    CONTENTS.below(format_args!("{owner:x}/{name}"))
}

impl QueueCounters {
    pub fn count(&self, state: EventState) -> u64 {
        self.piles[state as usize].0
    }

    pub fn bytes(&self) -> u64 {
        self.id_bytes + self.piles.iter().map(|size| size.1).sum::<u64>()
    }
}

impl Rate {
    /// The length of a time window, in milliseconds.
    const WINDOW: u64 = 5000;

    pub fn add(&mut self, now: u64, count: u64) {
        *self = self.at(now);
        self.1 += count;
    }

    pub fn per_second(self, now: u64) -> f64 {
        let Self(_, current, previous) = self.at(now);
        (current + previous) as f64 * 1000.0 / (Self::WINDOW + now % Self::WINDOW) as f64
    }

    /// Returns the meter advanced to the window that contains `now`.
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
    /// The batch's key in [`IN_FLIGHT`]. A queue's batches sort by fence.
    pub fn key(&self) -> String {
        let Grant { queue, fence, session, .. } = self.grant;
        format!("{}/{}/{}/{}", Hex(queue), Hex(fence), Hex(session), self.number)
    }
}
