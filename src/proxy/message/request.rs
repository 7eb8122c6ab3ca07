//! Validates an incoming request, removes its hop-by-hop headers, and builds the request for the next hop.

use std::time::Duration;

use bytes::Bytes;
use http::header::{
    CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, EXPECT, HOST, TE, TRAILER, TRANSFER_ENCODING, UPGRADE,
};
use http::request::Parts;
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderMap, HeaderValue, Method, Request, Uri, Version};
use http_body::Body;
use hyper::upgrade::OnUpgrade;
use tokio_util::sync::CancellationToken;

use super::upload::{Reader, Upload};
use super::{grpc, headers};
use crate::config::{Limits, Protocol};
use crate::problem::{Code, Problem};
use crate::proxy::Failure;
use crate::proxy::server::caller::{MAX_HEADERS, headers_too_large};
use crate::resilience::Account;
use crate::runtime::Instant;

/// How long a body waits for memory. An HTTP/2 body does not wait, because its caller would meanwhile fill the
/// stream's window, which also takes memory.
const MEMORY_WAIT: Duration = Duration::from_secs(5);

/// A request that is ready to be sent to an upstream, in one attempt or several.
pub struct Outbound {
    pub method: Method,
    /// The path and query, as the caller sent them. The host is always in `headers`.
    pub target: Uri,
    pub headers: HeaderMap,
    pub arrived: Instant,
    /// The HTTP version that the caller used.
    pub protocol: Protocol,
    pub body: Upload,
    /// The caller's side of a WebSocket, which is used if the upstream accepts the upgrade.
    pub upgrade: Option<OnUpgrade>,
    /// Whether the caller sent `TE: trailers`.
    accepts_trailers: bool,
    /// Whether this is a gRPC call. Such a call gets longer timeouts, because its messages may be far apart and its
    /// client sets its own deadline.
    pub is_grpc: bool,
    /// A token that is cancelled when the caller has gone. Only a request that can outlive its caller has one.
    pub abandoned: Option<CancellationToken>,
}

impl Outbound {
    pub fn new<B>(request: Request<B>, limits: &Limits, arrived: Instant) -> Result<Self, Problem>
    where
        B: Body<Data = Bytes, Error: Into<axum::BoxError>> + Send + 'static,
    {
        let (Parts { method, uri, version, mut headers, mut extensions, .. }, body) = request.into_parts();
        if method == Method::CONNECT {
            return Err(
                Code::NotImplemented.because("Ringway is a reverse proxy, and opens no CONNECT tunnels")
            );
        }
        let protocol = if version == Version::HTTP_2 { Protocol::Http2 } else { Protocol::Http1 };
        if protocol == Protocol::Http2 {
            headers::join_cookies(&mut headers);
        }
        let mut upgrade = None;
        let mut accepts_trailers = false;
        if headers.keys().any(|name| headers::is_hop_by_hop(name.as_str())) {
            if headers::has_other_transfer_coding(&headers) {
                return Err(
                    Code::NotImplemented.because("the only transfer coding that is supported is `chunked`")
                );
            }
            // Only a WebSocket is allowed. Another upgrade, such as h2c, would tunnel requests past the routes.
            upgrade = extensions.remove::<OnUpgrade>().filter(|_| {
                headers::lists(&headers, &UPGRADE, "websocket")
                    && headers::lists(&headers, &CONNECTION, "upgrade")
            });
            accepts_trailers = headers::lists(&headers, &TE, "trailers");
            headers::remove_hop_by_hop(&mut headers);
        }
        if version == Version::HTTP_10 {
            headers.remove(EXPECT);
        }
        let target = move_host_to_headers(uri, version, &mut headers)?;

        let is_grpc = grpc::is_call(&headers);
        let mut body = Upload::new(body, if is_grpc { limits.stream_timeout } else { limits.body_timeout });
        if protocol == Protocol::Http2 && headers.contains_key(TRAILER) {
            // HTTP/1.1 can only carry trailers after chunks.
            headers.remove(CONTENT_LENGTH);
            body.hide_length();
        }
        Ok(Self {
            method,
            target,
            headers,
            arrived,
            protocol,
            body,
            upgrade,
            accepts_trailers,
            is_grpc,
            abandoned: None,
        })
    }

