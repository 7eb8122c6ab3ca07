//! Roles and their gates.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use utoipa::{IntoParams, ToSchema};

use super::Api;
use super::extract::{Answer, Body, MAX_WAIT, Paging, Path, Query};
use super::openapi::NeedsStore;
use crate::config::{ChosenGates, Gates, Name};
use crate::problem::{Code, Problem};
use crate::role::{AllRoles, Change, Command, Refusal, RoleStatus};
use crate::units::{Span, check_range};

/// How long a call waits for a handover to finish, before it answers with how far that has got.
const HANDOVER_WAIT: Duration = Duration::from_secs(120);

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct RolePage {
    /// Sorted by name.
    pub roles: Vec<RoleStatus>,
    /// Pass this as `after` for the next page. Absent on the last one.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub next: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct LongPoll {
    /// How long to wait for a change, up to five minutes.
    #[param(value_type = Option<String>, example = "30s")]
    wait: Option<Span>,
    /// The `version` last seen. Without it, the wait is for a change from now.
    after: Option<u64>,
}

/// What is left out stays as it is.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RoleSettings {
    /// Leaves the role with no leader, for maintenance.
    stopped: Option<bool>,
    /// By member. A vacant role goes to the highest.
    #[schema(value_type = Option<BTreeMap<String, i32>>, example = json!({"n1": 10}))]
    priorities: Option<BTreeMap<Name, i32>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Transfer {
    #[schema(value_type = String, example = "n2")]
    to: Name,
}

/// List the roles
#[utoipa::path(get, path = "/v1/roles", tag = "roles", params(Paging), responses(NeedsStore, (status = OK, description = "One page of roles", body = RolePage)))]
pub async fn list_roles(State(api): State<Arc<Api>>, Query(paging): Query<Paging>) -> Answer<RolePage> {
    let (standings, _) = api.store.read(&AllRoles(None)).await?;
    let all: Vec<_> = standings.iter().map(|(name, role)| api.roles.status(name, role)).collect();
    let (page, next) = paging.cut(&all, |role| &role.name)?;
    Ok(Json(RolePage { roles: page.to_vec(), next }))
}

/// Describe a role, or wait for it to change
#[utoipa::path(get, path = "/v1/roles/{role}", tag = "roles", params(("role" = String, Path, example = "primary"), LongPoll),
    responses(NeedsStore, (status = OK, description = "The role", body = RoleStatus)))]
pub async fn get_role(
    State(api): State<Arc<Api>>,
    Path(role): Path<Name>,
    Query(poll): Query<LongPoll>,
) -> Answer<RoleStatus> {
    check_range("wait", poll.wait.unwrap_or_default(), Span(0), MAX_WAIT)?;
    let (wait, now) = (poll.wait.map(Span::duration), api.role(&role).await?);
    let after = poll.after.unwrap_or(now.version);
    match wait.filter(|_| now.version <= after) {
        Some(wait) => api.role_once(&role, wait, |role| role.version > after).await,
        None => Ok(Json(now)),
    }
}

/// Declare a role, or change its settings
#[utoipa::path(put, path = "/v1/roles/{role}", tag = "roles", params(("role" = String, Path, example = "reports")), request_body = RoleSettings,
    responses(
        NeedsStore,
        (status = OK, description = "The role. If it was stopped, its leader has let go", body = RoleStatus),
        (status = CONFLICT, description = "There are too many roles"),
        (status = INSUFFICIENT_STORAGE, description = "A voter is low on disk space"),
    ))]
pub async fn put_role(
    State(api): State<Arc<Api>>,
    Path(role): Path<Name>,
    Body(settings): Body<RoleSettings>,
) -> Answer<RoleStatus> {
    let priorities = settings
        .priorities
        .map(|all| all.into_iter().map(|(name, priority)| (name.to_string(), priority)).collect());
    api.order(Command::Put { role: role.to_string(), is_stopped: settings.stopped, priorities }).await?;
    let now = api.role(&role).await?;
    let is_settled =
        |role: &RoleStatus| role.version >= now.version && (!role.stopped || role.holder.is_none());
    api.role_once(&role, HANDOVER_WAIT, is_settled).await
}

/// Delete a role
#[utoipa::path(delete, path = "/v1/roles/{role}", tag = "roles", params(("role" = String, Path, example = "reports")), responses(
    NeedsStore,
    (status = NO_CONTENT, description = "Its leader has let go, and it is gone"),
    (status = CONFLICT, description = "It is `primary`, or is in a running node's config"),
))]
pub async fn delete_role(State(api): State<Arc<Api>>, Path(role): Path<Name>) -> Result<StatusCode, Problem> {
    api.change(&role, Change::Delete).await?;
    // The wait ends when the role is no longer found.
    let _ = api.role_once(&role, HANDOVER_WAIT, |_| false).await;
    Ok(StatusCode::NO_CONTENT)
}

/// Hand a role to another member
///
/// The old leader's requests and commands end first.
#[utoipa::path(post, path = "/v1/roles/{role}/transfer", tag = "roles", params(("role" = String, Path, example = "primary")), request_body = Transfer,
    responses(
        NeedsStore,
        (status = OK, description = "The role, led by that member", body = RoleStatus),
        (status = CONFLICT, description = "The member is no candidate or did not take the role, or the role is stopped"),
    ))]
