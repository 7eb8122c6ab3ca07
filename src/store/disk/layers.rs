//! The state machines' rows, as layers: recent changes in memory, on top of the rows in the file.
//!
//! The log can rebuild any change that has not been saved, so applying an entry never waits for a write to the
//! file. A row that is created and removed between two saves never reaches the file. Most events are such rows.

use std::collections::BTreeMap;
use std::io;
use std::ops::Bound;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::oneshot;

use super::DiskView;
use crate::runtime::HashMap;
use crate::store::machine::rows::{Rows, RowsMut, Visit};
use crate::store::raft::records::Progress;

/// The estimated bytes of memory that a change takes, in addition to its key and value.
const CHANGE_OVERHEAD: usize = 96;

/// The new value of each changed row, by key. `None` is a tombstone, which marks a removed row.
pub type Changes = BTreeMap<String, Option<Bytes>>;

/// The current rows. A read looks in `fresh`, then in `saving`, and then in `saved`.
pub struct Layers {
    /// The changes made since the last save began.
    fresh: Changes,
    /// The estimated memory that `fresh` takes, in bytes.
    fresh_size: usize,
    /// The changes that are being written to the file. This is empty unless a save is running or has failed.
    saving: Arc<Changes>,
    /// The file as of the last completed save.
    saved: DiskView,
    /// The last applied entry and the Raft membership, which are saved together with the rows.
    pub progress: Progress,
    /// Whether the rows may hold a partly applied entry, in which case they must never be saved.
    is_poisoned: bool,
    undo: UndoLog,
    /// Running totals of the writes. The totals differ between replicas, but one entry adds the same amounts on
    /// every replica.
    pub written: Written,
    /// The waiting long polls, by the key of the row that they watch. Dropping a sender wakes its long poll.
    watchers: HashMap<String, Vec<oneshot::Sender<()>>>,
}

/// A count of row writes, including removals, and their estimated size.
#[derive(Clone, Copy, Default)]
pub struct Written {
    pub rows: usize,
    pub bytes: usize,
}

/// The values that were replaced since the last checkpoint.
#[derive(Default)]
struct UndoLog {
    /// The value of `Layers::fresh_size` at the checkpoint.
    fresh_size: usize,
    /// The written keys, concatenated so that a write needs no allocation for its key.
    keys: String,
    /// For each write, the offset of its key in `keys`, and the change that `fresh` held before, if any.
    replaced: Vec<(usize, Option<Option<Bytes>>)>,
}

impl Layers {
    pub fn over(saved: DiskView) -> io::Result<Self> {
        let progress = saved.meta("progress")?.unwrap_or_default();
        Ok(Self {
            fresh: Changes::new(),
            fresh_size: 0,
            saving: Arc::default(),
            saved,
            progress,
            is_poisoned: false,
            undo: UndoLog::default(),
            written: Written::default(),
            watchers: HashMap::default(),
        })
    }

    /// Sets the point to which [`Self::roll_back`] returns.
    pub fn checkpoint(&mut self) {
        self.undo.fresh_size = self.fresh_size;
        self.undo.keys.clear();
        self.undo.replaced.clear();
    }

    /// Undoes the writes since the last [`Self::checkpoint`]. No save may have begun since that checkpoint.
    pub fn roll_back(&mut self) {
        while let Some((start, before)) = self.undo.replaced.pop() {
            let key = self.undo.keys.split_off(start);
            match before {
                Some(change) => self.fresh.insert(key, change),
                None => self.fresh.remove(&key),
            };
        }
        self.fresh_size = self.undo.fresh_size;
    }

    pub fn unsaved_size(&self) -> usize {
        self.fresh_size
    }

    /// Returns the changes to write to the file. They stay readable during the save.
    pub fn begin_save(&mut self) -> io::Result<Arc<Changes>> {
        if self.is_poisoned || !self.saving.is_empty() {
            return Err(io::Error::other("an earlier write failed"));
        }
        self.saving = std::mem::take(&mut self.fresh).into();
        self.fresh_size = 0;
        self.checkpoint();
        Ok(self.saving.clone())
    }