    /// Builds a GET that Ringway itself makes.
    pub fn get(host: HeaderValue, target: PathAndQuery) -> Self {
        Self {
            method: Method::GET,
            target: target.into(),
            headers: HeaderMap::from_iter([(HOST, host)]),
            arrived: Instant::now(),
            protocol: Protocol::Http1,
            body: Upload::default(),
            upgrade: None,
            accepts_trailers: false,
            is_grpc: false,
            abandoned: None,
        }
    }

    /// Builds a POST that Ringway itself makes, with a JSON body. `source` is the value of `Ringway-Source`.
    pub fn post(host: HeaderValue, target: PathAndQuery, source: &'static str, json: Bytes) -> Self {
        let mut request = Self::get(host, target);
        request.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        request.headers.insert(headers::RINGWAY_SOURCE, HeaderValue::from_static(source));
        Self {
            method: Method::POST,
            body: Upload::new(axum::body::Body::from(json), Duration::ZERO),
            ..request
        }
    }

    /// Awaits `wait`, or fails as not sent if the caller goes away first. Use it only before the request is sent.
    pub async fn unless_abandoned<T>(&self, wait: impl Future<Output = T>) -> Result<T, Failure> {
        let Some(abandoned) = &self.abandoned else { return Ok(wait.await) };
        let gone =
            || Failure::not_sent(Code::RequestTimeout, "the caller went away while the request waited");
        Box::pin(abandoned.run_until_cancelled(wait)).await.ok_or_else(gone)
    }

    /// Whether a node has made this call itself for a saga or a broadcast, and is not passing on a caller's request.
    pub fn is_own_call(&self) -> bool {
        self.headers
            .get(headers::RINGWAY_SOURCE)
            .is_some_and(|source| source == "saga" || source == "broadcast")
    }

    pub fn asks_for_upgrade(&self) -> bool {
        self.upgrade.is_some()
    }

    /// Applies the limits on headers to an HTTP/2 request. hyper applies them to HTTP/1 as it parses.
    pub fn check_size(&self, limits: &Limits) -> Result<(), Problem> {
        let size = || {
            let target = self.target.path_and_query().map_or(0, |target| target.as_str().len());
            self.headers
                .iter()
                .fold(target, |size, (name, value)| size + name.as_str().len() + value.len() + 4)
        };
        let is_too_large = self.protocol == Protocol::Http2
            && (self.headers.len() > MAX_HEADERS || size() > limits.header_size);
        if is_too_large { Err(headers_too_large(limits)) } else { Ok(()) }
    }

    /// Returns a copy that shares this request's body, without reading the body. The copy asks for no upgrade.
    pub fn duplicate(&self) -> Self {
        Self {
            method: self.method.clone(),
            target: self.target.clone(),
            headers: self.headers.clone(),
            body: self.body.clone(),
            upgrade: None,
            abandoned: self.abandoned.clone(),
            ..*self
        }
    }

    /// Returns a copy that can be sent independently, or `None` unless the whole body has been read and kept.
    pub fn with_own_body(&self) -> Option<Self> {
        let mut copy = Self { body: self.body.copy()?, ..self.duplicate() };
        copy.headers.remove(EXPECT);
        Some(copy)
    }

    /// Charges the body's memory to `account`. Up to `keep_limit` bytes of the body may be kept.
    pub async fn reserve_memory(&self, account: Account, keep_limit: usize) -> Result<(), Failure> {
        let wait = if self.protocol == Protocol::Http2 { Duration::ZERO } else { MEMORY_WAIT };
        self.body.reserve_memory(account, keep_limit, wait).await
    }

