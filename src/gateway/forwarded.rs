//! Tells the app who called. Only the first node does this, and it believes only trusted proxies.

use std::net::IpAddr;

use http::header::HOST;
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::config::Network;
use crate::proxy::headers::{self, RINGWAY_SOURCE};

const FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");

/// The far end of one connection.
pub struct Caller {
    address: HeaderValue,
    scheme: HeaderValue,
    is_trusted: bool,
}

impl Caller {
    pub fn new(address: IpAddr, uses_tls: bool, trusted_proxies: &[Network]) -> Self {
        let address = address.to_canonical();
        Self {
            address: HeaderValue::try_from(address.to_string()).expect("an address is plain text"),
            scheme: HeaderValue::from_static(if uses_tls { "https" } else { "http" }),
            is_trusted: trusted_proxies.iter().any(|network| network.0.contains(&address)),
        }
    }

    pub fn address(&self) -> &str {
        self.address.to_str().unwrap_or_default()
    }

    /// Removes what this caller may not say, and adds what Ringway knows.
    pub fn mark(&self, headers: &mut HeaderMap) {
        headers::remove_where(headers, |name| headers::is_reserved(name) || self.forges(name));
        let chain = if self.is_trusted { self.appended_to(headers) } else { self.address.clone() };
        headers.insert(FOR, chain);
        headers.entry(PROTO).or_insert_with(|| self.scheme.clone());
        if let Some(host) = headers.get(HOST).cloned() {
            headers.entry(FORWARDED_HOST).or_insert(host);
        }
        headers.insert(RINGWAY_SOURCE, const { HeaderValue::from_static("caller") });
    }

    /// A spelling with `_` is the same header to a CGI-style server, and no proxy writes it so.
    fn forges(&self, name: &str) -> bool {
        let is_ours =
            |name: &str| matches!(name, "x-forwarded-for" | "x-forwarded-proto" | "x-forwarded-host");
        name.starts_with('x')
            && if name.contains('_') {
                is_ours(&name.replace('_', "-"))
            } else {
                is_ours(name) && !self.is_trusted
            }
    }

    fn appended_to(&self, headers: &HeaderMap) -> HeaderValue {
        let hops: Vec<_> = headers::elements(headers, &FOR).chain([self.address.as_bytes()]).collect();
        HeaderValue::try_from(hops.join(&b", "[..])).expect("valid values stay valid when joined")
    }
}
