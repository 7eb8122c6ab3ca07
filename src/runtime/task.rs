//! Tasks and threads.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use tokio::runtime::Builder;
pub use tokio::runtime::Handle;
// Use `spawn_blocking` for long computations, and `spawn_disk_work` for work that waits for a disk.
pub use tokio::task::{
    JoinHandle, JoinSet, spawn, spawn_blocking, spawn_blocking as spawn_disk_work, yield_now,
};
pub use tokio_util::task::AbortOnDropHandle;

/// Starts a thread with its own single-threaded runtime, which runs until the process exits. The thread calls
/// `prepare` before it runs any task.
pub fn start_thread(name: &str, prepare: fn()) -> io::Result<Handle> {
    // Running more tasks between polls for I/O batches the system calls, which lowers their cost per request.
    let runtime = Builder::new_current_thread().event_interval(256).enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new().name(name.into()).spawn(move || {
        prepare();
        runtime.block_on(std::future::pending::<()>())
    })?;
    Ok(handle)
}

/// A thread that does jobs on a disk, in batches. The thread ends once this handle is dropped and no job is left.
pub struct DiskThread<J>(mpsc::Sender<J>);

impl<J: Send + 'static> DiskThread<J> {
    /// Starts the thread, which calls `run_batch` with the waiting jobs. `run_batch` need not take them all. If it
    /// returns a duration and no job arrives within that time, it is called with no jobs.
    pub fn start(
        name: &str,
        mut run_batch: impl FnMut(&mut dyn Iterator<Item = J>) -> Option<Duration> + Send + 'static,
    ) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel();
        std::thread::Builder::new().name(name.into()).spawn(move || {
            let mut max_wait = None;
            loop {
                let first = match queue.recv_timeout(max_wait.unwrap_or(Duration::MAX)) {
                    Err(RecvTimeoutError::Disconnected) => return,
                    first => first.ok(),
                };
                max_wait = run_batch(&mut first.into_iter().chain(queue.try_iter()));
            }
        })?;
        Ok(Self(jobs))
    }

    /// Queues a job. Returns the job if the thread has ended.
    pub fn send(&self, job: J) -> Result<(), J> {
        self.0.send(job).map_err(|error| error.0)
    }
}
