//! The calls that start, describe, cancel, resume and list sagas.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::IntoResponse;
use http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Api;
use super::extract::{Body, BulkBody, JsonResult, MAX_WAIT, NoFields, Paging, Path, Query};
use super::gate::OutputGateHeader;
use super::openapi::NeedsStore;
use crate::problem::{Code, Problem};
use crate::runtime::{self, Instant, select};
use crate::saga::{self, List, Load, OperatorCommand, SagaPlan, SagaStatus};
use crate::telemetry::traceparent;
use crate::units::{Span, check_range};

const MAX_ID_SIZE: usize = 256;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct SagaPath {
    /// The saga's id, percent-encoded. An id is any text of up to 256 bytes.
    #[param(example = "order-17")]
    id: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Wait {
    /// How long to wait until the saga is completed, compensated or stuck. The maximum is five minutes.
    #[param(value_type = Option<String>, example = "30s")]
    wait: Option<Span>,
}

/// Start a saga
///
/// This call is safe to repeat. A repeat with the same id and body returns the saga that the first call started.
#[utoipa::path(put, path = "/v1/sagas/{id}", extensions(("x-ringway-kind" = json!("traffic"))), tag = "sagas", params(SagaPath, Wait, OutputGateHeader), request_body = SagaPlan, responses(
    NeedsStore,
    (status = CREATED, description = "The saga is stored durably", body = SagaStatus),
    (status = OK, description = "An earlier call already started this saga", body = SagaStatus),
    (status = ACCEPTED, description = "The output gate dropped the call, so no saga was started"),
    (status = CONFLICT, description = "A saga with this id was started with a different body"),
    (status = INSUFFICIENT_STORAGE, description = "A voter is low on disk space"),
))]
pub async fn start_saga(
    State(api): State<Arc<Api>>,
    Path(SagaPath { id }): Path<SagaPath>,
    Query(wait): Query<Wait>,
    headers: HeaderMap,
    BulkBody(plan, reservation): BulkBody<SagaPlan>,
) -> Result<axum::response::Response, Problem> {
    let deadline = wait.deadline()?;
    if id.len() > MAX_ID_SIZE {
        return Err(Code::BadRequest.because(format!("a saga's id may have at most {MAX_ID_SIZE} bytes")));
    }
    if let Some(dropped_headers) = api.apply_output_gate(&headers)? {
        return Ok((StatusCode::ACCEPTED, dropped_headers).into_response());
    }
    let new = api.sagas.begin(id.clone(), plan.into(), traceparent(&headers)).await?;
    // The plan is stored, so release its memory before the call waits for the saga.
    drop(reservation);
    let status = if new.is_some() { StatusCode::CREATED } else { StatusCode::OK };
    let saga = match new.filter(|_| wait.wait.is_none()) {
        Some(new) => Json(new.status()),
        None => api.saga(id, deadline).await?,
    };
    Ok((status, saga).into_response())
}

/// Describe a saga, or wait for it to end
#[utoipa::path(get, path = "/v1/sagas/{id}", tag = "sagas", params(SagaPath, Wait),
    responses(NeedsStore, (status = OK, description = "The response describes the saga and each of its steps", body = SagaStatus)))]
pub async fn get_saga(
    State(api): State<Arc<Api>>,
    Path(SagaPath { id }): Path<SagaPath>,
    Query(wait): Query<Wait>,
) -> JsonResult<SagaStatus> {
    api.saga(id, wait.deadline()?).await
}

/// Cancel a saga
///
/// Ringway lets the saga's call in flight finish, and then compensates the steps that may have taken effect.
#[utoipa::path(post, path = "/v1/sagas/{id}/cancel", tag = "sagas", params(SagaPath, Wait), responses(
    NeedsStore,
    (status = OK, description = "The saga is cancelled, and the response shows how far its compensation has got", body = SagaStatus),
    (status = CONFLICT, description = "The saga has already completed"),
))]
pub async fn cancel_saga(
    State(api): State<Arc<Api>>,
    Path(SagaPath { id }): Path<SagaPath>,
    Query(wait): Query<Wait>,
    Body(NoFields {}): Body<NoFields>,
) -> JsonResult<SagaStatus> {
    let deadline = wait.deadline()?;
    api.store.write(&OperatorCommand::Cancel(id.clone())).await??;
    api.saga(id, deadline).await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"skip": false}))]
