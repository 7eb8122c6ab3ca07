//! The cursors that record how far a node has scanned a queue.
//!
//! Keys that must be rescanned use a second, trailing cursor, which starts again from 0. The other keys continue
//! from the main cursor, so a long rescan does not delay them.

use std::cell::LazyCell;

use crate::ring::Position;

/// The most partial rescans that can overlap. One more causes a rescan of every key.
const MAX_CHANGES: usize = 256;

/// A predicate that says whether the key at a ring position keeps its cursor, and so is not rescanned.
pub type KeepsCursor = Box<dyn Fn(Position) -> bool + Send>;

/// The keys that must be scanned again from the start, because earlier scans may have missed their events.
pub enum Rescan {
    Nothing,
    /// Every key except the keys that the predicate accepts.
    AllBut(KeepsCursor),
    Everything,
}

#[derive(Default)]
pub struct ScanCursors {
    /// The main cursor, which is the next sequence number to scan.
    cursor: u64,
    /// The next sequence number to scan for the rescanned keys. Once this cursor reaches the main cursor, the two
    /// advance together.
    trailing: u64,
    /// One predicate for each partial rescan in progress. A key uses the main cursor only if every predicate
    /// accepts it.
    changes: Vec<KeepsCursor>,
}

impl ScanCursors {
    pub fn cursor(&self) -> u64 {
        self.cursor
    }

    /// The trailing cursor, or `None` if no rescan is in progress.
    pub fn trailing(&self) -> Option<u64> {
        (self.trailing < self.cursor).then_some(self.trailing)
    }

    pub fn cursor_of(&self, key: &str) -> u64 {
        let position = LazyCell::new(|| Position::of(key.as_bytes()));
        if self.changes.iter().all(|keeps| keeps(*position)) { self.cursor } else { self.trailing }
    }

    /// Records that a scan covered `from..next` for every key. Each cursor in that range moves to `next`.
    pub fn advance(&mut self, from: u64, next: u64) {
        for cursor in [&mut self.cursor, &mut self.trailing] {
            if (from..next).contains(cursor) {
                *cursor = next;
            }
        }
        if self.trailing().is_none() {
            self.changes.clear();
        }
    }

    pub fn rewind(&mut self, rescan: Rescan) {
        match rescan {
            Rescan::Nothing => {}
            Rescan::AllBut(keeps) if self.changes.len() < MAX_CHANGES => {
                self.trailing = 0;
                self.changes.push(keeps);
            }
            _ => *self = Self::default(),
        }
    }
}
