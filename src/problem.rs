//! Turns every error into a reply with an RFC 9457 body and an RFC 9209 `Proxy-Status` header.

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderName, HeaderValue, Response, StatusCode};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub const PROXY_STATUS: HeaderName = HeaderName::from_static("proxy-status");

/// A code that identifies the kind of error, for programs to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[schema(as = ProblemCode)]
pub enum Code {
    BadRequest,
    /// The request's key is missing, empty, too long or ambiguous.
    BadKey,
    /// Apps could disagree on what the path means, for example because it contains `%2F`.
    AmbiguousPath,
    Unauthorized,
    Forbidden,
    /// A caller asked the gateway for an internal route.
    InternalRoute,
    NotFound,
    MethodNotAllowed,
    RequestTimeout,
    TargetTooLong,
    HeadersTooLarge,
    NotImplemented,
    TooManyConnections,
    /// One of the gateway's health checks does not pass.
    NotReady,
    /// No member can serve the key now.
    NoOwner,
    Unreachable,
    BreakerOpen,
    Overloaded,
    ConnectionLost,
    /// The upstream's reply was not valid HTTP.
    BadReply,
    Timeout,
    /// The request was forwarded in a cycle, or actors' turns may be waiting for each other.
    Loop,
    Conflict,
    BodyTooLarge,
    NoLeader,
    /// Two nodes disagree about the request's route.
    RoutesDiffer,
    StoreUnavailable,
    DiskFull,
    QueueFull,
    MailboxFull,
    /// An actor's state was not saved, because the request's fence or version is not current.
    Stale,
    /// The app answered, but the save that its turn held was discarded, because the store refused it.
    NotCommitted,
    /// The first request with this idempotency key is still running.
    KeyInUse,
    /// This idempotency key was first used for a different request.
    KeyReused,
    /// The first request with this idempotency key finished, but its reply was not stored.
    ReplyNotKept,
    /// The app may or may not have acted on the first request with this idempotency key.
    OutcomeUnknown,
    /// The store or the node cannot take more of this kind of load now.
    Busy,
    /// The route has reached its limit on idempotency keys.
    TooManyKeys,
    InternalError,
}

impl Code {
    /// The HTTP status, and the error type from RFC 9209's registry.
    fn status_and_proxy_error(self) -> (StatusCode, &'static str) {
        use StatusCode as S;
        match self {
            Self::BadRequest | Self::BadKey | Self::AmbiguousPath => (S::BAD_REQUEST, "http_request_error"),
            Self::Unauthorized => (S::UNAUTHORIZED, "http_request_denied"),
            Self::Forbidden | Self::InternalRoute => (S::FORBIDDEN, "http_request_denied"),
            Self::NotFound => (S::NOT_FOUND, "http_request_error"),
            Self::MethodNotAllowed => (S::METHOD_NOT_ALLOWED, "http_request_error"),
            Self::RequestTimeout => (S::REQUEST_TIMEOUT, "http_request_error"),
            Self::TargetTooLong => (S::URI_TOO_LONG, "http_request_error"),
            Self::HeadersTooLarge => (S::REQUEST_HEADER_FIELDS_TOO_LARGE, "http_request_error"),
            Self::NotImplemented => (S::NOT_IMPLEMENTED, "http_request_error"),
            Self::TooManyConnections | Self::Overloaded => {
                (S::SERVICE_UNAVAILABLE, "connection_limit_reached")
            }
            Self::NotReady | Self::NotCommitted => (S::SERVICE_UNAVAILABLE, "proxy_internal_response"),
            Self::NoOwner | Self::Unreachable | Self::BreakerOpen => {
                (S::SERVICE_UNAVAILABLE, "destination_unavailable")
            }
            Self::ConnectionLost => (S::BAD_GATEWAY, "connection_terminated"),
            Self::BadReply => (S::BAD_GATEWAY, "http_protocol_error"),
            Self::Conflict | Self::Stale | Self::KeyInUse => (S::CONFLICT, "http_request_error"),
            Self::BodyTooLarge => (S::PAYLOAD_TOO_LARGE, "http_request_error"),
            Self::NoLeader | Self::StoreUnavailable => (S::SERVICE_UNAVAILABLE, "destination_unavailable"),
            Self::RoutesDiffer => (S::SERVICE_UNAVAILABLE, "proxy_configuration_error"),
            Self::DiskFull => (S::INSUFFICIENT_STORAGE, "proxy_internal_error"),
            Self::QueueFull | Self::MailboxFull | Self::Busy | Self::TooManyKeys => {
                (S::TOO_MANY_REQUESTS, "http_request_denied")
            }
            Self::KeyReused => (S::UNPROCESSABLE_ENTITY, "http_request_error"),
            Self::ReplyNotKept => (S::GONE, "proxy_internal_response"),
            Self::OutcomeUnknown => (S::BAD_GATEWAY, "proxy_internal_response"),
            Self::InternalError => (S::INTERNAL_SERVER_ERROR, "proxy_internal_error"),
            Self::Loop => (S::LOOP_DETECTED, "proxy_loop_detected"),
            Self::Timeout => (S::GATEWAY_TIMEOUT, "http_response_timeout"),
        }
    }

