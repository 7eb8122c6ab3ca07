//! What stands before one upstream: its breaker, and its cap on requests in flight.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use super::breaker::{Breaker, Ticket};
use super::{Cause, IfUnreachable, Reading, Subject, Verdict};
use crate::config;

/// Nothing was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    BreakerOpen(Cause),
    Overloaded,
}

pub struct Guard {
    /// With the reading that was last reported.
    breaker: Mutex<(Breaker, Reading)>,
    /// A copy of [`Breaker::is_calm`], which lets a healthy upstream's requests skip the lock.
    is_calm: AtomicBool,
    on_change: Box<dyn Fn(Reading) + Send + Sync>,
    overload: config::Overload,
    places: Semaphore,
    waiting_room: Semaphore,
}

/// Leave to send one request. Dropped with no verdict, as when the caller hangs up, it counts for nothing.
pub struct Pass<'a, S: Fn() -> Subject> {
    guard: &'a Guard,
    subject: S,
    /// `None` for a request that the breaker neither refuses nor counts.
    ticket: Option<Ticket>,
    pub verdict: Verdict,
    place: Option<SemaphorePermit<'a>>,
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
            places: Semaphore::new(overload.max_in_flight as usize),
            waiting_room: Semaphore::new(overload.max_in_flight as usize),
        }
    }

    /// Asks the breaker. `subject` is called only once something has failed.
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
        Ok(Pass { guard: self, subject, ticket: Some(ticket), verdict: Verdict::Inconclusive, place: None })
    }

    /// Admits a request whose sender backs off by itself. The breaker neither refuses nor counts it.
    pub fn bypass_breaker<S: Fn() -> Subject>(&self, subject: S) -> Pass<'_, S> {
        Pass { guard: self, subject, ticket: None, verdict: Verdict::Inconclusive, place: None }
    }

    /// Whether nothing has failed since the last success.
    pub fn is_calm(&self) -> bool {
        self.is_calm.load(Relaxed)
    }

    /// Also reports any change that came with time alone.
    pub fn read(&self) -> Reading {
        self.with_breaker(Breaker::read)
    }

    pub fn in_flight(&self) -> usize {
        self.overload.max_in_flight as usize - self.places.available_permits()
    }

    async fn wait_for_place(&self, limit: Duration) -> Option<SemaphorePermit<'_>> {
        let _seat = self.waiting_room.try_acquire().ok()?;
        timeout(limit, self.places.acquire()).await.ok()?.ok()
    }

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
    /// Has the request count as in flight, once there is room for one more.
    pub async fn take_place(&mut self) -> Result<(), Refusal> {
        let guard = self.guard;
        self.place = Some(match guard.places.try_acquire() {
            Ok(place) => place,
            Err(_) => {
                Box::pin(guard.wait_for_place(guard.overload.max_wait)).await.ok_or(Refusal::Overloaded)?
            }
        });
        Ok(())
    }

    /// The request no longer counts as in flight.
    pub fn give_up_place(&mut self) {
        self.place = None;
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
