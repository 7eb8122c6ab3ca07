//! The machines' rows: recent changes in memory, over what the file holds.
//!
//! The log can rebuild whatever has not been saved. So applying never waits for the disk, and a row that
//! is gone again before the next save, like most events, never reaches it.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::ops::Bound;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::oneshot;

use super::Saved;
use crate::store::machine::rows::{Rows, RowsMut, Visit};
use crate::store::raft::records::Progress;

/// What a change costs in memory, beside its key and value.
const OVERHEAD: usize = 96;

/// `None` for a row that was removed.
pub type Changes = BTreeMap<String, Option<Bytes>>;

pub struct Layers {
    fresh: Changes,
    fresh_size: usize,
    /// On its way into the file.
    saving: Arc<Changes>,
    saved: Saved,
    pub progress: Progress,
    is_spoiled: bool,
    undo: UndoLog,
    /// Since the replica was opened. The difference over one entry is the same on every replica.
    pub written: Written,
    /// By the row that they wait to see written.
    watchers: HashMap<String, Vec<oneshot::Sender<()>>>,
}

#[derive(Clone, Copy, Default)]
pub struct Written {
    pub rows: usize,
    pub bytes: usize,
}

/// What the writes since the last checkpoint replaced.
#[derive(Default)]
struct UndoLog {
    fresh_size: usize,
    /// End to end, so that a write allocates nothing for its key.
    keys: String,
    /// For each write: where its key starts, and the change that `fresh` held before, if any.
    replaced: Vec<(usize, Option<Option<Bytes>>)>,
}

impl Layers {
    pub fn over(saved: Saved) -> io::Result<Self> {
        let progress = saved.meta("progress")?.unwrap_or_default();
        let (fresh, saving, watchers, undo, written) = Default::default();
        Ok(Self { fresh, fresh_size: 0, saving, saved, progress, is_spoiled: false, undo, written, watchers })
    }

    pub fn checkpoint(&mut self) {
        self.undo.fresh_size = self.fresh_size;
        self.undo.keys.clear();
        self.undo.replaced.clear();
    }

    /// Takes back the writes since the last [`Self::checkpoint`]. No save may have begun in between.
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

    /// The changes that are to be saved, which stay readable meanwhile.
    pub fn begin_save(&mut self) -> io::Result<Arc<Changes>> {
        if self.is_spoiled || !self.saving.is_empty() {
            return Err(io::Error::other("an earlier write failed"));
        }
        (self.saving, self.fresh_size) = (std::mem::take(&mut self.fresh).into(), 0);
        self.checkpoint();
        Ok(self.saving.clone())
    }

    pub fn end_save(&mut self, saved: Saved) {
        (self.saving, self.saved) = (Arc::default(), saved);
    }

    /// Keeps what is in memory from ever being saved.
    pub fn spoil(&mut self) {
        self.is_spoiled = true;
    }

    /// Completes when the row is next written.
    pub fn watch(&mut self, key: String) -> oneshot::Receiver<()> {
        let (watcher, written) = oneshot::channel();
        self.watchers.entry(key).or_default().push(watcher);
        written
    }

    pub fn forget_departed_watchers(&mut self) {
        self.watchers.retain(|_, watchers| {
            watchers.retain(|watcher| !watcher.is_closed());
            !watchers.is_empty()
        });
    }
}

impl Rows for Layers {
    fn read(&self, key: &str) -> io::Result<Option<Bytes>> {
        Over(&self.fresh, &Over(&self.saving, &self.saved)).read(key)
    }

    fn scan(&self, prefix: &str, from: &str, visit: Visit<'_>) -> io::Result<()> {
        Over(&self.fresh, &Over(&self.saving, &self.saved)).scan(prefix, from, visit)
    }
}

impl RowsMut for Layers {
    fn write(&mut self, key: String, value: Option<Bytes>) {
        if !self.watchers.is_empty() {
            self.watchers.remove(&key);
        }
        let is_unsaved = || Over(&self.saving, &self.saved).read(&key).is_ok_and(|row| row.is_none());
        let overhead = OVERHEAD + key.len();
        let size = |value: &Option<Bytes>| overhead + value.as_ref().map_or(0, Bytes::len);
        self.written.rows += 1;
        self.written.bytes += size(&value);
        let key_start = self.undo.keys.len();
        self.undo.keys.push_str(&key);
        // Scans would have to step over a mark for each such row.
        let before = if value.is_none() && self.fresh.contains_key(&key) && is_unsaved() {
            self.fresh.remove(&key)
        } else {
            self.fresh_size += size(&value);
            self.fresh.insert(key, value)
        };
        self.fresh_size -= before.as_ref().map_or(0, size);
        self.undo.replaced.push((key_start, before));
    }
}

/// Rows as they are after some changes.
pub struct Over<'a>(pub &'a Changes, pub &'a dyn Rows);

impl Rows for Over<'_> {
    fn read(&self, key: &str) -> io::Result<Option<Bytes>> {
        self.0.get(key).map_or_else(|| self.1.read(key), |changed| Ok(changed.clone()))
    }

    fn scan(&self, prefix: &str, from: &str, visit: Visit<'_>) -> io::Result<()> {
        let changes = self.0.range::<str, _>((Bound::Included(from), Bound::Unbounded));
        let mut changes = changes.take_while(|(key, _)| key.starts_with(prefix)).peekable();
        let mut goes_on = true;
        self.1.scan(prefix, from, &mut |key, row| {
            let mut is_replaced = false;
            while goes_on
                && let Some((changed, value)) = changes.next_if(|(changed, _)| changed.as_str() <= key)
            {
                is_replaced = changed == key;
                goes_on = value.as_ref().map_or(Ok(true), |value| visit(changed, value))?;
            }
            goes_on = goes_on && (is_replaced || visit(key, row)?);
            Ok(goes_on)
        })?;
        while goes_on && let Some((key, value)) = changes.next() {
            goes_on = value.as_ref().map_or(Ok(true), |value| visit(key, value))?;
        }
        Ok(())
    }
}
