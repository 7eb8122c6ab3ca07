//! The calls that manage roles and their gates.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Api;
use super::extract::{Body, JsonResult, MAX_WAIT, Paging, Path, Query};
use super::openapi::NeedsStore;
use crate::config::{ChosenGates, Gates, Name};
use crate::problem::{Code, Problem};
use crate::role::{AllRoles, Change, Command, Refusal, RoleStatus};
use crate::runtime::{select, timeout};
use crate::units::{Span, check_range};

/// How long a call waits for a handover to finish. After this time, the call answers with the role's current state.
const HANDOVER_WAIT: Duration = Duration::from_secs(120);

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct RolePage {
    /// The roles, sorted by name.
    pub roles: Vec<RoleStatus>,
    /// The value to pass as `after` to get the next page. The last page has no `next`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub next: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct LongPoll {
    /// How long to wait for the role to change. The maximum is five minutes.
    #[param(value_type = Option<String>, example = "30s")]
    wait: Option<Span>,
    /// The last `version` that the caller saw. Without this parameter, the call waits for the next change.
    after: Option<u64>,
}

/// A role's settings. A field that is left out keeps its current value.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RoleSettings {
    /// Whether the role is stopped. A stopped role has no leader, which is useful during maintenance.
    stopped: Option<bool>,
    /// Each member's priority, by name. A vacant role goes to the candidate with the highest priority.
    #[schema(value_type = Option<BTreeMap<String, i32>>, example = json!({"n1": 10}))]
    priorities: Option<BTreeMap<Name, i32>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Transfer {
    /// The member that should lead the role.
    #[schema(value_type = String, example = "n2")]
    to: Name,
}

/// List the roles
#[utoipa::path(get, path = "/v1/roles", tag = "roles", params(Paging), responses(NeedsStore, (status = OK, description = "The response lists one page of roles", body = RolePage)))]
pub async fn list_roles(State(api): State<Arc<Api>>, Query(paging): Query<Paging>) -> JsonResult<RolePage> {
    let table = api.store.current::<AllRoles>().await?;
    let all: Vec<_> = table.iter().map(|(name, role)| api.roles.status(name, role)).collect();
    let (page, next) = paging.page_of(&all, |role| &role.name)?;
    Ok(Json(RolePage { roles: page.to_vec(), next }))
}

/// Describe a role, or wait for it to change
#[utoipa::path(get, path = "/v1/roles/{role}", tag = "roles", params(("role" = String, Path, example = "primary"), LongPoll),
    responses(NeedsStore, (status = OK, description = "The response describes the role", body = RoleStatus)))]
pub async fn get_role(
    State(api): State<Arc<Api>>,
    Path(role): Path<Name>,
    Query(poll): Query<LongPoll>,
) -> JsonResult<RoleStatus> {
    check_range("wait", poll.wait.unwrap_or_default(), Span(0), MAX_WAIT)?;
    let wait = poll.wait.map(Span::duration);
    let current = api.role(&role).await?;
    let after = poll.after.unwrap_or(current.version);
    match wait.filter(|_| current.version <= after) {
        Some(wait) => api.await_role(&role, wait, |role| role.version > after).await,
        None => Ok(Json(current)),
    }
}

/// Create a role, or change its settings
#[utoipa::path(put, path = "/v1/roles/{role}", tag = "roles", params(("role" = String, Path, example = "reports")), request_body = RoleSettings,
    responses(
        NeedsStore,
        (status = OK, description = "The role has these settings. If the role is stopped, its leader has released it", body = RoleStatus),
        (status = CONFLICT, description = "The cluster has too many roles"),
        (status = INSUFFICIENT_STORAGE, description = "A voter is low on disk space"),
    ))]
pub async fn put_role(
    State(api): State<Arc<Api>>,
    Path(role): Path<Name>,
    Body(settings): Body<RoleSettings>,
) -> JsonResult<RoleStatus> {
    let priorities = settings
        .priorities
        .map(|all| all.into_iter().map(|(name, priority)| (name.to_string(), priority)).collect());
    api.write_role_command(Command::Put { role: role.to_string(), is_stopped: settings.stopped, priorities })
        .await?;
    let current = api.role(&role).await?;
    let is_settled =
        |role: &RoleStatus| role.version >= current.version && (!role.stopped || role.holder.is_none());
    api.await_role(&role, HANDOVER_WAIT, is_settled).await
}

/// Delete a role
#[utoipa::path(delete, path = "/v1/roles/{role}", tag = "roles", params(("role" = String, Path, example = "reports")), responses(
    NeedsStore,
    (status = NO_CONTENT, description = "The leader has released the role, and the role is deleted"),
    (status = CONFLICT, description = "The role is `primary`, or a running node's config names the role"),
))]
pub async fn delete_role(State(api): State<Arc<Api>>, Path(role): Path<Name>) -> Result<StatusCode, Problem> {
    api.change(&role, Change::Delete).await?;
    // The wait ends when the role is no longer found.
    let _ = api.await_role(&role, HANDOVER_WAIT, |_| false).await;
    Ok(StatusCode::NO_CONTENT)
}

/// Transfer a role to another member
///
/// The new leader takes over after the old leader's requests and commands have ended.
#[utoipa::path(post, path = "/v1/roles/{role}/transfer", tag = "roles", params(("role" = String, Path, example = "primary")), request_body = Transfer,
    responses(
        NeedsStore,
        (status = OK, description = "The chosen member now leads the role", body = RoleStatus),
        (status = CONFLICT, description = "The member is not a candidate, the member did not take the role, or the role is stopped"),
    ))]
