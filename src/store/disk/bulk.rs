//! Writes many rows in key order, so that each page of the file is rewritten only once.

use std::io;
use std::ops::Bound;

use redb::{CursorMut, ReadableTable};

use super::{add_checksum, failure};

/// The most bytes of kept rows that may lie between two removals of the same run.
const MAX_GAP: usize = 8 << 10;
/// The number of keys at which a run ends, so that its pages are still cached when they are rewritten.
const MAX_RUN: usize = 512;

type Table<'a> = redb::Table<'a, &'static str, &'static [u8]>;

/// Inserts or replaces `rows`, which must be sorted by key. Adjacent rows share a cursor, which is faster than
/// separate inserts and leaves the pages full.
pub fn put_in_order<'a>(
    table: &mut Table<'_>,
    rows: impl Iterator<Item = (&'a str, &'a [u8])>,
) -> io::Result<()> {
    let peek_key = |cursor: &mut CursorMut<'_, &str, &[u8]>| {
        cursor.peek_next().map(|row| row.map(|(key, _)| key.value().to_owned())).map_err(failure)
    };
    let mut rows = rows.peekable();
    while let Some((first, _)) = rows.peek() {
        let mut cursor = table.lower_bound_mut(Bound::Included(*first)).map_err(failure)?;
        let mut next = peek_key(&mut cursor)?;
        while let Some((key, value)) =
            rows.next_if(|(key, _)| next.as_deref().is_none_or(|next| *key <= next))
        {
            if next.as_deref() == Some(key) {
                cursor.remove_next().map_err(failure)?;
                next = peek_key(&mut cursor)?;
            }
            cursor.insert_before(key, add_checksum(key.as_bytes(), value).as_slice()).map_err(failure)?;
        }
        cursor.close().map_err(failure)?;
    }
    Ok(())
}

/// Removes `keys`, which must be sorted.
///
/// Each *run* of nearby keys is removed in one pass, even if kept rows lie between them. For example, the events
/// that one node has acknowledged are interleaved with other nodes' events.
pub fn remove_in_order(table: &mut Table<'_>, mut keys: &[&str]) -> io::Result<()> {
    while !keys.is_empty() {
        let (run, rest) = keys.split_at(run_length(table, keys)?);
        let is_kept = |key: &str, _: &[u8]| run.binary_search(&key).is_err();
        table.retain_in(run[0]..=run[run.len() - 1], is_kept).map_err(failure)?;
        keys = rest;
    }
    Ok(())
}

/// Returns how many of the first `keys` form one run. The result is at least 1.
fn run_length(table: &Table<'_>, keys: &[&str]) -> io::Result<usize> {
    let mut length = 0;
    let mut gap = 0;
    for row in table.range(keys[0]..).map_err(failure)? {
        let (key, value) = row.map_err(failure)?;
        let key = key.value();
        let size = value.value().len();
        let reached = keys[length..].iter().take_while(|wanted| **wanted <= key).count();
        length += reached;
        gap = if reached == 0 { gap + key.len() + size } else { 0 };
        if gap > MAX_GAP || length >= keys.len().min(MAX_RUN) {
            return Ok(length);
        }
    }
    Ok(keys.len())
}
