//! The replicated state of the roster.
//!
//! Each change of membership makes a new version of the roster. A member adopts a version by reporting the version's
//! fence, along with the turns that it is still running under earlier versions. From then on, the member starts no
//! turn for a key that has moved away from it.
//!
//! An earlier version is *unsettled* until each of its members has adopted a later version or lost its session.

mod fences;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use fences::KEY_FENCES;
pub use fences::{Fences, KeyFence, KeyFences};
use serde::{Deserialize, Serialize};

use crate::config::Name;
use crate::ring::{Arcs, Position, Ring};
use crate::session;
use crate::store::{self, ApplyContext, Hex, Machines, Rows, RowsMut, Table, Watched, register_commands};

const ROSTER_STATE: Table<RosterState> = Table::new("roster/roll");
/// A single row with the current version's fence, so that commands can read the fence without decoding the whole
/// roster.
const FENCE: Table<u64> = Table::new("roster/fence");
/// The latest [`HISTORY_LENGTH`] versions, keyed by fence. They show whether a key has moved since a given fence.
const HISTORY: Table<Version> = Table::new("roster/version/");
const HISTORY_LENGTH: usize = 64;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RosterState {
    /// A number that rises with every roster command, including commands that make no new version.
    pub revision: u64,
    pub current: Version,
    /// The earlier versions under which some member may still start turns, oldest first.
    pub unsettled: Vec<Version>,
    /// The latest report from each member, by session id.
    pub members: BTreeMap<u64, Member>,
}

/// One version of the roster: the members that own keys, and the fence of the log entry that made the version.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Version {
    pub fence: u64,
    /// The members that own keys. They are sorted by name, so their indexes match those of the ring's members.
    pub seats: Vec<Seat>,
}

/// One member's entry in a version of the roster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seat {
    pub node: Name,
    pub weight: u32,
    pub session: u64,
}

/// A node's report about itself. The report lasts as long as the node's session.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub node: Name,
    pub weight: u32,
    /// Whether the node can own keys: its app is healthy, and it is neither draining nor damped.
    pub is_fit: bool,
    /// The fence of the latest version that the node has adopted. The node starts no turn under an earlier version.
    pub adopted: u64,
    /// The ring position and fence of each key that has moved while the node was running a request for it. A key is
    /// listed until its requests have ended and its release, if it has one, is over.
    pub running: Vec<(u32, u64)>,
    /// The other keys that have moved, and that the app has yet to release. For these, the node has not adopted the move.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub releasing: Vec<Releasing>,
    /// How many keys the app has failed to release since the node was last fit.
    #[serde(default)]
    pub not_released: u64,
}

/// Some keys that a node's app has yet to release.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Releasing {
    /// The fence of the last version in which the node saw these keys as its own.
    pub owned_in: u64,
    /// The arcs of the ring that have the keys.
    pub arcs: Arcs,
    /// How many keys there are.
    pub keys: u64,
}

impl Member {
    /// Whether the member has adopted, for this key, the version with this fence or a later one. Once this is true, it
    /// stays true.
    pub fn has_adopted(&self, version: u64, key: Position) -> bool {
        let holds_key = |releasing: &Releasing| releasing.owned_in < version && releasing.arcs.contains(key);
        self.adopted >= version && !self.releasing.iter().any(holds_key)
    }

    /// Returns the fence of the latest version that the member has adopted for every key.
    fn adopted_in_full(&self) -> u64 {
        self.releasing.iter().map(|releasing| releasing.owned_in).fold(self.adopted, u64::min)
    }
}

/// A command on the roster. Every command also removes the members whose sessions have closed, and makes a new
/// version if the seats have changed.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    /// Records a member's report.
    Report { session: u64, member: Member },
    /// Makes a new version if the current fence is not higher than `above`. Before format 4, this raised the fences
    /// of all keys. It now applies only when an entry from that time is replayed.
    Raise { above: u64 },
    /// Raises the fence of the actor's key at this position, unless it is already higher than `above`.
    RaiseKey { actor: Name, position: u32, above: u64 },
    /// Has no effect of its own. The store's leader proposes this command when a member's session has closed.
    Settle,
}

/// The roster, as every node follows it.
pub struct CurrentRoster;

pub fn register(machines: &mut Machines) {
    let due = |rows: &dyn Rows, _| {
        let closed = closed_sessions(rows, &load_state(rows)?)?;
        Ok(if closed.is_empty() { Vec::new() } else { vec![Command::Settle] })
    };
    register_commands!(machines, Command);
    machines.watched::<CurrentRoster>().due(due);
}

impl Version {
    pub fn ring(&self) -> Arc<Ring> {
        Ring::shared(self.members())
    }

    fn members(&self) -> Vec<(Name, u32)> {
        self.seats.iter().map(|seat| (seat.node.clone(), seat.weight)).collect()
    }

