//! Tasks and threads.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{mpsc, oneshot};

use super::timeout;
use crate::world::scheduler::TaskId;
use crate::world::{self, Process, Thread, disk, random};

#[derive(Clone, Debug)]
pub struct Handle(Thread);

/// Stands for the guard with which tokio makes a thread current. A simulated socket belongs to no thread.
pub struct EnterGuard;

pub fn start_thread(name: &str, _prepare: fn()) -> io::Result<Handle> {
    Ok(Handle(Process::current().start_thread(name)))
}

impl Handle {
    pub fn current() -> Self {
        Self(Thread::current())
    }

    pub fn spawn<F: Future + 'static>(&self, work: F) -> JoinHandle<F::Output> {
        let (finish, output) = oneshot::channel();
        JoinHandle { task: self.0.spawn(work.map(|output| drop(finish.send(output)))), output }
    }

    pub fn enter(&self) -> EnterGuard {
        EnterGuard
    }

    pub fn metrics(&self) -> &Self {
        self
    }

    pub fn num_alive_tasks(&self) -> usize {
        self.0.task_count()
    }

    pub fn worker_total_busy_duration(&self, _worker: usize) -> Duration {
        self.0.busy_time()
    }
}

pub fn spawn<F: Future + 'static>(work: F) -> JoinHandle<F::Output> {
    Handle::current().spawn(work)
}

/// The process's first thread runs all its blocking work. Each piece of that work runs in one step, after a wait.
fn blocking_thread() -> Handle {
    Handle(Process::current().threads()[0])
}

pub fn spawn_blocking<T: 'static>(work: impl FnOnce() -> T + 'static) -> JoinHandle<T> {
    blocking_thread().spawn(world::wait(random::seconds(0.00005..=0.005)).map(|()| work()))
}

pub fn spawn_disk_work<T: 'static>(work: impl FnOnce() -> T + 'static) -> JoinHandle<T> {
    blocking_thread().spawn(disk::wait_for_job().map(|()| work()))
}

pub struct DiskThread<J>(mpsc::UnboundedSender<J>);

impl<J: 'static> DiskThread<J> {
    pub fn start(
        _name: &str,
        mut run_batch: impl FnMut(&mut dyn Iterator<Item = J>) -> Option<Duration> + 'static,
    ) -> io::Result<Self> {
        let (jobs, mut queue) = mpsc::unbounded_channel();
        blocking_thread().spawn(async move {
            let mut max_wait = None;
            loop {
                let first = match timeout(max_wait.unwrap_or(Duration::MAX), queue.recv()).await {
                    Ok(None) => return,
                    first => first.ok().flatten(),
                };
                // A job that arrives while the disk is working waits for the next batch.
                let waiting =
                    Vec::from_iter(first.into_iter().chain(std::iter::from_fn(|| queue.try_recv().ok())));
                disk::wait_for_job().await;
                let mut waiting = waiting.into_iter();
                max_wait = run_batch(&mut waiting);
                while waiting.len() > 0 {
                    max_wait = run_batch(&mut waiting);
                }
            }
        });
        Ok(Self(jobs))
    }

    pub fn send(&self, job: J) -> Result<(), J> {
        self.0.send(job).map_err(|error| error.0)
    }
}

pub async fn yield_now() {
    let mut has_yielded = false;
    std::future::poll_fn(|cx| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}

/// A task that panics ends the run, so a task can only have been aborted.
#[derive(Debug, thiserror::Error)]
#[error("the task was cancelled")]
pub struct JoinError;

impl From<JoinError> for io::Error {
    fn from(error: JoinError) -> Self {
        Self::other(error)
    }
}

pub struct JoinHandle<T> {
    task: TaskId,
    output: oneshot::Receiver<T>,
}

impl<T> JoinHandle<T> {
    pub fn is_finished(&self) -> bool {
        self.task.is_finished()
    }
}

impl<T> Future for JoinHandle<T> {
    type Output = Result<T, JoinError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.output.poll_unpin(cx).map_err(|_| JoinError)
    }
}

pub struct AbortOnDropHandle<T> {
    handle: JoinHandle<T>,
    should_abort: bool,
}

impl<T> AbortOnDropHandle<T> {
    pub fn new(handle: JoinHandle<T>) -> Self {
        Self { handle, should_abort: true }
    }

    pub fn is_finished(&self) -> bool {
        self.handle.is_finished()
    }
}

impl<T> Future for AbortOnDropHandle<T> {
    type Output = Result<T, JoinError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.handle.poll_unpin(cx)
    }
}

impl<T> Drop for AbortOnDropHandle<T> {
    fn drop(&mut self) {
        if self.should_abort {
            self.handle.task.abort();
        }
    }
}

pub struct JoinSet<T>(FuturesUnordered<AbortOnDropHandle<T>>);

impl<T: 'static> JoinSet<T> {
    pub fn new() -> Self {
        Self(FuturesUnordered::new())
    }

    pub fn spawn(&mut self, work: impl Future<Output = T> + 'static) {
        self.0.push(AbortOnDropHandle::new(spawn(work)));
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn detach_all(&mut self) {
        std::mem::take(&mut self.0).into_iter().for_each(|mut task| task.should_abort = false);
    }

    pub async fn join_next(&mut self) -> Option<Result<T, JoinError>> {
        self.0.next().await
    }
}
