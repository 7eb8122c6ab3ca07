//! One scan's walk through a queue's [index](crate::queue::machine::index).

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;

use super::scan::{Found, Range};
use crate::queue::machine::index::{BLOCK, Entry, Mark};
use crate::queue::machine::records::{
    COUNTERS, Event, EventHeader, EventState, Grant, QueueCounters, QueueMetadata, Size,
};
use crate::queue::machine::settings::MAX_BATCH_SIZE;
use crate::ring::{Position, Ring, Sieve};
use crate::roster;
use crate::store::{Hex, Rows, Table, decode};

/// One scan holds up the store's leader for no more than these.
const MAX_BLOCKS: usize = 256;
const MAX_CANDIDATES: usize = 65_536;
const MAX_READS: usize = 4096;
const MAX_FOUND: usize = 1024;
/// Over fewer sequence numbers, a sieve costs more to make than it saves.
const SIEVE_PAST: u64 = 4096;
/// Stepping over this many bytes of rows is quicker than looking up the row after them.
const NEAR: u64 = 4096;
/// Once a scan is half full, it cuts a key that has this many events, to leave room for the keys behind.
const FAIR_SHARE: usize = 16;

/// `None` if the grant's roster is forgotten.
pub fn search(
    rows: &dyn Rows,
    metadata: &QueueMetadata,
    grant: Grant,
    range: &Range,
) -> io::Result<Option<Found>> {
    let Some(wanted) = Wanted::by(rows, metadata, grant, range)? else { return Ok(None) };
    let counters = COUNTERS.get(rows, Hex(metadata.id))?.unwrap_or_default();
    let from = range.from.max(counters.floor);
    let end = range.behind.as_ref().map_or(u64::MAX, |(end, _)| *end).min(counters.last_seq + 1);
    let sieve = (end > from + SIEVE_PAST).then(|| wanted.sieve()).flatten();
    let passes = |entry: &Entry| sieve.as_ref().is_none_or(|sieve| sieve.passes(entry.position()));

    let (found, waiting) =
        (Found { next: end.max(range.from), ..Found::default() }, &metadata.pile(EventState::Waiting));
    let (given, spent) = Default::default();
    let mut search = Search { rows, metadata, counters, waiting, range, wanted, given, spent, found };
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

/// An event's sequence number, and its entry.
type Candidate = (u64, Entry);

struct Search<'a> {
    rows: &'a dyn Rows,
    metadata: &'a QueueMetadata,
    counters: QueueCounters,
    waiting: &'a Table<Event>,
    range: &'a Range,
    wanted: Wanted,
    /// How many events each key has been given, or `None` once the rest are passed over.
    given: HashMap<Mark, Option<usize>>,
    spent: Spent,
    found: Found,
}

#[derive(Default)]
struct Spent {
    blocks: usize,
    candidates: usize,
    reads: usize,
    bytes: usize,
}

impl Search<'_> {
    fn read(&mut self, mut candidates: impl Iterator<Item = Candidate>) -> io::Result<()> {
        let (rows, waiting, mut next) = (self.rows, self.waiting, self.choose(&mut candidates));
        let Size(count, bytes) = self.counters.piles[EventState::Waiting as usize];
        let reach = 1 + NEAR * count / bytes.max(1);
        while let Some((start, _)) = next {
            waiting.scan(rows, Hex(start), |seq, row| {
                let (seq, _) = Hex::split(seq)?;
                (self.spent.reads, self.spent.bytes) = (self.spent.reads + 1, self.spent.bytes + row.len());
                if let Some((_, entry)) = next.filter(|(wanted, _)| *wanted == seq) {
                    self.give(seq, entry.mark(), row)?;
                    next = self.choose(&mut candidates);
                }
                Ok(next.is_some_and(|(wanted, _)| (seq..=seq + reach).contains(&wanted)))
            })?;
            if next.is_some_and(|(wanted, _)| wanted == start) {
                return Err(io::Error::other(format!(
                    "the event {start} is in the index, and does not wait"
                )));
            }
        }
        Ok(())
    }

    /// The next whose row must be read, unless the scan has done all that it may.
    fn choose(&mut self, candidates: impl Iterator<Item = Candidate>) -> Option<Candidate> {
        for (seq, entry) in candidates {
            let Spent { candidates, reads, bytes, .. } = self.spent;
            let is_full = self.found.events.len() == MAX_FOUND || bytes > MAX_BATCH_SIZE;
            if is_full || candidates == MAX_CANDIDATES || reads >= MAX_READS {
                self.stop_at(seq);
                break;
            }
            self.spent.candidates += 1;
            if self.wanted.has(entry.position()) && self.given.get(&entry.mark()) != Some(&None) {
                return Some((seq, entry));
            }
        }
        None
    }

    fn give(&mut self, seq: u64, mark: Mark, row: &[u8]) -> io::Result<()> {
        let (EventHeader { key, .. }, settings) = (decode(row)?, &self.metadata.settings);
        let given = self.given.entry(mark).or_insert(Some(0));
        let count = given.take().unwrap_or(0);
        let is_asked_for = self.range.behind.as_ref().is_none_or(|(_, keys)| keys.contains(key));
        if !is_asked_for || self.metadata.is_blocked(self.rows, &self.counters, key, seq)? {
            return Ok(());
        }
        let is_half_full = self.found.events.len() > MAX_FOUND / 2 || self.spent.bytes > MAX_BATCH_SIZE / 2;
        let limit = if is_half_full { FAIR_SHARE } else { settings.line_limit() };
        if count >= limit && self.range.behind.is_none() && !settings.is_serial() {
            self.found.cut.push((seq, key.into()));
        } else {
            self.found.events.push((seq, key.into(), row.len()));
            *given = Some(count + 1);
        }
        Ok(())
    }

    fn stop_at(&mut self, seq: u64) {
        self.found.next = self.found.next.min(seq);
    }
}

/// The positions whose events a scan reads.
enum Wanted {
    All,
    These(HashSet<u32>),
    /// With `None`, the session has no seat.
    OwnedBy(Arc<Ring>, Option<usize>),
}

impl Wanted {
    fn by(
        rows: &dyn Rows,
        metadata: &QueueMetadata,
        grant: Grant,
        range: &Range,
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

    fn sieve(&self) -> Option<Sieve> {
        match self {
            Self::All => None,
            Self::These(positions) => Some(Sieve::of(positions.iter().copied().map(Position))),
            Self::OwnedBy(ring, member) => member.map(|member| Sieve::of_member(ring, member)),
        }
    }
}
