//! The members.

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

/// Reached only if a contrary order overtakes the one that was given.
const SHOW_TIMEOUT: Duration = Duration::from_secs(2);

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
    let topology = api.directory.topology();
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
    Ok(Json(api.member(&name)?.1))
}

/// Retire a member
///
/// Its replica leaves the store. A live member is drained, and can then be stopped; a dead one is no longer listed.
/// Should it start again, it stays drained until it is undrained or has a new data directory.
#[utoipa::path(delete, path = "/v1/members/{name}", tag = "members", params(("name" = String, Path, example = "n1")), responses(
    (status = NO_CONTENT, description = "It is retired"),
    (status = NOT_FOUND, description = "No member or voter has this name"),
    (status = CONFLICT, description = "The store would lose its majority"),
    (status = SERVICE_UNAVAILABLE, description = "The store is unavailable"),
))]
pub async fn retire_member(
    State(api): State<Arc<Api>>,
    Path(name): Path<String>,
) -> Result<StatusCode, Problem> {
    let (store, listed) = (&api.store, api.member(&name));
    // Drained first, so that the store does not take it straight back as a spare.
    let mut undo_drain = false;
    if listed.as_ref().is_ok_and(|(member, _)| member.state.is_live() && !member.profile.is_drained) {
        if store.is_founded() {
            store.retire(&name, Retirement::Check).await?;
        }
        // One that cannot be reached has just died, and needs no draining.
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
    let is_shown = |topology: &Topology| {
        topology
            .member(&name)
            .is_none_or(|member| member.state.is_live() && (member.profile.is_retired || !store.is_founded()))
    };
    let _ = timeout(SHOW_TIMEOUT, api.directory.until(is_shown)).await;
    Ok(StatusCode::NO_CONTENT)
}

/// Drain a member
///
/// It fails readiness and leaves the ring. It finishes the requests that it has, and goes on forwarding.
#[utoipa::path(post, path = "/v1/members/{name}/drain", tag = "members", params(("name" = String, Path, example = "n1")), responses(
    (status = OK, description = "The member, now drained", body = MemberStatus),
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
/// This also brings back a member that was retired.
#[utoipa::path(post, path = "/v1/members/{name}/undrain", tag = "members", params(("name" = String, Path, example = "n1")), responses(
    (status = OK, description = "The member, no longer drained", body = MemberStatus),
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
/// It returns to the ring, and every node clears its flap score.
#[utoipa::path(post, path = "/v1/members/{name}/undamp", tag = "members", params(("name" = String, Path, example = "n1")), responses(
    (status = OK, description = "The member, no longer damped", body = MemberStatus),
    (status = NOT_FOUND, description = "No member has this name"),
))]
pub async fn undamp_member(
    State(api): State<Arc<Api>>,
    Path(name): Path<String>,
) -> Result<Json<MemberStatus>, Problem> {
    let (member, _) = api.member(&name)?;
    api.membership.undamp(&member.name).await;
    api.status_once(&name, |topology, member| !topology.status_of(member).damped).await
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
            return Err(
                Code::Unreachable.because(format!("{name} is {}, so it takes no orders", member.state))
            );
        }
        let ordered = self.membership.drain(&member, is_drained).await;
        ordered.map_err(|error| Code::Unreachable.because(format!("cannot reach {name}: {error}")))?;
        self.status_once(name, |_, member| member.profile.is_drained == is_drained).await
    }

    /// Waits for a change to show, so that a caller who reads next from this node sees it.
    async fn status_once(
        &self,
        name: &str,
        shows: impl Fn(&Topology, &Member) -> bool,
    ) -> Result<Json<MemberStatus>, Problem> {
        let shown = self
            .directory
            .until(|topology| topology.member(name).is_none_or(|member| shows(topology, member)));
        let _ = timeout(SHOW_TIMEOUT, shown).await;
        Ok(Json(self.member(name)?.1))
    }
}
