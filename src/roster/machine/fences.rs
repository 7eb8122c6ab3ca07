//! Each key's fence, and whether a fence is still good for a save.
//!
//! A key's fence rises only when its ownership is broken: the key moves, its owner's session ends, or one of its turns
//! is given up. The fence follows from the roster alone, so an idle key takes no memory.

use std::collections::BTreeMap;
use std::io;

use serde::{Deserialize, Serialize};

use super::{HISTORY, HISTORY_LENGTH, Member, Version, current_fence, load_state};
use crate::config::Name;
use crate::ring::{self, Moves, Position};
use crate::store::{Rows, Table};

/// A single row, which is separate from the roster because every save reads it. It is missing until the first roster
/// command of format 4. Until then, the fence of every key is that of the current version.
pub const KEY_FENCES: Table<KeyFences> = Table::new("roster/key-fences");
/// The most raised fences that are remembered for single keys. At this limit the older half is forgotten, and the highest
/// forgotten fence becomes the lowest fence of every key.
const MAX_RAISED: usize = 256;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct KeyFences {
    /// When each key last moved. The times are the fences of the roster's versions.
    moves: Moves,
    /// The fences that were raised for single keys, by [`id_of`].
    raised: BTreeMap<u32, u64>,
    /// No key's fence is lower than this.
    floor: u64,
}

impl KeyFences {
    /// Records the moves from the version `last` to the version `next`.
    pub(super) fn follow(&mut self, last: &Version, next: &Version) {
        let session_of = |version: &Version, node: &Name| {
            version.seats.iter().find(|seat| seat.node == *node).map(|seat| seat.session)
        };
        let has_new_session = |node: &Name| session_of(last, node) != session_of(next, node);
        self.moves.update(&next.members(), has_new_session, next.fence);
    }

    pub(super) fn raise(&mut self, actor: &Name, key: Position, fence: u64) {
        self.raised.insert(id_of(actor, key), fence);
        if self.raised.len() > MAX_RAISED {
            let mut fences = Vec::from_iter(self.raised.values().copied());
            self.floor = *fences.select_nth_unstable(MAX_RAISED / 2).1;
            self.raised.retain(|_, raised| *raised > self.floor);
        }
    }

    pub(super) fn owner(&self, key: Position) -> Option<&Name> {
        self.moves.owner(key)
    }

    /// Returns the latest fence at which the key may have moved. `owner` is the key's owner in the current version, whose
    /// fence is `version_fence`.
    pub fn moved_at(&self, key: Position, owner: Option<&Name>, version_fence: u64) -> u64 {
        let last_move = owner.and_then(|owner| self.moves.last_move(key, owner)).unwrap_or(version_fence);
        last_move.max(self.moves.horizon)
    }

    /// Returns the fences of one actor's key, given its [`Self::moved_at`].
    pub fn of(&self, actor: &Name, key: Position, moved_at: u64) -> Fences {
        let oldest = self.raised.get(&id_of(actor, key)).map_or(moved_at, |raised| moved_at.max(*raised));
        Fences { oldest, current: oldest.max(self.floor) }
    }
}

/// Tells apart the keys of different actors, which often have the same text and so the same position.
fn id_of(actor: &Name, key: Position) -> u32 {
    key.0 ^ ring::fingerprint32(actor.as_str().as_bytes())
}

/// The fences that are good for one key's requests.
#[derive(Clone, Copy)]
pub struct Fences {
    /// The fence at which the key's ownership was last known to be broken. An active key keeps the fence that it has,
    /// unless that fence is lower than this.
    pub oldest: u64,
    /// The fence for a key that is not active.
    pub current: u64,
}

/// What the store knows of one key's fence.
pub struct KeyFence {
    key: Position,
    /// The fence that the key's next turn would get.
    pub current: u64,
    /// The fence of the version that last moved the key, or `None` if that is not known.
    last_move: Option<u64>,
    /// Whether keys have fences of their own, which they do from format 4 on.
    pub is_its_own: bool,
}

impl KeyFence {
    pub fn load(rows: &dyn Rows, actor: &Name, key: Position) -> io::Result<Self> {
        let stored = KEY_FENCES.get(rows, "")?;
        let is_its_own = stored.is_some();
        let fences = stored.unwrap_or_default();
        let owner = fences.owner(key);
        let last_move = owner.and_then(|owner| fences.moves.last_move(key, owner));
        Ok(Self {
            key,
            current: fences.of(actor, key, fences.moved_at(key, owner, current_fence(rows)?)).current,
            last_move,
            is_its_own,
        })
    }

    /// Whether the member that owned the key under this fence has held the key ever since. A key that has moved in the
    /// roster still counts as held until that member has adopted the move and ended the key's requests.
    pub fn is_held_since(&self, rows: &dyn Rows, fence: u64) -> io::Result<bool> {
        let key = self.key;
        if fence >= self.last_move.unwrap_or(self.current) {
            return Ok(true);
        }
        let state = load_state(rows)?;
        let history = HISTORY.all(rows)?;
        let is_running = |member: &Member| member.running.contains(&(key.0, fence));
        // A key can keep its fence for longer than the history lasts. If the key has moved only since the history
        // began, then the owner in the oldest version had that fence.
        let has_moved_lately = self.is_its_own
            && history.len() == HISTORY_LENGTH
            && history
                .first()
                .is_some_and(|(_, oldest)| oldest.fence < self.last_move.unwrap_or(self.current));
        let start = history.iter().rposition(|(_, version)| version.fence <= fence);
        let Some(start) = start.or(has_moved_lately.then_some(0)) else {
            return Ok(state.members.values().any(is_running));
        };
        // This runs inside `apply`, where building a ring for each version would hold up the store's heartbeats.
        let owner = |version: &Version| {
            let nearest =
                version.seats.iter().min_by_key(|seat| ring::distance(&seat.node, seat.weight, key));
            nearest.map(|seat| seat.session)
        };
        let original_owner = owner(&history[start].1);
        let Some(member) = original_owner.and_then(|session| state.members.get(&session)) else {
            return Ok(false);
        };
        let moved_at = history[start..].iter().find(|(_, later)| owner(later) != original_owner);
        // No other member can begin a turn until the original owner has adopted the move and ended its own turn.
        Ok(moved_at.is_none_or(|(_, later)| !member.has_adopted(later.fence, key)) || is_running(member))
    }
}
