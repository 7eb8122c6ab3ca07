//! The roster as the store keeps it.
//!
//! A version is unsettled until each of its members has adopted a later one or lost its session. A member
//! that adopts one says which turns it is still running, and starts no other for a key that has left it.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::config::Name;
use crate::ring;
use crate::ring::{Position, Ring};
use crate::session;
use crate::store;
use crate::store::{ApplyContext, Hex, Machines, Query, Rows, RowsMut, Table, register_commands};

const ROSTER_STATE: Table<RosterState> = Table::new("roster/roll");
/// One row: the current version's fence.
const FENCE: Table<u64> = Table::new("roster/fence");
/// The latest versions by fence, to tell whether a key has moved since one of them.
const HISTORY: Table<Version> = Table::new("roster/version/");
const HISTORY_LENGTH: usize = 64;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RosterState {
    /// Rises with every change.
    pub revision: u64,
    pub current: Version,
    pub unsettled: Vec<Version>,
    /// By session.
    pub members: BTreeMap<u64, Member>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Version {
    pub fence: u64,
    /// Sorted by name, as a ring's members are.
    pub seats: Vec<Seat>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seat {
    pub node: Name,
    pub weight: u32,
    pub session: u64,
}

/// What a node says of itself. It lasts as long as its session.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub node: Name,
    pub weight: u32,
    pub is_fit: bool,
    /// The fence of the latest version that it goes by.
    pub adopted: u64,
    /// The position and fence of each turn that it began under an earlier one, and is still running.
    pub running: Vec<(u32, u64)>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    Report {
        session: u64,
        member: Member,
    },
    /// Makes sure that the current fence is higher than this.
    Raise {
        above: u64,
    },
    /// A session has closed.
    Settle,
}

/// It holds the revision that was last seen.
#[derive(Serialize, Deserialize)]
pub struct WatchRoster(pub Option<u64>);

pub fn register(machines: &mut Machines) {
    let due = |rows: &dyn Rows, _| {
        Ok(closed_sessions(rows, &roll(rows)?)?.first().map(|_| Command::Settle).into_iter().collect())
    };
    register_commands!(machines, Command);
    machines.query(|_: WatchRoster, rows, _| roll(rows)).due(due);
}

impl Version {
    pub fn ring(&self) -> Arc<Ring> {
        Ring::shared(self.seats.iter().map(|seat| (seat.node.clone(), seat.weight)).collect())
    }

    /// `ring` must be this version's.
    pub fn owner(&self, ring: &Ring, key: Position) -> Option<&Seat> {
        self.seats.get(ring.preference(key).next()?)
    }
}

impl RosterState {
    /// Whether the session may yet start turns under this version.
    pub fn still_goes_by(&self, session: u64, version: &Version) -> bool {
        self.members.get(&session).is_some_and(|member| member.adopted <= version.fence)
    }

    fn seats(&self) -> Vec<Seat> {
        // After a restart the old session lingers, and only the newer can act.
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

    fn apply(self, rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<()> {
        let mut roll = roll(rows)?;
        let must_rise = matches!(self, Command::Raise { above } if above >= roll.current.fence);
        if let Command::Report { session, member } = self {
            roll.members.insert(session, member);
        }
        for session in closed_sessions(rows, &roll)? {
            roll.members.remove(&session);
        }
        let next = Version { fence: stamp.fence, seats: roll.seats() };
        if must_rise || next.seats != roll.current.seats {
            HISTORY.put(rows, Hex(next.fence), &next);
            FENCE.put(rows, "", &next.fence);
            let history = HISTORY.keys(rows, "", usize::MAX)?;
            history.iter().rev().skip(HISTORY_LENGTH).for_each(|old| HISTORY.remove(rows, old));
            let last = std::mem::replace(&mut roll.current, next);
            // One that was made by this very entry has been seen by nobody.
            roll.unsettled.extend((last.fence < stamp.fence).then_some(last));
        }
        let mut unsettled = std::mem::take(&mut roll.unsettled);
        unsettled
            .retain(|version| version.seats.iter().any(|seat| roll.still_goes_by(seat.session, version)));
        ROSTER_STATE.put(rows, "", &RosterState { revision: stamp.fence, unsettled, ..roll });
        Ok(())
    }
}

impl Query for WatchRoster {
    const NAME: &'static str = "roster";
    type Answer = RosterState;

    fn awaits(&self, rows: &dyn Rows) -> io::Result<Option<String>> {
        Ok((self.0 == Some(roll(rows)?.revision)).then(|| ROSTER_STATE.key("")))
    }
}

pub fn current_fence(rows: &dyn Rows) -> io::Result<u64> {
    Ok(FENCE.get(rows, "")?.unwrap_or(0))
}

/// The version with this fence, if it is among the latest.
pub fn version(rows: &dyn Rows, fence: u64) -> io::Result<Option<Version>> {
    HISTORY.get(rows, Hex(fence))
}

/// Whether the member that had the key under this fence has had it ever since.
pub fn has_stayed(rows: &dyn Rows, key: Position, fence: u64) -> io::Result<bool> {
    if fence >= current_fence(rows)? {
        return Ok(true);
    }
    let (roll, history) = (roll(rows)?, HISTORY.all(rows)?);
    let is_running = |member: &Member| member.running.contains(&(key.0, fence));
    let Some(then) = history.iter().rposition(|(_, version)| version.fence <= fence) else {
        return Ok(roll.members.values().any(is_running));
    };
    // This runs inside `apply`, where building a ring for each version would hold up the store's heartbeats.
    let owner = |version: &Version| {
        let nearest = version.seats.iter().min_by_key(|seat| ring::distance(&seat.node, seat.weight, key));
        nearest.map(|seat| seat.session)
    };
    let first = owner(&history[then].1);
    let Some(member) = first.and_then(|session| roll.members.get(&session)) else { return Ok(false) };
    let moved_at = history[then..].iter().find(|(_, later)| owner(later) != first);
    // Until it has let go, nobody else has begun.
    Ok(moved_at.is_none_or(|(_, later)| member.adopted < later.fence) || is_running(member))
}

fn roll(rows: &dyn Rows) -> io::Result<RosterState> {
    Ok(ROSTER_STATE.get(rows, "")?.unwrap_or_default())
}

fn closed_sessions(rows: &dyn Rows, roll: &RosterState) -> io::Result<Vec<u64>> {
    let closed = |session: &u64| {
        session::is_open(rows, *session).map(|is_open| (!is_open).then_some(*session)).transpose()
    };
    roll.members.keys().filter_map(closed).collect()
}
