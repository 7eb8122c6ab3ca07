//! The replicated state of roles.
//!
//! A role is granted only while it has no holder. A grant ends only when the holder releases the role, or when the
//! holder's session closes. Each grant has a higher fence than every earlier grant.

use std::collections::BTreeMap;
use std::io;

use serde::{Deserialize, Serialize};

use crate::config::{Gates, PRIMARY};
use crate::session;
use crate::store::{self, ApplyContext, Machines, Rows, RowsMut, Table, Watched, register_commands};

const ROLES: Table<Role> = Table::new("role/");
/// Each node's candidacy, keyed by session id.
const CANDIDACIES: Table<Candidacy> = Table::new("candidacy/");
/// A single row with the fence of the latest role command. Long polls wait for this row to change.
const VERSION: Table<u64> = Table::new("roles");
pub const MAX_ROLES: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Role {
    pub holder: Option<Holder>,
    /// The fence of the latest grant.
    pub fence: u64,
    /// A number that rises with every change to the role.
    pub version: u64,
    /// Whether an operator has stopped the role. The holder of a stopped role is demoted, and gets no successor.
    pub is_stopped: bool,
    /// The priorities that were set through the API, by node name. They override the priorities in the config.
    pub priorities: BTreeMap<String, i32>,
    /// The gates that were set through the API. They override `holders_gates`.
    pub gates: Option<Gates>,
    /// The gates in the latest holder's config. Storing them makes all nodes use the same gates while their configs
    /// differ.
    pub holders_gates: Gates,
    /// Whether any node's config has named the role. If so, only nodes whose config names the role may lead it,
    /// because other nodes would not run the role's commands.
    is_configured: bool,
    /// Whether an operator has deleted the role. The row is removed once the role has no holder.
    is_deleted: bool,
    /// The target of a pending transfer. That node is ranked first for the next grant.
    wanted: Option<String>,
    /// The nodes that have resigned or failed a promotion since the last successful promotion. They are ranked after
    /// all other candidates, in this order.
    shunned: Vec<String>,
}

/// The node to which a role is granted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub node: String,
    pub session: u64,
    pub phase: Phase,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// The role has been granted, and the holder has not yet reported that its promotion succeeded.
    Promoting,
    /// The holder has been promoted, and is the role's leader.
    Leading,
    /// The holder has been asked to release the role, and has not yet done so.
    Demoting,
}

/// A node's report of whether it can lead, and of the roles in its config. The report lasts as long as the node's
/// session.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Candidacy {
    pub node: String,
    /// Whether the node's app is healthy, and the node is neither draining nor damped.
    pub is_fit: bool,
    /// The roles in the node's config, by name.
    pub configured: BTreeMap<String, Offer>,
}

/// One node's settings for one role.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Offer {
    /// The node's priority in its own config. A candidate with a higher priority is ranked earlier.
    pub priority: i32,
    pub gates: Gates,
    /// Whether the node's config sets `on_promote`, `on_demote` or `run` for the role.
    pub has_commands: bool,
    /// Whether the node has withdrawn for a while because its promotion failed.
    pub is_resting: bool,
}

/// A session's id, and the candidacy that the session reported.
type SessionCandidacy = (u64, Candidacy);

/// A command on the table of roles. After every command, each role is reconciled with the current candidacies.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    /// Records a node's candidacy, and creates the roles that the node's config names.
    Stand { session: u64, candidacy: Candidacy },
    /// Only reconciles the roles. The store's leader proposes this command when a candidate's session has closed.
    Settle,
    /// Creates or updates a role. A field that is `None` keeps its current value.
    Put { role: String, is_stopped: Option<bool>, priorities: Option<BTreeMap<String, i32>> },
    /// Changes a role that already exists.
    Change { role: String, change: Change },
}

