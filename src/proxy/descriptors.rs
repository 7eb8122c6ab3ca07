//! Divides the process's file descriptors, so that no number of callers leaves the store or an operator without one.

use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::config::Limits;

/// Kept for files, threads and child processes, beside a tenth of all descriptors for the store's and gossip's links.
const RESERVED: usize = 96;

/// The most connections of each kind.
#[derive(Clone)]
pub struct Descriptors {
    pub gateway: usize,
    pub api: usize,
    /// Links on which other nodes forward requests.
    pub peers: usize,
    /// Connections to the peer port that have yet to say what they are for, and gossip's.
    pub pending_links: usize,
    /// On each port: connections past its limit, while they are told so.
    pub spare: usize,
    /// One permit for each connection that carries callers' requests: on the gateway, from or to a peer, and to the
    /// app or a service. The gateway and peers together cannot take all of them.
    pub for_requests: Arc<Semaphore>,
}

impl Descriptors {
    /// `open_files` is the process's limit.
    pub fn divide(open_files: u64, limits: &Limits) -> Self {
        let total = open_files.min(1 << 30) as usize;
        let (wanted, spare) = (limits.connections as usize, (total / 64).clamp(1, 128));
        let available = total.saturating_sub(RESERVED + total / 10 + 3 * spare).max(20);
        let api = wanted.min(available / 10);
        let for_requests = available - api;
        Self {
            gateway: wanted.min(for_requests * 2 / 3),
            api,
            peers: (4 * wanted).min(for_requests / 5),
            pending_links: (total / 20).clamp(16, 4096),
            spare,
            for_requests: Semaphore::new(for_requests).into(),
        }
    }
}
