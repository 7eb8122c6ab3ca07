//! Writes many rows in the order of their keys, so that each page of the file is rewritten once.

use std::io;
use std::ops::Bound;

use redb::{CursorMut, ReadableTable};

use super::{failure, seal};

/// A run of removals ends where this many bytes of rows stay.
const MAX_GAP: usize = 8 << 10;
/// So that a run's pages are still in the cache when they are rewritten.
const MAX_RUN: usize = 512;

type Table<'a> = redb::Table<'a, &'static str, &'static [u8]>;

/// Neighbours share a cursor, which is faster and fills the pages.
pub fn put_in_order<'a>(
    table: &mut Table<'_>,
    rows: impl Iterator<Item = (&'a str, &'a [u8])>,
) -> io::Result<()> {
    let following = |cursor: &mut CursorMut<'_, &str, &[u8]>| {
        cursor.peek_next().map(|row| row.map(|(key, _)| key.value().to_owned())).map_err(failure)
    };
    let mut rows = rows.peekable();
    while let Some((first, _)) = rows.peek() {
        let mut cursor = table.lower_bound_mut(Bound::Included(*first)).map_err(failure)?;
        let mut next = following(&mut cursor)?;
        while let Some((key, value)) =
            rows.next_if(|(key, _)| next.as_deref().is_none_or(|next| *key <= next))
        {
            if next.as_deref() == Some(key) {
                cursor.remove_next().map_err(failure)?;
                next = following(&mut cursor)?;
            }
            cursor.insert_before(key, seal(key.as_bytes(), value).as_slice()).map_err(failure)?;
        }
        cursor.close().map_err(failure)?;
    }
    Ok(())
}

/// Rows that lie close together go in one pass, though others lie between them, as one node's events do.
pub fn remove_in_order(table: &mut Table<'_>, mut keys: &[&str]) -> io::Result<()> {
    while !keys.is_empty() {
        let (run, rest) = keys.split_at(run_length(table, keys)?);
        let stays = |key: &str, _: &[u8]| run.binary_search(&key).is_err();
        table.retain_in(run[0]..=run[run.len() - 1], stays).map_err(failure)?;
        keys = rest;
    }
    Ok(())
}

/// At least 1.
fn run_length(table: &Table<'_>, keys: &[&str]) -> io::Result<usize> {
    let (mut length, mut gap) = (0, 0);
    for row in table.range(keys[0]..).map_err(failure)? {
        let (key, value) = row.map_err(failure)?;
        let (key, size) = (key.value(), value.value().len());
        let reached = keys[length..].iter().take_while(|wanted| **wanted <= key).count();
        (length, gap) = (length + reached, if reached == 0 { gap + key.len() + size } else { 0 });
        if gap > MAX_GAP || length >= keys.len().min(MAX_RUN) {
            return Ok(length);
        }
    }
    Ok(keys.len())
}