pub async fn transfer_role(
    State(api): State<Arc<Api>>,
    Path(role): Path<Name>,
    Body(Transfer { to }): Body<Transfer>,
) -> Answer<RoleStatus> {
    let before = api.change(&role, Change::Transfer { to: to.to_string() }).await?;
    let has_arrived = |role: &RoleStatus| role.leader.as_deref() == Some(to.as_str());
    let is_decided =
        |role: &RoleStatus| (role.fence >= before && has_arrived(role)) || has_moved_on(role, before);
    let now = api.role_once(&role, HANDOVER_WAIT, is_decided).await?;
    if has_arrived(&now) {
        Ok(now)
    } else {
        Err(Code::Conflict
            .because(format!("{to} has not taken the role, which is {}; see its log", now.state)))
    }
}

/// Have the leader give up a role
///
/// It goes to another candidate, or if there is none, back to the same one with a new fence.
#[utoipa::path(post, path = "/v1/roles/{role}/resign", tag = "roles", params(("role" = String, Path, example = "primary")),
    responses(NeedsStore, (status = OK, description = "The role, with its next leader", body = RoleStatus)))]
pub async fn resign_role(State(api): State<Arc<Api>>, Path(role): Path<Name>) -> Answer<RoleStatus> {
    let before = api.change(&role, Change::Resign).await?;
    api.role_once(&role, HANDOVER_WAIT, |role| has_moved_on(role, before)).await
}

/// Read a role's gates
#[utoipa::path(get, path = "/v1/roles/{role}/gates", tag = "roles", params(("role" = String, Path, example = "primary")),
    responses(NeedsStore, (status = OK, description = "The gates of its standbys", body = Gates)))]
pub async fn get_gates(State(api): State<Arc<Api>>, Path(role): Path<Name>) -> Answer<Gates> {
    Ok(Json(api.role(&role).await?.gates))
}

/// Set a role's gates, in place of the config's
#[utoipa::path(put, path = "/v1/roles/{role}/gates", tag = "roles", params(("role" = String, Path, example = "primary")), request_body = ChosenGates,
    responses(NeedsStore, (status = OK, description = "The gates of its standbys", body = Gates)))]
pub async fn put_gates(
    State(api): State<Arc<Api>>,
    Path(role): Path<Name>,
    Body(chosen): Body<ChosenGates>,
) -> Answer<Gates> {
    let gates = chosen.over(api.role(&role).await?.gates).map_err(|fault| Code::BadRequest.because(fault))?;
    api.set_gates(&role, Some(gates)).await
}

/// Go back to the gates in the config
#[utoipa::path(delete, path = "/v1/roles/{role}/gates", tag = "roles", params(("role" = String, Path, example = "primary")),
    responses(NeedsStore, (status = OK, description = "The gates of its standbys", body = Gates)))]
pub async fn reset_gates(State(api): State<Arc<Api>>, Path(role): Path<Name>) -> Answer<Gates> {
    api.set_gates(&role, None).await
}

fn has_moved_on(role: &RoleStatus, fence: u64) -> bool {
    role.fence >= fence && (role.holder.is_none() || (role.fence > fence && role.leader.is_some()))
}

impl Api {
    pub(super) async fn role(&self, name: &Name) -> Result<RoleStatus, Problem> {
        let (standings, _) = self.store.read(&AllRoles(None)).await?;
        Ok(self.roles.status(name.as_str(), standings.get(name.as_str()).ok_or(Refusal::NoSuchRole)?))
    }

    /// Waits until this node has seen the role as `is_done` wants it, and then reads it from the store.
    async fn role_once(
        &self,
        name: &Name,
        limit: Duration,
        is_done: impl Fn(&RoleStatus) -> bool,
    ) -> Answer<RoleStatus> {
        let (roles, mut standings) = (&self.roles, self.roles.standings());
        let seen = async {
            loop {
                let seen = standings
                    .borrow_and_update()
                    .as_ref()
                    .and_then(|all| Some(roles.status(name.as_str(), all.get(name.as_str())?)));
                match seen {
                    Some(role) if is_done(&role) => return Ok::<_, Problem>(()),
                    Some(_) => {}
                    None => drop(self.role(name).await?),
                }
                let _ = standings.changed().await;
            }
        };
        tokio::select! {
            seen = timeout(limit, seen) => seen.unwrap_or(Ok(()))?,
            () = self.server.closing() => {}
        }
        self.role(name).await.map(Json)
    }

    async fn set_gates(&self, role: &Name, gates: Option<Gates>) -> Answer<Gates> {
        self.change(role, Change::Gates(gates)).await?;
        let version = self.role(role).await?.version;
        Ok(Json(self.role_once(role, HANDOVER_WAIT, |role| role.version >= version).await?.gates))
    }

    async fn change(&self, role: &Name, change: Change) -> Result<u64, Problem> {
        self.order(Command::Change { role: role.to_string(), change }).await
    }

    async fn order(&self, command: Command) -> Result<u64, Problem> {
        Ok(self.store.write(&command).await??)
    }
}