    /// Completes a save. `saved` must include the changes that [`Self::begin_save`] returned.
    pub fn end_save(&mut self, saved: DiskView) {
        self.saving = Arc::default();
        self.saved = saved;
    }

    /// Makes every later save fail, so that a partly applied entry never reaches the file.
    pub fn poison(&mut self) {
        self.is_poisoned = true;
    }

    /// Returns a receiver that completes when the row is next written.
    pub fn watch(&mut self, key: String) -> oneshot::Receiver<()> {
        let (watcher, written) = oneshot::channel();
        self.watchers.entry(key).or_default().push(watcher);
        written
    }

    pub fn remove_closed_watchers(&mut self) {
        self.watchers.retain(|_, watchers| {
            watchers.retain(|watcher| !watcher.is_closed());
            !watchers.is_empty()
        });
    }
}

impl Rows for Layers {
    fn read(&self, key: &str) -> io::Result<Option<Bytes>> {
        Overlay(&self.fresh, &Overlay(&self.saving, &self.saved)).read(key)
    }

    fn scan(&self, prefix: &str, from: &str, visit: Visit<'_>) -> io::Result<()> {
        Overlay(&self.fresh, &Overlay(&self.saving, &self.saved)).scan(prefix, from, visit)
    }
}

impl RowsMut for Layers {
    fn write(&mut self, key: String, value: Option<Bytes>) {
        if !self.watchers.is_empty() {
            self.watchers.remove(&key);
        }
        let is_absent_below = || Overlay(&self.saving, &self.saved).read(&key).is_ok_and(|row| row.is_none());
        let overhead = CHANGE_OVERHEAD + key.len();
        let size = |value: &Option<Bytes>| overhead + value.as_ref().map_or(0, Bytes::len);
        self.written.rows += 1;
        self.written.bytes += size(&value);
        let key_start = self.undo.keys.len();
        self.undo.keys.push_str(&key);
        // A removed row that exists only in `fresh` needs no tombstone. Tombstones would slow down scans.
        let before = if value.is_none() && self.fresh.contains_key(&key) && is_absent_below() {
            self.fresh.remove(&key)
        } else {
            self.fresh_size += size(&value);
            self.fresh.insert(key, value)
        };
        self.fresh_size -= before.as_ref().map_or(0, size);
        self.undo.replaced.push((key_start, before));
    }
}

/// An overlay: the rows that result from applying some changes to some base rows.
pub struct Overlay<'a>(pub &'a Changes, pub &'a dyn Rows);

impl Rows for Overlay<'_> {
    fn read(&self, key: &str) -> io::Result<Option<Bytes>> {
        let Self(changes, base) = self;
        changes.get(key).map_or_else(|| base.read(key), |changed| Ok(changed.clone()))
    }

    fn scan(&self, prefix: &str, from: &str, visit: Visit<'_>) -> io::Result<()> {
        let Self(changes, base) = self;
        let changes = changes.range::<str, _>((Bound::Included(from), Bound::Unbounded));
        let mut changes = changes.take_while(|(key, _)| key.starts_with(prefix)).peekable();
        let mut wants_more = true;
        base.scan(prefix, from, &mut |key, row| {
            // Merge the two sorted sequences, by first visiting the changes up to and including this key.
            let mut is_replaced = false;
            while wants_more
                && let Some((changed, value)) = changes.next_if(|(changed, _)| changed.as_str() <= key)
            {
                is_replaced = changed == key;
                wants_more = value.as_ref().map_or(Ok(true), |value| visit(changed, value))?;
            }
            wants_more = wants_more && (is_replaced || visit(key, row)?);
            Ok(wants_more)
        })?;
        while wants_more && let Some((key, value)) = changes.next() {
            wants_more = value.as_ref().map_or(Ok(true), |value| visit(key, value))?;
        }
        Ok(())
    }
}
