//! The scheduler decides which events form a node's next batch for one queue, and when the batch starts. It does no
//! I/O.
//!
//! - A failed batch is split in half, and the halves are sent at once.
//! - An event that fails alone is retried with backoff, and delays only its own FIFO.
//! - When many events in a row fail alone, the scheduler assumes an outage of the app. It then probes the app with
//!   one event at a time, with backoff. Untried events go first, in case the app works and the failed events are
//!   bad.

use std::sync::Arc;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::cursors::Rescan;
use super::window::{Item, Key, Requeue, Window};
use crate::queue::machine::settings::Settings;
use crate::queue::query::search::{ScanRange, ScanResult};
use crate::runtime::Instant;

/// The number of events that must fail alone, in a row, before the scheduler assumes an outage.
const OUTAGE_THRESHOLD: u32 = 20;
/// The most times that the wait between probes doubles while some events have never been tried alone.
const EAGER_PROBES: u32 = 3;
/// How long a FIFO waits when its events were not tried, as when the store or a mailbox deferred the batch.
const DEFERRAL: Duration = Duration::from_millis(50);

pub struct Scheduler {
    settings: Arc<Settings>,
    random: SmallRng,
    pub window: Window,
    /// The number of batches in flight.
    in_flight: u32,
    /// The number of in-flight batches that retry a failed event.
    in_flight_retries: u32,
    /// Whether the last batch that started was a retry.
    was_retry: bool,
    /// A logical clock that rises whenever a batch starts or ends.
    tick: u64,
    /// The latest start tick among the batches in which the app acknowledged an event.
    acknowledged_batch_started_at: u64,
    /// The number of failures in a row that suggest an outage. An acknowledgement resets the count, and an
    /// unreachable app raises it straight to [`OUTAGE_THRESHOLD`].
    failures: u32,
    /// Whether a scan has made a FIFO ready since the last probe with an untried event.
    has_new_fifo: bool,
    /// The time before which no batch starts.
    backoff_until: Option<Instant>,
    /// The time at which an untried event may probe the app, even before `backoff_until`. This time applies only in
    /// an outage, and is `None` if the app cannot be reached.
    eager_probe_at: Option<Instant>,
}

/// The events that the scheduler has chosen for one delivery.
#[derive(Debug, Default)]
pub struct Batch {
    pub items: Vec<Item>,
    /// Whether a failure of the whole batch counts towards `max_attempts`. It counts only when the app is known
    /// to work: the batch's only event failed alone, and the app has since acknowledged another batch.
    pub counts_as_attempt: bool,
    /// The FIFOs in the batch, in the order of `items`, each with the number of items that it gave.
    fifos: Vec<(Key, usize)>,
    /// Whether the batch retries the first event of a failing FIFO.
    is_retry: bool,
    /// Whether the batch started during an outage.
    is_probe: bool,
    /// The tick at which the batch started.
    started_at: u64,
}

/// The outcome of one event of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventOutcome {
    Acknowledged,
    /// The event can no longer be delivered. For example, it expired or became a dead letter.
    Gone,
    /// The app named the event as failed, or failed the whole batch.
    Failed,
    /// There is no verdict on the event. It was not sent, its delivery was interrupted, or an earlier event of its
    /// FIFO failed.
    Untried,
}

/// The outcome of a batch as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BatchOutcome {
    /// The app gave a readable 2xx reply, which may name some events as failed.
    Answered,
    /// The whole batch failed. `is_throttled` means status 429, and then `retry_after` applies to every key.
    Failed { retry_after: Duration, is_throttled: bool },
    /// The app could not be reached.
    NotSent,
    /// Nothing was sent, for a reason other than the app. For example, the store refused the claim or a mailbox was
    /// full.
    Deferred,
    /// This node lost its lease or its role. Neither the app nor the events are at fault.
    Interrupted,
}

impl BatchOutcome {
    pub const FAILED: Self = Self::Failed { retry_after: Duration::ZERO, is_throttled: false };
}

impl Scheduler {
    /// Creates a scheduler, which asks for no scans until [`Self::renew`] is called.
    pub fn new(settings: Arc<Settings>, seed: u64) -> Self {
        Self {
            window: Window::default(),
            settings,
            random: SmallRng::seed_from_u64(seed),
            in_flight: 0,
            in_flight_retries: 0,
            was_retry: false,
            tick: 0,
            acknowledged_batch_started_at: 0,
            failures: 0,
            has_new_fifo: false,
            backoff_until: None,
            eager_probe_at: None,
        }
    }

