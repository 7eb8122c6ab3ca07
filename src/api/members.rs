//! The calls that list, drain, undamp and retire members.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use utoipa::ToSchema;

use super::Api;
use super::extract::{Paging, Path, Query};
use crate::dispatch::{MemberStatus, Topology};
use crate::gossip::Member;
use crate::problem::{Code, Problem};
use crate::store::Retirement;

/// How long a call waits for its change to appear in this node's topology. The timeout is reached only if an opposite
/// change overtakes the call's own.
const VISIBILITY_TIMEOUT: Duration = Duration::from_secs(2);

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
    Ok(Json(api.member(&name)?.1))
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
    let store = &api.store;
    let listed = api.member(&name);
    // Drain the member first, so that the store does not take it straight back as a spare.
    let mut undo_drain = false;
    if listed.as_ref().is_ok_and(|(member, _)| member.state.is_live() && !member.profile.is_drained) {
        if store.is_founded() {
            store.retire(&name, Retirement::Check).await?;
        }
        // A member that cannot be reached has just died, and does not need to be drained.
        undo_drain = api.set_drained(&name, true).await.is_ok();
    }
    let voter = if store.is_founded() { store.retire(&name, Retirement::Do).await } else { Ok(None) };
    if voter.is_err() && undo_drain {
        api.set_drained(&name, false).await.map(drop)?;
    }
    let replica = match voter? {
        Some(replica) => replica,
        None => listed.as_ref().map_err(Problem::clone)?.0.profile.store.replica,
    };
    if store.is_founded() {
        store.remember_retired(&name, replica).await?;
    }
    if let Some((member, _)) = listed.ok().filter(|(member, _)| !member.state.is_live()) {
        api.membership.forget(&member.name).await;
    }
    let is_visible = |topology: &Topology| {
        topology
            .member(&name)
            .is_none_or(|member| member.state.is_live() && (member.profile.is_retired || !store.is_founded()))
    };
    let _ = timeout(VISIBILITY_TIMEOUT, api.directory.until(is_visible)).await;
    Ok(StatusCode::NO_CONTENT)
}

/// Drain a member
///
/// The member fails its readiness check and leaves the ring. The member finishes the requests that it has already
/// accepted, and still forwards requests to other members.
#[utoipa::path(post, path = "/v1/members/{name}/drain", tag = "members", params(("name" = String, Path, example = "n1")), responses(
    (status = OK, description = "The member is drained", body = MemberStatus),
    (status = NOT_FOUND, description = "No member has this name"),
    (status = SERVICE_UNAVAILABLE, description = "The member cannot be reached"),
))]
pub async fn drain_member(
    State(api): State<Arc<Api>>,
    Path(name): Path<String>,
) -> Result<Json<MemberStatus>, Problem> {
    api.set_drained(&name, true).await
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
    if api.member(&name)?.0.profile.is_retired {
        api.store.reinstate(&name).await?;
    }
    api.set_drained(&name, false).await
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
    let (member, _) = api.member(&name)?;
    api.membership.undamp(&member.name).await;
    api.await_status(&name, |topology, member| !topology.status_of(member).damped).await
}

impl Api {
    pub(super) fn member(&self, name: &str) -> Result<(Arc<Member>, MemberStatus), Problem> {
        let topology = self.directory.topology();
        let member = topology
            .member(name)
            .ok_or_else(|| Code::NotFound.because(format!("no member is named {name:?}")))?;
        Ok((member.clone(), topology.status_of(member)))
    }

    async fn set_drained(&self, name: &str, is_drained: bool) -> Result<Json<MemberStatus>, Problem> {
        let (member, _) = self.member(name)?;
        if !member.state.is_live() {
            return Err(Code::Unreachable
                .because(format!("{name} is {}, so it cannot be drained or undrained", member.state)));
        }
        let sent = self.membership.drain(&member, is_drained).await;
        sent.map_err(|error| Code::Unreachable.because(format!("cannot reach {name}: {error}")))?;
        self.await_status(name, |_, member| member.profile.is_drained == is_drained).await
    }

    /// Waits until a change to the member is visible on this node, and returns the member's status. A caller that
    /// reads from this node next then sees the change.
    async fn await_status(
        &self,
        name: &str,
        is_visible: impl Fn(&Topology, &Member) -> bool,
    ) -> Result<Json<MemberStatus>, Problem> {
        let visible = self
            .directory
            .until(|topology| topology.member(name).is_none_or(|member| is_visible(topology, member)));
        let _ = timeout(VISIBILITY_TIMEOUT, visible).await;
        Ok(Json(self.member(name)?.1))
    }
}
