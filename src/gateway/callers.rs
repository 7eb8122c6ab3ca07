//! The gateway's fallback, which passes a caller's request on to an app or a service.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::Version;
use http::header::CONTENT_LENGTH;
use http_body::{Body as _, Frame};

use super::forwarded::Caller;
use super::meter::Meter;
use super::untrusted::UntrustedProxies;
use crate::config::{Config, Limits};
use crate::dispatch::Dispatcher;
use crate::gossip::Membership;
use crate::problem::Problem;
use crate::proxy::{Outbound, Reply, grpc};
use crate::runtime::Instant;
use crate::telemetry::{AccessLogEntry, Metrics};

/// The proxy as a tower service. Each request must have its [`Caller`] in its extensions.
#[derive(Clone)]
pub struct CallerProxy(Arc<Shared>);

struct Shared {
    dispatcher: Arc<Dispatcher>,
    limits: Limits,
    untrusted_proxies: UntrustedProxies,
    meter: Meter,
    logs_access: bool,
}

impl CallerProxy {
    pub fn new(
        config: &Config,
        dispatcher: Arc<Dispatcher>,
        membership: Membership,
        metrics: &Metrics,
    ) -> Self {
        Self(Arc::new(Shared {
            dispatcher,
            limits: config.limits,
            untrusted_proxies: UntrustedProxies::new(membership),
            meter: Meter::new(metrics),
            logs_access: config.access_log,
        }))
    }
}

impl tower::Service<Request> for CallerProxy {
    type Response = Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request) -> Self::Future {
        let shared = self.0.clone();
        let arrived = Instant::now();
        let caller: Arc<Caller> =
            request.extensions_mut().remove().expect("the gateway names each request's caller");
        let log_entry =
            shared.logs_access.then(|| Box::new(AccessLogEntry::begin(&request, caller.address())));
        let is_grpc = request.version() == Version::HTTP_2 && grpc::is_call(request.headers());
        let mut request = shared.check(&caller, request, arrived);
        Box::pin(async move {
            let result = match &mut request {
                Ok(request) => shared.dispatcher.dispatch(request).await,
                Err(problem) => Err(problem.clone()),
            };
            // A gRPC error is sent with status 200, so the metrics use the status that any other caller would get.
            let (status, reply) = match result {
                Ok(reply) => (reply.status(), reply),
                Err(problem) => {
                    shared.meter.failed(problem.code);
                    (problem.status(), grpc::reply_to(&problem, is_grpc))
                }
            };
            shared.meter.replied(status, arrived);
            log_entry.inspect(|entry| entry.end("request", &reply));
            Ok(for_router(reply))
        })
    }
}

impl Shared {
    /// Validates a request, and sets its forwarding headers.
    fn check(&self, caller: &Caller, request: Request, arrived: Instant) -> Result<Outbound, Problem> {
        let mut request = Outbound::new(request, &self.limits, arrived)?;
        request.check_size(&self.limits)?;
        if caller.mark(&mut request.headers) {
            self.untrusted_proxies.count(caller.ip);
        }
        Ok(request)
    }
}

/// Converts a reply for axum. axum adds `Content-Length` to a reply whose body has a known size, so an absent body
/// must state no size. A length of 0 would be wrong in a 304 or a reply to HEAD, which describe a body that they do
/// not carry.
fn for_router(reply: http::Response<Reply>) -> Response {
    if reply.body().is_end_stream() && !reply.headers().contains_key(CONTENT_LENGTH) {
        return reply.map(|_| Body::new(AbsentBody));
    }
    reply.map(Body::new)
}

/// A body that has ended, and states no size.
struct AbsentBody;

impl http_body::Body for AbsentBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(None)
    }

    fn is_end_stream(&self) -> bool {
        true
    }
}
