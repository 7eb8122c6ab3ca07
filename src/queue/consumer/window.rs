//! The window: the part of a queue's backlog that one node tracks in memory, sorted into FIFOs. A FIFO holds the
//! events of one key, or every event of a serial queue.
//!
//! - A FIFO holds its events in order, from the first waiting event and with no gap.
//! - A FIFO is in at most one batch at a time.
//! - A FIFO that is full or failing *lags*: the main scan skips its events, and a separate scan fetches them later.
//!   So one busy or stuck key cannot fill the window.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use super::cursors::{Rescan, ScanCursors};
use crate::queue::machine::settings::{MAX_BATCH_BYTES, Settings};
use crate::queue::query::search::{ScanRange, ScanResult};
use crate::runtime::{HashMap, HashSet, Instant};

const MIN_CAPACITY: usize = 4096;
/// Up to this many failing FIFOs do not count towards the window's capacity.
const MAX_FAILING: usize = 65_536;
/// The most lagging FIFOs that one scan covers.
const MAX_CATCHING_UP: usize = 256;
/// A FIFO is far behind when it lags by more sequence numbers than this. Such FIFOs are left out of every second
/// catch-up scan, so that the nearer FIFOs do not wait for them.
const FAR_LAG: u64 = 65_536;

pub type Key = Arc<str>;

#[derive(Default)]
pub struct Window {
    /// Every FIFO that has items, is in flight or lags.
    fifos: HashMap<Key, KeyFifo>,
    is_serial: bool,
    /// The load at which scans for new events stop. Lagging FIFOs may still catch up, until the load is twice this
    /// value.
    capacity: usize,
    fifo_limit: usize,
    cursors: ScanCursors,
    /// The number of items that are in the FIFOs or in flight.
    size: usize,
    /// The number of FIFOs that have a [`HeadFailure`].
    failing: usize,
    /// The FIFOs that can join the next batch. A failing FIFO is never in this list.
    pub ready: VecDeque<Key>,
    /// When `ready` stopped being empty. `batch_wait` is measured from this time.
    pub ready_since: Option<Instant>,
    /// The failing FIFOs whose backoff has ended.
    retries: VecDeque<Key>,
    /// The FIFOs that wait after a failure or a deferral, sorted by when the wait ends.
    backing_off: BTreeSet<(Instant, Key)>,
    /// The FIFOs that lag and are not failing.
    lagging: HashSet<Key>,
    /// Whether the last catch-up scan started more than [`FAR_LAG`] behind the main cursor.
    was_far_behind: bool,
}