    /// Starts to work under a new grant. An outage continues, but its next probe may start at once.
    pub fn renew(&mut self, settings: Arc<Settings>, rescan: Rescan, now: Instant) {
        self.window.renew(&settings, rescan, now);
        self.settings = settings;
        self.failures = self.failures.min(OUTAGE_THRESHOLD);
        self.backoff_until = None;
    }

    /// Adds the result of a scan to the window. In an outage, a newly ready FIFO may bring the next probe forward.
    pub fn absorb(&mut self, range: &ScanRange, found: ScanResult, now: Instant) {
        let before = self.window.ready.len();
        self.window.absorb(range, found, now);
        if self.window.ready.len() > before {
            self.has_new_fifo = true;
            if let Some(probe_at) = self.eager_probe_at.filter(|_| self.is_outage()) {
                self.backoff_until = self.backoff_until.min(Some(probe_at));
            }
        }
    }

    /// Returns the next batch if a batch should start now. The caller must later pass the batch to
    /// [`Self::complete`].
    pub fn next_batch(&mut self, now: Instant) -> Option<Batch> {
        self.window.end_backoffs(now);
        self.backoff_until.take_if(|until| *until <= now);
        if self.in_flight >= self.slots() || self.backoff_until.is_some() {
            return None;
        }
        // Retries and fresh batches alternate, so that neither kind starves. In an outage, fresh events go first.
        let mut batch = if self.was_retry || self.is_outage() {
            self.gather(now).or_else(|| self.retry())
        } else {
            self.retry().or_else(|| self.gather(now))
        }?;
        self.tick += 1;
        batch.started_at = self.tick;
        batch.is_probe = self.is_outage();
        self.was_retry = batch.is_retry;
        self.in_flight += 1;
        self.in_flight_retries += u32::from(batch.is_retry);
        Some(batch)
    }

    /// The next time at which [`Self::next_batch`] may return a batch without any new input.
    pub fn next_wake(&self) -> Option<Instant> {
        let batch_wait_end = self.window.ready_since.map(|since| since + self.settings.batch_wait.duration());
        self.backoff_until
            .or(batch_wait_end.into_iter().chain(self.window.next_backoff_end()).min())
            .filter(|_| self.in_flight < self.slots())
    }

    /// Records the outcome of a batch, and requeues its FIFOs. `event_outcomes` has one entry for each of the
    /// batch's items.
    pub fn complete(
        &mut self,
        batch: Batch,
        outcome: BatchOutcome,
        event_outcomes: &[EventOutcome],
        now: Instant,
    ) {
        self.tick += 1;
        self.in_flight -= 1;
        self.in_flight_retries -= u32::from(batch.is_retry);
        let failed =
            event_outcomes.iter().filter(|event_outcome| **event_outcome == EventOutcome::Failed).count();
        let is_split = failed > 1 && outcome != BatchOutcome::Answered;
        if event_outcomes.contains(&EventOutcome::Acknowledged) {
            self.acknowledged_batch_started_at = self.acknowledged_batch_started_at.max(batch.started_at);
            self.backoff_until.take_if(|_| self.failures >= OUTAGE_THRESHOLD);
            self.failures = 0;
        }
        let retry_after = self.update_app_backoff(&batch, outcome, is_split, now);

        let mut items = batch.items.into_iter().zip(event_outcomes);
        let mut requeues = Vec::with_capacity(batch.fifos.len());
        for (fifo_key, count) in batch.fifos {
            let was_reset = self.window.was_reset(&fifo_key);
            let is_left = |event_outcome: &EventOutcome| {
                matches!(event_outcome, EventOutcome::Failed | EventOutcome::Untried) && !was_reset
            };
            let left = items.by_ref().take(count).filter(|(_, event_outcome)| is_left(event_outcome));
            let (mut left, left_outcomes): (Vec<Item>, Vec<EventOutcome>) = left.unzip();
            left.iter_mut().filter(|_| is_split).for_each(|item| item.max_batch_len = failed.div_ceil(2));
            self.window.give_back(&fifo_key, count, left);
            let target = match left_outcomes.first() {
                Some(EventOutcome::Failed) if is_split => Requeue::Front,
                Some(EventOutcome::Failed) => {
                    let failures =
                        self.window.note_head_failure(&fifo_key, self.tick, batch.counts_as_attempt);
                    let backoff = self.settings.backoff().after(failures, self.random.random());
                    // The wait stays well below `ttl`, so that the events behind the head do not expire untried.
                    let max_wait = self.settings.ttl.map_or(Duration::MAX, |ttl| ttl.duration() / 4);
                    Requeue::After(now + backoff.max(retry_after).min(max_wait))
                }
                Some(_) if outcome != BatchOutcome::NotSent => Requeue::After(now + DEFERRAL),
                _ => Requeue::Back,
            };
            requeues.push((fifo_key, target));
        }
        // Each FIFO is pushed to the front in turn, so reversing the list keeps their order.
        if is_split {
            requeues.reverse();
        }
        requeues.into_iter().for_each(|(fifo_key, target)| self.window.requeue(fifo_key, target, now));
    }

