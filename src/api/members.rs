//! The members.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Api;
use super::extract::{Paging, Path, Query};
use crate::dispatch::MemberStatus;
use crate::problem::{Code, Problem};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct MemberPage {
    /// Sorted by name.
    pub members: Vec<MemberStatus>,
    /// Pass this as `after` for the next page. Absent on the last one.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub next: Option<String>,
}

/// List the members
#[utoipa::path(get, path = "/v1/members", tag = "members", params(Paging), responses(
    (status = OK, description = "One page of members", body = MemberPage),
    (status = BAD_REQUEST, description = "`limit` is out of range"),
))]
pub async fn list_members(
    State(api): State<Arc<Api>>,
    Query(paging): Query<Paging>,
) -> Result<Json<MemberPage>, Problem> {
    let topology = api.dispatcher.directory.topology();
    let (page, next) = paging.cut(&topology.members, |member| member.name.as_str())?;
    Ok(Json(MemberPage { members: page.iter().map(|member| topology.status_of(member)).collect(), next }))
}

/// Describe a member
#[utoipa::path(get, path = "/v1/members/{name}", tag = "members", params(("name" = String, Path, example = "n1")), responses(
    (status = OK, description = "The member", body = MemberStatus),
    (status = NOT_FOUND, description = "No member has this name"),
))]
pub async fn get_member(
    State(api): State<Arc<Api>>,
    Path(name): Path<String>,
) -> Result<Json<MemberStatus>, Problem> {
    let topology = api.dispatcher.directory.topology();
    let member = topology
        .member(&name)
        .ok_or_else(|| Code::NotFound.because(format!("no member is named {name:?}")))?;
    Ok(Json(topology.status_of(member)))
}
