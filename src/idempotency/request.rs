//! Fingerprints a request, to tell whether two requests with one idempotency key are the same request.

use aws_lc_rs::digest::{Context, SHA256};
use bytes::Bytes;
use http::header::{CONTENT_TYPE, LOCATION};
use http::{HeaderMap, Method, Response, StatusCode};
use memchr::memmem;
use mime::Mime;
use url::{Position, Url};

use super::machine::Redirect;
use crate::proxy::headers::{X_FORWARDED_HOST, X_FORWARDED_PROTO};
use crate::proxy::{Outbound, Upload};

/// A request whose whole body has been read.
pub struct KeyedRequest {
    method: Method,
    target: String,
    /// The scheme and host that the caller asked for, as in `https://shop.example`.
    pub origin: String,
    body: Upload,
    /// The delimiter between the parts of a multipart body.
    delimiter: Option<String>,
    /// The values that identify the request's caller.
    caller: Vec<Vec<u8>>,
}

impl KeyedRequest {
    pub fn new(request: &Outbound, caller: Vec<Vec<u8>>) -> Self {
        let text_of =
            |name| request.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let origin = Url::parse(&format!("{}://{}", text_of(X_FORWARDED_PROTO), text_of(X_FORWARDED_HOST)));
        Self {
            method: request.method.clone(),
            target: request.target.to_string(),
            origin: origin
                .map_or_else(|_| "http://localhost".into(), |url| url[..Position::BeforePath].into()),
            body: request.body.clone(),
            delimiter: multipart_delimiter(&request.headers),
            caller,
        }
    }

    /// Returns a SHA-256 hash of the request's method, target, body and caller.
    pub fn fingerprint(&self) -> Bytes {
        self.fingerprint_at(&self.target)
    }

    /// If the reply is a 307 or 308, returns the request that the caller is asked to send next. A redirect to the
    /// same URL gives `None`.
    pub fn redirect_in<B>(&self, reply: &Response<B>) -> Option<Redirect> {
        if !matches!(reply.status(), StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT) {
            return None;
        }
        let location = String::from_utf8_lossy(reply.headers().get(LOCATION)?.as_bytes());
        let next = Url::parse(&format!("{}{}", self.origin, self.target)).ok()?.join(&location).ok()?;
        let target = &next[Position::BeforePath..Position::AfterQuery];
        let origin = &next[..Position::BeforePath];
        if target != self.target {
            return Some(Redirect { fingerprint: self.fingerprint_at(target), origin: None });
        }
        (origin != self.origin)
            .then(|| Redirect { fingerprint: self.fingerprint(), origin: Some(origin.into()) })
    }

    /// Returns the fingerprint that this request would have with another target.
    fn fingerprint_at(&self, target: &str) -> Bytes {
        let mut hash = Context::new(&SHA256);
        let mut add = |part: &[u8]| {
            hash.update(&(part.len() as u64).to_be_bytes());
            hash.update(part);
        };
        add(self.method.as_str().as_bytes());
        add(target.as_bytes());
        self.body.with_kept(|body| {
            // Clients choose a new boundary for each request, so only the parts between the delimiters count.
            let mut start = 0;
            if let Some(delimiter) = &self.delimiter {
                for found in memmem::find_iter(body, delimiter) {
                    add(&body[start..found]);
                    start = found + delimiter.len();
                }
            }
            add(&body[start..]);
        });
        self.caller.iter().for_each(|value| add(value));
        Bytes::copy_from_slice(hash.finish().as_ref())
    }
}

fn multipart_delimiter(headers: &HeaderMap) -> Option<String> {
    let media_type: Mime = headers.get(CONTENT_TYPE)?.to_str().ok()?.parse().ok()?;
    let boundary = media_type.get_param(mime::BOUNDARY).filter(|_| media_type.type_() == mime::MULTIPART)?;
    Some(format!("--{boundary}"))
}
