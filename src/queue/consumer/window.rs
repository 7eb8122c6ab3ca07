//! The part of a backlog that one node has in view, sorted into lines. A line is one key's events, or in a
//! serial queue all of them.
//!
//! - A line holds its events from the first, with no gap, and is in at most one batch at a time.
//! - A line that is long or stuck lags behind the window and catches up by scans of its own, so that it
//!   fills the window for no other.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use super::cursors::{Rescan, ScanCursors};
use crate::queue::machine::settings::{MAX_BATCH_SIZE, Settings};
use crate::queue::query::scan::{Found, Range};

const MIN_CAPACITY: usize = 4096;
/// This many lines in trouble take no room in the window.
const MAX_TROUBLED: usize = 65_536;
const MAX_CATCHING_UP: usize = 256;
/// Lines that lag by more events than this sit out every other scan, so that the nearer ones do not wait for them.
const FAR: u64 = 65_536;

pub type Key = Arc<str>;

#[derive(Default)]
pub struct Window {
    lines: HashMap<Key, KeyFifo>,
    is_serial: bool,
    capacity: usize,
    line_limit: usize,
    cursors: ScanCursors,
    /// Items in the lines, or in flight from them.
    size: usize,
    troubled: usize,
    pub ready: VecDeque<Key>,
    pub ready_since: Option<Instant>,
    /// Lines in trouble that have waited out their backoff.
    retries: VecDeque<Key>,
    resting: BTreeSet<(Instant, Key)>,
    /// Those that lag and are not in trouble.
    lagging: HashSet<Key>,
    was_far_behind: bool,
}

#[derive(Default)]
struct KeyFifo {
    items: VecDeque<Item>,
    /// Its events from here up to its cursor were passed over.
    lags_from: Option<u64>,
    place: FifoState,
    trouble: Option<Trouble>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum FifoState {
    #[default]
    Nowhere,
    /// In `ready`, `retries` or `resting`.
    Listed,
    Flying,
    /// Flying, but the line has since begun again, and takes nothing back.
    Recalled,
}

/// A line's head has failed alone.
#[derive(Clone, Copy)]
pub struct Trouble {
    pub failures: u32,
    /// When it first did, or last did on trial. Other failures leave this, or quick retries would outrun a slow app.
    pub since_tick: u64,
}

#[derive(Debug)]
pub struct Item {
    pub seq: u64,
    pub key: Key,
    size: usize,
    /// The largest batch that it may be in.
    pub share: usize,
}

/// Where a line goes after a flight.
#[derive(Clone, Copy)]
pub enum Return {
    ToFront,
    ToBack,
    RestUntil(Instant),
}

impl Window {
    /// Forgets the lines that are to be scanned again, and ends the others' rests.
    pub fn renew(&mut self, settings: &Settings, rescan: Rescan, now: Instant) {
        let batch_size = settings.batch_size as usize;
        self.is_serial = settings.is_serial();
        self.capacity = MIN_CAPACITY.max(2 * batch_size * settings.concurrency as usize);
        self.line_limit = settings.line_limit();
        for (_, name) in std::mem::take(&mut self.resting) {
            self.relist(name, Return::ToBack, now);
        }
        if matches!(rescan, Rescan::Nothing) {
            return;
        }
        self.cursors.rewind(rescan);
        let is_kept = |name: &Key| self.cursors.cursor_of(name) > 0;
        self.lines.retain(|name, line| {
            if is_kept(name) {
                return true;
            }
            let old = std::mem::replace(line, KeyFifo { place: FifoState::Recalled, ..KeyFifo::default() });
            self.size -= old.items.len();
            self.troubled -= usize::from(old.trouble.is_some());
            matches!(old.place, FifoState::Flying | FifoState::Recalled)
        });
        self.ready.retain(is_kept);
        self.retries.retain(is_kept);
        self.lagging.retain(is_kept);
        self.ready_since.take_if(|_| self.ready.is_empty());
    }

    pub fn scan_ahead(&self) -> Option<Range> {
        self.scan_from(self.cursors.cursor())
    }

