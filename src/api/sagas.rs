//! Sagas.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::IntoResponse;
use http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use utoipa::{IntoParams, ToSchema};

use super::Api;
use super::extract::{Answer, Body, Bulk, MAX_WAIT, Nothing, Paging, Path, Query};
use super::gate::Gated;
use super::openapi::NeedsStore;
use crate::problem::{Code, Problem};
use crate::saga;
use crate::saga::{List, Load, OperatorCommand, SagaPlan, SagaStatus};
use crate::telemetry::traceparent;
use crate::units::{Span, check_range};

const MAX_ID_SIZE: usize = 256;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct Named {
    /// Any text of up to 256 bytes, percent-encoded.
    #[param(example = "order-17")]
    id: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Wait {
    /// How long to wait for the saga to be completed, compensated or stuck: up to five minutes.
    #[param(value_type = Option<String>, example = "30s")]
    wait: Option<Span>,
}

/// Start a saga
///
/// The same body again returns the saga that it started.
#[utoipa::path(put, path = "/v1/sagas/{id}", extensions(("x-ringway-kind" = json!("traffic"))), tag = "sagas", params(Named, Wait, Gated), request_body = SagaPlan, responses(
    NeedsStore,
    (status = CREATED, description = "It is durable", body = SagaStatus),
    (status = OK, description = "It had been started", body = SagaStatus),
    (status = ACCEPTED, description = "The output gate dropped it"),
    (status = CONFLICT, description = "The id has been used with another body"),
    (status = INSUFFICIENT_STORAGE, description = "A voter is low on disk space"),
))]
pub async fn start_saga(
    State(api): State<Arc<Api>>,
    Path(Named { id }): Path<Named>,
    Query(wait): Query<Wait>,
    headers: HeaderMap,
    Bulk(plan, share): Bulk<SagaPlan>,
) -> Result<axum::response::Response, Problem> {
    let deadline = wait.deadline()?;
    if id.len() > MAX_ID_SIZE {
        return Err(Code::BadRequest.because(format!("a saga's id may have at most {MAX_ID_SIZE} bytes")));
    }
    if let Some(marks) = api.dropped(&headers)? {
        return Ok((StatusCode::ACCEPTED, marks).into_response());
    }
    let new = api.sagas.begin(id.clone(), plan.into(), traceparent(&headers)).await?;
    drop(share);
    let status = if new.is_some() { StatusCode::CREATED } else { StatusCode::OK };
    let saga = match new.filter(|_| wait.wait.is_none()) {
        Some(new) => Json(new.status()),
        None => api.saga(id, deadline).await?,
    };
    Ok((status, saga).into_response())
}

/// Describe a saga, or wait for its end
#[utoipa::path(get, path = "/v1/sagas/{id}", tag = "sagas", params(Named, Wait),
    responses(NeedsStore, (status = OK, description = "The saga, step by step", body = SagaStatus)))]
pub async fn get_saga(
    State(api): State<Arc<Api>>,
    Path(Named { id }): Path<Named>,
    Query(wait): Query<Wait>,
) -> Answer<SagaStatus> {
    api.saga(id, wait.deadline()?).await
}

/// Cancel a saga
///
/// A call that is in flight ends first. Then what was done is compensated.
#[utoipa::path(post, path = "/v1/sagas/{id}/cancel", tag = "sagas", params(Named, Wait), responses(
    NeedsStore,
    (status = OK, description = "The saga", body = SagaStatus),
    (status = CONFLICT, description = "It has completed"),
))]
pub async fn cancel_saga(
    State(api): State<Arc<Api>>,
    Path(Named { id }): Path<Named>,
    Query(wait): Query<Wait>,
    Body(Nothing {}): Body<Nothing>,
) -> Answer<SagaStatus> {
    let deadline = wait.deadline()?;
    api.store.write(&OperatorCommand::Cancel(id.clone())).await??;
    api.saga(id, deadline).await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"skip": false}))]
pub struct SagaResumption {
    /// Passes over the compensation that is stuck, for one that has been done by other means.
    #[serde(default)]
    skip: bool,
}

/// Resume a saga that is stuck, or was restored from a backup
#[utoipa::path(post, path = "/v1/sagas/{id}/resume", tag = "sagas", params(Named, Wait), request_body = SagaResumption, responses(
    NeedsStore,
    (status = OK, description = "The saga", body = SagaStatus),
    (status = CONFLICT, description = "It is neither stuck nor paused"),
))]
pub async fn resume_saga(
    State(api): State<Arc<Api>>,
    Path(Named { id }): Path<Named>,
    Query(wait): Query<Wait>,
    Body(SagaResumption { skip }): Body<SagaResumption>,
) -> Answer<SagaStatus> {
    let deadline = wait.deadline()?;
    api.store.write(&OperatorCommand::Resume { id: id.clone(), skips: skip }).await??;
    api.saga(id, deadline).await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct InState {
    /// Only the sagas in this state.
    #[param(value_type = saga::SagaState, required = false)]
    state: Option<saga::SagaState>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SagaPage {
    /// Sorted by id.
    pub sagas: Vec<SagaStatus>,
    /// Pass this as `after` for the next page. Absent on the last one.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub next: Option<String>,
}

/// List the sagas
#[utoipa::path(get, path = "/v1/sagas", tag = "sagas", params(InState, Paging),
    responses(NeedsStore, (status = OK, description = "One page of sagas, without their outputs", body = SagaPage)))]
pub async fn list_sagas(
    State(api): State<Arc<Api>>,
    Query(InState { state }): Query<InState>,
    Query(paging): Query<Paging>,
) -> Answer<SagaPage> {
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
    async fn saga(&self, id: String, deadline: Instant) -> Answer<SagaStatus> {
        let (store, load) = (&self.store, Load(id));
        loop {
            let left = deadline - Instant::now();
            let (found, is_last) = tokio::select! {
                found = store.read_or_wait(&load, left) => (found, Instant::now() >= deadline),
                () = self.server.closing() => (store.read(&load).await, true),
            };
            match found {
                Ok(found) => {
                    let saga = found.ok_or_else(saga::unknown)?.status();
                    if is_last
                        || !matches!(saga.state, saga::SagaState::Running | saga::SagaState::Compensating)
                    {
                        return Ok(Json(saga));
                    }
                }
                Err(error) if is_last || !store.is_founded() => return Err(error.into()),
                Err(_) => tokio::time::sleep(crate::store::RETRY_PAUSE).await,
            }
        }
    }
}
