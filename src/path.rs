//! Checks a path that a user has given as the target of a call.

use http::uri::PathAndQuery;

use crate::problem::{Code, Problem};

const MAX_PATH_SIZE: usize = 2048;

/// Parses a path with an optional query. `field` names the user's field in the error.
pub fn parse_path(field: &str, text: &str) -> Result<PathAndQuery, Problem> {
    let is_plain =
        text.starts_with('/') && text.is_ascii() && !text.contains('#') && text.len() <= MAX_PATH_SIZE;
    text.parse().ok().filter(|_| is_plain).ok_or_else(|| {
        Code::BadRequest.because(format!(
            "`{field}` must start with `/`, be percent-encoded, and have at most {MAX_PATH_SIZE} bytes"
        ))
    })
}
