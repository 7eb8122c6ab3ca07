//! Finds a request's key. A key is a byte string, and is the same whether a path, query, header or cookie carried
//! it.

use std::borrow::Cow;

use either::{Left, Right};
use http::header::COOKIE;
use http::{HeaderMap, HeaderName, Uri};
use percent_encoding::percent_decode;

use crate::config::KeySource;
use crate::problem::{Code, Problem};

pub type Key<'a> = Cow<'a, [u8]>;

/// Returns the values of a header, with nothing decoded.
pub fn in_header<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = Key<'a>> + use<'a> {
    headers.get_all(name).into_iter().map(|value| value.as_bytes().into())
}

/// Returns the values of a query parameter. They are decoded as in a form, so `+` is a space.
pub fn in_query<'a>(query: Option<&'a str>, name: &'a str) -> impl Iterator<Item = Key<'a>> {
    let decode = |text: &'a str| -> Key<'a> {
        if text.contains('+') {
            return percent_decode(text.replace('+', " ").as_bytes()).collect();
        }
        percent_decode(text.as_bytes()).into()
    };
    let pairs = query.unwrap_or_default().split('&').map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    pairs.filter(move |(found, _)| decode(found) == name.as_bytes()).map(move |(_, value)| decode(value))
}

/// Returns the values of a cookie, percent-decoded and without any surrounding quotes.
pub fn in_cookies<'a>(headers: &'a HeaderMap, name: &'a str) -> impl Iterator<Item = Key<'a>> {
    let cookies =
        headers.get_all(COOKIE).into_iter().flat_map(|line| line.as_bytes().split(|byte| *byte == b';'));
    cookies.filter_map(move |cookie| {
        let value =
            cookie.trim_ascii().strip_prefix(name.as_bytes())?.trim_ascii().strip_prefix(b"=")?.trim_ascii();
        let unquoted = value.strip_prefix(b"\"").and_then(|value| value.strip_suffix(b"\""));
        Some(percent_decode(unquoted.unwrap_or(value)).into())
    })
}

/// Returns every value that the request has at `source`. A source in the path gives nothing here.
pub fn at<'a>(
    source: &'a KeySource,
    target: &'a Uri,
    headers: &'a HeaderMap,
) -> impl Iterator<Item = Key<'a>> {
    match source {
        KeySource::Path(_) => Left(Left(None.into_iter())),
        KeySource::Affinity => Left(Left(super::affinity::find(headers).into_iter())),
        KeySource::Header(name) => Left(Right(in_header(headers, name))),
        KeySource::Query(name) => Right(Left(in_query(target.query(), name))),
        KeySource::Cookie(name) => Right(Right(in_cookies(headers, name))),
    }
}

/// Returns the single key in `found`, which may repeat that key. `source` names the key's place in error messages.
pub fn only<'a>(
    mut found: impl Iterator<Item = Key<'a>>,
    source: &dyn std::fmt::Display,
    max_size: usize,
) -> Result<Key<'a>, Problem> {
    let fault = match found.next() {
        None => "is missing".into(),
        Some(key) if found.any(|other| other != key) => "is repeated with different values".into(),
        Some(key) if key.is_empty() => "is empty".into(),
        Some(key) if key.len() > max_size => format!("is longer than {max_size} bytes"),
        Some(key) => return Ok(key),
    };
    Err(Code::BadKey.because(format!("this request's key is {source}, which {fault}")))
}
