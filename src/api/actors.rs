//! Actors' state.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::IntoResponse;
use http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Api;
use super::extract::{Answer, Bulk, Paging, Path, Query};
use super::gate::Gated;
use super::openapi::NeedsStore;
use crate::actor;
use crate::actor::{Address, Erase, Keys, MAX_STATE_SIZE, Save};
use crate::config::Name;
use crate::json::{Verbatim, optional_text_or_integer, text_or_integer};
use crate::problem::{Code, Problem};
use crate::queue::NewEvent;
use crate::telemetry::traceparent;
use crate::units::Span;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct Named {
    #[param(value_type = String, example = "cart")]
    actor: Name,
    /// Percent-encoded.
    #[param(example = "alice")]
    key: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(example = json!({"state": {"items": 2}, "version": 7, "fence": 1_798_761_600_000_042_u64}))]
pub struct ActorState {
    /// Any JSON, byte for byte as it was saved. Null if nothing is.
    #[schema(value_type = Value)]
    pub state: Verbatim,
    /// Name this in the next save. 0 if nothing is saved.
    pub version: u64,
    /// Of the latest save.
    pub fence: u64,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"state": {"items": 3}, "version": 7, "fence": 1_798_761_600_000_042_u64}))]
pub struct ActorSave {
    /// Any JSON up to 1 MiB.
    #[schema(value_type = Value)]
    state: Verbatim,
    /// The one that was read, or 0 for a first save.
    version: u64,
    /// The turn's `Ringway-Fence`.
    fence: u64,
    /// Published if, and only if, the state is saved.
    #[serde(default)]
    #[schema(max_items = 1000)]
    send: Vec<Message>,
}

/// An event, and its queue.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = ActorMessage)]
pub struct Message {
    #[schema(value_type = String, example = "receipts")]
    queue: Name,
    #[serde(deserialize_with = "text_or_integer")]
    key: String,
    #[schema(value_type = Value)]
    data: Verbatim,
    #[serde(default, deserialize_with = "optional_text_or_integer")]
    #[schema(nullable = false)]
    id: Option<String>,
    /// With the actor's own key and queue, this sets a timer.
    #[schema(value_type = Span, required = false)]
    delay: Option<Span>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ActorSaved {
    /// Name this in the next save.
    #[schema(example = 8)]
    pub version: u64,
    pub fence: u64,
}

/// Read an actor's state
#[utoipa::path(get, path = "/v1/actors/{actor}/{key}", tag = "actors", params(Named),
    responses(NeedsStore, (status = OK, description = "The state, or null at version 0", body = ActorState)))]
pub async fn get_actor(State(api): State<Arc<Api>>, Path(named): Path<Named>) -> Answer<ActorState> {
    let actor::State { state, version, fence } = api.store.read(&api.address(named)?).await?;
    Ok(Json(ActorState { state, version, fence }))
}

/// Save an actor's state, and publish its events
#[utoipa::path(put, path = "/v1/actors/{actor}/{key}", extensions(("x-ringway-kind" = json!("traffic"))), tag = "actors", params(Named, Gated), request_body = ActorSave, responses(
    NeedsStore,
    (status = OK, description = "It is durable", body = ActorSaved),
    (status = ACCEPTED, description = "The output gate dropped it", body = ActorSaved),
    (status = NOT_FOUND, description = "`send` names a queue that does not exist. Nothing was stored"),
    (status = CONFLICT, description = "The version or the fence is stale. Nothing was stored"),
    (status = TOO_MANY_REQUESTS, description = "A queue in `send` is full, or the store is too busy. Nothing was stored"),
    (status = INSUFFICIENT_STORAGE, description = "A voter is low on disk space"),
))]
pub async fn save_actor(
    State(api): State<Arc<Api>>,
    Path(named): Path<Named>,
    headers: HeaderMap,
    Bulk(ActorSave { state, version, fence, send }, _share): Bulk<ActorSave>,
) -> Result<impl IntoResponse, Problem> {
    if state.bytes().len() > MAX_STATE_SIZE {
        return Err(Code::BodyTooLarge.because(format!("`state` may have at most {MAX_STATE_SIZE} bytes")));
    }
    let split = |Message { queue, key, data, id, delay }| (queue, NewEvent { key, data, id, delay });
    let (address, messages) = (api.address(named)?, send.into_iter().map(split).collect::<Vec<_>>());
    api.check_events(messages.iter().map(|(_, event)| event))?;
    if let Some(marks) = api.dropped(&headers)? {
        return Ok((StatusCode::ACCEPTED, Some(marks), Json(ActorSaved { version, fence })));
    }
    let mut send = BTreeMap::<_, Vec<_>>::new();
    messages.into_iter().for_each(|(queue, event)| send.entry(queue).or_default().push(event.into()));
    let save =
        Save { address, state: actor::State { state, version, fence }, send, trace: traceparent(&headers) };
    Ok((StatusCode::OK, None, Json(ActorSaved { version: api.store.write(&save).await??, fence })))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Conditions {
    /// Only if this is the saved version.
    version: Option<u64>,
    /// Only if this fence is not stale.
    fence: Option<u64>,
}

/// Delete an actor's state
#[utoipa::path(delete, path = "/v1/actors/{actor}/{key}", tag = "actors", params(Named, Conditions), responses(
    NeedsStore,
    (status = NO_CONTENT, description = "It has no state"),
    (status = CONFLICT, description = "The version or the fence is stale"),
))]
pub async fn delete_actor(
    State(api): State<Arc<Api>>,
    Path(named): Path<Named>,
    Query(Conditions { version, fence }): Query<Conditions>,
) -> Result<StatusCode, Problem> {
    api.store.write(&Erase { address: api.address(named)?, version, fence }).await??;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ActorPage {
    /// Sorted as bytes.
    pub keys: Vec<String>,
    /// Pass this as `after` for the next page. Absent on the last one.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub next: Option<String>,
}

/// List the keys that have state
#[utoipa::path(get, path = "/v1/actors/{actor}", tag = "actors", params(("actor" = String, Path, example = "cart"), Paging),
    responses(NeedsStore, (status = OK, description = "One page of keys", body = ActorPage)))]
pub async fn list_actors(
    State(api): State<Arc<Api>>,
    Path(actor): Path<Name>,
    Query(paging): Query<Paging>,
) -> Answer<ActorPage> {
    let keys = api.store.read(&Keys { actor, from: paging.first(), limit: paging.limit()? + 1 }).await?;
    let (page, next) = paging.cut(&keys, |key| key)?;
    Ok(Json(ActorPage { keys: page.to_vec(), next }))
}

impl Api {
    fn address(&self, Named { actor, key }: Named) -> Result<Address, Problem> {
        let limit = self.server.limits().key_size;
        if key.len() > limit {
            return Err(Code::BadKey.because(format!("a key may have at most {limit} bytes")));
        }
        Ok(Address { actor, key })
    }
}
