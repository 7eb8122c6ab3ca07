//! Roles as the store keeps them.
//!
//! A role is granted only while it has no holder, and a holder ends only by its own release or by the
//! closing of its session. Each grant has a higher fence than every one before.

use std::collections::BTreeMap;
use std::io;

use serde::{Deserialize, Serialize};

use crate::config::{Gates, PRIMARY};
use crate::session;
use crate::store;
use crate::store::{ApplyContext, LeaderTerm, Machines, Query, Rows, RowsMut, Table, register_commands};

const ROLES: Table<Role> = Table::new("role/");
/// By session.
const CANDIDACIES: Table<Candidacy> = Table::new("candidacy/");
/// One row: the fence of the latest command.
const VERSION: Table<u64> = Table::new("roles");
pub const MAX_ROLES: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Role {
    pub holder: Option<Holder>,
    /// Of the latest grant.
    pub fence: u64,
    /// Rises with every change.
    pub version: u64,
    pub is_stopped: bool,
    /// Set through the API. They beat the config's.
    pub priorities: BTreeMap<String, i32>,
    pub gates: Option<Gates>,
    /// From the config of the latest holder, so that all nodes go by the same while configs differ.
    pub holders_gates: Gates,
    /// Some node's config names it, so only such nodes may lead. Another would skip its commands.
    is_configured: bool,
    /// It goes once it has no holder.
    is_deleted: bool,
    /// Who gets it next, by a transfer.
    wanted: Option<String>,
    /// Those that resigned or failed to take it since it last had a leader. They go last, in this order.
    shunned: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub node: String,
    pub session: u64,
    pub phase: Phase,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Promoting,
    Leading,
    /// It has been asked to let go.
    Demoting,
}

/// What a node says of itself. It lasts as long as its session.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Candidacy {
    pub node: String,
    /// Its app is healthy, and it is neither draining nor damped.
    pub is_fit: bool,
    /// The roles in its config.
    pub configured: BTreeMap<String, Offer>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Offer {
    pub priority: i32,
    pub gates: Gates,
    pub has_commands: bool,
    /// After a failed promotion.
    pub is_resting: bool,
}

/// A session, and its candidacy.
type Stood = (u64, Candidacy);

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    Stand {
        session: u64,
        candidacy: Candidacy,
    },
    /// A session has closed.
    Settle,
    Put {
        role: String,
        is_stopped: Option<bool>,
        priorities: Option<BTreeMap<String, i32>>,
    },
    Change {
        role: String,
        change: Change,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Promoted {
        fence: u64,
    },
    Release {
        fence: u64,
    },
    /// A release by a node whose promotion failed.
    Fail {
        fence: u64,
    },
    Transfer {
        to: String,
    },
    Resign,
    /// `None` goes back to the config's.
    Gates(Option<Gates>),
    Delete,
}

/// Nothing was changed.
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
    #[error("the role is `primary` or is in a running node's config; remove it there first")]
    Configured,
    #[error("the cluster has its limit of {MAX_ROLES} roles")]
    TooMany,
}

/// A role, and those who could lead it, the likeliest first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    pub role: Role,
    pub candidates: Vec<String>,
}

/// Asks for every role, and their version. It holds the version that was last seen.
#[derive(Serialize, Deserialize)]
pub struct AllRoles(pub Option<u64>);

pub fn register(machines: &mut Machines) {
    let due =
        |rows: &dyn Rows, _| Ok(candidacies(rows)?.1.first().map(|_| Command::Settle).into_iter().collect());
    register_commands!(machines, Command);
    machines.query(AllRoles::answer).due(due);
}

impl Role {
    pub fn leader(&self) -> Option<&str> {
        self.holder
            .as_ref()
            .filter(|holder| holder.phase == Phase::Leading)
            .map(|holder| holder.node.as_str())
    }

    pub fn effective_gates(&self) -> Gates {
        self.gates.unwrap_or(self.holders_gates)
    }

