//! The calls that list, drain, undamp and retire members.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Api;
use super::extract::{Paging, Path, Query};
use crate::dispatch::MemberStatus;
use crate::problem::Problem;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct MemberPage {
    /// The members, sorted by name.
    pub members: Vec<MemberStatus>,
    /// The value to pass as `after` to get the next page. The last page has no `next`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub next: Option<String>,
}

/// List the members
#[utoipa::path(get, path = "/v1/members", tag = "members", params(Paging), responses(
    (status = OK, description = "The response lists one page of members", body = MemberPage),
    (status = BAD_REQUEST, description = "`limit` is out of range"),
))]
pub async fn list_members(
    State(api): State<Arc<Api>>,
    Query(paging): Query<Paging>,
) -> Result<Json<MemberPage>, Problem> {
    let topology = api.directory.topology();
    let (page, next) = paging.page_of(&topology.members, |member| member.name.as_str())?;
    Ok(Json(MemberPage { members: page.iter().map(|member| topology.status_of(member)).collect(), next }))
}

/// Describe a member
#[utoipa::path(get, path = "/v1/members/{name}", tag = "members", params(("name" = String, Path, example = "n1")), responses(
    (status = OK, description = "The response describes the member", body = MemberStatus),
    (status = NOT_FOUND, description = "No member has this name"),
))]
pub async fn get_member(
    State(api): State<Arc<Api>>,
    Path(name): Path<String>,
) -> Result<Json<MemberStatus>, Problem> {
    Ok(Json(api.members.member(&name)?.1))
}

/// Retire a member
///
/// The member's replica leaves the store. A live member is drained, and you can then stop it. A dead member is
/// removed from the member list. If a retired member starts again, it stays drained until you undrain it or give it a
/// new data directory.
#[utoipa::path(delete, path = "/v1/members/{name}", tag = "members", params(("name" = String, Path, example = "n1")), responses(
    (status = NO_CONTENT, description = "The member is retired"),
    (status = NOT_FOUND, description = "No member or voter has this name"),
    (status = CONFLICT, description = "The store would lose its majority without this member"),
    (status = SERVICE_UNAVAILABLE, description = "The store is unavailable"),
))]
pub async fn retire_member(
    State(api): State<Arc<Api>>,
    Path(name): Path<String>,
) -> Result<StatusCode, Problem> {
    api.members.retire(&name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Drain a member
///
/// The member fails its readiness check and leaves the ring. The member finishes the requests that it has already
/// accepted, and still forwards requests to other members. The call waits up to 5 seconds for the member's releases,
/// turns and deliveries to end. After a 202, repeat the call until it gets 200.
#[utoipa::path(post, path = "/v1/members/{name}/drain", tag = "members", params(("name" = String, Path, example = "n1")), responses(
    (status = OK, description = "The member is drained, and has finished its releases, turns and deliveries", body = MemberStatus),
    (status = ACCEPTED, description = "The member is draining, and `unfinished` says what is left", body = MemberStatus),
    (status = NOT_FOUND, description = "No member has this name"),
    (status = SERVICE_UNAVAILABLE, description = "The member cannot be reached, or it is draining and the store cannot say whether it has finished"),
))]
pub async fn drain_member(
    State(api): State<Arc<Api>>,
    Path(name): Path<String>,
) -> Result<(StatusCode, Json<MemberStatus>), Problem> {
    let member = api.members.drain(&name).await?;
    Ok((if member.unfinished.is_some() { StatusCode::ACCEPTED } else { StatusCode::OK }, Json(member)))
}

/// Undrain a member
///
/// The member may join the ring again. This call also brings back a member that was retired.
#[utoipa::path(post, path = "/v1/members/{name}/undrain", tag = "members", params(("name" = String, Path, example = "n1")), responses(
    (status = OK, description = "The member is no longer drained", body = MemberStatus),
    (status = NOT_FOUND, description = "No member has this name"),
    (status = SERVICE_UNAVAILABLE, description = "The member cannot be reached"),
))]
pub async fn undrain_member(
    State(api): State<Arc<Api>>,
    Path(name): Path<String>,
) -> Result<Json<MemberStatus>, Problem> {
    api.members.undrain(&name).await.map(Json)
}

/// Undamp a member
///
/// The member returns to the ring, and every node clears the member's flap score.
#[utoipa::path(post, path = "/v1/members/{name}/undamp", tag = "members", params(("name" = String, Path, example = "n1")), responses(
    (status = OK, description = "The member is no longer damped", body = MemberStatus),
    (status = NOT_FOUND, description = "No member has this name"),
))]
pub async fn undamp_member(
    State(api): State<Arc<Api>>,
    Path(name): Path<String>,
) -> Result<Json<MemberStatus>, Problem> {
    api.members.undamp(&name).await.map(Json)
}