pub async fn transfer_role(
    State(api): State<Arc<Api>>,
    Path(role): Path<Name>,
    Body(Transfer { to }): Body<Transfer>,
) -> JsonResult<RoleStatus> {
    let old_fence = api.change(&role, Change::Transfer { to: to.to_string() }).await?;
    let is_transferred = |role: &RoleStatus| role.leader.as_deref() == Some(to.as_str());
    let is_decided = |role: &RoleStatus| {
        (role.fence >= old_fence && is_transferred(role)) || has_moved_on(role, old_fence)
    };
    let current = api.await_role(&role, HANDOVER_WAIT, is_decided).await?;
    if is_transferred(&current) {
        Ok(current)
    } else {
        Err(Code::Conflict
            .because(format!("{to} has not taken the role, which is {}; see the log of {to}", current.state)))
    }
}

/// Make a role's leader resign
///
/// The role goes to another candidate. If there is no other candidate, the same member leads the role again with a
/// new fence.
#[utoipa::path(post, path = "/v1/roles/{role}/resign", tag = "roles", params(("role" = String, Path, example = "primary")),
    responses(NeedsStore, (status = OK, description = "The leader has resigned, and the response describes the role with its next leader", body = RoleStatus)))]
pub async fn resign_role(State(api): State<Arc<Api>>, Path(role): Path<Name>) -> JsonResult<RoleStatus> {
    let old_fence = api.change(&role, Change::Resign).await?;
    api.await_role(&role, HANDOVER_WAIT, |role| has_moved_on(role, old_fence)).await
}

/// Read a role's gates
#[utoipa::path(get, path = "/v1/roles/{role}/gates", tag = "roles", params(("role" = String, Path, example = "primary")),
    responses(NeedsStore, (status = OK, description = "The response gives the gates that now apply to the role's standbys", body = Gates)))]
pub async fn get_gates(State(api): State<Arc<Api>>, Path(role): Path<Name>) -> JsonResult<Gates> {
    Ok(Json(api.role(&role).await?.gates))
}

/// Set a role's gates, overriding the config
#[utoipa::path(put, path = "/v1/roles/{role}/gates", tag = "roles", params(("role" = String, Path, example = "primary")), request_body = ChosenGates,
    responses(NeedsStore, (status = OK, description = "The response gives the gates that now apply to the role's standbys", body = Gates)))]
pub async fn put_gates(
    State(api): State<Arc<Api>>,
    Path(role): Path<Name>,
    Body(chosen): Body<ChosenGates>,
) -> JsonResult<Gates> {
    let gates = chosen.over(api.role(&role).await?.gates).map_err(|fault| Code::BadRequest.because(fault))?;
    api.set_gates(&role, Some(gates)).await
}

/// Reset a role's gates to those in the config
#[utoipa::path(delete, path = "/v1/roles/{role}/gates", tag = "roles", params(("role" = String, Path, example = "primary")),
    responses(NeedsStore, (status = OK, description = "The response gives the gates that now apply to the role's standbys", body = Gates)))]
pub async fn reset_gates(State(api): State<Arc<Api>>, Path(role): Path<Name>) -> JsonResult<Gates> {
    api.set_gates(&role, None).await
}

/// Whether the grant with `fence` has ended: the role now has no holder, or has a leader with a higher fence.
fn has_moved_on(role: &RoleStatus, fence: u64) -> bool {
    role.fence >= fence && (role.holder.is_none() || (role.fence > fence && role.leader.is_some()))
}

impl Api {
    pub(super) async fn role(&self, name: &Name) -> Result<RoleStatus, Problem> {
        let table = self.store.current::<AllRoles>().await?;
        Ok(self.roles.status(name.as_str(), table.get(name.as_str()).ok_or(Refusal::NoSuchRole)?))
    }

    /// Waits until this node's view of the role satisfies `is_done`, and then reads the role from the store. The wait
    /// also ends after `limit`, or when the server closes. Fails if the role does not exist.
    async fn await_role(
        &self,
        name: &Name,
        limit: Duration,
        is_done: impl Fn(&RoleStatus) -> bool,
    ) -> JsonResult<RoleStatus> {
        let roles = &self.roles;
        let mut table = self.roles.watch_table();
        let seen = async {
            loop {
                let seen = table
                    .borrow_and_update()
                    .as_ref()
                    .and_then(|all| Some(roles.status(name.as_str(), all.get(name.as_str())?)));
                match seen {
                    Some(role) if is_done(&role) => return Ok::<_, Problem>(()),
                    Some(_) => {}
                    // Either this node's view is behind or the role is deleted. The read fails in the second case.
                    None => drop(self.role(name).await?),
                }
                let _ = table.changed().await;
            }
        };
        select! {
            seen = timeout(limit, seen) => seen.unwrap_or(Ok(()))?,
            () = self.server.closing() => {}
        }
        self.role(name).await.map(Json)
    }

    async fn set_gates(&self, role: &Name, gates: Option<Gates>) -> JsonResult<Gates> {
        self.change(role, Change::Gates(gates)).await?;
        let version = self.role(role).await?.version;
        Ok(Json(self.await_role(role, HANDOVER_WAIT, |role| role.version >= version).await?.gates))
    }

    async fn change(&self, role: &Name, change: Change) -> Result<u64, Problem> {
        self.write_role_command(Command::Change { role: role.to_string(), change }).await
    }

    async fn write_role_command(&self, command: Command) -> Result<u64, Problem> {
        Ok(self.store.write(&command).await??)
    }
}
