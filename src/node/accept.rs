//! Accepts connections on each port, and hands them to the thread that will serve them.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

use super::threads::{self, Workers};
use crate::api::Api;
use crate::console;
use crate::gateway::Gateway;
use crate::gossip::Membership;
use crate::peer::{LinkError, Links, Purpose, accept};
use crate::runtime::net::{TcpListener, TcpStream};
use crate::runtime::{self, select, timeout};
use crate::store::Store;
use crate::telemetry::{Counters, Metrics, Throttle};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_STORE_LINKS: usize = 65_536;

/// Accepts connections on the gateway port until the gateway closes.
pub async fn callers(listener: TcpListener, gateway: Arc<Gateway>, workers: Workers) {
    while let Some((socket, from)) = until(gateway.callers.closing(), accept(&listener)).await {
        if let Some(slot) = gateway.callers.admit() {
            let gateway = gateway.clone();
            workers.assign(socket, move |socket| gateway.serve_caller(socket, from, slot));
        }
    }
}

/// Accepts connections on the API port until the API closes.
pub async fn api_callers(listener: TcpListener, api: Arc<Api>, workers: Workers) {
    let router = api.router(console::pages());
    while let Some((socket, from)) = until(api.server.closing(), accept(&listener)).await {
        if let Some(slot) = api.server.admit() {
            let api = api.clone();
            let router = router.clone();
            workers.assign(socket, move |socket| api.serve(router, socket, from.ip(), slot));
        }
    }
}

/// Returns the result of `work`, or `None` if `stop` completes first.
async fn until<T>(stop: impl Future<Output = ()>, work: impl Future<Output = T>) -> Option<T> {
    select! {
        () = stop => None,
        result = work => Some(result),
    }
}

/// The TCP side of the peer port. The listener runs on the gossip thread. Links for the store or for requests are
/// handed to other threads.
pub struct PeerPort {
    links: Arc<Links>,
    membership: Membership,
    store: Store,
    /// Limits the open links to the store.
    store_links: Arc<Semaphore>,
    gateway: Arc<Gateway>,
    workers: Workers,
    refusals: Counters,
    warning: Throttle,
}

impl PeerPort {
    pub fn new(
        links: Arc<Links>,
        membership: Membership,
        store: Store,
        gateway: Arc<Gateway>,
        workers: Workers,
        metrics: &Metrics,
    ) -> Arc<Self> {
        let refusals = metrics.register(
            "peer_links_refused",
            "Peer links that were refused during the handshake, by cause",
            Counters::default(),
        );
        Arc::new(Self {
            links,
            membership,
            store,
            store_links: Arc::new(Semaphore::new(MAX_STORE_LINKS)),
            gateway,
            workers,
            refusals,
            warning: Throttle::default(),
        })
    }

    /// Accepts links for ever. `max_pending` limits the links on the gossip thread, which are gossip's own links
    /// and the links that have not stated their purpose yet.
    pub async fn run(self: Arc<Self>, listener: TcpListener, max_pending: usize) {
        let pending = Arc::new(Semaphore::new(max_pending));
        loop {
            let (socket, _) = accept(&listener).await;
            if let Ok(permit) = pending.clone().try_acquire_owned() {
                let port = self.clone();
                runtime::spawn(async move {
                    port.serve_link(socket).await;
                    drop(permit);
                });
            }
        }
    }

    /// Reads a new link's purpose, and serves the link on the thread for that purpose.
    async fn serve_link(self: Arc<Self>, mut socket: TcpStream) -> Option<()> {
        let from = socket.peer_addr().ok()?;
        match self.handshake(from, self.links.exchange_preambles(&mut socket)).await? {
            Purpose::Gossip => {
                let link = self.handshake(from, self.links.admit(socket)).await?;
                self.membership.answer(link).await.ok()
            }
            Purpose::Store => {
                let permit = self.store_links.clone().try_acquire_owned().ok()?;
                let port = self.clone();
                threads::hand_over(&self.store.thread, socket, move |socket| async move {
                    if let Some(link) = port.handshake(from, port.links.admit(socket)).await {
                        port.store.serve(link).await;
                    }
                    drop(permit);
                });
                Some(())
            }
            Purpose::Requests => {
                let slot = self.gateway.peers.admit()?;
                let port = self.clone();
                self.workers.assign(socket, move |socket| async move {
                    if let Some(link) = Box::pin(port.handshake(from, port.links.admit(socket))).await {
                        port.gateway.clone().serve_peer(link, slot).await;
                    }
                });
                Some(())
            }
        }
    }

    /// Runs one step of a link's handshake with a time limit. A refused link is counted and logged.
    async fn handshake<T>(
        &self,
        from: std::net::SocketAddr,
        step: impl Future<Output = Result<T, LinkError>>,
    ) -> Option<T> {
        match timeout(HANDSHAKE_TIMEOUT, step).await.ok()? {
            Ok(value) => return Some(value),
            // An I/O error is not a refusal. A load balancer's TCP check causes such an error, for example.
            Err(LinkError::Io(_)) => {}
            Err(error) => {
                self.refusals.get_or_create(&[("cause", (&error).into())]).inc();
                if self.warning.allows() {
                    tracing::warn!(%from, %error, "refused a peer link");
                }
            }
        }
        None
    }
}