    /// Delays every batch if the app seems to have an outage, or has answered 429. Returns the app's `Retry-After`,
    /// or zero.
    fn update_app_backoff(
        &mut self,
        batch: &Batch,
        outcome: BatchOutcome,
        is_split: bool,
        now: Instant,
    ) -> Duration {
        let (retry_after, is_throttled) = match outcome {
            BatchOutcome::Failed { retry_after, is_throttled } => (retry_after, is_throttled),
            BatchOutcome::NotSent => (Duration::ZERO, false),
            _ => return Duration::ZERO,
        };
        self.failures = match outcome {
            _ if batch.is_probe && self.is_outage() => self.failures.saturating_add(1),
            _ if self.is_outage() => self.failures,
            BatchOutcome::NotSent => OUTAGE_THRESHOLD,
            // Only the first failure of a single event suggests an outage. One bad event explains a failed batch or
            // a failed retry.
            _ => self.failures + u32::from(!is_split && !batch.is_retry),
        };
        let throttle = if is_throttled { retry_after } else { Duration::ZERO };
        let mut wait = throttle;
        if let Some(probes) = self.failures.checked_sub(OUTAGE_THRESHOLD) {
            let mut backoff =
                |probes: u32| self.settings.backoff().after(probes.saturating_add(1), self.random.random());
            // Untried events do not wait out the long backoff that the failures of other keys have caused.
            let eager_wait =
                (outcome != BatchOutcome::NotSent).then(|| backoff(probes.min(EAGER_PROBES)).max(throttle));
            wait = eager_wait
                .filter(|_| !self.window.ready.is_empty())
                .unwrap_or_else(|| backoff(probes).max(retry_after));
            self.eager_probe_at = eager_wait.and_then(|wait| self.eager_probe_at.max(Some(now + wait)));
        }
        self.backoff_until = self.backoff_until.max(Some(now + wait));
        retry_after
    }

    /// Builds a batch that retries one failed event. Retries get at most half of the slots, because a bad event may
    /// hang the app's handler.
    fn retry(&mut self) -> Option<Batch> {
        let has_slot = self.in_flight_retries < (self.settings.concurrency / 2).max(1);
        let (item, fifo_key, head_failure) = has_slot.then(|| self.window.retry())??;
        let counts_as_attempt = head_failure.since_tick < self.acknowledged_batch_started_at;
        Some(Batch {
            items: vec![item],
            counts_as_attempt,
            fifos: vec![(fifo_key, 1)],
            is_retry: true,
            ..Batch::default()
        })
    }

    /// Builds a batch from the ready FIFOs, if the batch is full or has waited for `batch_wait`.
    fn gather(&mut self, now: Instant) -> Option<Batch> {
        let has_waited = now >= self.window.ready_since? + self.settings.batch_wait.duration();
        let limit = if self.is_outage() { 1 } else { self.settings.batch_size as usize };
        let max_fifos = if self.settings.actor.is_some() { 1 } else { limit };
        if self.is_outage() {
            // A probe uses the newest FIFO if one has just become ready, and otherwise a random FIFO.
            let last = self.window.ready.len().checked_sub(1)?;
            let probe = if std::mem::take(&mut self.has_new_fifo) {
                last
            } else {
                self.random.random_range(0..=last)
            };
            self.window.ready.swap(0, probe);
        }
        let (items, fifos) = (has_waited || self.window.has_batch(limit, max_fifos))
            .then(|| self.window.gather(limit, max_fifos))?;
        Some(Batch { items, fifos, ..Batch::default() })
    }

    fn is_outage(&self) -> bool {
        self.failures >= OUTAGE_THRESHOLD
    }

    /// The most batches that may be in flight now.
    fn slots(&self) -> u32 {
        if self.is_outage() { 1 } else { self.settings.concurrency }
    }
}
