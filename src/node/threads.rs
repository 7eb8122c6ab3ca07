//! The node's threads. Each thread runs a single-threaded runtime, so a connection is served by one thread from
//! start to end.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::runtime::net::TcpStream;
use crate::runtime::{Handle, start_thread};

/// Starts a thread on which any panic ends the process.
pub fn start(name: &str) -> io::Result<Handle> {
    start_thread(name, || {})
}

/// The threads that serve requests. Each clone assigns connections to the threads in round-robin order.
pub struct Workers {
    threads: Vec<Handle>,
    next: AtomicUsize,
}

impl Workers {
    pub fn start(count: u32) -> io::Result<Self> {
        let threads = (0..count as usize)
            .map(|number| start_thread(&worker_name(number), crate::process::survive_panics))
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
