//! Divides the process's file descriptors among its ports, so that callers cannot use up the descriptors that the
//! store and operators need.

use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::config::Limits;

/// The descriptors that are kept for files, threads and child processes. A further tenth of all descriptors is kept
/// for the links of the store and of gossip.
const RESERVED: usize = 96;

/// The maximum number of connections of each kind.
#[derive(Clone)]
pub struct Descriptors {
    pub gateway: usize,
    pub api: usize,
    /// Links on which other nodes forward requests.
    pub peers: usize,
    /// Connections to the peer port that have not yet stated their purpose, and gossip's connections.
    pub pending_links: usize,
    /// The extra connections that each port accepts past its limit, in order to send them a refusal.
    pub spare: usize,
    /// One permit for each connection that carries callers' requests: on the gateway, from or to a peer, and to the
    /// app or a service. `gateway + peers` is less than the number of permits, so some remain for upstreams.
    pub for_requests: Arc<Semaphore>,
}

impl Descriptors {
    /// `open_files` is the process's limit on open files.
    pub fn divide(open_files: u64, limits: &Limits) -> Self {
        let total = open_files.min(1 << 30) as usize;
        let wanted = limits.connections as usize;
        let spare = (total / 64).clamp(1, 128);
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
