//! Idempotency keys, for operators.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Api;
use super::extract::{Answer, Nothing, Paging, Path, Query};
use super::openapi::NeedsStore;
use crate::config::Name;
use crate::idempotency;
use crate::idempotency::{AllUsage, Clear, ClearRoute, Lookup, UsageStatus};
use crate::problem::{Code, Problem};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct Named {
    /// Its name in the config.
    #[param(value_type = String, example = "checkout")]
    route: Name,
    /// The `Idempotency-Key`, without quotes and percent-encoded.
    #[param(example = "8e03978e")]
    key: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Narrowed {
    /// Without one, the first 100 routing keys under which the key was used.
    routing_key: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct IdempotencyRecords {
    /// One for each routing key.
    pub records: Vec<idempotency::Status>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct IdempotencyUsagePage {
    /// Each route that has keys, sorted by name.
    pub routes: Vec<UsageStatus>,
    /// Pass this as `after` for the next page. Absent on the last one.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub next: Option<String>,
}

/// List what each route's idempotency keys take
#[utoipa::path(get, path = "/v1/idempotency", tag = "idempotency", params(Paging),
    responses(NeedsStore, (status = OK, description = "One page of routes", body = IdempotencyUsagePage)))]
pub async fn list_idempotency_usage(
    State(api): State<Arc<Api>>,
    Query(paging): Query<Paging>,
) -> Answer<IdempotencyUsagePage> {
    let routes = api.store.read(&AllUsage).await?;
    let (page, next) = paging.cut(&routes, |usage| &usage.route)?;
    Ok(Json(IdempotencyUsagePage { routes: page.to_vec(), next }))
}

/// Show what a route's idempotency keys take
#[utoipa::path(get, path = "/v1/idempotency/{route}", tag = "idempotency", params(("route" = String, Path, example = "checkout")), responses(
    NeedsStore,
    (status = OK, description = "Its keys, bytes and limits", body = UsageStatus),
    (status = NOT_FOUND, description = "The route has no keys"),
))]
pub async fn get_idempotency_usage(
    State(api): State<Arc<Api>>,
    Path(route): Path<Name>,
) -> Answer<UsageStatus> {
    usage_of(&api, &route).await.map(Json)
}

async fn usage_of(api: &Api, route: &Name) -> Result<UsageStatus, Problem> {
    let mut routes = api.store.read(&AllUsage).await?.into_iter();
    let usage = routes.find(|usage| usage.route == route.as_str());
    usage.ok_or_else(|| Code::NotFound.because(format!("no route named {route} has idempotency keys")))
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ClearedKeys {
    #[schema(example = 1200)]
    pub cleared: usize,
}

/// Clear all of a route's idempotency keys
///
/// A repeat of any of their requests then runs again. The keys of requests that are still running stay.
#[utoipa::path(delete, path = "/v1/idempotency/{route}", tag = "idempotency", params(("route" = String, Path, example = "checkout")),
    responses(
        NeedsStore,
        (status = OK, description = "How many keys are free again", body = ClearedKeys),
        (status = NOT_FOUND, description = "The route has no keys"),
    ))]
pub async fn clear_idempotency_route(
    State(api): State<Arc<Api>>,
    Path(route): Path<Name>,
    Query(Nothing {}): Query<Nothing>,
) -> Answer<ClearedKeys> {
    usage_of(&api, &route).await?;
    let (mut cleared, mut next) = (0, Some(String::new()));
    while let Some(from) = next {
        let (count, rest) = api.store.write(&ClearRoute { route: route.clone(), from }).await?;
        (cleared, next) = (cleared + count, rest);
    }
    Ok(Json(ClearedKeys { cleared }))
}

/// Look up an idempotency key
#[utoipa::path(get, path = "/v1/idempotency/{route}/{key}", tag = "idempotency", params(Named, Narrowed),
    responses(NeedsStore, (status = OK, description = "What became of its requests", body = IdempotencyRecords)))]
pub async fn get_idempotency_key(
    State(api): State<Arc<Api>>,
    Path(Named { route, key }): Path<Named>,
    Query(Narrowed { routing_key }): Query<Narrowed>,
) -> Answer<IdempotencyRecords> {
    let records = api.store.read(&Lookup { route, key, routing_key }).await?;
    if records.is_empty() { Err(unknown()) } else { Ok(Json(IdempotencyRecords { records })) }
}

/// Clear an idempotency key
///
/// The next request with it runs, whatever became of the first.
#[utoipa::path(delete, path = "/v1/idempotency/{route}/{key}", tag = "idempotency", params(Named, Narrowed),
    responses(NeedsStore, (status = NO_CONTENT, description = "The key is free")))]
pub async fn clear_idempotency_key(
    State(api): State<Arc<Api>>,
    Path(Named { route, key }): Path<Named>,
    Query(Narrowed { routing_key }): Query<Narrowed>,
) -> Result<StatusCode, Problem> {
    let count = api.store.write(&Clear(Lookup { route, key, routing_key })).await?;
    if count == 0 { Err(unknown()) } else { Ok(StatusCode::NO_CONTENT) }
}

fn unknown() -> Problem {
    Code::NotFound.because("this route has no such key; it was never used, was freed, or has expired")
}