#[derive(Default)]
struct KeyFifo {
    items: VecDeque<Item>,
    /// Set while the FIFO lags. The key's events from this sequence number up to the key's cursor have been
    /// skipped.
    lags_from: Option<u64>,
    state: FifoState,
    head_failure: Option<HeadFailure>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum FifoState {
    /// The FIFO has no items, and is not in flight.
    #[default]
    Idle,
    /// The FIFO is listed in `ready`, `retries` or `backing_off`.
    Queued,
    /// Some of the FIFO's items are in an in-flight batch.
    InFlight,
    /// A batch is in flight, but a rescan has reset this FIFO. The batch's unacknowledged items are discarded when
    /// the batch returns, because the rescan finds them again.
    ResetInFlight,
}

/// Records that the first event of a FIFO has failed alone, or that the app named that event as failed. A FIFO with
/// this record is *failing*.
#[derive(Clone, Copy)]
pub struct HeadFailure {
    /// How many times the event has failed in this way.
    pub failures: u32,
    /// The scheduler's tick at the first failure, or at the last failure that counted as an attempt.
    ///
    /// The next failure counts only if the app has acknowledged a batch that started after this tick. Uncounted
    /// failures leave the tick unchanged. Otherwise quick retries would keep moving it past the batches of a slow
    /// app.
    pub since_tick: u64,
}

/// A waiting event without its data.
#[derive(Debug)]
pub struct Item {
    pub seq: u64,
    pub key: Key,
    /// The size of the event's row, in bytes.
    size: usize,
    /// The most events in any batch that includes this item. The limit is `usize::MAX` until a failed batch is
    /// split.
    pub max_batch_len: usize,
}

/// Where a FIFO goes when its batch has ended.
#[derive(Clone, Copy)]
pub enum Requeue {
    /// The front of `ready`. A failing FIFO goes to `retries` instead.
    Front,
    /// The back of `ready`. A failing FIFO goes to `retries` instead.
    Back,
    /// `backing_off`, until the given time.
    After(Instant),
}

impl Window {
    /// Applies the settings of a new grant, ends every backoff, and forgets the FIFOs that `rescan` selects.
    pub fn renew(&mut self, settings: &Settings, rescan: Rescan, now: Instant) {
        let batch_size = settings.batch_size as usize;
        self.is_serial = settings.is_serial();
        self.capacity = MIN_CAPACITY.max(2 * batch_size * settings.concurrency as usize);
        self.fifo_limit = settings.fifo_limit();
        for (_, fifo_key) in std::mem::take(&mut self.backing_off) {
            self.requeue(fifo_key, Requeue::Back, now);
        }
        if matches!(rescan, Rescan::Nothing) {
            return;
        }
        self.cursors.rewind(rescan);
        let is_kept = |fifo_key: &Key| self.cursors.cursor_of(fifo_key) > 0;
        self.fifos.retain(|fifo_key, fifo| {
            if is_kept(fifo_key) {
                return true;
            }
            let old =
                std::mem::replace(fifo, KeyFifo { state: FifoState::ResetInFlight, ..KeyFifo::default() });
            self.size -= old.items.len();
            self.failing -= usize::from(old.head_failure.is_some());
            matches!(old.state, FifoState::InFlight | FifoState::ResetInFlight)
        });
        self.ready.retain(is_kept);
        self.retries.retain(is_kept);
        self.lagging.retain(is_kept);
        self.ready_since.take_if(|_| self.ready.is_empty());
    }

    /// The range of the next scan for new events, or `None` if the window is full.
    pub fn scan_ahead(&self) -> Option<ScanRange> {
        self.scan_from(self.cursors.cursor())
    }

    /// The range of the next scan for the rescanned keys, or `None` if there is no rescan or the window is full.
    pub fn scan_again(&self) -> Option<ScanRange> {
        self.scan_from(self.cursors.trailing()?)
    }

    fn scan_from(&self, from: u64) -> Option<ScanRange> {
        (self.load() + self.lagging.len() < self.capacity).then_some(ScanRange { from, behind: None })
    }

    /// The range of the next catch-up scan, which covers the lagging FIFOs that are at most half full.
    pub fn scan_behind(&self) -> Option<ScanRange> {
        let running_low = self.lagging.iter().filter_map(|key| {
            let fifo = &self.fifos[key];
            fifo.lags_from.filter(|_| fifo.items.len() <= self.fifo_limit / 2).zip(Some(key))
        });
        let only_near = self.was_far_behind && running_low.clone().any(|(from, _)| !self.is_far(from));
        let chosen = running_low.filter(|(from, _)| !(only_near && self.is_far(*from)));
        let room = if self.load() < 2 * self.capacity { MAX_CATCHING_UP } else { 0 };
        let (starts, keys): (Vec<_>, _) = chosen.take(room).map(|(from, key)| (from, key.clone())).unzip();
        Some(ScanRange { from: starts.into_iter().min()?, behind: Some((self.cursors.cursor(), keys)) })
    }

    fn is_far(&self, seq: u64) -> bool {
        seq + FAR_LAG < self.cursors.cursor()
    }

