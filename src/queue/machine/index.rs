//! An index with a 10-byte entry for each waiting event, which holds its key's position on the ring.
//!
//! The index lets a scan skip events without reading them. That matters when a large backlog belongs to another
//! member, or is blocked by a dead letter.
//!
//! Every waiting event below [`QueueMetadata::indexed_below`] has exactly one entry. No other event has an entry.

use std::collections::{BTreeMap, btree_map};
use std::io;

use aws_lc_rs::digest::{Context, SHA256};

use super::records::QueueMetadata;
use crate::ring::Position;
use crate::store::{Hex, Rows, RowsMut};

/// How many sequence numbers one row of the index covers. A full row fits in two pages of the database file.
pub const BLOCK: u64 = 800;

/// One event's entry. From the lowest bit, it holds the key's ring position (32 bits), the key's salted hash (38
/// bits), and the event's offset in its block (10 bits). The entries of a row are sorted by offset.
#[derive(Clone, Copy)]
pub struct Entry(Packed);

type Packed = [u8; 10];

/// A key's position and salted hash, 70 bits in all, which a scan uses in place of the key. Callers cannot craft
/// two keys with the same value, because they never see the salt.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct KeyHash(u64, u8);

impl Entry {
    fn new(seq: u64, key: &str, salt: u64) -> Self {
        let mut bytes = [0; 10];
        let mut hash = Context::new(&SHA256);
        hash.update(&salt.to_le_bytes());
        hash.update(key.as_bytes());
        bytes[..4].copy_from_slice(&Position::of(key.as_bytes()).0.to_le_bytes());
        bytes[4..9].copy_from_slice(&hash.finish().as_ref()[..5]);
        // The last two bytes hold the hash's top 6 bits, and then the offset.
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
        Position(self.key_hash().0 as u32)
    }

    pub fn key_hash(self) -> KeyHash {
        let [first @ .., shared, _] = self.0;
        KeyHash(u64::from_le_bytes(first), shared % 64)
    }
}

/// A write buffer of the blocks that one command has changed, so that the command writes each block only once.
#[derive(Default)]
pub struct Blocks(BTreeMap<u64, Vec<Packed>>);

impl Blocks {
    /// Adds an entry for the event, which must not already have an entry.
    pub fn insert(
        &mut self,
        rows: &dyn Rows,
        metadata: &QueueMetadata,
        seq: u64,
        key: &str,
    ) -> io::Result<()> {
        if let Some(entries) = self.load_block(rows, metadata, seq)? {
            let slot = entries.partition_point(|entry| Entry(*entry).seq(seq / BLOCK) < seq);
            entries.insert(slot, Entry::new(seq, key, metadata.salt).0);
        }
        Ok(())
    }

    pub fn remove(&mut self, rows: &dyn Rows, metadata: &QueueMetadata, seq: u64) -> io::Result<()> {
        if let Some(entries) = self.load_block(rows, metadata, seq)?
            && let Ok(slot) = entries.binary_search_by_key(&seq, |entry| Entry(*entry).seq(seq / BLOCK))
        {
            entries.remove(slot);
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

    /// Returns the block that covers `seq`, or `None` if the index has not reached `seq` yet.
    fn load_block(
        &mut self,
        rows: &dyn Rows,
        metadata: &QueueMetadata,
        seq: u64,
    ) -> io::Result<Option<&mut Vec<Packed>>> {
        if seq >= metadata.indexed_below {
            return Ok(None);
        }
        Ok(Some(match self.0.entry(seq / BLOCK) {
            btree_map::Entry::Occupied(loaded) => loaded.into_mut(),
            btree_map::Entry::Vacant(vacant) => {
                let row = metadata.index().raw(rows, Hex(seq / BLOCK))?.unwrap_or_default();
                // The spare slot lets a publish add its entry without reallocating.
                let mut entries = Vec::with_capacity(row.len() / size_of::<Packed>() + 1);
                entries.extend_from_slice(row.as_chunks().0);
                vacant.insert(entries)
            }
        }))
    }
}