    pub fn scan_again(&self) -> Option<Range> {
        self.scan_from(self.cursors.trailing()?)
    }

    fn scan_from(&self, from: u64) -> Option<Range> {
        (self.load() + self.lagging.len() < self.capacity).then_some(Range { from, behind: None })
    }

    pub fn scan_behind(&self) -> Option<Range> {
        let hungry = self.lagging.iter().filter_map(|key| {
            let line = &self.lines[key];
            line.lags_from.filter(|_| line.items.len() <= self.line_limit / 2).zip(Some(key))
        });
        let only_near = self.was_far_behind && hungry.clone().any(|(from, _)| !self.is_far(from));
        let chosen = hungry.filter(|(from, _)| !(only_near && self.is_far(*from)));
        let room = if self.load() < 2 * self.capacity { MAX_CATCHING_UP } else { 0 };
        let (starts, keys): (Vec<_>, _) = chosen.take(room).map(|(from, key)| (from, key.clone())).unzip();
        Some(Range { from: starts.into_iter().min()?, behind: Some((self.cursors.cursor(), keys)) })
    }

    fn is_far(&self, seq: u64) -> bool {
        seq + FAR < self.cursors.cursor()
    }

    pub fn absorb(&mut self, range: &Range, found: Found, now: Instant) {
        // A line may have been cut back to before this scan while that ran.
        let start = |key: &Key| {
            Some((key.clone(), self.lines.get(key)?.lags_from.filter(|from| *from >= range.from)?))
        };
        let mut catching_up: HashMap<Key, u64> =
            range.behind.iter().flat_map(|(_, keys)| keys).filter_map(start).collect();
        for (seq, key, size) in found.events {
            let cursor = self.cursors.cursor_of(&key);
            let is_next = match range.behind {
                Some(_) => catching_up.get(&key).is_some_and(|from| (*from..cursor).contains(&seq)),
                None => (range.from..=seq).contains(&cursor),
            };
            if !is_next {
                continue;
            }
            let name = if self.is_serial { Key::default() } else { key.clone() };
            let line = self.lines.entry(name.clone()).or_default();
            if range.behind.is_none() && line.lags_from.is_some() {
                continue;
            }
            if line.items.len() >= self.line_limit || (line.trouble.is_some() && !self.is_serial) {
                line.lags_from = Some(seq);
                catching_up.remove(&name);
                self.lagging.extend(line.trouble.is_none().then_some(name));
                continue;
            }
            line.items.push_back(Item { seq, key, size, share: usize::MAX });
            self.size += 1;
            if line.place == FifoState::Nowhere {
                line.place = FifoState::Listed;
                self.ready.push_back(name);
                self.ready_since.get_or_insert(now);
            }
        }
        for (seq, key) in found.cut {
            let cursor = self.cursors.cursor_of(&key);
            if (range.from..found.next).contains(&cursor) {
                let line = self.lines.entry(key.clone()).or_default();
                line.lags_from.get_or_insert(seq.max(cursor));
                self.lagging.extend(line.trouble.is_none().then_some(key));
            }
        }
        match range.behind {
            Some(_) => self.was_far_behind = self.is_far(range.from),
            None => self.cursors.advance(range.from, found.next),
        }
        for (key, from) in catching_up {
            let Some(line) = self.lines.get_mut(&key) else { continue };
            line.lags_from = Some(from.max(found.next)).filter(|from| *from < self.cursors.cursor_of(&key));
            if line.lags_from.is_none() {
                self.lagging.remove(&key);
                if line.place == FifoState::Nowhere {
                    self.lines.remove(&key);
                }
            }
        }
    }

    /// Whether waiting could not make the next batch better: it is full, or is part of a split.
    pub fn has_batch(&self, limit: usize, most_lines: usize) -> bool {
        let mut at_hand =
            self.ready.iter().take(most_lines).flat_map(|name| &self.lines[name].items).peekable();
        at_hand.peek().is_some_and(|first| first.share < usize::MAX) || at_hand.nth(limit - 1).is_some()
    }