    /// Adds the result of a scan to the FIFOs, and advances the cursors.
    pub fn absorb(&mut self, range: &ScanRange, found: ScanResult, now: Instant) {
        // A FIFO may have been truncated to before `range.from` while the scan ran. The result would leave a gap in
        // such a FIFO, so that FIFO is left out.
        let start = |key: &Key| {
            Some((key.clone(), self.fifos.get(key)?.lags_from.filter(|from| *from >= range.from)?))
        };
        let mut catching_up: HashMap<Key, u64> =
            range.behind.iter().flat_map(|(_, keys)| keys).filter_map(start).collect();
        for (seq, key, size) in found.events {
            let cursor = self.cursors.cursor_of(&key);
            // An event is accepted only if the window has not seen it, and the scan left no gap before it.
            let is_next = match range.behind {
                Some(_) => catching_up.get(&key).is_some_and(|from| (*from..cursor).contains(&seq)),
                None => (range.from..=seq).contains(&cursor),
            };
            if !is_next {
                continue;
            }
            let fifo_key = if self.is_serial { Key::default() } else { key.clone() };
            let fifo = self.fifos.entry(fifo_key.clone()).or_default();
            if range.behind.is_none() && fifo.lags_from.is_some() {
                continue;
            }
            if fifo.items.len() >= self.fifo_limit || (fifo.head_failure.is_some() && !self.is_serial) {
                fifo.lags_from = Some(seq);
                catching_up.remove(&fifo_key);
                self.lagging.extend(fifo.head_failure.is_none().then_some(fifo_key));
                continue;
            }
            fifo.items.push_back(Item { seq, key, size, max_batch_len: usize::MAX });
            self.size += 1;
            if fifo.state == FifoState::Idle {
                fifo.state = FifoState::Queued;
                self.ready.push_back(fifo_key);
                self.ready_since.get_or_insert(now);
            }
        }
        for (seq, key) in found.cut {
            let cursor = self.cursors.cursor_of(&key);
            if (range.from..found.next).contains(&cursor) {
                let fifo = self.fifos.entry(key.clone()).or_default();
                fifo.lags_from.get_or_insert(seq.max(cursor));
                self.lagging.extend(fifo.head_failure.is_none().then_some(key));
            }
        }
        match range.behind {
            Some(_) => self.was_far_behind = self.is_far(range.from),
            None => self.cursors.advance(range.from, found.next),
        }
        for (key, from) in catching_up {
            let Some(fifo) = self.fifos.get_mut(&key) else { continue };
            fifo.lags_from = Some(from.max(found.next)).filter(|from| *from < self.cursors.cursor_of(&key));
            if fifo.lags_from.is_none() {
                self.lagging.remove(&key);
                if fifo.state == FifoState::Idle {
                    self.fifos.remove(&key);
                }
            }
        }
    }

    /// Whether the next batch should start without waiting for `batch_wait`. A batch does not wait if it is full,
    /// or is part of a failed batch that was split.
    pub fn has_batch(&self, limit: usize, max_fifos: usize) -> bool {
        let mut available =
            self.ready.iter().take(max_fifos).flat_map(|fifo_key| &self.fifos[fifo_key].items).peekable();
        available.peek().is_some_and(|first| first.max_batch_len < usize::MAX)
            || available.nth(limit - 1).is_some()
    }

    /// Takes up to `limit` items from the first ready FIFOs, and marks those FIFOs as in flight. Returns the items,
    /// and each FIFO's key with the number of items that it gave.
    pub fn gather(&mut self, mut limit: usize, max_fifos: usize) -> (Vec<Item>, Vec<(Key, usize)>) {
        let mut items = Vec::new();
        let mut fifos = Vec::new();
        let mut size = 0;
        while fifos.len() < max_fifos
            && let Some(fifo) = self.ready.front().and_then(|fifo_key| self.fifos.get_mut(fifo_key))
        {
            let before = items.len();
            while let Some(item) = fifo.items.pop_front_if(|item| {
                items.len() < limit.min(item.max_batch_len) && size + item.size <= MAX_BATCH_BYTES
            }) {
                limit = limit.min(item.max_batch_len);
                size += item.size;
                items.push(item);
            }
            if items.len() == before {
                break;
            }
            fifo.state = FifoState::InFlight;
            fifos.extend(self.ready.pop_front().map(|fifo_key| (fifo_key, items.len() - before)));
        }
        self.ready_since.take_if(|_| self.ready.is_empty());
        (items, fifos)
    }

