//! axum's extractors, with refusals that are problems, and the one way to page a list.

use http_body::Body as _;
use std::fmt::Display;
use tokio::sync::{Semaphore, SemaphorePermit};

use axum::extract::{FromRequest, FromRequestParts, Request};
use http::request::Parts;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use utoipa::IntoParams;

use crate::json::excerpt;
use crate::problem::{Code, Problem};
use crate::units::{Span, check_range};

/// The longest `wait` that a call takes.
pub const MAX_WAIT: Span = Span::seconds(300);
const MAX_PAGE: usize = 1000;
const MAX_BODY_SIZE: usize = 64 * 1024;
const MAX_BULK_SIZE: usize = crate::queue::MAX_BATCH_SIZE;
const BODY_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(30);

static BULK_MEMORY: Semaphore = Semaphore::const_new(64 << 20);

pub type Answer<T> = Result<axum::Json<T>, Problem>;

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
        read_json(request, MAX_BODY_SIZE).await.map(Self)
    }
}

/// Refuses any field, where one that was ignored would make the call do more than was meant.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Nothing {}

/// A [`Body`] that carries users' data, with its share of the memory for such bodies.
pub struct Bulk<T>(pub T, pub Option<SemaphorePermit<'static>>);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Bulk<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &S) -> Result<Self, Problem> {
        let size = request.body().size_hint().exact().unwrap_or(MAX_BULK_SIZE as u64);
        let mut share = None;
        if (MAX_BODY_SIZE as u64..=MAX_BULK_SIZE as u64).contains(&size) {
            let busy = || Code::Overloaded.because("this node is reading its limit of large bodies");
            let granted = timeout(BODY_TIMEOUT, BULK_MEMORY.acquire_many(size as u32)).await;
            share = Some(granted.ok().and_then(Result::ok).ok_or_else(busy)?);
        }
        Ok(Self(read_json(request, MAX_BULK_SIZE).await?, share))
    }
}

async fn read_json<T: DeserializeOwned>(request: Request, limit: usize) -> Result<T, Problem> {
    let too_large =
        || Code::BodyTooLarge.because(format!("the body must arrive whole, and be at most {limit} bytes"));
    if request.body().size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    let bytes = timeout(BODY_TIMEOUT, axum::body::to_bytes(request.into_body(), limit)).await;
    let bytes = bytes.map_err(|_| Code::RequestTimeout.because("the body took too long to arrive"))?;
    let bytes = bytes.map_err(|_| too_large())?;
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii_end();
    let invalid =
        |cause: &dyn Display| Code::BadRequest.because(excerpt(&format!("the body is not valid: {cause}")));
    match json.trim_ascii_start().first() {
        None => serde_json::from_slice(b"{}").map_err(|error| invalid(&error)),
        Some(b'{') => serde_json::from_slice(json).map_err(|error| invalid(&error)),
        Some(_) => Err(invalid(&"it must be a JSON object")),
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
    pub fn limit(&self) -> Result<usize, Problem> {
        let limit = self.limit.unwrap_or(MAX_PAGE);
        check_range("limit", limit, 1, MAX_PAGE).map(|()| limit)
    }

    /// The lowest name that the page may start with.
    pub fn first(&self) -> String {
        self.after.as_ref().map_or_else(String::new, |after| format!("{after}\0"))
    }

    /// For a list that is in the order of a number.
    pub fn after_number(&self) -> Result<u64, Problem> {
        let parsed = self.after.as_deref().filter(|after| !after.is_empty()).map_or(Ok(0), str::parse);
        parsed.map_err(|_| Code::BadRequest.because("`after` must be the `next` of a page"))
    }

    /// One page of items that are sorted by `name`, and the `next` if there are more.
    pub fn cut<'a, T>(
        &self,
        items: &'a [T],
        name: impl Fn(&T) -> &str,
    ) -> Result<(&'a [T], Option<String>), Problem> {
        let limit = self.limit()?;
        let rest = &items[items.partition_point(|item| Some(name(item)) <= self.after.as_deref())..];
        let page = &rest[..rest.len().min(limit)];
        Ok((page, page.last().filter(|_| rest.len() > limit).map(|last| name(last).into())))
    }
}
