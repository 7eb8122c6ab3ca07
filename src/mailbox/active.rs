//! The *active* keys: those that the app may hold in memory, and must be told about before this node lets them go.
//!
//! Only a route with `on_release` has active keys. A key becomes active with its first request here. It becomes *due*
//! for release when it moves or has been idle, and is handed to the releaser once no request is using it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use http::uri::PathAndQuery;
use tokio::sync::Notify;

use crate::config::Name;
use crate::ring::{Arcs, Position};
use crate::roster::{Fences, Releasing};
use crate::runtime::Instant;

/// The most keys in one release.
pub const BATCH_SIZE: usize = 128;
/// How many due keys are looked at to fill one batch, when several actors or routes have due keys.
const LOOK_AHEAD: usize = 8 * BATCH_SIZE;

/// How the keys of one actor, or of one sticky route, are released.
#[derive(Debug, PartialEq)]
pub struct ReleasePolicy {
    /// The name of the actor or of the route.
    pub name: Name,
    /// The setting `on_release`.
    pub path: PathAndQuery,
    /// The setting `release_after`.
    pub idle_time: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Moved,
    Idle,
}

/// Keys are ordered by their positions, so the ring's arcs are released one after another.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyId {
    pub position: u32,
    /// The name of the actor or of the route. It is `None` only in the bound of a search.
    name: Option<Name>,
    pub key: Arc<[u8]>,
}

/// One node's active keys, either of actors or of sticky routes.
pub struct ActiveKeys {
    table: Mutex<Table>,
    /// The setting `limits.active_keys`.
    limit: usize,
    /// Notified when there may be a new batch.
    pub has_work: Notify,
}

#[derive(Default)]
struct Table {
    entries: BTreeMap<KeyId, Entry>,
    /// The due keys that no request is using and no batch holds, each with the time at which it became so.
    ready: BTreeMap<KeyId, Instant>,
    /// The fence of the roster's version for which moved keys were last marked.
    version: u64,
    /// How many keys are listed with each [`Listing::InArc`], by its version and the keys' arc. No count is 0.
    moved: BTreeMap<(u64, u32), u64>,
    /// The keys that are listed as [`Listing::Alone`].
    moved_in_use: BTreeSet<KeyId>,
    /// The arcs for whose keys requests are waiting.
    wanted: BTreeSet<u32>,
}

struct Entry {
    policy: Arc<ReleasePolicy>,
    epoch: u64,
    /// How many requests are using the key.
    users: usize,
    last_used: Instant,
    due: Option<Reason>,
    /// How the roster is told of the key, once the key has moved.
    listing: Option<Listing>,
    is_in_batch: bool,
    /// Whether the app's memory of the key may hold a change that was discarded.
    is_tainted: bool,
}

/// How the roster is told that a moved key has not been released yet.
#[derive(Clone, Copy, PartialEq)]
enum Listing {
    /// The key holds up its whole arc. The number is the last version in which this node saw the key as its own.
    InArc(u64),
    /// The key was in use when it moved. Its request may last long, so the key holds up no other key.
    Alone,
}

/// A guard that keeps a key from being released while a request uses it.
pub struct InUse {
    keys: Arc<ActiveKeys>,
    id: KeyId,
}

/// The keys for one release.
pub struct Batch {
    pub policy: Arc<ReleasePolicy>,
    pub reason: Reason,
    pub keys: Vec<DueKey>,
    /// When the last of the keys became ready to be released.
    pub ready_at: Instant,
}

pub struct DueKey {
    pub id: KeyId,
    /// The key's epoch, which for an actor is also its fence.
    pub epoch: u64,
    /// Whether a turn's save was discarded under this epoch. A state that the app returns for the key may then include
    /// the discarded change, and must not be saved.
    pub is_tainted: bool,
}

/// A key of a route with `on_release`, as a request names it.
#[derive(Clone)]
pub struct Activation {
    pub policy: Arc<ReleasePolicy>,
    pub key: Arc<[u8]>,
}

impl ActiveKeys {
    pub fn new(limit: u32) -> Arc<Self> {
        Arc::new(Self { table: Mutex::default(), limit: limit as usize, has_work: Notify::new() })
    }

    /// Returns the fence for a request to an actor, and marks the key as in use if there is an `activation`. An active key
    /// keeps its fence for as long as that is good.
    ///
    /// Returns `None` while the key must first be released, because a release is under way or the app has the key under
    /// an outdated fence. That release then goes first.
    pub fn try_use(
        self: &Arc<Self>,
        activation: Option<&Activation>,
        fences: Fences,
    ) -> Option<(u64, Option<InUse>)> {
        let Some(activation) = activation else { return Some((fences.current, None)) };
        let id = KeyId::of(activation);
        let mut table = self.table();
        let (fence, is_leaving) =
            table.entries.get(&id).map_or((fences.current, false), |entry| (entry.epoch, entry.is_leaving()));
        if fence < fences.oldest {
            table.mark_due(&id, Reason::Moved, Instant::now());
        } else if !is_leaving {
            return Some((fence, Some(self.mark_in_use(&mut table, id, activation, fence))));
        }
        table.wanted.insert(id.arc());
        self.has_work.notify_one();
        None
    }

