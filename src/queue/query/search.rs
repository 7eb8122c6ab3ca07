//! The walk through a queue's [index](crate::queue::machine::index) that answers one scan.

use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::queue::machine::index::{BLOCK, Entry, KeyHash};
use crate::queue::machine::records::{
    COUNTERS, Event, EventHeader, EventState, Grant, QueueCounters, QueueMetadata, Size,
};
use crate::queue::machine::settings::MAX_BATCH_BYTES;
use crate::ring::{Position, Ring, Sieve};
use crate::roster;
use crate::runtime::{HashMap, HashSet};
use crate::store::{Hex, Rows, Table, decode};

// These four limits bound the time for which one scan occupies the store's leader.
const MAX_BLOCKS: usize = 256;
const MAX_CANDIDATES: usize = 65_536;
const MAX_READS: usize = 4096;
const MAX_FOUND: usize = 1024;
/// A scan builds a [`Sieve`] only if it spans more sequence numbers than this. For a shorter span, the sieve costs
/// more than it saves.
const MIN_SIEVE_SPAN: u64 = 4096;
/// Stepping over up to this many bytes of unwanted rows is quicker than a new lookup of the next wanted row.
const MAX_STEP_BYTES: u64 = 4096;
/// The most events that one key gets once a scan's result is half full. The limit leaves room for the keys further
/// on.
const FAIR_SHARE: usize = 16;

/// The part of a queue that one scan covers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ScanRange {
    /// The first sequence number to scan.
    pub from: u64,
    /// Set for a catch-up scan: the sequence number before which to stop, and the lagging keys to look for.
    pub behind: Option<(u64, HashSet<Arc<str>>)>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ScanResult {
    /// The sequence number, key and size in bytes of each event that was found.
    pub events: Vec<(u64, Arc<str>, usize)>,
    /// The keys that have more events than one scan returns, each with the first sequence number that was left out.
    pub cut: Vec<(u64, Arc<str>)>,
    /// The sequence number at which the next scan starts. This scan covered its range up to that number.
    pub next: u64,
}

/// Finds the events in `range` that the grant's holder should deliver. Returns `None` if the store does not have
/// the roster version that the grant names.
pub fn search(
    rows: &dyn Rows,
    metadata: &QueueMetadata,
    grant: Grant,
    range: &ScanRange,
) -> io::Result<Option<ScanResult>> {
    let Some(wanted) = Wanted::for_scan(rows, metadata, grant, range)? else { return Ok(None) };
    let counters = COUNTERS.get(rows, Hex(metadata.id))?.unwrap_or_default();
    let from = range.from.max(counters.floor);
    let end = range.behind.as_ref().map_or(u64::MAX, |(end, _)| *end).min(counters.last_seq + 1);
    let sieve = (end > from + MIN_SIEVE_SPAN).then(|| wanted.sieve()).flatten();
    let passes = |entry: &Entry| sieve.as_ref().is_none_or(|sieve| sieve.passes(entry.position()));

    let found = ScanResult { next: end.max(range.from), ..ScanResult::default() };
    let waiting = &metadata.events(EventState::Waiting);
    let mut search = Search {
        rows,
        metadata,
        counters,
        waiting,
        range,
        wanted,
        per_key: HashMap::default(),
        spent: Spent::default(),
        found,
    };
    metadata.index().scan(rows, Hex(from / BLOCK), |block, entries| {
        let (block, _) = Hex::split(block)?;
        if block * BLOCK >= search.found.next || search.spent.blocks == MAX_BLOCKS {
            search.stop_at(from.max(block * BLOCK));
            return Ok(false);
        }
        search.spent.blocks += 1;
        let candidates = Entry::all_in(entries).filter(passes).map(|entry| (entry.seq(block), entry));
        search.read(candidates.filter(|(seq, _)| (from..end).contains(seq))).map(|()| true)
    })?;
    Ok(Some(search.found))
}

/// An event's sequence number and its index entry.
type Candidate = (u64, Entry);

struct Search<'a> {
    rows: &'a dyn Rows,
    metadata: &'a QueueMetadata,
    counters: QueueCounters,
    waiting: &'a Table<Event>,
    range: &'a ScanRange,
    wanted: Wanted,
    /// How many events of each key are in the result. `None` means that the key's remaining events are skipped.
    per_key: HashMap<KeyHash, Option<usize>>,
    spent: Spent,
    found: ScanResult,
}

/// The work that a scan has done so far, which is compared with the limits.
#[derive(Default)]
struct Spent {
    blocks: usize,
    candidates: usize,
    reads: usize,
    bytes: usize,
}

