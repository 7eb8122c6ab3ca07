//! The node's threads. Each runs a single-threaded runtime, so a connection lives and dies on one.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::net::TcpStream;
use tokio::runtime::{Builder, Handle};

/// Starts a thread that runs what is spawned on it, for as long as the process lives.
pub fn start(name: String) -> io::Result<Handle> {
    start_with(name, || {})
}

/// `prepare` is the first thing that the thread does.
fn start_with(name: String, prepare: fn()) -> io::Result<Handle> {
    // Longer runs between looks at the sockets batch the system calls, which makes each one cheaper.
    let runtime = Builder::new_current_thread().event_interval(256).enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new().name(name).spawn(move || {
        prepare();
        runtime.block_on(std::future::pending::<()>())
    })?;
    Ok(handle)
}

/// The threads that carry requests. Each clone deals connections out to them in turn.
pub struct Workers {
    threads: Vec<Handle>,
    turn: AtomicUsize,
}

impl Workers {
    pub fn start(count: u32) -> io::Result<Self> {
        let threads = (0..count as usize)
            .map(|number| start_with(worker_name(number), crate::process::survive_panics))
            .collect::<io::Result<_>>()?;
        Ok(Self { threads, turn: AtomicUsize::new(0) })
    }

    pub fn handles(&self) -> Vec<Handle> {
        self.threads.clone()
    }

    pub fn named(&self) -> impl Iterator<Item = (String, Handle)> {
        self.threads.iter().enumerate().map(|(number, thread)| (worker_name(number), thread.clone()))
    }

    /// Moves the socket to the next worker, and has `serve` run there.
    pub fn take<F>(&self, socket: TcpStream, serve: impl FnOnce(TcpStream) -> F + Send + 'static)
    where
        F: Future<Output = ()> + Send,
    {
        hand_over(
            &self.threads[self.turn.fetch_add(1, Ordering::Relaxed) % self.threads.len()],
            socket,
            serve,
        );
    }
}

fn worker_name(number: usize) -> String {
    format!("worker-{number}")
}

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
        Self { threads: self.threads.clone(), turn: AtomicUsize::new(0) }
    }
}