/// A change to one role. A change that names a fence is ignored unless the fence is that of the role's latest grant.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    /// The holder reports that its promotion succeeded.
    Promoted { fence: u64 },
    /// The holder has stopped acting for the role, and gives the role up.
    Release { fence: u64 },
    /// The holder gives the role up because its promotion failed, and is ranked last for the next grant.
    Fail { fence: u64 },
    /// Demotes the holder, so that the role is granted to this node next.
    Transfer { to: String },
    /// Demotes the holder, and ranks the holder last for the next grant.
    Resign,
    /// Overrides the role's gates. `None` restores the gates from the config.
    Gates(Option<Gates>),
    /// Stops the role, and deletes the role once it has no holder.
    Delete,
}

/// The reason why a command was refused. The requested change was not made.
#[derive(Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum Refusal {
    #[error("there is no such role")]
    NoSuchRole,
    #[error(
        "{0:?} is no candidate; it needs a session with the store, a healthy app and the role's commands in its config, and must not be draining or damped"
    )]
    NoCandidate(String),
    #[error("the role is stopped; set `stopped` to false first")]
    Stopped,
    #[error(
        "the role cannot be deleted, because it is `primary` or is in a running node's config; remove a configured role from every config first"
    )]
    Configured,
    #[error("the cluster has its limit of {MAX_ROLES} roles")]
    TooMany,
}

/// A role, and the names of the nodes that could lead it. The best candidate comes first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RoleEntry {
    pub role: Role,
    pub candidates: Vec<String>,
}

/// Every role with its candidates, by the role's name.
pub struct AllRoles;

pub fn register(machines: &mut Machines) {
    let due = |rows: &dyn Rows, _| {
        let (_, closed) = candidacies(rows)?;
        Ok(if closed.is_empty() { Vec::new() } else { vec![Command::Settle] })
    };
    register_commands!(machines, Command);
    machines.watched::<AllRoles>().due(due);
}

impl Role {
    /// Returns the holder's name, unless the holder is being promoted or demoted.
    pub fn leader(&self) -> Option<&str> {
        self.holder
            .as_ref()
            .filter(|holder| holder.phase == Phase::Leading)
            .map(|holder| holder.node.as_str())
    }

    pub fn effective_gates(&self) -> Gates {
        self.gates.unwrap_or(self.holders_gates)
    }

