//! Protects work from cancellation, so that the work finishes even if its caller goes away.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use crate::runtime;

/// Wraps `work` so that it always runs to completion. The work normally runs in the caller's task. If the returned
/// future is dropped before it completes, the work moves to a new task.
pub fn run_to_completion<F: Future<Output: Send> + Send + 'static>(
    work: F,
) -> impl Future<Output = F::Output> {
    DetachOnDrop(Some(Box::pin(work)))
}

/// Holds the work until it completes, and `None` afterwards.
struct DetachOnDrop<F: Future<Output: Send> + Send + 'static>(Option<Pin<Box<F>>>);

impl<F: Future<Output: Send> + Send + 'static> Future for DetachOnDrop<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let output =
            ready!(self.0.as_mut().expect("the future is not polled after it completes").as_mut().poll(cx));
        self.0 = None;
        Poll::Ready(output)
    }
}

impl<F: Future<Output: Send> + Send + 'static> Drop for DetachOnDrop<F> {
    fn drop(&mut self) {
        if let Some(work) = self.0.take().filter(|_| !std::thread::panicking()) {
            runtime::spawn(work);
        }
    }
}
