//! W3C Trace Context, carried through queues and sagas. Ringway adds no spans of its own.

use http::{HeaderMap, HeaderName};

pub const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");

/// The request's `traceparent`, if it is well formed.
pub fn traceparent(headers: &HeaderMap) -> Option<String> {
    let text = headers.get(TRACEPARENT)?.to_str().ok()?;
    let is_hex = |part: &str| part.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    (text.split('-').map(str::len).eq([2, 32, 16, 2]) && text.split('-').all(is_hex)).then(|| text.into())
}
