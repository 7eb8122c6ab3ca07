//! Names Ringway's own headers, and decides which headers a proxy must remove.

use http::header::{CONNECTION, COOKIE, Entry, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue};

pub const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
pub const RINGWAY_CHAIN: HeaderName = HeaderName::from_static("ringway-chain");
pub const RINGWAY_EPOCH: HeaderName = HeaderName::from_static("ringway-epoch");
pub const RINGWAY_FENCE: HeaderName = HeaderName::from_static("ringway-fence");
pub const RINGWAY_KEY: HeaderName = HeaderName::from_static("ringway-key");
pub const RINGWAY_OWNER: HeaderName = HeaderName::from_static("ringway-owner");
pub const RINGWAY_SOURCE: HeaderName = HeaderName::from_static("ringway-source");
pub const RINGWAY_STAND_IN: HeaderName = HeaderName::from_static("ringway-stand-in");
pub const RINGWAY_TURN: HeaderName = HeaderName::from_static("ringway-turn");
pub const X_FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
pub const X_FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

/// Returns the elements of a comma-separated header, from all of its lines.
pub fn elements<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    headers.get_all(name).into_iter().flat_map(split_list)
}

/// Whether a comma-separated header contains `element`, ignoring case.
pub fn lists(headers: &HeaderMap, name: &HeaderName, element: &str) -> bool {
    elements(headers, name).any(|listed| listed.eq_ignore_ascii_case(element.as_bytes()))
}

pub fn has_media_type(headers: &HeaderMap, prefix: &str) -> bool {
    let start =
        headers.get(http::header::CONTENT_TYPE).and_then(|value| value.as_bytes().get(..prefix.len()));
    start.is_some_and(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
}

pub fn remove_where(headers: &mut HeaderMap, mut is_unwanted: impl FnMut(&str) -> bool) {
    for name in Vec::from_iter(headers.keys().filter(|name| is_unwanted(name.as_str())).cloned()) {
        headers.remove(name);
    }
}

/// Whether the app would take this header for one that only Ringway may set. A caller may set `Ringway-Key` and
/// `Ringway-Chain`. Names with `_` or `.` are reserved too, because CGI-style servers and PHP read those as `-`.
pub fn is_reserved(name: &str) -> bool {
    name.strip_prefix("ringway").is_some_and(|rest| rest.starts_with(['_', '.']))
        || name.strip_prefix("ringway-").is_some_and(|rest| !matches!(rest, "key" | "chain"))
}

/// Whether apps trust this header to say who called and how, as they do `X-Forwarded-For`. As in [`is_reserved`],
/// `_` and `.` count as `-`.
pub fn is_forwarding(name: &str) -> bool {
    let begins_with = |prefix: &str| {
        let read_as_cgi = name.bytes().map(|byte| if matches!(byte, b'_' | b'.') { b'-' } else { byte });
        read_as_cgi.take(prefix.len()).eq(prefix.bytes())
    };
    name == "forwarded" || begins_with("x-forwarded-") || (name.len() == 9 && begins_with("x-real-ip"))
}

/// Removes the headers that belong to one connection (RFC 9110, section 7.6.1).
pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    if let Entry::Occupied(connection) = headers.entry(CONNECTION) {
        let named =
            connection.iter().flat_map(split_list).filter(|name| !name.eq_ignore_ascii_case(b"keep-alive"));
        let named: Vec<_> = named.filter_map(|name| HeaderName::from_bytes(name).ok()).collect();
        connection.remove();
        for name in named {
            headers.remove(name);
        }
    }
    remove_where(headers, is_hop_by_hop);
}

pub fn is_hop_by_hop(name: &str) -> bool {
    matches!(
        name,
        "connection"
            | "keep-alive"
            | "te"
            | "transfer-encoding"
            | "upgrade"
            | "http2-settings"
            | "proxy-connection"
            | "proxy-authenticate"
            | "proxy-authorization"
    )
}

/// Whether `Transfer-Encoding` is anything other than a single `chunked`. hyper decodes only that, so any other
/// coding would reach the next hop undeclared.
pub fn has_other_transfer_coding(headers: &HeaderMap) -> bool {
    let mut codings = elements(headers, &TRANSFER_ENCODING);
    codings.next().is_some_and(|first| !first.eq_ignore_ascii_case(b"chunked") || codings.next().is_some())
}

/// Joins all `Cookie` headers into one. HTTP/2 allows many, but HTTP/1.1 allows only one (RFC 9113, section 8.2.3).
pub fn join_cookies(headers: &mut HeaderMap) {
    let cookies: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1 {
        let joined =
            HeaderValue::try_from(cookies.join(&b"; "[..])).expect("valid values stay valid when joined");
        headers.insert(COOKIE, joined);
    }
}

fn split_list(value: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    value.as_bytes().split(|byte| *byte == b',').map(<[u8]>::trim_ascii).filter(|element| !element.is_empty())
}
