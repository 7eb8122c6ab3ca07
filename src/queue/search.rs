//! One scan's walk through a queue's [index](super::index).

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;

use super::index::{BLOCK, Entry, Mark};
use super::records::{Control, Gist, Grant, Pile, TALLIES};
use super::scan::{Found, Range};
use super::settings::MAX_BATCH_SIZE;
use crate::ring::{Position, Ring, Sieve};
use crate::roster;
use crate::store::{Hex, Rows, decode};

/// One scan holds up the store's leader for no more than these.
const MAX_BLOCKS: usize = 256;
const MAX_CANDIDATES: usize = 65_536;
const MAX_READS: usize = 4096;
const MAX_FOUND: usize = 1024;
/// Over fewer sequence numbers, a sieve costs more to make than it saves.
const SIEVE_PAST: u64 = 4096;

/// `None` if the grant's roster is forgotten.
pub fn search(rows: &dyn Rows, control: &Control, grant: Grant, range: &Range) -> io::Result<Option<Found>> {
    let Some(wanted) = Wanted::by(rows, control, grant, range)? else { return Ok(None) };
    let (tally, waiting) =
        (TALLIES.get(rows, Hex(control.id))?.unwrap_or_default(), control.pile(Pile::Waiting));
    let from = range.from.max(tally.floor);
    let end = range.behind.as_ref().map_or(u64::MAX, |(end, _)| *end).min(tally.last_seq + 1);
    let sieve = (end > from + SIEVE_PAST).then(|| wanted.sieve()).flatten();
    let passes = |entry: &Entry| sieve.as_ref().is_none_or(|sieve| sieve.passes(entry.position()));
    let per_key = if range.behind.is_some() { usize::MAX } else { control.settings.line_limit() };

    let (mut found, mut spent) = (Found { next: end.max(range.from), ..Found::default() }, Spent::default());
    // How many events each key has been given, or `None` once the rest are passed over.
    let mut given = HashMap::<Mark, Option<usize>>::new();
    control.index().scan(rows, Hex(from / BLOCK), |block, entries| {
        let (block, _) = Hex::split(block)?;
        if block * BLOCK >= end || spent.blocks == MAX_BLOCKS {
            found.next = found.next.min(from.max(block * BLOCK));
            return Ok(false);
        }
        spent.blocks += 1;
        for entry in
            Entry::all_in(entries).filter(passes).filter(|entry| (from..end).contains(&entry.seq(block)))
        {
            let seq = entry.seq(block);
            if spent.is_all() || found.events.len() == MAX_FOUND {
                found.next = seq;
                return Ok(false);
            }
            spent.candidates += 1;
            if !wanted.has(entry.position()) {
                continue;
            }
            let given = given.entry(entry.mark()).or_insert(Some(0));
            let Some(count) = given.take() else { continue };
            let row =
                waiting.raw(rows, Hex(seq))?.ok_or_else(|| io::Error::other("an indexed event is gone"))?;
            (spent.reads, spent.bytes) = (spent.reads + 1, spent.bytes + row.len());
            let Gist { key, .. } = decode(&row)?;
            let is_asked_for = range.behind.as_ref().is_none_or(|(_, keys)| keys.contains(key));
            if !is_asked_for || control.is_blocked(rows, &tally, key, seq)? {
                continue;
            }
            if count == per_key {
                found.cut.push((seq, key.into()));
            } else {
                found.events.push((seq, key.into(), row.len()));
                *given = Some(count + 1);
            }
        }
        Ok(true)
    })?;
    Ok(Some(found))
}

#[derive(Default)]
struct Spent {
    blocks: usize,
    candidates: usize,
    reads: usize,
    bytes: usize,
}

impl Spent {
    fn is_all(&self) -> bool {
        self.candidates == MAX_CANDIDATES || self.reads == MAX_READS || self.bytes > MAX_BATCH_SIZE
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
    fn by(rows: &dyn Rows, control: &Control, grant: Grant, range: &Range) -> io::Result<Option<Self>> {
        if control.settings.is_serial() {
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
