//! How far a node has scanned a backlog.
//!
//! When some keys must be looked for again, they get a cursor of their own. The others go on from where they are,
//! however long the backlog behind them is.

use std::cell::LazyCell;

use crate::ring::Position;

/// Past this many changes during one rescan, every key is looked for again.
const MAX_CHANGES: usize = 256;

/// Whether a key keeps its place.
pub type Keeps = Box<dyn Fn(Position) -> bool + Send>;

/// Which keys may have events that earlier scans did not give.
pub enum Rescan {
    Nothing,
    AllBut(Keeps),
    Everything,
}

#[derive(Default)]
pub struct ScanCursors {
    /// The next sequence number to scan.
    cursor: u64,
    /// That of the keys that are looked for again, until it reaches the other.
    trailing: u64,
    /// A key goes by the trailing cursor unless all of these keep it.
    changes: Vec<Keeps>,
}

impl ScanCursors {
    pub fn cursor(&self) -> u64 {
        self.cursor
    }

    pub fn trailing(&self) -> Option<u64> {
        (self.trailing < self.cursor).then_some(self.trailing)
    }

    pub fn cursor_of(&self, key: &str) -> u64 {
        let position = LazyCell::new(|| Position::of(key.as_bytes()));
        if self.changes.iter().all(|keeps| keeps(*position)) { self.cursor } else { self.trailing }
    }

    /// A scan has given every key's events from `from` up to `next`.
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