impl Search<'_> {
    /// Reads the rows of the wanted candidates, and adds their events to the result.
    fn read(&mut self, mut candidates: impl Iterator<Item = Candidate>) -> io::Result<()> {
        let rows = self.rows;
        let waiting = self.waiting;
        let mut next = self.next_candidate(&mut candidates);
        let Size(count, bytes) = self.counters.piles[EventState::Waiting as usize];
        // The gap is `MAX_STEP_BYTES` expressed in rows of the average size.
        let max_gap = 1 + MAX_STEP_BYTES * count / bytes.max(1);
        while let Some((start, _)) = next {
            waiting.scan(rows, Hex(start), |seq, row| {
                let (seq, _) = Hex::split(seq)?;
                self.spent.reads += 1;
                self.spent.bytes += row.len();
                if let Some((_, entry)) = next.filter(|(wanted, _)| *wanted == seq) {
                    self.collect(seq, entry.key_hash(), row)?;
                    next = self.next_candidate(&mut candidates);
                }
                Ok(next.is_some_and(|(wanted, _)| (seq..=seq + max_gap).contains(&wanted)))
            })?;
            if next.is_some_and(|(wanted, _)| wanted == start) {
                return Err(io::Error::other(format!(
                    "the event {start} is in the index, but is not among the waiting events"
                )));
            }
        }
        Ok(())
    }

    /// Returns the next candidate whose row must be read. Returns `None` if no candidate is left, or if the scan
    /// has reached a limit.
    fn next_candidate(&mut self, candidates: impl Iterator<Item = Candidate>) -> Option<Candidate> {
        for (seq, entry) in candidates {
            let Spent { candidates, reads, bytes, .. } = self.spent;
            let is_full = self.found.events.len() == MAX_FOUND || bytes > MAX_BATCH_BYTES;
            if is_full || candidates == MAX_CANDIDATES || reads >= MAX_READS {
                self.stop_at(seq);
                break;
            }
            self.spent.candidates += 1;
            if self.wanted.has(entry.position()) && self.per_key.get(&entry.key_hash()) != Some(&None) {
                return Some((seq, entry));
            }
        }
        None
    }

    /// Adds an event to the result. If the key is blocked, was not asked for or has had its share, this event and
    /// the key's later events are skipped instead.
    fn collect(&mut self, seq: u64, key_hash: KeyHash, row: &[u8]) -> io::Result<()> {
        let EventHeader { key, .. } = decode(row)?;
        let settings = &self.metadata.settings;
        let per_key = self.per_key.entry(key_hash).or_insert(Some(0));
        let count = per_key.take().unwrap_or(0);
        let is_asked_for = self.range.behind.as_ref().is_none_or(|(_, keys)| keys.contains(key));
        if !is_asked_for || self.metadata.is_blocked(self.rows, &self.counters, key, seq)? {
            return Ok(());
        }
        let is_half_full = self.found.events.len() > MAX_FOUND / 2 || self.spent.bytes > MAX_BATCH_BYTES / 2;
        let limit = if is_half_full { FAIR_SHARE } else { settings.fifo_limit() };
        if count >= limit && self.range.behind.is_none() && !settings.is_serial() {
            self.found.cut.push((seq, key.into()));
        } else {
            self.found.events.push((seq, key.into(), row.len()));
            *per_key = Some(count + 1);
        }
        Ok(())
    }

    fn stop_at(&mut self, seq: u64) {
        self.found.next = self.found.next.min(seq);
    }
}

/// The ring positions whose events a scan reads.
enum Wanted {
    /// Every position, in a serial queue.
    All,
    /// The positions of the keys in a catch-up scan.
    These(HashSet<u32>),
    /// The positions that the member with this index owns on the ring. `None` means that the session is not in the
    /// roster, and owns nothing.
    OwnedBy(Arc<Ring>, Option<usize>),
}

impl Wanted {
    fn for_scan(
        rows: &dyn Rows,
        metadata: &QueueMetadata,
        grant: Grant,
        range: &ScanRange,
    ) -> io::Result<Option<Self>> {
        if metadata.settings.is_serial() {
            return Ok(Some(Self::All));
        }
        Ok(roster::version(rows, grant.fence)?.map(|version| match &range.behind {
            Some((_, keys)) => Self::These(keys.iter().map(|key| Position::of(key.as_bytes()).0).collect()),
            None => Self::OwnedBy(
                version.ring(),
                version.seats.iter().position(|seat| seat.session == grant.session),
            ),
        }))
    }

    fn has(&self, position: Position) -> bool {
        match self {
            Self::All => true,
            Self::These(positions) => positions.contains(&position.0),
            Self::OwnedBy(ring, member) => member.is_some() && ring.preference(position).next() == *member,
        }
    }

    /// Builds a quick filter that passes every wanted position, and a few others.
    fn sieve(&self) -> Option<Sieve> {
        match self {
            Self::All => None,
            Self::These(positions) => Some(Sieve::of(positions.iter().copied().map(Position))),
            Self::OwnedBy(ring, member) => member.map(|member| Sieve::of_member(ring, member)),
        }
    }
}
