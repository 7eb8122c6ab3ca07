//! Describes a request to a breaker, so that one bad key or path is shut out alone.

use crate::proxy::Outbound;
use crate::resilience::Subject;
use crate::ring::{Position, fingerprint32};

/// The key, the exact path, and the endpoint: the path without the segments that look like ids.
pub fn of(request: &Outbound, key: Option<Position>) -> Subject {
    let (method, segments) =
        (request.method.as_str().as_bytes(), super::path::segments(request.target.path()));
    let hash = |hides_ids: bool| {
        let is_id =
            |segment: &[u8]| segment.iter().any(u8::is_ascii_digit) || Some(Position::of(segment)) == key;
        let parts =
            segments.iter().map(|segment| if hides_ids && is_id(segment) { &[][..] } else { segment });
        Some(fingerprint32(&[method].into_iter().chain(parts).collect::<Vec<_>>().join(&b'/')))
    };
    Subject([key.map(|key| key.0), hash(false), hash(true)])
}
