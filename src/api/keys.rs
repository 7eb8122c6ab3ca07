//! Idempotency keys, for operators.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Api;
use super::extract::{Answer, Path, Query};
use crate::config::Name;
use crate::idempotency::{self, Clear, Lookup};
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

/// Look up an idempotency key
#[utoipa::path(get, path = "/v1/idempotency/{route}/{key}", tag = "idempotency", params(Named, Narrowed),
    responses((status = OK, description = "What became of its requests", body = IdempotencyRecords)))]
pub async fn get_idempotency_key(
    State(api): State<Arc<Api>>,
    Path(Named { route, key }): Path<Named>,
    Query(Narrowed { routing_key }): Query<Narrowed>,
) -> Answer<IdempotencyRecords> {
    let records = api.dispatcher.store.read(&Lookup { route, key, routing_key }).await?;
    if records.is_empty() { Err(unknown()) } else { Ok(Json(IdempotencyRecords { records })) }
}

/// Clear an idempotency key
///
/// The next request with it runs, whatever became of the first.
#[utoipa::path(delete, path = "/v1/idempotency/{route}/{key}", tag = "idempotency", params(Named, Narrowed),
    responses((status = NO_CONTENT, description = "The key is free")))]
pub async fn clear_idempotency_key(
    State(api): State<Arc<Api>>,
    Path(Named { route, key }): Path<Named>,
    Query(Narrowed { routing_key }): Query<Narrowed>,
) -> Result<StatusCode, Problem> {
    let count = api.dispatcher.store.write(&Clear(Lookup { route, key, routing_key })).await?;
    if count == 0 { Err(unknown()) } else { Ok(StatusCode::NO_CONTENT) }
}

fn unknown() -> Problem {
    Code::NotFound.because("this route has no such key; it was never used, was freed, or has expired")
}
