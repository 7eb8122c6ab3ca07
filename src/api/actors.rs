//! The calls that read, save, delete and list the state of actors.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::IntoResponse;
use http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Api;
use super::extract::{BulkBody, JsonResult, Paging, Path, Query};
use super::gate::OutputGateHeader;
use super::openapi::NeedsStore;
use crate::actor::{self, Address, Erase, Keys, MAX_STATE_SIZE, Save, TurnSave, by_queue};
use crate::config::Name;
use crate::json::{RawJson, optional_text_or_integer, text_or_integer};
use crate::problem::{Code, Problem};
use crate::proxy::headers::RINGWAY_TURN;
use crate::queue::NewEvent;
use crate::telemetry::traceparent;
use crate::units::Span;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct ActorPath {
    /// The actor's name.
    #[param(value_type = String, example = "cart")]
    actor: Name,
    /// The actor's key, percent-encoded.
    #[param(example = "alice")]
    key: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(example = json!({"state": {"items": 2}, "version": 7, "fence": 1_798_761_600_000_042_u64}))]
pub struct ActorState {
    /// The state, byte for byte as it was saved. The value is null if no state is saved.
    #[schema(value_type = Value)]
    pub state: RawJson,
    /// The version to send with the next save. The version is 0 if no state is saved.
    pub version: u64,
    /// The fence of the latest save.
    pub fence: u64,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"state": {"items": 3}, "turn": "5c0f3a9be17d2c44"}))]
pub struct ActorSave {
    /// The new state, which is any JSON of up to 1 MiB.
    #[schema(value_type = Value)]
    state: RawJson,
    /// The request's `Ringway-Turn`. The save is then held, and is committed when the app replies with a 2xx or 3xx.
    /// Send either `turn`, or both `version` and `fence`.
    #[schema(nullable = false)]
    turn: Option<String>,
    /// The version that the app read, or 0 for the first save.
    #[schema(nullable = false)]
    version: Option<u64>,
    /// The request's `Ringway-Fence`.
    #[schema(nullable = false)]
    fence: Option<u64>,
    /// The events to publish. They are published if, and only if, the state is saved.
    #[serde(default)]
    #[schema(max_items = 1000)]
    send: Vec<Message>,
}

/// An event, with the queue to publish it to.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = ActorMessage)]
pub struct Message {
    #[schema(value_type = String, example = "receipts")]
    queue: Name,
    #[serde(deserialize_with = "text_or_integer")]
    key: String,
    #[schema(value_type = Value)]
    data: RawJson,
    #[serde(default, deserialize_with = "optional_text_or_integer")]
    #[schema(nullable = false)]
    id: Option<String>,
    /// How long to delay the event. To set a timer, send a delayed event to the actor's own queue and key.
    #[schema(value_type = Span, required = false)]
    delay: Option<Span>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ActorSaved {
    /// The version to send with the next save. It is 0 for a held save, which has no version yet.
    #[schema(example = 8)]
    pub version: u64,
    pub fence: u64,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct ReadingTurn {
    /// The `Ringway-Turn` of the turn that is reading, which may also be sent in that header. Only such a read sees
    /// the save that the turn holds.
    turn: Option<String>,
}

/// Read an actor's state
#[utoipa::path(get, path = "/v1/actors/{actor}/{key}", tag = "actors", params(ActorPath, ReadingTurn),
    responses(NeedsStore, (status = OK, description = "The response holds the actor's state. If no state is saved, the state is null and the version is 0", body = ActorState)))]
pub async fn get_actor(
    State(api): State<Arc<Api>>,
    Path(path): Path<ActorPath>,
    Query(ReadingTurn { turn }): Query<ReadingTurn>,
    headers: HeaderMap,
) -> JsonResult<ActorState> {
    let turn = turn.as_deref().or_else(|| headers.get(RINGWAY_TURN)?.to_str().ok()).and_then(parse_turn);
    let actor::State { state, version, fence, .. } = api.states.read(&api.address(path)?, turn).await?;
    Ok(Json(ActorState { state, version, fence }))
}

