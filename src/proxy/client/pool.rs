//! Pools the idle connections to one upstream. Each thread has its own pool, so a request never crosses threads.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use thread_local::ThreadLocal;

use super::connect::Connection;
use crate::config::Protocol;
use crate::runtime::{self, Instant, sleep_until};

pub struct Pool {
    idle_timeout: Duration,
    threads: ThreadLocal<Arc<Mutex<Idle>>>,
}

#[derive(Default)]
struct Idle {
    /// The idle connections with their expiry times, oldest first. The newest is reused first, so that surplus
    /// connections expire.
    connections: VecDeque<(Instant, Connection)>,
    /// Whether a [`reap`] task is running for these connections.
    has_reaper: bool,
}

impl Pool {
    pub fn new(idle_timeout: Duration) -> Self {
        Self { idle_timeout, threads: ThreadLocal::new() }
    }

    pub fn take(&self, protocol: Protocol) -> Option<Connection> {
        let mut idle = lock(self.threads.get()?);
        let now = Instant::now();
        loop {
            let newest =
                idle.connections.iter().rposition(|(_, connection)| connection.protocol() == protocol)?;
            let (expiry, connection) = idle.connections.remove(newest)?;
            if now < expiry && connection.is_ready() {
                return Some(connection);
            }
        }
    }

    /// Returns a connection to the pool, or closes it if it is not ready for another request.
    pub fn give_back(&self, connection: Connection) {
        if !connection.is_ready() {
            return;
        }
        let shared = self.threads.get_or_default();
        let mut idle = lock(shared);
        idle.connections.push_back((Instant::now() + self.idle_timeout, connection));
        if !std::mem::replace(&mut idle.has_reaper, true) {
            runtime::spawn(reap(Arc::downgrade(shared)));
        }
    }
}

/// Closes connections as they expire, until the pool is empty or dropped.
async fn reap(idle: Weak<Mutex<Idle>>) {
    while let Some(next_expiry) = idle.upgrade().and_then(|idle| close_expired(&mut lock(&idle))) {
        sleep_until(next_expiry).await;
    }
}

/// Returns when the next connection expires, if any remains.
fn close_expired(idle: &mut Idle) -> Option<Instant> {
    let now = Instant::now();
    while idle.connections.pop_front_if(|(expiry, _)| *expiry <= now).is_some() {}
    idle.has_reaper = !idle.connections.is_empty();
    idle.connections.front().map(|(expiry, _)| *expiry)
}

fn lock(idle: &Mutex<Idle>) -> MutexGuard<'_, Idle> {
    idle.lock().expect("no holder panics")
}