    /// Returns the session and name of each node that could lead the role, with the best candidate first.
    ///
    /// The target of a transfer ranks first, and the nodes in `shunned` rank last. Otherwise a higher priority ranks
    /// earlier, and names break ties. If any node has commands for the role, nodes without commands are not
    /// candidates.
    fn candidates<'a>(&self, name: &str, all: &'a [SessionCandidacy]) -> Vec<(u64, &'a str)> {
        let offer_of = |candidacy: &Candidacy| candidacy.configured.get(name).copied();
        let needs_commands =
            all.iter().filter_map(|(_, candidacy)| offer_of(candidacy)).any(|offer| offer.has_commands);
        let rank = |(session, candidacy): &'a SessionCandidacy| {
            let node = &candidacy.node;
            let offer = offer_of(candidacy).or((!self.is_configured).then(Offer::default))?;
            let is_able = candidacy.is_fit && !offer.is_resting && offer.has_commands == needs_commands;
            // After a node restarts, its old session stays open until it expires. Only the node's newest session can
            // act.
            let is_latest = all.iter().all(|(other, candidacy)| candidacy.node != *node || other <= session);
            let priority = std::cmp::Reverse(self.priorities.get(node).copied().unwrap_or(offer.priority));
            let is_not_transfer_target = self.wanted.as_ref() != Some(node);
            let shunned_rank = self.shunned.iter().position(|shunned| shunned == node);
            // `false` sorts before `true`, and `None` sorts before `Some`.
            let order = (is_not_transfer_target, shunned_rank, priority, node.as_str());
            (is_able && is_latest).then_some((order, *session))
        };
        let mut ranked: Vec<_> = all.iter().filter_map(rank).collect();
        ranked.sort();
        ranked.into_iter().map(|((.., node), session)| (session, node)).collect()
    }

    /// Brings the role into line with the candidacies of the open sessions. A holder whose session has closed is
    /// removed, and a holder that should not lead is demoted. A role with no holder is granted to the best candidate,
    /// under `fence`.
    fn reconcile(&mut self, name: &str, all: &[SessionCandidacy], fence: u64) {
        self.holder.take_if(|holder| all.iter().all(|(session, _)| *session != holder.session));
        let candidates = self.candidates(name, all);
        self.wanted.take_if(|wanted| candidates.iter().all(|(_, node)| node != wanted));
        if let Some(holder) = &mut self.holder {
            let is_candidate = candidates.iter().any(|(session, _)| *session == holder.session);
            if self.is_stopped || !is_candidate || self.wanted.is_some() {
                holder.phase = Phase::Demoting;
            }
        } else if let Some((session, node)) = candidates.first().filter(|_| !self.is_stopped) {
            self.holder = Some(Holder { node: (*node).into(), session: *session, phase: Phase::Promoting });
            let offer = all
                .iter()
                .find(|(other, _)| other == session)
                .and_then(|(_, candidacy)| candidacy.configured.get(name));
            self.fence = fence;
            self.wanted = None;
            self.holders_gates = offer.map(|offer| offer.gates).unwrap_or_default();
        }
    }

    /// Ranks the holder behind all other candidates for the next grant.
    fn rank_holder_last(&mut self) {
        if let Some(Holder { node, .. }) = &self.holder {
            self.shunned.retain(|shunned| shunned != node);
            self.shunned.push(node.clone());
        }
    }

    fn change(&mut self, name: &str, change: Change, all: &[SessionCandidacy]) -> Result<(), Refusal> {
        match (change, &mut self.holder) {
            (Change::Promoted { fence }, Some(holder))
                if fence == self.fence && holder.phase == Phase::Promoting =>
            {
                holder.phase = Phase::Leading;
                self.shunned.clear();
            }
            (Change::Fail { fence }, Some(_)) if fence == self.fence => {
                self.rank_holder_last();
                self.holder = None;
            }
            (Change::Release { fence }, holder) if fence == self.fence => *holder = None,
            (Change::Transfer { .. }, _) if self.is_stopped => return Err(Refusal::Stopped),
            (Change::Transfer { to }, Some(holder))
                if holder.node == to && holder.phase != Phase::Demoting => {}
            (Change::Transfer { to }, _) => {
                if self.candidates(name, all).iter().all(|(_, node)| *node != to) {
                    return Err(Refusal::NoCandidate(to));
                }
                self.wanted = Some(to);
            }
            (Change::Resign, Some(holder)) => {
                holder.phase = Phase::Demoting;
                self.rank_holder_last();
            }
            (Change::Gates(gates), _) => self.gates = gates,
            (Change::Delete, _)
                if name == PRIMARY
                    || all.iter().any(|(_, candidacy)| candidacy.configured.contains_key(name)) =>
            {
                return Err(Refusal::Configured);
            }
            (Change::Delete, _) => {
                self.is_deleted = true;
                self.is_stopped = true;
            }
            (Change::Promoted { .. } | Change::Release { .. } | Change::Fail { .. } | Change::Resign, _) => {}
        }
        Ok(())
    }
}

impl store::Command for Command {
    const NAME: &'static str = "roles";
    const IS_URGENT: bool = true;
    /// The role's fence before any grant that this command causes. `Stand` and `Settle` reply with 0.
    type Reply = Result<u64, Refusal>;