    fn candidates<'a>(&self, name: &str, all: &'a [Stood]) -> Vec<(u64, &'a str)> {
        let offer_of = |candidacy: &Candidacy| candidacy.configured.get(name).copied();
        let needs_commands =
            all.iter().filter_map(|(_, theirs)| offer_of(theirs)).any(|offer| offer.has_commands);
        let rank = |(session, candidacy): &'a Stood| {
            let (node, offer) =
                (&candidacy.node, offer_of(candidacy).or((!self.is_configured).then(Offer::default))?);
            let is_able = candidacy.is_fit && !offer.is_resting && offer.has_commands == needs_commands;
            // After a restart the old session lingers, and only the newer can act.
            let is_latest = all.iter().all(|(other, theirs)| theirs.node != *node || other <= session);
            let priority = std::cmp::Reverse(self.priorities.get(node).copied().unwrap_or(offer.priority));
            let order = (
                self.wanted.as_ref() != Some(node),
                self.shunned.iter().position(|shunned| shunned == node),
                priority,
                node.as_str(),
            );
            (is_able && is_latest).then_some((order, *session))
        };
        let mut ranked: Vec<_> = all.iter().filter_map(rank).collect();
        ranked.sort();
        ranked.into_iter().map(|((.., node), session)| (session, node)).collect()
    }

    /// Asks a holder that should not lead to let go, and grants a role that has none.
    fn settle(&mut self, name: &str, all: &[Stood], fence: u64) {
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
                .find(|(theirs, _)| theirs == session)
                .and_then(|(_, theirs)| theirs.configured.get(name));
            (self.fence, self.wanted, self.holders_gates) =
                (fence, None, offer.map(|offer| offer.gates).unwrap_or_default());
        }
    }

    fn shun_holder(&mut self) {
        if let Some(Holder { node, .. }) = &self.holder {
            self.shunned.retain(|shunned| shunned != node);
            self.shunned.push(node.clone());
        }
    }

    fn change(&mut self, name: &str, change: Change, all: &[Stood]) -> Result<(), Refusal> {
        match (change, &mut self.holder) {
            (Change::Promoted { fence }, Some(holder))
                if fence == self.fence && holder.phase == Phase::Promoting =>
            {
                holder.phase = Phase::Leading;
                self.shunned.clear();
            }
            (Change::Fail { fence }, Some(_)) if fence == self.fence => {
                self.shun_holder();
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
                self.shun_holder();
            }
            (Change::Gates(gates), _) => self.gates = gates,
            (Change::Delete, _)
                if name == PRIMARY || all.iter().any(|(_, theirs)| theirs.configured.contains_key(name)) =>
            {
                return Err(Refusal::Configured);
            }
            (Change::Delete, _) => (self.is_deleted, self.is_stopped) = (true, true),
            (Change::Promoted { .. } | Change::Release { .. } | Change::Fail { .. } | Change::Resign, _) => {}
        }
        Ok(())
    }
}

impl store::Command for Command {
    const NAME: &'static str = "roles";
    const IS_URGENT: bool = true;
    /// The role's fence before the command.
    type Reply = Result<u64, Refusal>;

    fn flow(&self) -> &str {
        match self {
            Command::Put { role, .. } | Command::Change { role, .. } => role,
            Command::Stand { .. } | Command::Settle => "",
        }
    }

    fn apply(self, rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<Self::Reply> {
        let before = all_roles(rows)?;
        let mut roles = before.clone();
        if let Command::Stand { session, candidacy } = &self {
            CANDIDACIES.put(rows, session, candidacy);
        }
        let (open, closed) = candidacies(rows)?;
        closed.iter().for_each(|session| CANDIDACIES.remove(rows, session));
        VERSION.put(rows, "", &stamp.fence);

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
            role.settle(&name, &open, stamp.fence);
            if role.is_deleted && role.holder.is_none() {
                ROLES.remove(rows, name);
            } else if before.get(&name) != Some(&role) {
                ROLES.put(rows, name, &Role { version: stamp.fence, ..role });
            }
        }
        Ok(reply)
    }

    fn adds_data(&self) -> bool {
        matches!(self, Command::Put { is_stopped: None, .. } | Command::Put { priorities: Some(_), .. })
    }
}

impl AllRoles {
    fn answer(self, rows: &dyn Rows, _: LeaderTerm) -> io::Result<<Self as Query>::Answer> {
        let (open, _) = candidacies(rows)?;
        let standing = |(name, role): (String, Role)| {
            let candidates = role.candidates(&name, &open).into_iter().map(|(_, node)| node.into()).collect();
            (name, Standing { role, candidates })
        };
        Ok((all_roles(rows)?.into_iter().map(standing).collect(), VERSION.get(rows, "")?.unwrap_or(0)))
    }
}

impl Query for AllRoles {
    const NAME: &'static str = "roles";
    type Answer = (BTreeMap<String, Standing>, u64);

    fn awaits(&self, rows: &dyn Rows) -> io::Result<Option<String>> {
        Ok((self.0 == Some(VERSION.get(rows, "")?.unwrap_or(0))).then(|| VERSION.key("")))
    }
}

/// Whether this grant of the role still stands, and has not been asked to end.
pub fn is_granted(rows: &dyn Rows, role: &str, fence: u64) -> io::Result<bool> {
    let role = ROLES.get(rows, role)?.filter(|role| role.fence == fence);
    Ok(role.and_then(|role| role.holder).is_some_and(|holder| holder.phase != Phase::Demoting))
}

fn all_roles(rows: &dyn Rows) -> io::Result<BTreeMap<String, Role>> {
    Ok([(PRIMARY.into(), Role::default())].into_iter().chain(ROLES.all(rows)?).collect())
}

/// A role that is on its way out starts afresh, but keeps its holder until that lets go.
fn declare(roles: &mut BTreeMap<String, Role>, name: String) -> &mut Role {
    let role = roles.entry(name).or_default();
    if role.is_deleted {
        *role = Role { holder: role.holder.take(), fence: role.fence, ..Role::default() };
    }
    role
}

/// Those of open sessions, and the ids of the rest.
fn candidacies(rows: &dyn Rows) -> io::Result<(Vec<Stood>, Vec<u64>)> {
    let (mut open, mut closed) = (Vec::new(), Vec::new());
    for (session, candidacy) in CANDIDACIES.all(rows)? {
        let session = session.parse().map_err(io::Error::other)?;
        if session::is_open(rows, session)? { open.push((session, candidacy)) } else { closed.push(session) }
    }
    Ok((open, closed))
}
