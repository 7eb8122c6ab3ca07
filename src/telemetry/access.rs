//! Request ids and the access log. A log line omits the query, the body and most headers, because they may hold
//! secrets.

use http::{HeaderName, HeaderValue, Method, Request, Response};
use tower_http::request_id::{MakeRequestId, PropagateRequestId, RequestId, SetRequestId};

use crate::runtime::{self, Instant};

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
/// The most bytes of a path or request id that are logged.
const MAX_LOGGED: usize = 1024;

/// Gives a new `X-Request-Id` to a request that has no id, and copies the request's id to a reply that has no id.
pub fn with_request_id<S>(service: S) -> SetRequestId<PropagateRequestId<S>, RandomRequestId> {
    SetRequestId::new(PropagateRequestId::new(service, REQUEST_ID), REQUEST_ID, RandomRequestId)
}

/// Makes ids of 16 hexadecimal digits.
#[derive(Clone, Copy)]
pub struct RandomRequestId;

impl MakeRequestId for RandomRequestId {
    fn make_request_id<B>(&mut self, _: &Request<B>) -> Option<RequestId> {
        let number = runtime::random::<u64>();
        let digits: [u8; 16] =
            std::array::from_fn(|place| b"0123456789abcdef"[(number >> (4 * place)) as usize % 16]);
        HeaderValue::from_bytes(&digits).ok().map(RequestId::new)
    }
}

/// The part of a log line that is captured when a request arrives.
pub struct AccessLogEntry {
    began: Instant,
    id: String,
    from: String,
    method: Method,
    pub path: String,
}

impl AccessLogEntry {
    pub fn begin<B>(request: &Request<B>, from: &str) -> Self {
        let truncate = |text: &str| text[..text.floor_char_boundary(MAX_LOGGED)].to_owned();
        let id = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).unwrap_or_default();
        Self {
            began: Instant::now(),
            id: truncate(id),
            from: from.into(),
            method: request.method().clone(),
            path: truncate(request.uri().path()),
        }
    }

    /// Writes the log line, with `what` as its message.
    pub fn end<B>(&self, what: &str, reply: &Response<B>) {
        let Self { began, id, from, method, path } = self;
        let header = |name| reply.headers().get(name).and_then(|value| value.to_str().ok());
        let status = reply.status().as_u16();
        let ms = began.elapsed().as_micros() as f64 / 1000.0;
        tracing::info!(id, from, %method, path, status, ms, owner = header("ringway-owner"), error = header("proxy-status"), "{what}");
    }
}
