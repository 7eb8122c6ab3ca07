//! One node's share of one queue: which events make the next batch, and when. It does no I/O.
//!
//! - A line, which is one key's events, is in at most one batch at a time, from its head.
//! - Only a window of the backlog is held. A line that is long or stuck lags behind the window, and catches
//!   up by scans of its own, so it holds up no other.
//! - A failed batch is halved at once. An event that fails alone backs off alone.
//! - Many failures in a row are an outage, and then single events probe the app with backoff.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::scan::{Found, Range};
use super::settings::{MAX_BATCH_SIZE, Settings};

const MIN_WINDOW: usize = 4096;
/// More than it takes to find one bad event in the largest batch.
const OUTAGE: u32 = 20;
/// How long a line waits when the store or a mailbox says "not yet".
const DEFERRAL: Duration = Duration::from_millis(50);
const MAX_LAGGING_KEYS: usize = 256;

type Key = Arc<str>;

pub struct Lane {
    settings: Arc<Settings>,
    random: SmallRng,
    window: Window,
    flying: u32,
    flying_retries: u32,
    was_retry: bool,
    /// Counts launches and landings, to tell which came first.
    tick: u64,
    /// When the latest batch that was acknowledged set out.
    acknowledged_at: u64,
    /// In a row.
    failures: u32,
    quiet_until: Option<Instant>,
}

/// What is forgotten when the lane starts afresh.
#[derive(Default)]
struct Window {
    generation: u64,
    lines: HashMap<Key, Line>,
    /// The next sequence number to scan.
    cursor: u64,
    /// Items in the lines, or in flight from them.
    size: usize,
    ready: VecDeque<Key>,
    ready_since: Option<Instant>,
    /// Lines whose head has failed alone, and has waited out its backoff.
    retries: VecDeque<Key>,
    resting: BTreeSet<(Instant, Key)>,
    lagging: HashSet<Key>,
}

#[derive(Default)]
struct Line {
    items: VecDeque<Item>,
    /// Its events from here up to the cursor were passed over.
    lags_from: Option<u64>,
    place: Place,
    /// How often its head has failed alone, and the tick of the latest time.
    trouble: Option<(u32, u64)>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
    #[default]
    Nowhere,
    /// In `ready`, `retries` or `resting`.
    Listed,
    Flying,
}

#[derive(Debug)]
pub struct Item {
    pub seq: u64,
    pub key: Key,
    size: usize,
    /// The largest batch that it may be in.
    share: usize,
}

#[derive(Debug, Default)]
pub struct Batch {
    pub items: Vec<Item>,
    /// Its one event has failed alone, and the app has acknowledged another batch since.
    pub is_on_trial: bool,
    /// With how many items each gave.
    lines: Vec<(Key, usize)>,
    is_retry: bool,
    generation: u64,
    launched_at: u64,
}

/// What became of one item.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Acknowledged,
    Gone,
    /// The app named it, or failed its batch.
    Failed,
    Untried,
}

/// What became of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Landing {
    /// The app answered for each event.
    Answered,
    Failed {
        retry_after: Duration,
    },
    /// The app could not be reached.
    NotSent,
    /// The store or a mailbox said "not yet".
    Deferred,
}

impl Lane {
    pub fn new(settings: Arc<Settings>, seed: u64) -> Self {
        Self {
            settings,
            random: SmallRng::seed_from_u64(seed),
            window: Window::default(),
            flying: 0,
            flying_retries: 0,
            was_retry: false,
            tick: 0,
            acknowledged_at: 0,
            failures: 0,
            quiet_until: None,
        }
    }

    /// Forgets every event, to scan from the start. Lines that are in flight stay taken.
    pub fn restart(&mut self, settings: Arc<Settings>) {
        let old = std::mem::take(&mut self.window);
        let flying = old.lines.into_iter().filter(|(_, line)| line.place == Place::Flying);
        self.window.lines =
            flying.map(|(key, _)| (key, Line { place: Place::Flying, ..Line::default() })).collect();
        self.window.generation = old.generation + 1;
        (self.settings, self.failures, self.quiet_until) = (settings, 0, None);
    }

    pub fn scan_ahead(&self) -> Option<Range> {
        let window = &self.window;
        (window.size + window.lagging.len() < self.capacity())
            .then_some(Range { from: window.cursor, behind: None })
    }

    pub fn scan_behind(&self) -> Option<Range> {
        let window = Some(&self.window).filter(|window| window.size < 2 * self.capacity())?;
        let hungry = window.lagging.iter().filter_map(|key| {
            let line = &window.lines[key];
            line.lags_from
                .filter(|_| line.trouble.is_none() && line.items.len() <= self.line_limit() / 2)
                .zip(Some(key))
        });
        let (starts, keys): (Vec<_>, _) =
            hungry.take(MAX_LAGGING_KEYS).map(|(from, key)| (from, key.clone())).unzip();
        Some(Range { from: starts.into_iter().min()?, behind: Some((window.cursor, keys)) })
    }

