//! Sets the headers that tell the app who called. Only the entry node does this, and it keeps such headers only
//! from trusted proxies.

use std::net::IpAddr;

use http::header::HOST;
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::config::Network;
use crate::proxy::headers::{self, RINGWAY_SOURCE, X_FORWARDED_HOST, X_FORWARDED_PROTO};

const X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

/// The client at the far end of one connection.
pub struct Caller {
    pub ip: IpAddr,
    /// The text of `ip`.
    address: HeaderValue,
    scheme: HeaderValue,
    /// Whether `ip` is in `trusted_proxies`.
    is_trusted: bool,
}

impl Caller {
    pub fn new(ip: IpAddr, uses_tls: bool, trusted_proxies: &[Network]) -> Self {
        let ip = ip.to_canonical();
        Self {
            ip,
            address: HeaderValue::try_from(ip.to_string()).expect("an address is plain text"),
            scheme: HeaderValue::from_static(if uses_tls { "https" } else { "http" }),
            is_trusted: trusted_proxies.iter().any(|network| network.0.contains(&ip)),
        }
    }

    pub fn address(&self) -> &str {
        self.address.to_str().unwrap_or_default()
    }

    /// Removes the headers that this caller may not set, and adds Ringway's own. Returns whether the caller sent
    /// forwarding headers without being a trusted proxy.
    pub fn mark(&self, headers: &mut HeaderMap) -> bool {
        let mut is_untrusted_proxy = false;
        headers::remove_where(headers, |name| {
            if !headers::is_forwarding(name) {
                return headers::is_reserved(name);
            }
            is_untrusted_proxy = !self.is_trusted;
            // No proxy spells these names with `_` or `.`, so such a header came from the proxy's own client.
            !self.is_trusted || name.contains(['_', '.'])
        });
        let chain = if self.is_trusted { self.appended_to(headers) } else { self.address.clone() };
        headers.insert(X_FORWARDED_FOR, chain);
        headers.entry(X_FORWARDED_PROTO).or_insert_with(|| self.scheme.clone());
        if let Some(host) = headers.get(HOST).cloned() {
            headers.entry(X_FORWARDED_HOST).or_insert(host);
        }
        headers.insert(RINGWAY_SOURCE, const { HeaderValue::from_static("caller") });
        is_untrusted_proxy
    }

    /// Returns `X-Forwarded-For` with this caller's address appended.
    fn appended_to(&self, headers: &HeaderMap) -> HeaderValue {
        let hops: Vec<_> =
            headers::elements(headers, &X_FORWARDED_FOR).chain([self.address.as_bytes()]).collect();
        HeaderValue::try_from(hops.join(&b", "[..])).expect("valid values stay valid when joined")
    }
}