    /// Marks a sticky key as in use. A request never waits for a sticky key's release, and cancels it if it can.
    pub fn use_at_once(self: &Arc<Self>, activation: &Activation, epoch: u64) -> InUse {
        self.mark_in_use(&mut self.table(), KeyId::of(activation), activation, epoch)
    }

    fn mark_in_use(
        self: &Arc<Self>,
        table: &mut Table,
        id: KeyId,
        activation: &Activation,
        epoch: u64,
    ) -> InUse {
        let users = table.remove(&id).map_or(0, |entry| entry.users) + 1;
        let policy = activation.policy.clone();
        let entry = Entry {
            policy,
            epoch,
            users,
            last_used: Instant::now(),
            due: None,
            listing: None,
            is_in_batch: false,
            is_tainted: false,
        };
        table.entries.insert(id.clone(), entry);
        InUse { keys: self.clone(), id }
    }

    /// Makes the keys due for which `has_moved` is true. It gets each key's position and epoch.
    pub fn mark_moved(&self, has_moved: impl Fn(Position, u64) -> bool) {
        self.table().mark_where(Reason::Moved, |id, entry| has_moved(Position(id.position), entry.epoch));
        self.has_work.notify_one();
    }

    /// Makes the keys due that have moved in this version of the roster, and returns the moved keys that hold up their
    /// arcs. Later calls for the same version mark nothing.
    pub fn follow_roster(&self, version: u64, has_moved: impl Fn(Position, u64) -> bool) -> Vec<Releasing> {
        if self.table().version != version {
            self.mark_moved(has_moved);
        }
        let mut table = self.table();
        table.version = version;
        let counts =
            Vec::from_iter(table.moved.iter().map(|((owned_in, arc), keys)| (*owned_in, *arc, *keys)));
        let releasing = counts.chunk_by(|one, next| one.0 == next.0).map(|group| Releasing {
            owned_in: group[0].0,
            arcs: group.iter().map(|(_, arc, _)| *arc).collect(),
            keys: group.iter().map(|(.., keys)| keys).sum(),
        });
        releasing.collect()
    }

    /// Returns the position and epoch of each key that was in use when it moved, and has not been released yet.
    pub fn moved_in_use(&self) -> Vec<(u32, u64)> {
        let table = self.table();
        table.moved_in_use.iter().map(|id| (id.position, table.entries[id].epoch)).collect()
    }

    /// Makes the keys due that have been idle for long enough. If there are too many keys, the tenth of them that has
    /// been idle for the longest is due too.
    pub fn mark_idle(&self, now: Instant) {
        let mut table = self.table();
        let is_idle = |entry: &Entry| entry.users == 0 && entry.due.is_none();
        let staying = table.entries.values().filter(|entry| entry.due.is_none()).count();
        let mut cutoff = None;
        if staying > self.limit {
            let mut times = Vec::from_iter(
                table.entries.values().filter(|entry| is_idle(entry)).map(|entry| entry.last_used),
            );
            let excess = (staying - self.limit + self.limit / 10).min(times.len());
            cutoff = excess.checked_sub(1).map(|last| *times.select_nth_unstable(last).1);
        }
        table.mark_where(Reason::Idle, |_, entry| {
            is_idle(entry)
                && (entry.last_used + entry.policy.idle_time <= now || Some(entry.last_used) <= cutoff)
        });
    }

    /// Lets the keys of these arcs be released first, because requests are waiting for them. The keys need not be
    /// due yet, since their new owner may learn of the move before this node does.
    pub fn want(&self, arcs: impl Iterator<Item = u32>) {
        self.table().wanted.extend(arcs.filter(|arc| (*arc as usize) < Arcs::COUNT));
    }