    pub fn absorb(&mut self, range: &Range, found: Found, now: Instant) {
        let (limit, window) = (self.line_limit(), &mut self.window);
        // A line may have been cut back to before this scan while that ran.
        let mut catching_up: HashMap<Key, u64> = (range.behind.iter().flat_map(|(_, keys)| keys))
            .filter_map(|key| {
                Some((key.clone(), window.lines.get(key)?.lags_from.filter(|from| *from >= range.from)?))
            })
            .collect();
        for (seq, key, size) in found.events {
            if range.behind.is_some() && catching_up.get(&key).is_none_or(|from| seq < *from) {
                continue;
            }
            let name = if self.settings.is_serial() { Key::default() } else { key.clone() };
            let line = window.lines.entry(name.clone()).or_default();
            if range.behind.is_none() && line.lags_from.is_some() {
                continue;
            }
            if line.items.len() >= limit {
                line.lags_from = Some(seq);
                catching_up.remove(&name);
                window.lagging.insert(name);
                continue;
            }
            line.items.push_back(Item { seq, key, size, share: usize::MAX });
            window.size += 1;
            if line.place == Place::Nowhere {
                line.place = Place::Listed;
                window.ready.push_back(name);
                window.ready_since.get_or_insert(now);
            }
        }
        if range.behind.is_none() {
            window.cursor = found.next;
        }
        for (key, from) in catching_up {
            let Some(line) = window.lines.get_mut(&key) else { continue };
            line.lags_from = Some(from.max(found.next)).filter(|from| *from < window.cursor);
            if line.lags_from.is_none() {
                window.lagging.remove(&key);
                if line.place == Place::Nowhere {
                    window.lines.remove(&key);
                }
            }
        }
    }

    /// The next batch, if one should set out now. It must be given back to [`Self::land`].
    pub fn launch(&mut self, now: Instant) -> Option<Batch> {
        self.window.end_rests(now);
        self.quiet_until.take_if(|until| *until <= now);
        if self.flying >= self.slots() || self.quiet_until.is_some() {
            return None;
        }
        // They take turns, so that neither starves.
        let mut batch = if self.was_retry {
            self.gather(now).or_else(|| self.retry())
        } else {
            self.retry().or_else(|| self.gather(now))
        }?;
        self.tick += 1;
        (batch.generation, batch.launched_at) = (self.window.generation, self.tick);
        self.was_retry = batch.is_retry;
        self.flying += 1;
        self.flying_retries += u32::from(batch.is_retry);
        Some(batch)
    }

    /// When [`Self::launch`] may give a batch though nothing has happened.
    pub fn next_wake(&self) -> Option<Instant> {
        let filled = self.window.ready_since.map(|since| since + self.settings.batch_wait.duration());
        let rested = self.window.resting.first().map(|(until, _)| *until);
        self.quiet_until.or(filled.into_iter().chain(rested).min()).filter(|_| self.flying < self.slots())
    }

    /// `fates` has one for each of the batch's items.
    pub fn land(&mut self, batch: Batch, landing: Landing, fates: &[Fate], now: Instant) {
        self.tick += 1;
        self.flying -= 1;
        self.flying_retries -= u32::from(batch.is_retry);
        let failed = fates.iter().filter(|fate| **fate == Fate::Failed).count();
        let is_split = failed > 1 && landing != Landing::Answered;
        let asked = if let Landing::Failed { retry_after } = landing { retry_after } else { Duration::ZERO };
        match landing {
            Landing::Answered if fates.contains(&Fate::Acknowledged) => {
                self.acknowledged_at = self.acknowledged_at.max(batch.launched_at);
                self.failures = 0;
            }
            Landing::Answered | Landing::Deferred => {}
            // An event that is known to fail says nothing new about the app.
            Landing::Failed { .. } if batch.is_retry && self.failures < OUTAGE => {}
            Landing::Failed { .. } => self.count_failure(self.failures + 1, asked, now),
            Landing::NotSent => self.count_failure((self.failures + 1).max(OUTAGE), asked, now),
        }

        let is_current = batch.generation == self.window.generation;
        let mut items = batch.items.into_iter().zip(fates).rev();
        for (name, count) in batch.lines.into_iter().rev() {
            let (window, mut head) = (&mut self.window, None);
            let Some(line) = window.lines.get_mut(&name) else { continue };
            for (mut item, fate) in items.by_ref().take(count).filter(|_| is_current) {
                if matches!(fate, Fate::Acknowledged | Fate::Gone) {
                    window.size -= 1;
                    continue;
                }
                if is_split {
                    item.share = failed.div_ceil(2);
                }
                line.items.push_front(item);
                head = Some(*fate);
            }
            let rest = match head {
                None => line.trouble.take().and(None),
                Some(Fate::Failed) if is_split => None,
                Some(Fate::Failed) => {
                    let count = line.trouble.map_or(1, |(count, _)| count + 1);
                    line.trouble = Some((count, self.tick));
                    if let Some(second) = line.items.get(1).filter(|_| !self.settings.is_serial()) {
                        line.lags_from = Some(second.seq);
                        window.size -= line.items.drain(1..).count();
                        window.lagging.insert(name.clone());
                    }
                    Some(self.settings.backoff().after(count, self.random.random()).max(asked))
                }
                Some(_) => Some(DEFERRAL).filter(|_| landing != Landing::NotSent),
            };
            window.relist(name, rest.map(|rest| now + rest), is_split, now);
        }
    }

