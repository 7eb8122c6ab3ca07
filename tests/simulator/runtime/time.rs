//! The current machine's clocks, and waiting for them.

use std::io;
use std::ops::{Add, AddAssign, Sub, SubAssign};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::world::scheduler::{self, EventId};
use crate::world::{self, clock};

pub fn uptime() -> Duration {
    clock::current().uptime()
}

pub fn wall_clock() -> u64 {
    since_epoch().as_millis() as u64
}

pub fn since_epoch() -> Duration {
    clock::current().since_epoch()
}

/// A reading of [`uptime`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Instant(Duration);

impl Instant {
    pub fn now() -> Self {
        Self(uptime())
    }

    pub fn elapsed(&self) -> Duration {
        Self::now() - *self
    }

    pub fn saturating_duration_since(&self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }

    pub fn checked_add(&self, duration: Duration) -> Option<Self> {
        self.0.checked_add(duration).map(Self)
    }

    pub fn checked_sub(&self, duration: Duration) -> Option<Self> {
        self.0.checked_sub(duration).map(Self)
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0 + duration)
    }
}

impl Sub<Duration> for Instant {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0 - duration)
    }
}

impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.saturating_duration_since(earlier)
    }
}

impl AddAssign<Duration> for Instant {
    fn add_assign(&mut self, duration: Duration) {
        self.0 += duration;
    }
}

impl SubAssign<Duration> for Instant {
    fn sub_assign(&mut self, duration: Duration) {
        self.0 -= duration;
    }
}

pub struct Sleep {
    deadline: Instant,
    timer: Option<(EventId, Waker)>,
}

pub fn sleep(duration: Duration) -> Sleep {
    sleep_until(Instant::now() + duration.min(clock::NEVER))
}

pub fn sleep_until(deadline: Instant) -> Sleep {
    Sleep { deadline, timer: None }
}

impl Sleep {
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    pub fn is_elapsed(&self) -> bool {
        Instant::now() >= self.deadline
    }

    pub fn reset(mut self: Pin<&mut Self>, deadline: Instant) {
        *self = sleep_until(deadline);
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        // tokio's timers fire on whole milliseconds.
        let due = Duration::from_millis(self.deadline.0.as_micros().div_ceil(1000) as u64);
        let clock = clock::current();
        if clock.uptime() >= due {
            return Poll::Ready(());
        }
        let is_set =
            |(event, waker): &(EventId, Waker)| event.at > world::now() && waker.will_wake(cx.waker());
        if !self.timer.as_ref().is_some_and(is_set) {
            let event = scheduler::wake_at(clock.true_time_of(due), cx.waker().clone());
            *self = Self { deadline: self.deadline, timer: Some((event, cx.waker().clone())) };
        }
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        self.timer.iter().for_each(|(event, _)| scheduler::cancel(*event));
    }
}

#[derive(Debug, thiserror::Error)]
#[error("deadline has elapsed")]
pub struct Elapsed;

impl From<Elapsed> for io::Error {
    fn from(_: Elapsed) -> Self {
        io::ErrorKind::TimedOut.into()
    }
}

pin_project_lite::pin_project! {
    pub struct Timeout<F> {
        #[pin]
        work: F,
        limit: Sleep,
    }
}

pub fn timeout<F: IntoFuture>(duration: Duration, work: F) -> Timeout<F::IntoFuture> {
    Timeout { work: work.into_future(), limit: sleep(duration) }
}

pub fn timeout_at<F: IntoFuture>(deadline: Instant, work: F) -> Timeout<F::IntoFuture> {
    Timeout { work: work.into_future(), limit: sleep_until(deadline) }
}

impl<F: Future> Future for Timeout<F> {
    type Output = Result<F::Output, Elapsed>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        match this.work.poll(cx) {
            Poll::Ready(output) => Poll::Ready(Ok(output)),
            Poll::Pending => pin!(this.limit).poll(cx).map(|()| Err(Elapsed)),
        }
    }
}
