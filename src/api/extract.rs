//! axum's extractors, with refusals that are problems, and the one way to page a list.

use axum::extract::{FromRequest, FromRequestParts, Request};
use http::request::Parts;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use utoipa::IntoParams;

use crate::problem::{Code, Problem};

const MAX_PAGE: usize = 1000;
const MAX_BODY_SIZE: usize = 64 * 1024;
const BODY_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(30);

pub struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        let query = axum::extract::Query::try_from_uri(&parts.uri);
        query.map(|query| Self(query.0)).map_err(|error| Code::BadRequest.because(error.body_text()))
    }
}

pub struct Path<T>(pub T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Path<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        let path = axum::extract::Path::from_request_parts(parts, state).await;
        path.map(|path| Self(path.0)).map_err(|error| Code::BadRequest.because(error.body_text()))
    }
}

/// JSON, whatever the content type says, so that a plain `curl -d` works. No body is an empty object.
pub struct Body<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Body<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &S) -> Result<Self, Problem> {
        let bytes = timeout(BODY_TIMEOUT, axum::body::to_bytes(request.into_body(), MAX_BODY_SIZE)).await;
        let bytes = bytes.map_err(|_| Code::RequestTimeout.because("the body took too long to arrive"))?;
        let bytes = bytes.map_err(|_| {
            Code::BodyTooLarge
                .because(format!("the body must arrive whole, and be at most {MAX_BODY_SIZE} bytes"))
        })?;
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let parsed = serde_json::from_slice(if json.trim_ascii().is_empty() { b"{}" } else { json });
        parsed.map(Self).map_err(|error| Code::BadRequest.because(format!("the body is not valid: {error}")))
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// The `next` of the previous page.
    after: Option<String>,
    /// The most items on a page.
    #[param(minimum = 1, maximum = 1000, default = 1000)]
    limit: Option<usize>,
}

impl Paging {
    /// One page of items that are sorted by `name`, and the `next` if there are more.
    pub fn cut<'a, T>(
        &self,
        items: &'a [T],
        name: impl Fn(&T) -> &str,
    ) -> Result<(&'a [T], Option<String>), Problem> {
        let limit = self.limit.unwrap_or(MAX_PAGE);
        if !(1..=MAX_PAGE).contains(&limit) {
            return Err(Code::BadRequest.because(format!("`limit` must be from 1 to {MAX_PAGE}")));
        }
        let rest = &items[items.partition_point(|item| Some(name(item)) <= self.after.as_deref())..];
        let page = &rest[..rest.len().min(limit)];
        Ok((page, page.last().filter(|_| rest.len() > limit).map(|last| name(last).into())))
    }
}
