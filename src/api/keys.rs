//! The calls with which an operator counts, looks up and clears idempotency keys.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Api;
use super::extract::{JsonResult, NoFields, Paging, Path, Query};
use super::openapi::NeedsStore;
use crate::config::Name;
use crate::idempotency::{self, AllUsage, Clear, ClearRoute, Lookup, UsageStatus};
use crate::problem::{Code, Problem};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct KeyPath {
    /// The route's name in the config.
    #[param(value_type = String, example = "checkout")]
    route: Name,
    /// The `Idempotency-Key`, without quotes and percent-encoded.
    #[param(example = "8e03978e")]
    key: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct RoutingKeyFilter {
    /// The routing key under which the idempotency key was used. Without this parameter, a lookup shows the
    /// first 100 such routing keys, and a clear applies to all of them.
    routing_key: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct IdempotencyRecords {
    /// One record for each routing key.
    pub records: Vec<idempotency::Status>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct IdempotencyUsagePage {
    /// The routes that have idempotency keys, sorted by name.
    pub routes: Vec<UsageStatus>,
    /// The value to pass as `after` to get the next page. The last page has no `next`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub next: Option<String>,
}

/// List the space that each route's idempotency keys use
#[utoipa::path(get, path = "/v1/idempotency", tag = "idempotency", params(Paging),
    responses(NeedsStore, (status = OK, description = "The response lists one page of routes", body = IdempotencyUsagePage)))]
pub async fn list_idempotency_usage(
    State(api): State<Arc<Api>>,
    Query(paging): Query<Paging>,
) -> JsonResult<IdempotencyUsagePage> {
    let routes = api.store.read(&AllUsage).await?;
    let (page, next) = paging.page_of(&routes, |usage| &usage.route)?;
    Ok(Json(IdempotencyUsagePage { routes: page.to_vec(), next }))
}

/// Describe the space that a route's idempotency keys use
#[utoipa::path(get, path = "/v1/idempotency/{route}", tag = "idempotency", params(("route" = String, Path, example = "checkout")), responses(
    NeedsStore,
    (status = OK, description = "The response gives the number and size of the route's keys, and the route's limits", body = UsageStatus),
    (status = NOT_FOUND, description = "The route has no idempotency keys"),
))]
pub async fn get_idempotency_usage(
    State(api): State<Arc<Api>>,
    Path(route): Path<Name>,
) -> JsonResult<UsageStatus> {
    usage_of(&api, &route).await.map(Json)
}

async fn usage_of(api: &Api, route: &Name) -> Result<UsageStatus, Problem> {
    let mut routes = api.store.read(&AllUsage).await?.into_iter();
    let usage = routes.find(|usage| usage.route == route.as_str());
    usage.ok_or_else(|| Code::NotFound.because(format!("no route named {route} has idempotency keys")))
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ClearedKeys {
    /// The number of keys that were cleared.
    #[schema(example = 1200)]
    pub cleared: usize,
}

/// Clear all of a route's idempotency keys
///
/// A request that repeats a cleared key runs again. A key is not cleared while its request is still running.
#[utoipa::path(delete, path = "/v1/idempotency/{route}", tag = "idempotency", params(("route" = String, Path, example = "checkout")),
    responses(
        NeedsStore,
        (status = OK, description = "The keys are cleared, and the response counts them", body = ClearedKeys),
        (status = NOT_FOUND, description = "The route has no idempotency keys"),
    ))]
pub async fn clear_idempotency_route(
    State(api): State<Arc<Api>>,
    Path(route): Path<Name>,
    Query(NoFields {}): Query<NoFields>,
) -> JsonResult<ClearedKeys> {
    usage_of(&api, &route).await?;
    let mut cleared = 0;
    let mut next = Some(String::new());
    while let Some(from) = next {
        let (count, rest) = api.store.write(&ClearRoute { route: route.clone(), from }).await?;
        cleared += count;
        next = rest;
    }
    Ok(Json(ClearedKeys { cleared }))
}

/// Look up an idempotency key
#[utoipa::path(get, path = "/v1/idempotency/{route}/{key}", tag = "idempotency", params(KeyPath, RoutingKeyFilter),
    responses(NeedsStore, (status = OK, description = "The response gives the state of the requests that used this key", body = IdempotencyRecords)))]
pub async fn get_idempotency_key(
    State(api): State<Arc<Api>>,
    Path(KeyPath { route, key }): Path<KeyPath>,
    Query(RoutingKeyFilter { routing_key }): Query<RoutingKeyFilter>,
) -> JsonResult<IdempotencyRecords> {
    let records = api.store.read(&Lookup { route, key, routing_key }).await?;
    if records.is_empty() { Err(unknown()) } else { Ok(Json(IdempotencyRecords { records })) }
}

/// Clear an idempotency key
///
/// The next request with this key runs, whatever the outcome of the first request was.
#[utoipa::path(delete, path = "/v1/idempotency/{route}/{key}", tag = "idempotency", params(KeyPath, RoutingKeyFilter),
    responses(NeedsStore, (status = NO_CONTENT, description = "The key is cleared")))]
pub async fn clear_idempotency_key(
    State(api): State<Arc<Api>>,
    Path(KeyPath { route, key }): Path<KeyPath>,
    Query(RoutingKeyFilter { routing_key }): Query<RoutingKeyFilter>,
) -> Result<StatusCode, Problem> {
    let clear = Clear(Lookup { route, key, routing_key });
    let mut count = api.store.write(&clear).await?;
    if count == 0 {
        return Err(unknown());
    }
    while count == idempotency::MAX_LISTED {
        count = api.store.write(&clear).await?;
    }
    Ok(StatusCode::NO_CONTENT)
}

fn unknown() -> Problem {
    Code::NotFound.because("this route has no such key; it was never used, was cleared, or has expired")
}