    /// Returns the key's owner in this version. `ring` must come from [`Self::ring`] of the same version.
    pub fn owner(&self, ring: &Ring, key: Position) -> Option<&Seat> {
        self.seats.get(ring.preference(key).next()?)
    }
}

impl RosterState {
    /// Whether the session may still start turns under this version, because it has not adopted a later version.
    pub fn still_uses(&self, session: u64, version: &Version) -> bool {
        self.members.get(&session).is_some_and(|member| member.adopted_in_full() <= version.fence)
    }

    /// Returns a seat for each node that is fit to own keys, sorted by name.
    fn seats(&self) -> Vec<Seat> {
        // After a node restarts, its old session stays open until it expires. Only the newest session can act, and
        // that session overwrites the others here because it has the highest id.
        let latest: BTreeMap<_, _> =
            self.members.iter().map(|(session, member)| (&member.node, (*session, member))).collect();
        let fit = latest.into_values().filter(|(_, member)| member.is_fit);
        fit.map(|(session, member)| Seat { node: member.node.clone(), weight: member.weight, session })
            .collect()
    }
}

impl store::Command for Command {
    const NAME: &'static str = "roster";
    const IS_URGENT: bool = true;
    type Reply = ();

    /// Callers can cause any number of raises, which must not delay a report.
    fn flow(&self) -> &str {
        if matches!(self, Self::RaiseKey { .. }) { "raises" } else { "" }
    }

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<()> {
        let mut state = load_state(rows)?;
        let must_rise = matches!(self, Command::Raise { above } if above >= state.current.fence);
        let mut fences = KEY_FENCES.get(rows, "")?.unwrap_or_default();
        let last = state.current.clone();
        match self {
            Command::Report { session, member } => drop(state.members.insert(session, member)),
            Command::RaiseKey { actor, position, above } => {
                let key = Position(position);
                if fences.of(&actor, key, fences.moved_at(key, fences.owner(key), last.fence)).oldest <= above
                {
                    fences.raise(&actor, key, context.fence);
                }
            }
            _ => {}
        }
        for session in closed_sessions(rows, &state)? {
            state.members.remove(&session);
        }
        let next = Version { fence: context.fence, seats: state.seats() };
        if must_rise || next.seats != state.current.seats {
            HISTORY.put(rows, Hex(next.fence), &next);
            FENCE.put(rows, "", &next.fence);
            let history = HISTORY.keys(rows, "", usize::MAX)?;
            history.iter().rev().skip(HISTORY_LENGTH).for_each(|old| HISTORY.remove(rows, old));
            state.current = next;
            // Several commands can share a log entry. No node has seen a version that this same entry made, so such a
            // version is already settled.
            state.unsettled.extend((last.fence < context.fence).then(|| last.clone()));
        }
        // An entry from before format 4 has no `disk_room`. Some replicas applied it before keys had their own fences.
        if context.disk_room.is_some() {
            fences.follow(&last, &state.current);
            KEY_FENCES.put(rows, "", &fences);
        }
        let mut unsettled = std::mem::take(&mut state.unsettled);
        unsettled.retain(|version| version.seats.iter().any(|seat| state.still_uses(seat.session, version)));
        ROSTER_STATE.put(rows, "", &RosterState { revision: context.fence, unsettled, ..state });
        Ok(())
    }
}

impl Watched for CurrentRoster {
    const NAME: &'static str = "roster";
    type Value = (RosterState, KeyFences);

    fn version_row() -> String {
        ROSTER_STATE.key("")
    }

    fn version(rows: &dyn Rows) -> io::Result<u64> {
        Ok(load_state(rows)?.revision)
    }

    fn read(rows: &dyn Rows, _: Option<u64>) -> io::Result<Self::Value> {
        Ok((load_state(rows)?, KEY_FENCES.get(rows, "")?.unwrap_or_default()))
    }
}

/// Returns the latest report of each session of a node.
pub fn reports_of(rows: &dyn Rows, node: &Name) -> io::Result<Vec<Member>> {
    Ok(load_state(rows)?.members.into_values().filter(|member| member.node == *node).collect())
}

pub fn current_fence(rows: &dyn Rows) -> io::Result<u64> {
    Ok(FENCE.get(rows, "")?.unwrap_or(0))
}

/// Returns the version with this fence, if the version is still in the history.
pub fn version(rows: &dyn Rows, fence: u64) -> io::Result<Option<Version>> {
    HISTORY.get(rows, Hex(fence))
}

fn load_state(rows: &dyn Rows) -> io::Result<RosterState> {
    Ok(ROSTER_STATE.get(rows, "")?.unwrap_or_default())
}

fn closed_sessions(rows: &dyn Rows, state: &RosterState) -> io::Result<Vec<u64>> {
    let mut closed = Vec::new();
    for &session in state.members.keys() {
        if !session::is_open(rows, session)? {
            closed.push(session);
        }
    }
    Ok(closed)
}