    fn count_failure(&mut self, failures: u32, asked: Duration, now: Instant) {
        self.failures = failures;
        let backoff = failures
            .checked_sub(OUTAGE)
            .map(|probes| self.settings.backoff().after(probes + 1, self.random.random()));
        self.quiet_until = self.quiet_until.max(Some(now + backoff.unwrap_or_default().max(asked)));
    }

    /// Retries get at most half of the slots, since a bad event may hang.
    fn retry(&mut self) -> Option<Batch> {
        let has_slot = self.flying_retries < (self.settings.concurrency / 2).max(1);
        let name = self.window.retries.pop_front_if(|_| has_slot)?;
        let line = self.window.lines.get_mut(&name)?;
        line.place = Place::Flying;
        Some(Batch {
            items: vec![line.items.pop_front()?],
            is_on_trial: line.trouble.is_some_and(|(_, failed_at)| failed_at < self.acknowledged_at),
            lines: vec![(name, 1)],
            is_retry: true,
            ..Batch::default()
        })
    }

    fn gather(&mut self, now: Instant) -> Option<Batch> {
        let (window, mut limit) = (&mut self.window, self.settings.batch_size as usize);
        let most_lines = if self.settings.actor.is_some() { 1 } else { limit };
        if self.failures >= OUTAGE && !window.ready.is_empty() {
            // At random, in case it is only the first events that are bad.
            let probe = self.random.random_range(0..window.ready.len());
            window.ready.swap(0, probe);
            limit = 1;
        }
        let has_waited = now >= window.ready_since? + self.settings.batch_wait.duration();
        let at_hand = || window.ready.iter().take(most_lines).flat_map(|name| &window.lines[name].items);
        if !has_waited
            && at_hand().take(limit).count() < at_hand().next().map_or(limit, |first| first.share.min(limit))
        {
            return None;
        }
        let (mut batch, mut size) = (Batch::default(), 0);
        while let Some(line) = window
            .ready
            .front()
            .filter(|_| batch.lines.len() < most_lines)
            .and_then(|name| window.lines.get_mut(name))
        {
            let before = batch.items.len();
            while let Some(item) = line.items.pop_front_if(|item| {
                batch.items.len() < limit.min(item.share) && size + item.size <= MAX_BATCH_SIZE
            }) {
                (limit, size) = (limit.min(item.share), size + item.size);
                batch.items.push(item);
            }
            if batch.items.len() == before {
                break;
            }
            line.place = Place::Flying;
            batch.lines.extend(window.ready.pop_front().map(|name| (name, batch.items.len() - before)));
        }
        window.ready_since.take_if(|_| window.ready.is_empty());
        Some(batch)
    }

    fn slots(&self) -> u32 {
        if self.failures >= OUTAGE { 1 } else { self.settings.concurrency }
    }

    fn capacity(&self) -> usize {
        MIN_WINDOW.max(2 * (self.settings.batch_size * self.settings.concurrency) as usize)
    }

    fn line_limit(&self) -> usize {
        if self.settings.is_serial() { usize::MAX } else { (2 * self.settings.batch_size as usize).max(128) }
    }
}

impl Window {
    fn end_rests(&mut self, now: Instant) {
        while self.resting.first().is_some_and(|(until, _)| *until <= now)
            && let Some((_, name)) = self.resting.pop_first()
        {
            self.relist(name, None, false, now);
        }
    }

    /// Puts a line where it now belongs.
    fn relist(&mut self, name: Key, rests_until: Option<Instant>, is_urgent: bool, now: Instant) {
        let Some(line) = self.lines.get_mut(&name) else { return };
        line.place = if line.items.is_empty() { Place::Nowhere } else { Place::Listed };
        match rests_until {
            _ if line.items.is_empty() && line.lags_from.is_none() => drop(self.lines.remove(&name)),
            _ if line.items.is_empty() => {}
            Some(until) => drop(self.resting.insert((until, name))),
            None if line.trouble.is_some() => self.retries.push_back(name),
            None => {
                if is_urgent {
                    self.ready.push_front(name)
                } else {
                    self.ready.push_back(name)
                }
                self.ready_since.get_or_insert(now);
            }
        }
    }
}