    /// Keeps up to `limit` bytes of the body as it streams, so that it can be sent again.
    pub fn keep_body(&mut self, limit: usize) {
        self.body.keep_up_to(limit);
    }

    /// Whether the body is known to be at most `limit` bytes long.
    pub fn fits_replay(&self, limit: usize) -> bool {
        self.body.length().is_some_and(|length| length <= limit as u64)
    }

    /// Whether another attempt could send the whole body. If so, earlier attempts are stopped from reading more.
    pub fn can_be_sent(&self) -> bool {
        self.body.is_whole()
    }

    /// Builds the request for the next hop. Any request that was built earlier can no longer read the body.
    pub fn to_http(
        &self,
        protocol: Protocol,
        scheme: impl FnOnce() -> Scheme,
    ) -> Result<Request<Reader>, Failure> {
        let mut request = Request::new(self.body.reader());
        *request.method_mut() = self.method.clone();
        *request.headers_mut() = self.headers.clone();
        let is_chunked = request.body().size_hint().exact().is_none();
        let headers = request.headers_mut();
        if self.is_grpc {
            grpc::shorten_timeout(headers, self.arrived.elapsed())?;
        }
        if self.accepts_trailers {
            headers.insert(TE, HeaderValue::from_static("trailers"));
        }
        if protocol == Protocol::Http2 {
            *request.uri_mut() = self.absolute_target(scheme(), headers.remove(HOST))?;
            return Ok(request);
        }
        if self.accepts_trailers {
            headers.insert(CONNECTION, HeaderValue::from_static("te"));
        }
        if self.upgrade.is_some() {
            headers.append(CONNECTION, HeaderValue::from_static("Upgrade"));
            headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
        }
        if is_chunked {
            // Without this header, hyper would drop a GET's body of unknown length.
            headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        if !request.body().is_end_stream() && headers::lists(&self.headers, &EXPECT, "100-continue") {
            let go_ahead = request.body_mut().hold_back();
            hyper::ext::on_informational(&mut request, move |reply| {
                if reply.status() == http::StatusCode::CONTINUE {
                    go_ahead.cancel();
                }
            });
        }
        *request.uri_mut() = self.target.clone();
        Ok(request)
    }

    fn absolute_target(&self, scheme: Scheme, host: Option<HeaderValue>) -> Result<Uri, Failure> {
        let mut parts = self.target.clone().into_parts();
        parts.scheme = Some(scheme);
        parts.authority = host.and_then(|host| Authority::try_from(host.as_bytes()).ok());
        Uri::from_parts(parts)
            .map_err(|_| Failure::not_sent(Code::BadRequest, "the `Host` header is not a host"))
    }
}

/// Sets the `Host` header, and returns the target's path and query. A host in the target overrides the header (RFC
/// 9112, section 3.2.2).
fn move_host_to_headers(uri: Uri, version: Version, headers: &mut HeaderMap) -> Result<Uri, Problem> {
    if let Some(authority) = uri.authority() {
        let host = authority.as_str().rsplit('@').next().and_then(|host| HeaderValue::from_str(host).ok());
        let (Some(host), Some(target)) = (host, uri.path_and_query()) else {
            return Err(Code::BadRequest.because("the request's target must be a path, or a whole URL"));
        };
        headers.insert(HOST, host);
        // `http://host?query` has no path of its own.
        let target = if target.as_str().starts_with('?') {
            format!("/{}", target.as_str()).parse()
        } else {
            Ok(target.clone().into())
        };
        return target.map_err(|_| Code::TargetTooLong.because("the request's target is too long"));
    }
    match headers.get_all(HOST).iter().count() {
        1 => {}
        0 if version == Version::HTTP_10 => drop(headers.insert(HOST, HeaderValue::from_static("localhost"))),
        _ => return Err(Code::BadRequest.because("a request needs exactly one `Host` header")),
    }
    Ok(uri)
}
