//! The parts of gRPC that a proxy needs: refusing a call, and passing on a call's deadline.

use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Response};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::headers;
use crate::problem::{Code, Outcome, Problem};
use crate::proxy::Failure;

const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
const GRPC_MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
const GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
const ESCAPED_IN_MESSAGE: &AsciiSet = &CONTROLS.add(b'%');
/// The units of `grpc-timeout` and their lengths in nanoseconds, shortest first.
const UNITS: [(char, u128); 6] = [
    ('n', 1),
    ('u', 1000),
    ('m', 1_000_000),
    ('S', 1_000_000_000),
    ('M', 60_000_000_000),
    ('H', 3_600_000_000_000),
];
/// `grpc-timeout` has at most eight digits.
const MAX_COUNT: u128 = 99_999_999;

#[derive(Clone, Copy)]
enum Status {
    Unknown = 2,
    InvalidArgument = 3,
    DeadlineExceeded = 4,
    PermissionDenied = 7,
    ResourceExhausted = 8,
    FailedPrecondition = 9,
    Aborted = 10,
    Unimplemented = 12,
    Internal = 13,
    Unavailable = 14,
}

pub fn is_call(headers: &HeaderMap) -> bool {
    headers::has_media_type(headers, "application/grpc")
}

/// Whether a gRPC reply's headers or trailers say that the call has failed.
pub fn has_failed(headers: &HeaderMap) -> bool {
    headers.get("grpc-status").is_some_and(|status| status != "0")
}

/// Formats a problem for the caller: as a trailers-only reply for gRPC, and otherwise as JSON.
pub fn reply_to<B: From<Bytes>>(problem: &Problem, is_grpc: bool) -> Response<B> {
    let reply = problem.reply();
    if !is_grpc {
        return reply;
    }
    let mut refusal = Response::new(Bytes::new().into());
    *refusal.headers_mut() = reply.into_parts().0.headers;
    let message = format!("{}: {}", <&str>::from(problem.code), problem.detail);
    let message = utf8_percent_encode(&message, ESCAPED_IN_MESSAGE).to_string();
    let headers = refusal.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    headers.insert(GRPC_STATUS, (status_of(problem) as u16).into());
    headers.insert(GRPC_MESSAGE, message.try_into().expect("control characters are escaped"));
    refusal
}

/// Maps a problem to a gRPC status. Clients retry `UNAVAILABLE` by themselves, so only a call that no app has seen
/// may get that status.
fn status_of(problem: &Problem) -> Status {
    match problem.status().as_u16() {
        408 | 504 => Status::DeadlineExceeded,
        500 => Status::Internal,
        _ if problem.outcome() == Some(Outcome::Unknown) => Status::Unknown,
        400 => Status::InvalidArgument,
        403 => Status::PermissionDenied,
        409 | 508 => Status::Aborted,
        410 | 422 => Status::FailedPrecondition,
        413 | 414 | 429 | 431 | 507 => Status::ResourceExhausted,
        404 | 501 => Status::Unimplemented,
        503 => Status::Unavailable,
        _ => Status::Unknown,
    }
}

/// The call's `grpc-timeout`, if it has a valid one.
pub fn timeout(headers: &HeaderMap) -> Option<Duration> {
    let nanoseconds = headers.get(GRPC_TIMEOUT).and_then(parse_timeout)?;
    Some(Duration::from_nanos(nanoseconds.try_into().unwrap_or(u64::MAX)))
}

/// Subtracts the time that a call has spent on this node from its `grpc-timeout`. Fails if no time is left.
pub fn shorten_timeout(headers: &mut HeaderMap, spent: Duration) -> Result<(), Failure> {
    let Some(timeout) = headers.get(GRPC_TIMEOUT).and_then(parse_timeout) else { return Ok(()) };
    let left = timeout.saturating_sub(spent.as_nanos());
    if left == 0 {
        return Err(Failure::not_sent(
            Code::RequestTimeout,
            "the call's `grpc-timeout` passed while it waited",
        ));
    }
    if let Some((unit, size)) = UNITS.iter().find(|(_, size)| left / size <= MAX_COUNT) {
        headers
            .insert(GRPC_TIMEOUT, format!("{}{unit}", left / size).try_into().expect("digits and a letter"));
    }
    Ok(())
}

/// Returns the timeout in nanoseconds, or `None` if it is invalid. An invalid value is passed on to the app
/// unchanged.
fn parse_timeout(value: &HeaderValue) -> Option<u128> {
    let text = value.to_str().ok()?;
    UNITS
        .iter()
        .find_map(|(unit, size)| Some(u128::from(text.strip_suffix(*unit)?.parse::<u64>().ok()?) * size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_loses_the_time_that_was_spent() {
        let shortened = |value: &'static str| {
            let mut headers = HeaderMap::from_iter([(GRPC_TIMEOUT, HeaderValue::from_static(value))]);
            shorten_timeout(&mut headers, Duration::from_millis(300))
                .ok()
                .map(|()| headers[GRPC_TIMEOUT].clone())
        };
        for (sent, passed_on) in [
            ("1S", "700000u"),
            ("350m", "50000000n"),
            ("2H", "7199700m"),
            ("99999999H", "99999998H"),
            ("soon", "soon"),
        ] {
            assert_eq!(shortened(sent).unwrap(), passed_on);
        }
        assert_eq!(shortened("300m"), None);
    }
}
