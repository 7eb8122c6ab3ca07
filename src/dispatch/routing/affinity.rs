//! Implements `key = "affinity"`. Ringway sets a random cookie and routes by it, so that a browser stays with one
//! app.

use http::header::COOKIE;
use http::{HeaderMap, HeaderValue};

use super::key::{self, Key};
use crate::proxy::headers::X_FORWARDED_PROTO;
use crate::runtime;

const COOKIE_NAME: &str = "ringway_affinity";
const DIGITS: usize = 32;

/// Returns the first value of the cookie that has the format that Ringway generates.
pub fn find(headers: &HeaderMap) -> Option<Key<'_>> {
    key::in_cookies(headers, COOKIE_NAME)
        .find(|value| value.len() == DIGITS && value.iter().all(u8::is_ascii_hexdigit))
}

/// Adds a new cookie to the request, and returns the `Set-Cookie` for its reply.
pub fn assign(headers: &mut HeaderMap) -> HeaderValue {
    let cookie = format!("{COOKIE_NAME}={:0DIGITS$x}", runtime::random::<u128>());
    let all: Vec<_> =
        headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).chain([cookie.as_bytes()]).collect();
    let all = HeaderValue::try_from(all.join(&b"; "[..])).expect("valid values stay valid when joined");
    headers.insert(COOKIE, all);
    // The cookie grants nothing, so cross-site requests may send it too. Browsers allow that only over HTTPS.
    let is_https = headers.get(X_FORWARDED_PROTO).is_some_and(|scheme| scheme == "https");
    let sharing = if is_https { "SameSite=None; Secure" } else { "SameSite=Lax" };
    HeaderValue::try_from(format!("{cookie}; Path=/; HttpOnly; {sharing}")).expect("the cookie is plain text")
}