    /// Takes the first item of the next failing FIFO whose backoff has ended.
    pub fn retry(&mut self) -> Option<(Item, Key, HeadFailure)> {
        let fifo_key = self.retries.pop_front()?;
        let fifo = self.fifos.get_mut(&fifo_key)?;
        fifo.state = FifoState::InFlight;
        Some((fifo.items.pop_front()?, fifo_key, fifo.head_failure?))
    }

    pub fn was_reset(&self, fifo_key: &Key) -> bool {
        self.fifos.get(fifo_key).is_some_and(|fifo| fifo.state == FifoState::ResetInFlight)
    }

    /// Returns items to the front of a FIFO when its batch has ended. `taken` is the number of items that the batch
    /// took, and `left` holds the items that must be delivered again.
    pub fn give_back(&mut self, fifo_key: &Key, taken: usize, left: Vec<Item>) {
        let Some(fifo) = self.fifos.get_mut(fifo_key) else { return };
        self.size -= taken - left.len();
        if left.is_empty() && fifo.head_failure.take().is_some() {
            self.failing -= 1;
            self.lagging.extend(fifo.lags_from.map(|_| fifo_key.clone()));
        }
        left.into_iter().rev().for_each(|item| fifo.items.push_front(item));
    }

    /// Records a failure of the FIFO's first event, and returns how many times that event has failed. Unless the
    /// queue is serial, the FIFO drops its other items and lags, so that it uses little of the window.
    pub fn note_head_failure(&mut self, fifo_key: &Key, tick: u64, was_counted: bool) -> u32 {
        let Some(fifo) = self.fifos.get_mut(fifo_key) else { return 1 };
        let failures = fifo.head_failure.map_or(1, |head_failure| head_failure.failures + 1);
        let since_tick =
            fifo.head_failure.filter(|_| !was_counted).map_or(tick, |head_failure| head_failure.since_tick);
        self.failing +=
            usize::from(fifo.head_failure.replace(HeadFailure { failures, since_tick }).is_none());
        if let Some(second) = fifo.items.get(1).filter(|_| !self.is_serial) {
            fifo.lags_from = Some(second.seq);
            self.size -= fifo.items.drain(1..).count();
        }
        self.lagging.remove(fifo_key);
        failures
    }

    /// Lists a FIFO again after a batch or a backoff. An empty FIFO is removed, unless it lags.
    pub fn requeue(&mut self, fifo_key: Key, target: Requeue, now: Instant) {
        let Some(fifo) = self.fifos.get_mut(&fifo_key) else { return };
        fifo.state = if fifo.items.is_empty() { FifoState::Idle } else { FifoState::Queued };
        match target {
            _ if fifo.items.is_empty() && fifo.lags_from.is_none() => drop(self.fifos.remove(&fifo_key)),
            _ if fifo.items.is_empty() => {}
            Requeue::After(until) => drop(self.backing_off.insert((until, fifo_key))),
            _ if fifo.head_failure.is_some() => self.retries.push_back(fifo_key),
            Requeue::Front => self.ready.push_front(fifo_key),
            Requeue::Back => self.ready.push_back(fifo_key),
        }
        if !self.ready.is_empty() {
            self.ready_since.get_or_insert(now);
        }
    }

    pub fn next_backoff_end(&self) -> Option<Instant> {
        self.backing_off.first().map(|(until, _)| *until)
    }

    pub fn end_backoffs(&mut self, now: Instant) {
        while self.next_backoff_end().is_some_and(|until| until <= now)
            && let Some((_, fifo_key)) = self.backing_off.pop_first()
        {
            self.requeue(fifo_key, Requeue::Back, now);
        }
    }

    /// The number of items that count towards `capacity`.
    fn load(&self) -> usize {
        self.size - self.failing.min(MAX_FAILING)
    }
}
