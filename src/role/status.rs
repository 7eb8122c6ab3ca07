//! The form in which users see roles: statuses, metrics and events.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::machine::{Phase, RoleEntry};
use super::{RoleTable, Roles};
use crate::config::Gates;
use crate::telemetry::Metrics;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Role)]
pub struct RoleStatus {
    #[schema(example = "primary")]
    pub name: String,
    pub state: RoleState,
    /// The member that leads the role. The value is null unless the state is `leading`.
    #[schema(example = "n1", required)]
    pub leader: Option<String>,
    /// The member that holds the role, including while that member is being promoted or demoted.
    #[schema(example = "n1", required)]
    pub holder: Option<String>,
    /// The fence of the latest grant. The fence never falls, and is below 2^53.
    #[schema(example = 1_798_750_000_000_042_u64)]
    pub fence: u64,
    /// Whether the node that answers leads the role. The node checks its own lease as it answers.
    pub is_leader: bool,
    pub stopped: bool,
    /// The members that could lead the role, with the most likely next leader first.
    pub candidates: Vec<String>,
    /// The priorities that were set through the API, by member name.
    pub priorities: BTreeMap<String, i32>,
    pub gates: Gates,
    /// A number that rises with each change to the role. Pass the number as `after` to wait for the next change.
    pub version: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum RoleState {
    /// There is no candidate.
    Vacant,
    Promoting,
    Leading,
    Demoting,
    Stopped,
}

impl Roles {
    pub fn status(&self, name: &str, RoleEntry { role, candidates }: &RoleEntry) -> RoleStatus {
        let is_leader =
            self.admit(name).is_some_and(|permit| permit.fence() == role.fence) && role.leader().is_some();
        RoleStatus {
            name: name.into(),
            state: match role.holder.as_ref().map(|holder| holder.phase) {
                Some(Phase::Promoting) => RoleState::Promoting,
                Some(Phase::Leading) => RoleState::Leading,
                Some(Phase::Demoting) => RoleState::Demoting,
                None if role.is_stopped => RoleState::Stopped,
                None => RoleState::Vacant,
            },
            leader: role.leader().map(Into::into),
            holder: role.holder.as_ref().map(|holder| holder.node.clone()),
            fence: role.fence,
            is_leader,
            stopped: role.is_stopped,
            candidates: candidates.clone(),
            priorities: role.priorities.clone(),
            gates: role.effective_gates(),
            version: role.version,
        }
    }

    /// Returns the status of every role from this node's copy of the table, which may be stale.
    pub fn statuses(&self) -> Vec<RoleStatus> {
        let table = self.table.borrow().clone().unwrap_or_default();
        table.iter().map(|(name, standing)| self.status(name, standing)).collect()
    }

    pub fn register(self: &Arc<Self>, metrics: &Metrics) {
        let per_role = |name, help, read: fn(&RoleStatus) -> i64| {
            let roles = self.clone();
            metrics.register_reader(name, help, move || {
                roles.statuses().iter().map(|role| (vec![("role", role.name.clone())], read(role))).collect()
            });
        };
        per_role("role_is_leader", "1 if this node leads the role", |role| role.is_leader.into());
        per_role("role_has_leader", "1 if any node leads the role", |role| role.leader.is_some().into());
    }

    /// Emits an event for each role that was created, changed or deleted between the two tables.
    pub(super) fn announce(&self, before: &RoleTable, now: &RoleTable) {
        let changed =
            now.iter().filter(|(name, new)| before.get(*name).is_none_or(|old| old.role != new.role));
        for (name, standing) in changed {
            self.events.announce("role", &self.status(name, standing));
        }
        for name in before.keys().filter(|name| !now.contains_key(*name)) {
            self.events.announce("role_deleted", &json!({ "name": name }));
        }
    }
}
