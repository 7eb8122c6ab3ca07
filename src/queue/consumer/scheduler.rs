//! One node's share of one queue: which events make the next batch, and when. It does no I/O.
//!
//! - A failed batch is halved at once. An event that fails alone backs off alone.
//! - Many single events failing in a row are an outage, and then single events probe the app with backoff.
//!   Those that have never been tried go first, in case it is only the others that are bad.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::cursors::Rescan;
use super::window::{Item, Key, Return, Window};
use crate::queue::machine::settings::Settings;
use crate::queue::query::scan::{Found, Range};

/// Single events that must fail in a row.
const OUTAGE: u32 = 20;
/// While some events have never been tried alone, probes back off no more than this many times.
const EAGER_PROBES: u32 = 3;
/// How long a line waits when the store or a mailbox says "not yet".
const DEFERRAL: Duration = Duration::from_millis(50);

pub struct Scheduler {
    settings: Arc<Settings>,
    random: SmallRng,
    pub window: Window,
    flying: u32,
    flying_retries: u32,
    was_retry: bool,
    /// Counts launches and landings, to tell which came first.
    tick: u64,
    /// When the latest batch that was acknowledged set out.
    acknowledged_at: u64,
    /// In a row.
    failures: u32,
    /// A line has become ready since the last probe.
    has_news: bool,
    quiet_until: Option<Instant>,
    /// In an outage of an app that answers: when an event that has never been tried may cut `quiet_until` short.
    news_probe_at: Option<Instant>,
}

#[derive(Debug, Default)]
pub struct Batch {
    pub items: Vec<Item>,
    /// Its one event has failed alone, and the app has acknowledged another batch since.
    pub is_on_trial: bool,
    /// With how many items each gave.
    lines: Vec<(Key, usize)>,
    is_retry: bool,
    is_probe: bool,
    launched_at: u64,
}

/// What became of one item.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventOutcome {
    Acknowledged,
    Gone,
    /// The app named it, or failed its batch.
    Failed,
    Untried,
}

/// What became of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BatchOutcome {
    /// The app answered for each event.
    Answered,
    /// With a 429, `retry_after` is for every key.
    Failed { retry_after: Duration, is_throttled: bool },
    /// The app could not be reached.
    NotSent,
    /// The store or a mailbox said "not yet".
    Deferred,
    /// This node lost its lease or its role, which is no fault of the app or the events.
    Interrupted,
}

impl BatchOutcome {
    pub const FAILED: Self = Self::Failed { retry_after: Duration::ZERO, is_throttled: false };
}

impl Scheduler {
    /// It scans nothing until [`Self::renew`].
    pub fn new(settings: Arc<Settings>, seed: u64) -> Self {
        Self {
            window: Window::default(),
            settings,
            random: SmallRng::seed_from_u64(seed),
            flying: 0,
            flying_retries: 0,
            was_retry: false,
            tick: 0,
            acknowledged_at: 0,
            failures: 0,
            has_news: false,
            quiet_until: None,
            news_probe_at: None,
        }
    }

    /// Begins to work under a new grant. An outage goes on, but is probed at once.
    pub fn renew(&mut self, settings: Arc<Settings>, rescan: Rescan, now: Instant) {
        self.window.renew(&settings, rescan, now);
        (self.settings, self.failures, self.quiet_until) = (settings, self.failures.min(OUTAGE), None);
    }

