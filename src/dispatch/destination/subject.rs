//! Describes a request to a breaker, so that the breaker can open for just one failing key or path.

use crate::proxy::Outbound;
use crate::resilience::Subject;
use crate::ring::{Position, fingerprint32};

/// Hashes four traits of a request: its key, its path, its path without the segments that look like ids, and its
/// first segment. For `/carts/7/items`, the last two are `carts//items` and `carts`.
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
