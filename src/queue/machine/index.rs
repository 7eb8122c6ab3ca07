//! Whose each waiting event is, in ten bytes. A scan goes by this, so it passes over a backlog that waits for
//! another member or behind a dead letter without reading it.
//!
//! Every waiting event below [`QueueMetadata::indexed_below`] has one entry, and no other event has any.

use std::collections::{BTreeMap, btree_map};
use std::io;

use aws_lc_rs::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

use super::edit::edit;
use super::records::{EventHeader, EventState, QueueMetadata};
use crate::config::Name;
use crate::ring::Position;
use crate::store::{ApplyContext, Command, Hex, Rows, RowsMut, decode};

/// How many sequence numbers one row covers. A full row fits two pages of the file.
pub const BLOCK: u64 = 800;
const ROWS_PER_ROUND: usize = 4096;
const BYTES_PER_ROUND: usize = 4 << 20;

/// From its lowest bit: the key's position (32), the key's salted hash (38), and the event's place in its block (10).
/// A row holds them in the order of their places.
#[derive(Clone, Copy)]
pub struct Entry(Packed);

type Packed = [u8; 10];

/// Stands for a key. It has 70 bits, and callers cannot make two alike, since they never see the salt.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Mark(u64, u8);

impl Entry {
    fn new(seq: u64, key: &str, salt: u64) -> Self {
        let (mut bytes, mut hash) = ([0; 10], Context::new(&SHA256));
        hash.update(&salt.to_le_bytes());
        hash.update(key.as_bytes());
        bytes[..4].copy_from_slice(&Position::of(key.as_bytes()).0.to_le_bytes());
        bytes[4..9].copy_from_slice(&hash.finish().as_ref()[..5]);
        let last = u16::from(bytes[8] % 64) | ((seq % BLOCK) as u16) << 6;
        bytes[8..].copy_from_slice(&last.to_le_bytes());
        Self(bytes)
    }

    pub fn all_in(row: &[u8]) -> impl Iterator<Item = Self> {
        row.as_chunks().0.iter().copied().map(Self)
    }

    pub fn seq(self, block: u64) -> u64 {
        block * BLOCK + u64::from(u16::from_le_bytes([self.0[8], self.0[9]]) >> 6)
    }

    pub fn position(self) -> Position {
        Position(self.mark().0 as u32)
    }

    pub fn mark(self) -> Mark {
        let [first @ .., shared, _] = self.0;
        Mark(u64::from_le_bytes(first), shared % 64)
    }
}

/// The blocks that one command has changed, so that it writes each once.
#[derive(Default)]
pub struct Blocks(BTreeMap<u64, Vec<Packed>>);

impl Blocks {
    /// The event must have no entry.
    pub fn insert(
        &mut self,
        rows: &dyn Rows,
        metadata: &QueueMetadata,
        seq: u64,
        key: &str,
    ) -> io::Result<()> {
        if let Some(entries) = self.open(rows, metadata, seq)? {
            let place = entries.partition_point(|entry| Entry(*entry).seq(seq / BLOCK) < seq);
            entries.insert(place, Entry::new(seq, key, metadata.salt).0);
        }
        Ok(())
    }

    pub fn remove(&mut self, rows: &dyn Rows, metadata: &QueueMetadata, seq: u64) -> io::Result<()> {
        if let Some(entries) = self.open(rows, metadata, seq)?
            && let Ok(place) = entries.binary_search_by_key(&seq, |entry| Entry(*entry).seq(seq / BLOCK))
        {
            entries.remove(place);
        }
        Ok(())
    }

    pub fn save(self, rows: &mut dyn RowsMut, metadata: &QueueMetadata) {
        for (block, entries) in self.0 {
            let row = entries.into_flattened();
            rows.write(
                metadata.index().key(Hex(block)),
                (!row.is_empty()).then(|| row.into_boxed_slice().into()),
            );
        }
    }

    /// The event's block, unless the index has yet to reach the event.
    fn open(
        &mut self,
        rows: &dyn Rows,
        metadata: &QueueMetadata,
        seq: u64,
    ) -> io::Result<Option<&mut Vec<Packed>>> {
        if seq >= metadata.indexed_below {
            return Ok(None);
        }
        Ok(Some(match self.0.entry(seq / BLOCK) {
            btree_map::Entry::Occupied(open) => open.into_mut(),
            btree_map::Entry::Vacant(closed) => {
                let row = metadata.index().raw(rows, Hex(seq / BLOCK))?.unwrap_or_default();
                // With room for a publish.
                let mut entries = Vec::with_capacity(row.len() / size_of::<Packed>() + 1);
                entries.extend_from_slice(row.as_chunks().0);
                closed.insert(entries)
            }
        }))
    }
}

/// Indexes some more of a queue from format 2. It is a command so that all replicas do so at one entry of the log.
#[derive(Serialize, Deserialize)]
pub struct BuildIndex {
    pub queue: Name,
    /// The first round's is kept.
    pub salt: u64,
}

impl Command for BuildIndex {
    const NAME: &'static str = "index_queue";
    type Reply = ();

    fn apply(self, rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<()> {
        edit(rows, stamp, &self.queue, |queue| {
            if queue.metadata().is_indexed() {
                return Ok(());
            }
            let (from, mut events, mut size, mut next) =
                (queue.metadata().indexed_below, Vec::new(), 0, u64::MAX);
            queue.metadata().pile(EventState::Waiting).scan(queue.rows, Hex(from), |seq, row| {
                let (seq, _) = Hex::split(seq)?;
                if events.len() == ROWS_PER_ROUND || size > BYTES_PER_ROUND {
                    next = seq;
                    return Ok(false);
                }
                events.push((seq, decode::<EventHeader<'_>>(row)?.key.to_owned()));
                size += row.len();
                Ok(true)
            })?;
            let metadata = queue.metadata_mut();
            metadata.indexed_below = next;
            if from == 0 {
                metadata.salt = self.salt;
            }
            Ok(events.iter().try_for_each(|(seq, key)| queue.index(*seq, key))?)
        })
        .map(drop)
    }
}
