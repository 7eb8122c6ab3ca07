//! axum's extractors, with refusals that are problems, and the one way to page a list.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequest, FromRequestParts, Request};
use http::request::Parts;
use http_body::Body as _;
use http_body_util::BodyExt;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use utoipa::IntoParams;

use super::Api;
use super::input::{parse_body, parse_query};
use super::memory::{ApiMemory, HeldBody};
use crate::problem::{Code, Problem};
use crate::resilience::FREE_BODY_SIZE;
use crate::units::{Span, check_range};

/// The longest `wait` that a call takes.
pub const MAX_WAIT: Span = Span::seconds(300);
const MAX_PAGE: usize = 1000;
const MAX_BODY_SIZE: usize = 64 * 1024;
const MAX_BULK_SIZE: usize = crate::queue::MAX_BATCH_SIZE;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
const MEMORY_WAIT: Duration = Duration::from_secs(10);
/// A body is held as it arrived, as it was parsed, and as the store's command.
const COPIES: usize = 3;

pub type Answer<T> = Result<axum::Json<T>, Problem>;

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

/// JSON, whatever the content type says, so that a plain `curl -d` works. No body is an empty object.
pub struct Body<T>(pub T);

impl<T: DeserializeOwned> FromRequest<Arc<Api>> for Body<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, api: &Arc<Api>) -> Result<Self, Problem> {
        let (bytes, _memory) = read_body(request, MAX_BODY_SIZE, &api.memory).await?;
        parse_body(&bytes).map(Self)
    }
}

/// Refuses any field, where one that was ignored would make the call do more than was meant.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Nothing {}

/// A [`Body`] that carries users' data, with its share of the node's memory for bodies.
pub struct Bulk<T>(pub T, pub Option<HeldBody>);

impl<T: DeserializeOwned> FromRequest<Arc<Api>> for Bulk<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, api: &Arc<Api>) -> Result<Self, Problem> {
        let (bytes, memory) = read_body(request, MAX_BULK_SIZE, &api.memory).await?;
        Ok(Self(parse_body(&bytes)?, memory))
    }
}

/// A body with a declared length waits for its memory before it is read. One with none takes memory as it grows.
async fn read_body(
    request: Request,
    limit: usize,
    memory: &ApiMemory,
) -> Result<(Vec<u8>, Option<HeldBody>), Problem> {
    let too_large =
        || Code::BodyTooLarge.because(format!("the body must arrive whole, and be at most {limit} bytes"));
    let (Parts { uri, .. }, mut body) = request.into_parts();
    let declared =
        usize::try_from(body.size_hint().lower()).ok().filter(|size| *size <= limit).ok_or_else(too_large)?;
    let (mut held, mut covered) = (None, declared.max(FREE_BODY_SIZE));
    if declared > FREE_BODY_SIZE {
        held = Some(memory.for_body(uri.path(), COPIES * declared, MEMORY_WAIT).await?);
    }
    let read = async {
        let mut bytes = Vec::with_capacity(declared);
        while let Some(frame) = body.frame().await {
            bytes.extend_from_slice(&frame.map_err(|_| too_large())?.into_data().unwrap_or_default());
            if bytes.len() > limit {
                return Err(too_large());
            }
            if bytes.len() > covered {
                (held, covered) = (None, bytes.len().next_power_of_two());
                held = Some(memory.for_body(uri.path(), COPIES * covered, Duration::ZERO).await?);
            }
        }
        Ok(bytes)
    };
    let bytes = timeout(BODY_TIMEOUT, read)
        .await
        .map_err(|_| Code::RequestTimeout.because("the body took too long to arrive"))??;
    Ok((bytes, held))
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
