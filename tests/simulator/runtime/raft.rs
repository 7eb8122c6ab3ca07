//! Gives openraft the simulated tasks, clock and random numbers. Its channels are tokio's, which need no runtime.

use std::time::Duration;

use openraft::impls::TokioRuntime;
use openraft::{AsyncRuntime, OptionalSend};

use super::{Elapsed, Instant, JoinError, JoinHandle, Sleep, Timeout};
use crate::world::random::Generator;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RaftRuntime;

impl AsyncRuntime for RaftRuntime {
    type JoinError = JoinError;
    type JoinHandle<T: OptionalSend + 'static> = JoinHandle<T>;
    type Sleep = Sleep;
    type Instant = Instant;
    type TimeoutError = Elapsed;
    type Timeout<R, T: Future<Output = R> + OptionalSend> = Timeout<T>;
    type ThreadLocalRng = Generator;
    type Mpsc = <TokioRuntime as AsyncRuntime>::Mpsc;
    type Watch = <TokioRuntime as AsyncRuntime>::Watch;
    type Oneshot = <TokioRuntime as AsyncRuntime>::Oneshot;
    type Mutex<T: OptionalSend + 'static> = <TokioRuntime as AsyncRuntime>::Mutex<T>;

    fn spawn<T: Future<Output: OptionalSend + 'static> + OptionalSend + 'static>(
        work: T,
    ) -> JoinHandle<T::Output> {
        super::spawn(work)
    }

    async fn spawn_blocking<F: FnOnce() -> T + Send + 'static, T: Send + 'static>(
        work: F,
    ) -> std::io::Result<T> {
        Ok(super::spawn_blocking(work).await?)
    }

    fn sleep(duration: Duration) -> Sleep {
        super::sleep(duration)
    }

    fn sleep_until(deadline: Instant) -> Sleep {
        super::sleep_until(deadline)
    }

    fn timeout<R, F: Future<Output = R> + OptionalSend>(duration: Duration, work: F) -> Timeout<F> {
        super::timeout(duration, work)
    }

    fn timeout_at<R, F: Future<Output = R> + OptionalSend>(deadline: Instant, work: F) -> Timeout<F> {
        super::timeout_at(deadline, work)
    }

    fn is_panic(_: &JoinError) -> bool {
        false
    }

    fn thread_rng() -> Generator {
        Generator
    }

    fn new(_threads: usize) -> Self {
        Self
    }

    fn block_on<F: Future<Output = T>, T>(&mut self, _: F) -> T {
        unreachable!("only openraft's own tests block on a future")
    }
}

impl openraft::Instant for Instant {
    fn now() -> Self {
        Self::now()
    }

    fn checked_add(&self, duration: Duration) -> Option<Self> {
        self.checked_add(duration)
    }

    fn checked_sub(&self, duration: Duration) -> Option<Self> {
        self.checked_sub(duration)
    }
}