    /// Takes the keys for the next release. They stay active until [`Self::finish`].
    pub fn next_batch(&self) -> Option<Batch> {
        let table = &mut *self.table();
        let mut batch = None::<Batch>;
        while !table.ready.is_empty() && batch.as_ref().is_none_or(|batch| batch.keys.len() < BATCH_SIZE) {
            let wanted = table.wanted.first().copied();
            let start =
                KeyId { position: Arcs::start_of(wanted.unwrap_or(0)).0, name: None, key: Arc::default() };
            let is_in_scope = |id: &KeyId| wanted.is_none_or(|arc| id.arc() == arc);
            let fits = |id: &KeyId| {
                let entry = &table.entries[id];
                batch
                    .as_ref()
                    .is_none_or(|batch| batch.policy == entry.policy && Some(batch.reason) == entry.due)
            };
            let mut candidates =
                table.ready.range(start..).take(LOOK_AHEAD).take_while(|(id, _)| is_in_scope(id)).peekable();
            if candidates.peek().is_none() && table.wanted.pop_first().is_some() {
                continue;
            }
            let Some((id, ready_at)) = candidates.find(|(id, _)| fits(id)).map(|(id, at)| (id.clone(), *at))
            else {
                break;
            };
            table.ready.remove(&id);
            let entry = table.entries.get_mut(&id).expect("a ready key has an entry");
            entry.is_in_batch = true;
            let reason = entry.due.expect("a ready key is due");
            let batch = batch.get_or_insert_with(|| Batch {
                policy: entry.policy.clone(),
                reason,
                keys: Vec::new(),
                ready_at,
            });
            batch.keys.push(DueKey { id, epoch: entry.epoch, is_tainted: entry.is_tainted });
            batch.ready_at = batch.ready_at.max(ready_at);
        }
        batch
    }

    /// Forgets a batch's keys, whether or not the app has released them.
    pub fn finish(&self, batch: &Batch) {
        let mut table = self.table();
        for DueKey { id, .. } in &batch.keys {
            if table.entries.get(id).is_some_and(|entry| entry.is_in_batch) {
                table.remove(id);
            }
        }
    }

    pub fn count(&self) -> usize {
        self.table().entries.len()
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().expect("no holder panics")
    }
}

impl Table {
    fn mark_where(&mut self, reason: Reason, is_due: impl Fn(&KeyId, &Entry) -> bool) {
        let now = Instant::now();
        let due =
            self.entries.iter().filter(|(id, entry)| entry.due != Some(Reason::Moved) && is_due(id, entry));
        for id in Vec::from_iter(due.map(|(id, _)| id.clone())) {
            self.mark_due(&id, reason, now);
        }
    }

    fn mark_due(&mut self, id: &KeyId, reason: Reason, now: Instant) {
        let Some(entry) = self.entries.get_mut(id).filter(|entry| entry.due != Some(Reason::Moved)) else {
            return;
        };
        entry.due = Some(reason);
        if reason == Reason::Moved && entry.users > 0 {
            entry.listing = Some(Listing::Alone);
            self.moved_in_use.insert(id.clone());
        } else if reason == Reason::Moved {
            entry.listing = Some(Listing::InArc(self.version));
            *self.moved.entry((self.version, id.arc())).or_default() += 1;
        }
        if entry.users == 0 && !entry.is_in_batch {
            self.ready.insert(id.clone(), now);
        }
    }

    fn remove(&mut self, id: &KeyId) -> Option<Entry> {
        let entry = self.entries.remove(id)?;
        if entry.due.is_some() {
            self.ready.remove(id);
        }
        match entry.listing {
            Some(Listing::InArc(version)) => {
                let count = self.moved.get_mut(&(version, id.arc())).expect("a moved key is counted");
                *count -= 1;
                if *count == 0 {
                    self.moved.remove(&(version, id.arc()));
                }
            }
            Some(Listing::Alone) => drop(self.moved_in_use.remove(id)),
            None => {}
        }
        Some(entry)
    }
}

impl Entry {
    /// Whether the key's release can no longer be cancelled.
    fn is_leaving(&self) -> bool {
        self.is_in_batch || self.due == Some(Reason::Moved)
    }
}

impl KeyId {
    fn of(Activation { policy, key }: &Activation) -> Self {
        Self { position: Position::of(key).0, name: Some(policy.name.clone()), key: key.clone() }
    }

    fn arc(&self) -> u32 {
        Arcs::number_of(Position(self.position))
    }
}

impl InUse {
    /// Makes the key due for release, because its fence is about to be raised.
    pub fn end_epoch(&self, is_tainted: bool) {
        let mut table = self.keys.table();
        table.mark_due(&self.id, Reason::Moved, Instant::now());
        table.entries.get_mut(&self.id).expect("a key that is in use stays active").is_tainted |= is_tainted;
    }

