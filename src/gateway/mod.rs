//! HTTP in, from callers on the gateway port and from other nodes on peer links.
//!
//! A request counts as forwarded only because it came over a peer link. No header says so, so there is
//! none that a caller could forge or an app could see.

mod checks;
mod forwarded;
mod meter;
mod untrusted;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use arc_swap::ArcSwapOption;
pub use checks::HealthChecks;
use forwarded::Caller;
use futures_util::future::Either;
use http::{Request, Response, Version};
use meter::Meter;
use rustls::ServerConfig;

use tokio::net::TcpStream;
use untrusted::UntrustedProxies;

use crate::config::{Config, Network};
use crate::dispatch::{Dispatcher, PeerRequests};
use crate::gossip::Membership;
use crate::peer::Stream;
use crate::problem::Problem;
use crate::proxy::{CallerBody, Descriptors, Failure, Outbound, Reply, Server, Slot, grpc, load_certificate};
use crate::telemetry::{Access, Metrics, REQUEST_ID, request_id};

pub struct Gateway {
    pub callers: Server,
    pub peers: Server,
    dispatcher: Arc<Dispatcher>,
    peer_requests: Arc<PeerRequests>,
    checks: HealthChecks,
    pub certificate: ArcSwapOption<ServerConfig>,
    trusted_proxies: Vec<Network>,
    untrusted_proxies: UntrustedProxies,
    meter: Meter,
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
        Ok(Arc::new(Self {
            callers: Server::for_gateway(config.limits, descriptors, metrics)
                .with_health_paths(&["/_ringway/live"]),
            peers: Server::for_peers(config.limits, descriptors, metrics),
            untrusted_proxies: UntrustedProxies::new(membership),
            dispatcher,
            peer_requests,
            checks,
            certificate: config.tls.as_ref().map(load_certificate).transpose()?.into(),
            trusted_proxies: config.trusted_proxies.clone(),
            meter: Meter::new(metrics),
            logs_access: config.access_log,
        }))
    }

    pub async fn serve_caller(self: Arc<Self>, socket: TcpStream, from: SocketAddr, slot: Slot) {
        let certificate = self.certificate.load_full();
        let caller = Caller::new(from.ip(), certificate.is_some(), &self.trusted_proxies);
        let Some(stream) = self.callers.secure(socket, certificate).await else { return };
        let connection = Arc::new((self.clone(), caller));
        let handle = |request| handle_caller(connection.clone(), request);
        self.callers.serve(stream, slot, handle).await;
    }

    pub async fn serve_peer(self: Arc<Self>, link: Stream, slot: Slot) {
        self.peers.serve(link, slot, |request| handle_peer(self.clone(), request)).await;
    }

    fn check(
        &self,
        caller: &Caller,
        request: Request<CallerBody>,
        arrived: Instant,
    ) -> Result<Outbound, Problem> {
        let mut request = Outbound::new(request, self.callers.limits(), arrived)?;
        request.check_size(self.callers.limits())?;
        if caller.mark(&mut request.headers) {
            self.untrusted_proxies.count(caller.ip);
        }
        Ok(request)
    }
}

/// The future is boxed, since hyper would otherwise copy all of it from layer to layer.
fn handle_caller(
    connection: Arc<(Arc<Gateway>, Caller)>,
    mut request: Request<CallerBody>,
) -> impl Future<Output = Response<Reply>> {
    let ((gateway, caller), arrived) = (&*connection, Instant::now());
    if let Some(reply) = gateway.checks.answer(request.uri().path()) {
        return Either::Left(std::future::ready(reply));
    }
    let id = request_id(request.headers_mut());
    let entry = gateway.logs_access.then(|| Box::new(Access::begin(&request, caller.address())));
    let is_grpc = request.version() == Version::HTTP_2 && grpc::is_call(request.headers());
    let mut request = gateway.check(caller, request, arrived);
    Either::Right(Box::pin(async move {
        let gateway = &connection.0;
        let result = match &mut request {
            Ok(request) => gateway.dispatcher.dispatch(request).await,
            Err(problem) => Err(problem.clone()),
        };
        // gRPC has its errors in replies of 200, so those are counted by the status that any other caller would get.
        let (status, mut reply) = match result {
            Ok(reply) => (reply.status(), reply),
            Err(problem) => {
                gateway.meter.failed(problem.code);
                (problem.status(), grpc::reply_to(&problem, is_grpc))
            }
        };
        reply.headers_mut().entry(REQUEST_ID).or_insert(id);
        gateway.meter.replied(status, arrived);
        entry.inspect(|entry| entry.end("request", &reply));
        reply
    }))
}

fn handle_peer(gateway: Arc<Gateway>, request: Request<CallerBody>) -> impl Future<Output = Response<Reply>> {
    let entry = gateway.logs_access.then(|| Box::new(Access::begin(&request, "peer")));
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
