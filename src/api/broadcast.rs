//! The call that posts a message to every app.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Api;
use super::extract::{Body, JsonResult};
use crate::json::RawJson;
use crate::path::parse_path;
use crate::problem::Outcome;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"path": "/internal/clear-cache", "data": {"product": 17}}))]
pub struct Broadcast {
    /// The internal path to which each app gets a POST.
    path: String,
    /// The body of that POST, which is any JSON.
    #[schema(value_type = Value)]
    data: RawJson,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct BroadcastResults {
    /// One result for each live member that has an app, sorted by name.
    pub members: Vec<BroadcastResult>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct BroadcastResult {
    #[schema(example = "n1")]
    pub name: String,
    /// The status of the app's reply. The field is absent if the app gave no reply.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false, example = 204)]
    pub status: Option<u16>,
    /// Why the app gave no reply.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub error: Option<String>,
    /// Whether an app that gave no reply may have received the message.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub outcome: Option<Outcome>,
}

/// Post a message to every healthy app
///
/// Each app gets the message once, and has 10 seconds to answer. The message is not stored and not retried, so an app
/// that is down misses it. Use a broadcast for work such as clearing caches.
#[utoipa::path(post, path = "/v1/broadcast", extensions(("x-ringway-kind" = json!("traffic"))), tag = "members", request_body = Broadcast, responses(
    (status = OK, description = "The response has each member's status or error", body = BroadcastResults),
))]
pub async fn broadcast(
    State(api): State<Arc<Api>>,
    Body(Broadcast { path, data }): Body<Broadcast>,
) -> JsonResult<BroadcastResults> {
    let results =
        api.own_calls.broadcast(parse_path("path", &path)?, Bytes::copy_from_slice(data.bytes())).await?;
    let members = results.into_iter().map(|(name, result)| BroadcastResult {
        name: name.to_string(),
        status: result.as_ref().ok().map(|status| status.as_u16()),
        outcome: result.as_ref().err().map(|failure| failure.outcome),
        error: result.err().map(|failure| failure.detail),
    });
    Ok(Json(BroadcastResults { members: members.collect() }))
}