    /// Whether the key will be released as soon as no request uses it.
    pub fn is_leaving(&self) -> bool {
        self.keys.table().entries[&self.id].is_leaving()
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        let table = &mut *self.keys.table();
        let entry = table.entries.get_mut(&self.id).expect("a key that is in use stays active");
        entry.users -= 1;
        entry.last_used = Instant::now();
        if entry.users == 0 && entry.due.is_some() {
            table.ready.insert(self.id.clone(), entry.last_used);
            // The key was in use just now, so more requests are likely to be waiting for it.
            table.wanted.insert(self.id.arc());
            self.keys.has_work.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDLE_TIME: Duration = Duration::from_secs(600);

    fn room(key: impl ToString) -> Activation {
        let policy = ReleasePolicy {
            name: "room".parse().unwrap(),
            path: "/release".parse().unwrap(),
            idle_time: IDLE_TIME,
        };
        Activation { policy: policy.into(), key: key.to_string().into_bytes().into() }
    }

    fn enter(keys: &Arc<ActiveKeys>, key: impl ToString, fence: u64) -> Option<InUse> {
        keys.try_use(Some(&room(key)), Fences { oldest: fence, current: fence })?.1
    }

    fn keys_of(batch: &Batch) -> Vec<String> {
        batch.keys.iter().map(|due| String::from_utf8_lossy(&due.id.key).into()).collect()
    }

    #[test]
    fn a_moved_key_is_released_after_its_last_request_and_before_its_next() {
        let keys = ActiveKeys::new(10);
        let running = enter(&keys, "a", 7).unwrap();
        keys.mark_moved(|_, epoch| epoch == 7);
        assert!(keys.next_batch().is_none() && enter(&keys, "a", 8).is_none());
        drop(running);
        let batch = keys.next_batch().unwrap();
        assert_eq!((batch.reason, batch.keys[0].epoch), (Reason::Moved, 7));
        assert_eq!(keys.moved_in_use(), [(Position::of(b"a").0, 7)]);
        assert!(enter(&keys, "a", 8).is_none() && keys.next_batch().is_none());
        keys.finish(&batch);
        assert!(keys.moved_in_use().is_empty() && enter(&keys, "a", 8).is_some());
    }

    #[test]
    fn only_idle_keys_hold_up_their_arcs_and_each_under_the_version_that_it_was_owned_in() {
        let keys = ActiveKeys::new(10);
        let _running = enter(&keys, "busy", 7);
        ["first", "second"].iter().for_each(|key| drop(enter(&keys, key, 7)));
        keys.follow_roster(10, |_, _| false);
        keys.follow_roster(20, |key, _| key != Position::of(b"second"));
        let [first, second] = keys.follow_roster(30, |_, _| true).try_into().unwrap();
        assert_eq!([first.owned_in, first.keys, second.owned_in, second.keys], [10, 1, 20, 1]);
        assert!(first.arcs.contains(Position::of(b"first")) && !first.arcs.contains(Position::of(b"busy")));
    }

    #[test]
    fn an_active_key_keeps_its_fence_when_only_the_floor_for_all_keys_rises() {
        let keys = ActiveKeys::new(10);
        drop(enter(&keys, "active", 7));
        let fence_of = |key| keys.try_use(Some(&room(key)), Fences { oldest: 7, current: 9 }).unwrap().0;
        assert_eq!([fence_of("active"), fence_of("new")], [7, 9]);
    }

    #[test]
    fn a_request_cancels_an_idle_release_that_has_not_begun_and_an_open_request_prevents_one() {
        let keys = ActiveKeys::new(10);
        let _open = enter(&keys, "open", 7);
        ["idle", "back"].iter().for_each(|key| drop(enter(&keys, key, 7)));
        keys.mark_idle(Instant::now());
        assert!(keys.next_batch().is_none());
        keys.mark_idle(Instant::now() + IDLE_TIME);
        assert!(enter(&keys, "back", 7).is_some());
        assert_eq!(keys_of(&keys.next_batch().unwrap()), ["idle"]);
        assert!(enter(&keys, "idle", 7).is_none() && keys.follow_roster(0, |_, _| false).is_empty());
    }

    #[test]
    fn past_the_limit_the_keys_that_have_been_idle_for_the_longest_are_released() {
        let keys = ActiveKeys::new(20);
        (0..21).for_each(|key| drop(enter(&keys, key, 7)));
        keys.mark_idle(Instant::now());
        let released = keys_of(&keys.next_batch().unwrap());
        assert!(["0", "1", "2"].iter().all(|key| released.contains(&key.to_string())) && released.len() < 10);
    }

    #[test]
    fn keys_that_requests_wait_for_go_first_and_every_key_is_released_once() {
        let keys = ActiveKeys::new(5000);
        (0..3000).for_each(|key| drop(enter(&keys, key, 7)));
        let last =
            (0..3000).map(|key| key.to_string()).max_by_key(|key| Position::of(key.as_bytes()).0).unwrap();
        keys.want([Arcs::number_of(Position::of(last.as_bytes()))].into_iter());
        assert!(keys.next_batch().is_none());
        keys.mark_moved(|_, _| true);
        let batches = Vec::from_iter(std::iter::from_fn(|| keys.next_batch()));
        assert!(keys_of(&batches[0]).contains(&last));
        let released = Vec::from_iter(batches.iter().flat_map(keys_of));
        assert_eq!((released.len(), BTreeSet::from_iter(&released).len(), batches.len()), (3000, 3000, 24));
    }
}