    /// Takes items from the first ready lines. Also gives those, with how many came from each.
    pub fn gather(&mut self, mut limit: usize, most_lines: usize) -> (Vec<Item>, Vec<(Key, usize)>) {
        let (mut items, mut lines, mut size) = (Vec::new(), Vec::new(), 0);
        while lines.len() < most_lines
            && let Some(line) = self.ready.front().and_then(|name| self.lines.get_mut(name))
        {
            let before = items.len();
            while let Some(item) = line.items.pop_front_if(|item| {
                items.len() < limit.min(item.share) && size + item.size <= MAX_BATCH_SIZE
            }) {
                (limit, size) = (limit.min(item.share), size + item.size);
                items.push(item);
            }
            if items.len() == before {
                break;
            }
            line.place = FifoState::Flying;
            lines.extend(self.ready.pop_front().map(|name| (name, items.len() - before)));
        }
        self.ready_since.take_if(|_| self.ready.is_empty());
        (items, lines)
    }

    /// Takes the head of the next line in trouble that is due.
    pub fn retry(&mut self) -> Option<(Item, Key, Trouble)> {
        let name = self.retries.pop_front()?;
        let line = self.lines.get_mut(&name)?;
        line.place = FifoState::Flying;
        Some((line.items.pop_front()?, name, line.trouble?))
    }

    pub fn is_recalled(&self, name: &Key) -> bool {
        self.lines.get(name).is_some_and(|line| line.place == FifoState::Recalled)
    }

    /// Gives a line back what is left of the `taken` items.
    pub fn give_back(&mut self, name: &Key, taken: usize, left: Vec<Item>) {
        let Some(line) = self.lines.get_mut(name) else { return };
        self.size -= taken - left.len();
        if left.is_empty() && line.trouble.take().is_some() {
            self.troubled -= 1;
            self.lagging.extend(line.lags_from.map(|_| name.clone()));
        }
        left.into_iter().rev().for_each(|item| line.items.push_front(item));
    }

    /// The line keeps only its head. Returns how often that has now failed alone.
    pub fn note_trouble(&mut self, name: &Key, tick: u64, was_on_trial: bool) -> u32 {
        let Some(line) = self.lines.get_mut(name) else { return 1 };
        let failures = line.trouble.map_or(1, |trouble| trouble.failures + 1);
        let since_tick = line.trouble.filter(|_| !was_on_trial).map_or(tick, |trouble| trouble.since_tick);
        self.troubled += usize::from(line.trouble.replace(Trouble { failures, since_tick }).is_none());
        if let Some(second) = line.items.get(1).filter(|_| !self.is_serial) {
            line.lags_from = Some(second.seq);
            self.size -= line.items.drain(1..).count();
        }
        self.lagging.remove(name);
        failures
    }

    pub fn relist(&mut self, name: Key, to: Return, now: Instant) {
        let Some(line) = self.lines.get_mut(&name) else { return };
        line.place = if line.items.is_empty() { FifoState::Nowhere } else { FifoState::Listed };
        match to {
            _ if line.items.is_empty() && line.lags_from.is_none() => drop(self.lines.remove(&name)),
            _ if line.items.is_empty() => {}
            Return::RestUntil(until) => drop(self.resting.insert((until, name))),
            _ if line.trouble.is_some() => self.retries.push_back(name),
            Return::ToFront => self.ready.push_front(name),
            Return::ToBack => self.ready.push_back(name),
        }
        if !self.ready.is_empty() {
            self.ready_since.get_or_insert(now);
        }
    }

    pub fn rests_until(&self) -> Option<Instant> {
        self.resting.first().map(|(until, _)| *until)
    }

    pub fn end_rests(&mut self, now: Instant) {
        while self.rests_until().is_some_and(|until| until <= now)
            && let Some((_, name)) = self.resting.pop_first()
        {
            self.relist(name, Return::ToBack, now);
        }
    }

    fn load(&self) -> usize {
        self.size - self.troubled.min(MAX_TROUBLED)
    }
}
