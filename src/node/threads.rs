//! The node's threads. Each thread runs a single-threaded runtime, so a connection is served by one thread from
//! start to end.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::runtime::Builder;

use crate::runtime::Handle;
use crate::runtime::net::TcpStream;

/// Starts a thread with its own runtime, which runs until the process exits.
pub fn start(name: String) -> io::Result<Handle> {
    start_with(name, || {})
}

/// Starts a thread that calls `prepare` before it runs any task.
fn start_with(name: String, prepare: fn()) -> io::Result<Handle> {
    // Running more tasks between polls for I/O batches the system calls, which lowers their cost per request.
    let runtime = Builder::new_current_thread().event_interval(256).enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new().name(name).spawn(move || {
        prepare();
        runtime.block_on(std::future::pending::<()>())
    })?;
    Ok(handle)
}

/// The threads that serve requests. Each clone assigns connections to the threads in round-robin order.
pub struct Workers {
    threads: Vec<Handle>,
    next: AtomicUsize,
}

impl Workers {
    pub fn start(count: u32) -> io::Result<Self> {
        let threads = (0..count as usize)
            .map(|number| start_with(worker_name(number), crate::process::survive_panics))
            .collect::<io::Result<_>>()?;
        Ok(Self { threads, next: AtomicUsize::new(0) })
    }

    pub fn handles(&self) -> Vec<Handle> {
        self.threads.clone()
    }

    pub fn named(&self) -> impl Iterator<Item = (String, Handle)> {
        self.threads.iter().enumerate().map(|(number, thread)| (worker_name(number), thread.clone()))
    }

    /// Moves the socket to the next worker, and runs `serve` there.
    pub fn assign<F>(&self, socket: TcpStream, serve: impl FnOnce(TcpStream) -> F + Send + 'static)
    where
        F: Future<Output = ()> + Send,
    {
        let index = self.next.fetch_add(1, Ordering::Relaxed) % self.threads.len();
        hand_over(&self.threads[index], socket, serve);
    }
}

fn worker_name(number: usize) -> String {
    format!("worker-{number}")
}

/// Moves the socket to the runtime of `thread`, and runs `serve` there.
pub fn hand_over<F>(thread: &Handle, socket: TcpStream, serve: impl FnOnce(TcpStream) -> F + Send + 'static)
where
    F: Future<Output = ()> + Send,
{
    let socket = socket.into_std();
    thread.spawn(async {
        match socket.and_then(TcpStream::from_std) {
            Ok(socket) => serve(socket).await,
            Err(error) => tracing::warn!(%error, "cannot hand a connection to its thread"),
        }
    });
}

impl Clone for Workers {
    fn clone(&self) -> Self {
        Self { threads: self.threads.clone(), next: AtomicUsize::new(0) }
    }
}