    pub fn absorb(&mut self, range: &Range, found: Found, now: Instant) {
        let before = self.window.ready.len();
        self.window.absorb(range, found, now);
        if self.window.ready.len() > before {
            self.has_news = true;
            if let Some(probe_at) = self.news_probe_at.filter(|_| self.is_outage()) {
                self.quiet_until = self.quiet_until.min(Some(probe_at));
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
        let mut batch = if self.was_retry || self.is_outage() {
            self.gather(now).or_else(|| self.retry())
        } else {
            self.retry().or_else(|| self.gather(now))
        }?;
        self.tick += 1;
        (batch.launched_at, batch.is_probe) = (self.tick, self.is_outage());
        self.was_retry = batch.is_retry;
        self.flying += 1;
        self.flying_retries += u32::from(batch.is_retry);
        Some(batch)
    }

    /// When [`Self::launch`] may give a batch though nothing has happened.
    pub fn next_wake(&self) -> Option<Instant> {
        let filled = self.window.ready_since.map(|since| since + self.settings.batch_wait.duration());
        self.quiet_until
            .or(filled.into_iter().chain(self.window.rests_until()).min())
            .filter(|_| self.flying < self.slots())
    }

    /// `fates` has one for each of the batch's items.
    pub fn land(&mut self, batch: Batch, landing: BatchOutcome, fates: &[EventOutcome], now: Instant) {
        self.tick += 1;
        self.flying -= 1;
        self.flying_retries -= u32::from(batch.is_retry);
        let failed = fates.iter().filter(|fate| **fate == EventOutcome::Failed).count();
        let is_split = failed > 1 && landing != BatchOutcome::Answered;
        if fates.contains(&EventOutcome::Acknowledged) {
            self.acknowledged_at = self.acknowledged_at.max(batch.launched_at);
            self.quiet_until.take_if(|_| self.failures >= OUTAGE);
            self.failures = 0;
        }
        let asked = self.judge_app(&batch, landing, is_split, now);

        let mut items = batch.items.into_iter().zip(fates);
        let mut returns = Vec::with_capacity(batch.lines.len());
        for (name, count) in batch.lines {
            let is_recalled = self.window.is_recalled(&name);
            let is_left = |fate: &EventOutcome| {
                matches!(fate, EventOutcome::Failed | EventOutcome::Untried) && !is_recalled
            };
            let left = items.by_ref().take(count).filter(|(_, fate)| is_left(fate));
            let (mut left, fates): (Vec<Item>, Vec<EventOutcome>) = left.unzip();
            left.iter_mut().filter(|_| is_split).for_each(|item| item.share = failed.div_ceil(2));
            self.window.give_back(&name, count, left);
            let to = match fates.first() {
                Some(EventOutcome::Failed) if is_split => Return::ToFront,
                Some(EventOutcome::Failed) => {
                    let failures = self.window.note_trouble(&name, self.tick, batch.is_on_trial);
                    let backoff = self.settings.backoff().after(failures, self.random.random());
                    // The events behind one that expires must not expire unseen.
                    Return::RestUntil(
                        now + backoff
                            .max(asked)
                            .min(self.settings.ttl.map_or(Duration::MAX, |ttl| ttl.duration() / 4)),
                    )
                }
                Some(_) if landing != BatchOutcome::NotSent => Return::RestUntil(now + DEFERRAL),
                _ => Return::ToBack,
            };
            returns.push((name, to));
        }
        if is_split {
            returns.reverse();
        }
        returns.into_iter().for_each(|(name, to)| self.window.relist(name, to, now));
    }

    /// Backs the whole lane off if it is the app that seems to fail. Returns the wait that it asked for.
    fn judge_app(&mut self, batch: &Batch, landing: BatchOutcome, is_split: bool, now: Instant) -> Duration {
        let (asked, is_throttled) = match landing {
            BatchOutcome::Failed { retry_after, is_throttled } => (retry_after, is_throttled),
            BatchOutcome::NotSent => (Duration::ZERO, false),
            _ => return Duration::ZERO,
        };
        self.failures = match landing {
            _ if batch.is_probe && self.is_outage() => self.failures.saturating_add(1),
            _ if self.is_outage() => self.failures,
            BatchOutcome::NotSent => OUTAGE,
            // Neither a batch nor an event that is known to fail says anything new about the app.
            _ => self.failures + u32::from(!is_split && !batch.is_retry),
        };
        let throttle = if is_throttled { asked } else { Duration::ZERO };
        let mut wait = throttle;
        if let Some(probes) = self.failures.checked_sub(OUTAGE) {
            let mut backoff =
                |probes: u32| self.settings.backoff().after(probes.saturating_add(1), self.random.random());
            // Events that have never been tried do not wait out the delays that other keys have earned.
            let eager_wait =
                (landing != BatchOutcome::NotSent).then(|| backoff(probes.min(EAGER_PROBES)).max(throttle));
            wait = eager_wait
                .filter(|_| !self.window.ready.is_empty())
                .unwrap_or_else(|| backoff(probes).max(asked));
            self.news_probe_at = eager_wait.and_then(|wait| self.news_probe_at.max(Some(now + wait)));
        }
        self.quiet_until = self.quiet_until.max(Some(now + wait));
        asked
    }

    /// Retries get at most half of the slots, since a bad event may hang.
    fn retry(&mut self) -> Option<Batch> {
        let has_slot = self.flying_retries < (self.settings.concurrency / 2).max(1);
        let (item, name, trouble) = has_slot.then(|| self.window.retry())??;
        let is_on_trial = trouble.since_tick < self.acknowledged_at;
        Some(Batch {
            items: vec![item],
            is_on_trial,
            lines: vec![(name, 1)],
            is_retry: true,
            ..Batch::default()
        })
    }

    fn gather(&mut self, now: Instant) -> Option<Batch> {
        let has_waited = now >= self.window.ready_since? + self.settings.batch_wait.duration();
        let limit = if self.is_outage() { 1 } else { self.settings.batch_size as usize };
        let most_lines = if self.settings.actor.is_some() { 1 } else { limit };
        if self.is_outage() {
            let last = self.window.ready.len().checked_sub(1)?;
            let probe =
                if std::mem::take(&mut self.has_news) { last } else { self.random.random_range(0..=last) };
            self.window.ready.swap(0, probe);
        }
        let (items, lines) = (has_waited || self.window.has_batch(limit, most_lines))
            .then(|| self.window.gather(limit, most_lines))?;
        Some(Batch { items, lines, ..Batch::default() })
    }

    fn is_outage(&self) -> bool {
        self.failures >= OUTAGE
    }

    fn slots(&self) -> u32 {
        if self.is_outage() { 1 } else { self.settings.concurrency }
    }
}