/// Save an actor's state, and publish its events
#[utoipa::path(put, path = "/v1/actors/{actor}/{key}", extensions(("x-ringway-kind" = json!("traffic"))), tag = "actors", params(ActorPath, OutputGateHeader), request_body = ActorSave, responses(
    NeedsStore,
    (status = OK, description = "The state and its events are stored durably. With `turn`, they are held until the turn ends", body = ActorSaved),
    (status = ACCEPTED, description = "The output gate dropped the call. Nothing was stored", body = ActorSaved),
    (status = NOT_FOUND, description = "`send` names a queue that does not exist. Nothing was stored"),
    (status = CONFLICT, description = "The version or the fence is stale, or the turn is not open on this node. Nothing was stored"),
    (status = TOO_MANY_REQUESTS, description = "A queue in `send` is full, or the store is too busy. Nothing was stored"),
    (status = INSUFFICIENT_STORAGE, description = "A voter is low on disk space"),
))]
pub async fn save_actor(
    State(api): State<Arc<Api>>,
    Path(path): Path<ActorPath>,
    headers: HeaderMap,
    BulkBody(ActorSave { state, turn, version, fence, send }, reservation): BulkBody<ActorSave>,
) -> Result<impl IntoResponse, Problem> {
    if state.bytes().len() > MAX_STATE_SIZE {
        return Err(Code::BodyTooLarge.because(format!("`state` may have at most {MAX_STATE_SIZE} bytes")));
    }
    let split = |Message { queue, key, data, id, delay }| (queue, NewEvent { key, data, id, delay });
    let address = api.address(path)?;
    let messages: Vec<_> = send.into_iter().map(split).collect();
    api.check_events(messages.iter().map(|(_, event)| event))?;
    if !matches!((&turn, version, fence), (Some(_), None, None) | (None, Some(_), Some(_))) {
        return Err(
            Code::BadRequest.because("a save needs either `turn` alone, or both `version` and `fence`")
        );
    }
    let mut saved = ActorSaved { version: version.unwrap_or(0), fence: fence.unwrap_or(0) };
    if let Some(dropped_headers) = api.apply_output_gate(&headers)? {
        return Ok((StatusCode::ACCEPTED, Some(dropped_headers), Json(saved)));
    }
    let send = messages.into_iter().map(|(queue, event)| (queue, event.into())).collect();
    let trace = traceparent(&headers);
    if let Some(turn) = turn {
        let reservation = reservation.map(|reservation| Box::new(reservation) as _);
        saved.fence =
            api.states.hold(&address, parse_turn(&turn), TurnSave { state, send, trace, reservation })?;
    } else {
        let state = actor::State { state, version: saved.version, fence: saved.fence, ..Default::default() };
        saved.version =
            api.states.save(Save { address, state, send: by_queue(send), trace, uncached: None }).await?;
    }
    Ok((StatusCode::OK, None, Json(saved)))
}

fn parse_turn(text: &str) -> Option<u64> {
    u64::from_str_radix(text, 16).ok()
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Conditions {
    /// Delete the state only if it has this version.
    version: Option<u64>,
    /// Delete the state only if this fence is not stale.
    fence: Option<u64>,
}

/// Delete an actor's state
#[utoipa::path(delete, path = "/v1/actors/{actor}/{key}", tag = "actors", params(ActorPath, Conditions), responses(
    NeedsStore,
    (status = NO_CONTENT, description = "The actor now has no state"),
    (status = CONFLICT, description = "The version or the fence is stale"),
))]
pub async fn delete_actor(
    State(api): State<Arc<Api>>,
    Path(path): Path<ActorPath>,
    Query(Conditions { version, fence }): Query<Conditions>,
) -> Result<StatusCode, Problem> {
    api.states.erase(Erase { address: api.address(path)?, version, fence, uncached: None }).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ActorPage {
    /// The keys, sorted in byte order.
    pub keys: Vec<String>,
    /// The value to pass as `after` to get the next page. The last page has no `next`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub next: Option<String>,
}

/// List an actor's keys that have saved state
#[utoipa::path(get, path = "/v1/actors/{actor}", tag = "actors", params(("actor" = String, Path, example = "cart"), Paging),
    responses(NeedsStore, (status = OK, description = "The response lists one page of keys", body = ActorPage)))]
pub async fn list_actors(
    State(api): State<Arc<Api>>,
    Path(actor): Path<Name>,
    Query(paging): Query<Paging>,
) -> JsonResult<ActorPage> {
    let keys = api.store.read(&Keys { actor, from: paging.first(), limit: paging.limit()? + 1 }).await?;
    let (page, next) = paging.page_of(&keys, |key| key)?;
    Ok(Json(ActorPage { keys: page.to_vec(), next }))
}

impl Api {
    fn address(&self, ActorPath { actor, key }: ActorPath) -> Result<Address, Problem> {
        let limit = self.server.limits().key_size;
        if key.len() > limit {
            return Err(Code::BadKey.because(format!("a key may have at most {limit} bytes")));
        }
        Ok(Address { actor, key })
    }
}
