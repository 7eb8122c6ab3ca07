//! Work that must be finished even if whoever began it goes away.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

/// Runs in place like any future, and moves to a task of its own only if it is dropped unfinished.
pub fn see_through<F: Future<Output: Send> + Send + 'static>(work: F) -> impl Future<Output = F::Output> {
    SeenThrough(Some(Box::pin(work)))
}

struct SeenThrough<F: Future<Output: Send> + Send + 'static>(Option<Pin<Box<F>>>);

impl<F: Future<Output: Send> + Send + 'static> Future for SeenThrough<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let output = ready!(self.0.as_mut().expect("it is not polled once done").as_mut().poll(cx));
        self.0 = None;
        Poll::Ready(output)
    }
}

impl<F: Future<Output: Send> + Send + 'static> Drop for SeenThrough<F> {
    fn drop(&mut self) {
        if let Some(work) = self.0.take().filter(|_| !std::thread::panicking()) {
            tokio::spawn(work);
        }
    }
}
