//! Extractors like axum's that reject bad input with a [`Problem`], and [`Paging`], which every list uses.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequest, FromRequestParts, Request};
use http::request::Parts;
use http_body::Body as _;
use http_body_util::BodyExt;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use utoipa::IntoParams;

use super::Api;
use super::input::{parse_body, parse_query};
use super::memory::{ApiMemory, BodyReservation};
use crate::problem::{Code, Problem};
use crate::resilience::FREE_BODY_SIZE;
use crate::runtime::timeout;
use crate::units::{Span, check_range};

/// The largest value that a call accepts for its `wait` parameter.
pub const MAX_WAIT: Span = Span::seconds(300);
const MAX_PAGE_SIZE: usize = 1000;
const MAX_BODY_SIZE: usize = 64 * 1024;
const MAX_BULK_SIZE: usize = crate::queue::MAX_BATCH_BYTES;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a body with a declared length may wait for memory.
const MEMORY_WAIT: Duration = Duration::from_secs(10);
/// How many copies of a body are in memory at once: the raw bytes, the parsed value and the store's command.
const COPIES: usize = 3;

pub type JsonResult<T> = Result<axum::Json<T>, Problem>;

pub struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        parse_query(parts.uri.query().unwrap_or_default()).map(Self)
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

/// A JSON body. The content type is ignored, so that a plain `curl -d` works. A missing body counts as `{}`.
pub struct Body<T>(pub T);

impl<T: DeserializeOwned> FromRequest<Arc<Api>> for Body<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, api: &Arc<Api>) -> Result<Self, Problem> {
        let (bytes, _memory) = read_body(request, MAX_BODY_SIZE, &api.memory).await?;
        parse_body(&bytes).map(Self)
    }
}

/// A body or query that must have no fields. Ignoring a field could make a call do more than the caller meant. For
/// example, `purge?key=alice` would purge the events of every key.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NoFields {}

/// A [`Body`] that carries users' data, and so has a larger size limit. The second field is the memory that is
/// reserved for the body. A small body has no reservation.
pub struct BulkBody<T>(pub T, pub Option<BodyReservation>);

impl<T: DeserializeOwned> FromRequest<Arc<Api>> for BulkBody<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, api: &Arc<Api>) -> Result<Self, Problem> {
        let (bytes, memory) = read_body(request, MAX_BULK_SIZE, &api.memory).await?;
        Ok(Self(parse_body(&bytes)?, memory))
    }
}

/// Reads a body of at most `limit` bytes, and reserves memory for it.
///
/// A body with a declared length waits for its memory before it is read. A body of unknown length reserves memory as
/// it grows, and is refused at once if there is none.
async fn read_body(
    request: Request,
    limit: usize,
    memory: &ApiMemory,
) -> Result<(Vec<u8>, Option<BodyReservation>), Problem> {
    let too_large = || Code::BodyTooLarge.because(format!("the body must be at most {limit} bytes"));
    let cut_off = |error| Code::BadRequest.because(format!("the body did not arrive whole: {error}"));
    let (Parts { uri, .. }, mut body) = request.into_parts();
    let declared =
        usize::try_from(body.size_hint().lower()).ok().filter(|size| *size <= limit).ok_or_else(too_large)?;
    let mut reservation = None;
    // The size to which the body may grow before it needs a larger reservation.
    let mut covered = declared.max(FREE_BODY_SIZE);
    if declared > FREE_BODY_SIZE {
        reservation = Some(memory.for_body(uri.path(), COPIES * declared, MEMORY_WAIT).await?);
    }
    let read = async {
        let mut bytes = Vec::with_capacity(declared);
        while let Some(frame) = body.frame().await {
            bytes.extend_from_slice(&frame.map_err(cut_off)?.into_data().unwrap_or_default());
            if bytes.len() > limit {
                return Err(too_large());
            }
            if bytes.len() > covered {
                // Release the old reservation first, so that it does not count against the new one.
                reservation = None;
                covered = bytes.len().next_power_of_two();
                reservation = Some(memory.for_body(uri.path(), COPIES * covered, Duration::ZERO).await?);
            }
        }
        Ok(bytes)
    };
    let bytes = timeout(BODY_TIMEOUT, read)
        .await
        .map_err(|_| Code::RequestTimeout.because("the body took too long to arrive"))??;
    Ok((bytes, reservation))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// The `next` value of the previous page. Leave it out to get the first page.
    after: Option<String>,
    /// The maximum number of items on a page.
    #[param(minimum = 1, maximum = 1000, default = 1000)]
    limit: Option<usize>,
}

impl Paging {
    pub fn limit(&self) -> Result<usize, Problem> {
        let limit = self.limit.unwrap_or(MAX_PAGE_SIZE);
        check_range("limit", limit, 1, MAX_PAGE_SIZE).map(|()| limit)
    }

    /// Returns the lowest name that the page may start with, which is the first string that sorts after `after`.
    pub fn first(&self) -> String {
        self.after.as_ref().map_or_else(String::new, |after| format!("{after}\0"))
    }

    /// Parses `after` for a list that is sorted by number. Returns 0 for the first page.
    pub fn after_number(&self) -> Result<u64, Problem> {
        let parsed = self.after.as_deref().filter(|after| !after.is_empty()).map_or(Ok(0), str::parse);
        parsed.map_err(|_| Code::BadRequest.because("`after` must be the `next` value of the previous page"))
    }

    /// Returns the requested page of `items`, which must be sorted by `name`. Also returns the `next` value if more
    /// items follow.
    pub fn page_of<'a, T>(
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
