//! Receives HTTP requests from callers on the gateway port, and from other nodes on peer links.
//!
//! A request counts as forwarded only because it came over a peer link. No header marks it, so a caller has nothing
//! to forge.

mod callers;
mod checks;
mod forwarded;
mod meter;
mod untrusted;

use std::net::SocketAddr;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use axum::Router;
use callers::CallerProxy;
pub use checks::HealthChecks;
use forwarded::Caller;
use futures_util::FutureExt;
use http::{Request, Response};
use rustls::ServerConfig;
use tower::ServiceExt;

use crate::config::{Config, Network};
use crate::dispatch::{Dispatcher, PeerRequests};
use crate::gossip::Membership;
use crate::peer::Stream;
use crate::proxy::{CallerBody, Descriptors, Failure, Outbound, Reply, Server, Slot, load_certificate};
use crate::runtime::Instant;
use crate::runtime::net::TcpStream;
use crate::telemetry::{AccessLogEntry, Metrics, with_request_id};

pub struct Gateway {
    pub callers: Server,
    pub peers: Server,
    pub certificate: ArcSwapOption<ServerConfig>,
    /// The router for callers. It serves the paths under `/_ringway`, and its fallback is the proxy.
    router: Router,
    peer_requests: Arc<PeerRequests>,
    trusted_proxies: Vec<Network>,
    logs_access: bool,
}

impl Gateway {
    pub fn new(
        config: &Config,
        dispatcher: Arc<Dispatcher>,
        peer_requests: Arc<PeerRequests>,
        checks: HealthChecks,
        membership: Membership,
        descriptors: &Descriptors,
        metrics: &Metrics,
    ) -> anyhow::Result<Arc<Self>> {
        let proxy = CallerProxy::new(config, dispatcher, membership, metrics);
        Ok(Arc::new(Self {
            callers: Server::for_gateway(config.limits, descriptors, metrics)
                .with_health_paths(&[checks::LIVE]),
            peers: Server::for_peers(config.limits, descriptors, metrics),
            certificate: config.tls.as_ref().map(load_certificate).transpose()?.into(),
            router: checks.routes().fallback_service(with_request_id(proxy)),
            peer_requests,
            trusted_proxies: config.trusted_proxies.clone(),
            logs_access: config.access_log,
        }))
    }

    pub async fn serve_caller(self: Arc<Self>, socket: TcpStream, from: SocketAddr, slot: Slot) {
        let certificate = self.certificate.load_full();
        let caller = Arc::new(Caller::new(from.ip(), certificate.is_some(), &self.trusted_proxies));
        let Some(stream) = self.callers.secure(socket, certificate).await else { return };
        let handle = |mut request: Request<CallerBody>| {
            request.extensions_mut().insert(caller.clone());
            self.router.clone().oneshot(request).map(|Ok(reply)| reply)
        };
        self.callers.serve(stream, slot, handle).await;
    }

    pub async fn serve_peer(self: Arc<Self>, link: Stream, slot: Slot) {
        self.peers.serve(link, slot, |request| handle_peer(self.clone(), request)).await;
    }
}

/// Serves one forwarded request. The future is boxed, because hyper would otherwise copy it from layer to layer.
fn handle_peer(gateway: Arc<Gateway>, request: Request<CallerBody>) -> impl Future<Output = Response<Reply>> {
    let entry = gateway.logs_access.then(|| Box::new(AccessLogEntry::begin(&request, "peer")));
    let mut request = Outbound::new(request, gateway.peers.limits(), Instant::now());
    Box::pin(async move {
        let reply = match &mut request {
            Ok(request) => gateway.peer_requests.deliver(request).await.unwrap_or_else(Failure::for_peer),
            Err(problem) => Failure::from(problem.clone()).for_peer(),
        };
        entry.inspect(|entry| entry.end("forwarded request", &reply));
        reply
    })
}
