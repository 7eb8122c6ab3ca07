//! Request ids, and the log line of one request. It has no query, header or body, where secrets travel.

use std::time::Instant;

use http::{HeaderName, HeaderValue, Method, Request, Response};
use tower_http::request_id::{MakeRequestId, PropagateRequestId, RequestId, SetRequestId};

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const MAX_LOGGED: usize = 1024;

/// Gives a request with no `X-Request-Id` a new one, and gives its id to a reply that has none.
pub fn with_request_id<S>(service: S) -> SetRequestId<PropagateRequestId<S>, RandomRequestId> {
    SetRequestId::new(PropagateRequestId::new(service, REQUEST_ID), REQUEST_ID, RandomRequestId)
}

/// Makes ids of 16 hexadecimal digits.
#[derive(Clone, Copy)]
pub struct RandomRequestId;

impl MakeRequestId for RandomRequestId {
    fn make_request_id<B>(&mut self, _: &Request<B>) -> Option<RequestId> {
        let number = rand::random::<u64>();
        let digits: [u8; 16] =
            std::array::from_fn(|place| b"0123456789abcdef"[(number >> (4 * place)) as usize % 16]);
        HeaderValue::from_bytes(&digits).ok().map(RequestId::new)
    }
}

pub struct Access {
    began: Instant,
    id: String,
    from: String,
    method: Method,
    pub path: String,
}

impl Access {
    pub fn begin<B>(request: &Request<B>, from: &str) -> Self {
        let cut = |text: &str| text[..text.floor_char_boundary(MAX_LOGGED)].to_owned();
        let id = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).unwrap_or_default();
        Self {
            began: Instant::now(),
            id: cut(id),
            from: from.into(),
            method: request.method().clone(),
            path: cut(request.uri().path()),
        }
    }

    pub fn end<B>(&self, what: &str, reply: &Response<B>) {
        let Self { began, id, from, method, path } = self;
        let header = |name| reply.headers().get(name).and_then(|value| value.to_str().ok());
        let (status, ms) = (reply.status().as_u16(), began.elapsed().as_micros() as f64 / 1000.0);
        tracing::info!(id, from, %method, path, status, ms, owner = header("ringway-owner"), error = header("proxy-status"), "{what}");
    }
}
