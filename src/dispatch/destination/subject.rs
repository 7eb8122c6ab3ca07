//! Describes a request to a breaker, so that one bad key or path is shut out alone.

use crate::proxy::Outbound;
use crate::resilience::Subject;
use crate::ring::{Position, fingerprint32};

/// The key, the path, the path without the segments that look like ids, and its first segment.
pub fn of(request: &Outbound, key: Option<Position>) -> Subject {
    let segments = crate::dispatch::routing::path::segments(request.target.path());
    let hash = |segments: &mut dyn Iterator<Item = &[u8]>| {
        Some(fingerprint32(&segments.collect::<Vec<_>>().join(&b'/')))
    };
    let all = || segments.iter().map(|segment| &**segment);
    let is_id = |segment: &[u8]| segment.iter().any(u8::is_ascii_digit) || Some(Position::of(segment)) == key;
    let endpoint = hash(&mut all().map(|segment| if is_id(segment) { &[] } else { segment }));
    Subject([key.map(|key| key.0), hash(&mut all()), endpoint, hash(&mut all().take(1))])
}
