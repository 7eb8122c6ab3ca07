//! Protects one upstream with a circuit breaker and a cap on requests in flight.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};

use super::breaker::{Breaker, Ticket};
use super::{Cause, IfUnreachable, Reading, Subject, Verdict};
use crate::config;
use crate::runtime::{Instant, timeout};

/// Why a guard refused a request. A refused request was not sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    BreakerOpen(Cause),
    Overloaded,
}

pub struct Guard {
    /// The breaker, and the reading that was last passed to `on_change`.
    breaker: Mutex<(Breaker, Reading)>,
    /// A copy of [`Breaker::is_calm`], which lets a healthy upstream's requests skip the lock.
    is_calm: AtomicBool,
    on_change: Box<dyn Fn(Reading) + Send + Sync>,
    overload: config::Overload,
    /// One permit for each request in flight.
    slots: Semaphore,
    /// One permit for each request that waits to be in flight. A request that finds no permit here is refused at
    /// once.
    waiters: Semaphore,
}

/// Permission to send one request. Dropping the pass records `verdict` in the breaker. If no verdict was set, as
/// when the caller hangs up, the request counts as neither a success nor a failure.
pub struct Pass<'a, S: Fn() -> Subject> {
    guard: &'a Guard,
    subject: S,
    /// The breaker's ticket. It is `None` for a request that the breaker neither refuses nor counts.
    ticket: Option<Ticket>,
    pub verdict: Verdict,
    slot: Option<SemaphorePermit<'a>>,
}

impl Guard {
    pub fn new(
        breaker: config::Breaker,
        overload: config::Overload,
        on_change: impl Fn(Reading) + Send + Sync + 'static,
    ) -> Self {
        Self {
            breaker: Mutex::new((Breaker::new(breaker), Reading::default())),
            is_calm: AtomicBool::new(true),
            on_change: Box::new(on_change),
            overload,
            slots: Semaphore::new(overload.max_in_flight as usize),
            waiters: Semaphore::new(overload.max_in_flight as usize),
        }
    }

    /// Asks the breaker to admit a request. `subject` is called only after a failure, so a healthy upstream's
    /// requests never compute it.
    pub fn admit<S: Fn() -> Subject>(
        &self,
        subject: S,
        if_unreachable: IfUnreachable,
    ) -> Result<Pass<'_, S>, Refusal> {
        let ticket = if self.is_calm() {
            Ticket::default()
        } else {
            self.with_breaker(|breaker, now| breaker.admit(subject(), if_unreachable, now))
                .map_err(Refusal::BreakerOpen)?
        };
        Ok(Pass { guard: self, subject, ticket: Some(ticket), verdict: Verdict::Inconclusive, slot: None })
    }

    /// Admits a request whose sender backs off by itself. The breaker neither refuses nor counts it.
    pub fn bypass_breaker<S: Fn() -> Subject>(&self, subject: S) -> Pass<'_, S> {
        Pass { guard: self, subject, ticket: None, verdict: Verdict::Inconclusive, slot: None }
    }

    /// Whether the breaker is closed, and nothing has failed since the last success.
    pub fn is_calm(&self) -> bool {
        self.is_calm.load(Relaxed)
    }

    /// Returns the breaker's state, and reports any change that time alone has caused, such as turning half-open.
    pub fn read(&self) -> Reading {
        self.with_breaker(Breaker::read)
    }

    pub fn in_flight(&self) -> usize {
        self.overload.max_in_flight as usize - self.slots.available_permits()
    }

    async fn wait_for_slot(&self, limit: Duration) -> Option<SemaphorePermit<'_>> {
        let _waiter = self.waiters.try_acquire().ok()?;
        timeout(limit, self.slots.acquire()).await.ok()?.ok()
    }

    /// Runs `act` under the breaker's lock, and reports any change of state before and after it.
    fn with_breaker<T>(&self, act: impl FnOnce(&mut Breaker, Instant) -> T) -> T {
        let (breaker, reported) = &mut *self.breaker.lock().expect("no holder panics");
        let now = Instant::now();
        let mut report = |breaker: &mut Breaker| {
            let reading = breaker.read(now);
            if std::mem::replace(reported, reading) != reading {
                (self.on_change)(reading);
            }
        };
        report(breaker);
        let result = act(breaker, now);
        report(breaker);
        self.is_calm.store(breaker.is_calm(), Relaxed);
        result
    }
}

impl<S: Fn() -> Subject> Pass<'_, S> {
    /// Counts the request as in flight. At the cap, it waits for up to `overload.max_wait`.
    pub async fn acquire_slot(&mut self) -> Result<(), Refusal> {
        let guard = self.guard;
        self.slot = Some(match guard.slots.try_acquire() {
            Ok(slot) => slot,
            Err(_) => {
                Box::pin(guard.wait_for_slot(guard.overload.max_wait)).await.ok_or(Refusal::Overloaded)?
            }
        });
        Ok(())
    }

    /// Stops counting the request as in flight.
    pub fn release_slot(&mut self) {
        self.slot = None;
    }
}

impl<S: Fn() -> Subject> Drop for Pass<'_, S> {
    fn drop(&mut self) {
        let is_failure = !matches!(self.verdict, Verdict::Healthy | Verdict::Inconclusive);
        if let Some(ticket) = self.ticket.filter(|_| is_failure || !self.guard.is_calm()) {
            let subject = (self.subject)();
            self.guard.with_breaker(|breaker, now| breaker.record(ticket, subject, self.verdict, now));
        }
    }
}