    fn flow(&self) -> &str {
        match self {
            Command::Put { role, .. } | Command::Change { role, .. } => role,
            Command::Stand { .. } | Command::Settle => "",
        }
    }

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<Self::Reply> {
        let before = all_roles(rows)?;
        let mut roles = before.clone();
        if let Command::Stand { session, candidacy } = &self {
            CANDIDACIES.put(rows, session, candidacy);
        }
        let (open, closed) = candidacies(rows)?;
        closed.iter().for_each(|session| CANDIDACIES.remove(rows, session));
        VERSION.put(rows, "", &context.fence);

        let reply = match self {
            Command::Settle => Ok(0),
            Command::Stand { candidacy, .. } => {
                candidacy
                    .configured
                    .into_keys()
                    .for_each(|name| declare(&mut roles, name).is_configured = true);
                Ok(0)
            }
            Command::Put { role, .. } if roles.len() >= MAX_ROLES && !roles.contains_key(&role) => {
                Err(Refusal::TooMany)
            }
            Command::Put { role, is_stopped, priorities } => {
                let role = declare(&mut roles, role);
                role.is_stopped = is_stopped.unwrap_or(role.is_stopped);
                role.priorities = priorities.unwrap_or(std::mem::take(&mut role.priorities));
                Ok(role.fence)
            }
            Command::Change { role: name, change } => match roles.get_mut(&name) {
                Some(role) => role.change(&name, change, &open).map(|()| role.fence),
                None => Err(Refusal::NoSuchRole),
            },
        };
        for (name, mut role) in roles {
            role.reconcile(&name, &open, context.fence);
            if role.is_deleted && role.holder.is_none() {
                ROLES.remove(rows, name);
            } else if before.get(&name) != Some(&role) {
                ROLES.put(rows, name, &Role { version: context.fence, ..role });
            }
        }
        Ok(reply)
    }

    fn adds_data(&self) -> bool {
        matches!(self, Command::Put { is_stopped: None, .. } | Command::Put { priorities: Some(_), .. })
    }
}

impl Watched for AllRoles {
    const NAME: &'static str = "roles";
    type Value = BTreeMap<String, RoleEntry>;

    fn version_row() -> String {
        VERSION.key("")
    }

    fn read(rows: &dyn Rows, _: Option<u64>) -> io::Result<Self::Value> {
        let (open, _) = candidacies(rows)?;
        let entry = |(name, role): (String, Role)| {
            let candidates = role.candidates(&name, &open).into_iter().map(|(_, node)| node.into()).collect();
            (name, RoleEntry { role, candidates })
        };
        Ok(all_roles(rows)?.into_iter().map(entry).collect())
    }
}

/// Whether the grant with this fence is still held, and its holder has not been asked to release the role.
pub fn is_granted(rows: &dyn Rows, role: &str, fence: u64) -> io::Result<bool> {
    let role = ROLES.get(rows, role)?.filter(|role| role.fence == fence);
    Ok(role.and_then(|role| role.holder).is_some_and(|holder| holder.phase != Phase::Demoting))
}

/// Returns every role by name. `primary` is included even if it has no row.
fn all_roles(rows: &dyn Rows) -> io::Result<BTreeMap<String, Role>> {
    Ok([(PRIMARY.into(), Role::default())].into_iter().chain(ROLES.all(rows)?).collect())
}

/// Returns the role with this name, and creates the role if necessary. A role that is being deleted is reset to the
/// defaults, but keeps its fence and its holder until the holder releases it.
fn declare(roles: &mut BTreeMap<String, Role>, name: String) -> &mut Role {
    let role = roles.entry(name).or_default();
    if role.is_deleted {
        *role = Role { holder: role.holder.take(), fence: role.fence, ..Role::default() };
    }
    role
}

/// Returns the candidacies of the open sessions, and the ids of the closed sessions that still have a candidacy.
fn candidacies(rows: &dyn Rows) -> io::Result<(Vec<SessionCandidacy>, Vec<u64>)> {
    let mut open = Vec::new();
    let mut closed = Vec::new();
    for (session, candidacy) in CANDIDACIES.all(rows)? {
        let session = session.parse().map_err(io::Error::other)?;
        if session::is_open(rows, session)? { open.push((session, candidacy)) } else { closed.push(session) }
    }
    Ok((open, closed))
}
