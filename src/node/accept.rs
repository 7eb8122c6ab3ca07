//! Accepts connections on each port, and hands them to the thread that will serve them.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::threads;
use super::threads::Workers;
use crate::api::Api;
use crate::console;
use crate::gateway::Gateway;
use crate::gossip::Membership;
use crate::peer::{LinkError, Links, Purpose, accept};
use crate::store::Store;
use crate::telemetry::{Counters, Metrics, Throttle};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_STORE_LINKS: usize = 65_536;

pub async fn callers(listener: TcpListener, gateway: Arc<Gateway>, workers: Workers) {
    while let Some((socket, from)) = until(gateway.callers.closing(), accept(&listener)).await {
        if let Some(slot) = gateway.callers.admit() {
            let gateway = gateway.clone();
            workers.take(socket, move |socket| gateway.serve_caller(socket, from, slot));
        }
    }
}

pub async fn api_callers(listener: TcpListener, api: Arc<Api>, workers: Workers) {
    let router = api.router(console::pages());
    while let Some((socket, from)) = until(api.server.closing(), accept(&listener)).await {
        if let Some(slot) = api.server.admit() {
            let (api, router) = (api.clone(), router.clone());
            workers.take(socket, move |socket| api.serve(router, socket, from.ip(), slot));
        }
    }
}

async fn until<T>(stop: impl Future<Output = ()>, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        () = stop => None,
        result = work => Some(result),
    }
}

/// The TCP side of the peer port. It runs on the gossip thread, and keeps only gossip there.
pub struct PeerPort {
    links: Arc<Links>,
    membership: Membership,
    store: Store,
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
        let refusals =
            metrics.register("peer_links_refused", "Links from strangers, by cause", Counters::default());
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

    /// `max_pending` limits the links on this thread: those that have yet to say what they are for, and gossip's own.
    pub async fn run(self: Arc<Self>, listener: TcpListener, max_pending: usize) {
        let pending = Arc::new(Semaphore::new(max_pending));
        loop {
            let (socket, _) = accept(&listener).await;
            if let Ok(permit) = pending.clone().try_acquire_owned() {
                let port = self.clone();
                tokio::spawn(async move {
                    port.sort(socket).await;
                    drop(permit);
                });
            }
        }
    }

    async fn sort(self: Arc<Self>, mut socket: TcpStream) -> Option<()> {
        let from = socket.peer_addr().ok()?;
        match self.handshake(from, self.links.purpose_of(&mut socket)).await? {
            Purpose::Gossip => {
                let link = self.handshake(from, self.links.admit(socket)).await?;
                self.membership.answer(link).await.ok()
            }
            Purpose::Store => {
                let (permit, port) = (self.store_links.clone().try_acquire_owned().ok()?, self.clone());
                threads::hand_over(&self.store.thread, socket, move |socket| async move {
                    if let Some(link) = port.handshake(from, port.links.admit(socket)).await {
                        port.store.serve(link).await;
                    }
                    drop(permit);
                });
                Some(())
            }
            Purpose::Requests => {
                let (slot, port) = (self.gateway.peers.admit()?, self.clone());
                self.workers.take(socket, move |socket| async move {
                    if let Some(link) = Box::pin(port.handshake(from, port.links.admit(socket))).await {
                        port.gateway.clone().serve_peer(link, slot).await;
                    }
                });
                Some(())
            }
        }
    }

    async fn handshake<T>(
        &self,
        from: std::net::SocketAddr,
        step: impl Future<Output = Result<T, LinkError>>,
    ) -> Option<T> {
        match timeout(HANDSHAKE_TIMEOUT, step).await.ok()? {
            Ok(value) => return Some(value),
            // Such as a load balancer's TCP check.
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