    /// Builds an error with this code. `detail` gives the cause, and the remedy if there is one.
    pub fn because(self, detail: impl Into<String>) -> Problem {
        let (status, _) = self.status_and_proxy_error();
        Problem {
            kind: "about:blank".into(),
            title: status.canonical_reason().unwrap_or_default().into(),
            status: status.as_u16(),
            code: self,
            detail: detail.into(),
            outcome: None,
        }
    }
}

/// How far a failed request got, when Ringway tried to pass it on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// No app received any part of the request, so it is safe to send again.
    NotSent,
    /// An app may have acted on the request.
    Unknown,
}

/// An error, as RFC 9457 describes it.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{detail}")]
pub struct Problem {
    #[serde(rename = "type")]
    #[schema(example = "about:blank")]
    kind: String,
    #[schema(example = "Not Found")]
    title: String,
    #[schema(example = 404)]
    status: u16,
    pub code: Code,
    /// An explanation of the error, for people to read.
    #[schema(example = "no member is named `n9`")]
    pub detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    outcome: Option<Outcome>,
}

impl Problem {
    /// Prefixes the detail with the part of the request that the error is about.
    pub fn within(self, part: impl std::fmt::Display) -> Self {
        Self { detail: format!("{part}: {}", self.detail), ..self }
    }

    pub fn with_outcome(self, outcome: Outcome) -> Self {
        Self { outcome: Some(outcome), ..self }
    }

    pub fn outcome(&self) -> Option<Outcome> {
        self.outcome
    }

    pub fn status(&self) -> StatusCode {
        self.code.status_and_proxy_error().0
    }

    pub fn reply<B: From<Bytes>>(&self) -> Response<B> {
        let (status, proxy_error) = self.code.status_and_proxy_error();
        let mut body = serde_json::to_vec(self).expect("a problem is plain data");
        body.push(b'\n');
        let mut reply = Response::builder()
            .status(status)
            .header(CONTENT_TYPE, "application/problem+json")
            .header(CACHE_CONTROL, "no-store")
            .header(PROXY_STATUS, format!("ringway; error={proxy_error}"));
        match status {
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => {
                reply = reply.header(RETRY_AFTER, HeaderValue::from(1))
            }
            StatusCode::UNAUTHORIZED => reply = reply.header(WWW_AUTHENTICATE, "Bearer"),
            _ => {}
        }
        reply.body(Bytes::from(body).into()).expect("the headers are constants")
    }

    /// Encodes the whole reply as HTTP/1.1, for a connection that is closed before it has carried a request.
    pub fn to_closing_reply(&self) -> Bytes {
        let (head, body) = self.reply::<Bytes>().into_parts();
        let mut wire = format!("HTTP/1.1 {}\r\nconnection: close\r\n", head.status).into_bytes();
        for (name, value) in &head.headers {
            wire.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
        }
        wire.extend(format!("content-length: {}\r\n\r\n", body.len()).bytes().chain(body));
        wire.into()
    }
}

impl axum::response::IntoResponse for Problem {
    fn into_response(self) -> axum::response::Response {
        self.reply()
    }
}