pub struct SagaResumption {
    /// Whether to skip the stuck compensation. Set this if you have undone the step by other means.
    #[serde(default)]
    skip: bool,
}

/// Resume a saga that is stuck, or was restored from a backup
#[utoipa::path(post, path = "/v1/sagas/{id}/resume", tag = "sagas", params(SagaPath, Wait), request_body = SagaResumption, responses(
    NeedsStore,
    (status = OK, description = "The saga is resumed, and the response describes it", body = SagaStatus),
    (status = CONFLICT, description = "The saga is neither stuck nor paused"),
))]
pub async fn resume_saga(
    State(api): State<Arc<Api>>,
    Path(SagaPath { id }): Path<SagaPath>,
    Query(wait): Query<Wait>,
    Body(SagaResumption { skip }): Body<SagaResumption>,
) -> JsonResult<SagaStatus> {
    let deadline = wait.deadline()?;
    api.store.write(&OperatorCommand::Resume { id: id.clone(), skips: skip }).await??;
    api.saga(id, deadline).await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct StateFilter {
    /// List only the sagas in this state.
    #[param(value_type = saga::SagaState, required = false)]
    state: Option<saga::SagaState>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SagaPage {
    /// The sagas, sorted by id.
    pub sagas: Vec<SagaStatus>,
    /// The value to pass as `after` to get the next page. The last page has no `next`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub next: Option<String>,
}

/// List the sagas
#[utoipa::path(get, path = "/v1/sagas", tag = "sagas", params(StateFilter, Paging),
    responses(NeedsStore, (status = OK, description = "The response lists one page of sagas, without their outputs", body = SagaPage)))]
pub async fn list_sagas(
    State(api): State<Arc<Api>>,
    Query(StateFilter { state }): Query<StateFilter>,
    Query(paging): Query<Paging>,
) -> JsonResult<SagaPage> {
    let (sagas, has_more) = api
        .store
        .read(&List { state: state.map(Into::into), from: paging.first(), limit: paging.limit()? })
        .await?;
    Ok(Json(SagaPage { next: sagas.last().filter(|_| has_more).map(|last| last.id.clone()), sagas }))
}

impl Wait {
    fn deadline(&self) -> Result<Instant, Problem> {
        let wait = self.wait.unwrap_or_default();
        check_range("wait", wait, Span(0), MAX_WAIT).map(|()| Instant::now() + wait.duration())
    }
}

impl Api {
    /// Returns the saga once it is completed, compensated or stuck. At `deadline`, or when the server closes, returns
    /// the saga in whatever state it has reached.
    async fn saga(&self, id: String, deadline: Instant) -> JsonResult<SagaStatus> {
        let store = &self.store;
        let load = Load(id);
        loop {
            let time_left = deadline - Instant::now();
            let (found, is_last_attempt) = select! {
                found = store.read_or_wait(&load, time_left) => (found, Instant::now() >= deadline),
                () = self.server.closing() => (store.read(&load).await, true),
            };
            match found {
                Ok(found) => {
                    let saga = found.ok_or_else(saga::unknown)?.status();
                    if is_last_attempt
                        || !matches!(saga.state, saga::SagaState::Running | saga::SagaState::Compensating)
                    {
                        return Ok(Json(saga));
                    }
                }
                Err(error) if is_last_attempt || !store.is_founded() => return Err(error.into()),
                Err(_) => runtime::sleep(crate::store::RETRY_PAUSE).await,
            }
        }
    }
}
