//! The *active* keys: those that the app may hold in memory, and must be told about before this node lets them go.
//!
//! Only a route with `on_release` has active keys. A key becomes active with its first request here. It becomes *due*
//! for release when it moves or has been idle, and is handed to the releaser once no request is using it.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicU64;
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
/// A few due keys are spread over several releases of at least this size, which a slow app can work on together.
const MIN_BATCH_SIZE: usize = 16;
pub const MAX_CONCURRENT_BATCHES: usize = 8;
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
    /// How many keys have been forgotten without a release that succeeded.
    pub not_released: AtomicU64,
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
    /// Where the search for the next batch begins. It goes round the ring, so keys that keep failing starve no others.
    cursor: u32,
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
    failure: Option<Arc<ReleaseFailure>>,
}

/// What is known of the failed attempts to release some keys. The keys that failed together share one value.
#[derive(PartialEq)]
pub struct ReleaseFailure {
    pub cause: String,
    /// Whether the app has answered with a 2xx that could not be used. It may have forgotten the states in that reply.
    pub has_lost_reply: bool,
    /// The most keys in the next release of these keys.
    pub max_batch_size: usize,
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
    /// The last failure of these keys.
    pub failure: Option<Arc<ReleaseFailure>>,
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
        Arc::new(Self {
            table: Mutex::default(),
            limit: limit as usize,
            has_work: Notify::new(),
            not_released: 0.into(),
        })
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
            failure: None,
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
        let size = table.ready.len().div_ceil(MAX_CONCURRENT_BATCHES).clamp(MIN_BATCH_SIZE, BATCH_SIZE);
        let first = table.next_ready(|_| true)?;
        let (key, ready_at) = table.take(first);
        let Entry { policy, due, failure, .. } = &table.entries[&key.id];
        let (policy, reason, failure) = (policy.clone(), due.expect("a ready key is due"), failure.clone());
        let size = failure.as_ref().map_or(size, |failure| failure.max_batch_size);
        let mut batch = Batch { policy, reason, keys: vec![key], ready_at, failure };
        while batch.keys.len() < size
            && let Some(id) = table.next_ready(|entry| {
                (&entry.policy, entry.due, &entry.failure) == (&batch.policy, Some(reason), &batch.failure)
            })
        {
            let (key, ready_at) = table.take(id);
            batch.keys.push(key);
            batch.ready_at = batch.ready_at.max(ready_at);
        }
        Some(batch)
    }

    /// Makes the keys of a failed release ready again. An idle key that has failed alone instead stays active, until it
    /// has been idle for as long again.
    pub fn put_back(&self, batch: &Batch, failure: ReleaseFailure) {
        let (table, failure, now) = (&mut *self.table(), Arc::new(failure), Instant::now());
        for DueKey { id, .. } in &batch.keys {
            let Some(entry) = table.entries.get_mut(id).filter(|entry| entry.is_in_batch) else { continue };
            entry.is_in_batch = false;
            if entry.due == Some(Reason::Idle) && batch.keys.len() == 1 {
                (entry.due, entry.failure, entry.last_used) = (None, None, now);
            } else {
                entry.failure = Some(failure.clone());
                table
                    .ready
                    .insert(id.clone(), if entry.due == Some(batch.reason) { batch.ready_at } else { now });
            }
        }
    }

    /// Whether there are so many keys that those which the app fails to release must be forgotten.
    pub fn is_overfull(&self) -> bool {
        self.count() > 2 * self.limit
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
    /// Finds a ready key that `fits`. The keys that requests are waiting for come first.
    fn next_ready(&mut self, fits: impl Fn(&Entry) -> bool) -> Option<KeyId> {
        let from = |position: u32| {
            self.ready.range(KeyId { position, name: None, key: Arc::default() }..).map(|(id, _)| id)
        };
        let fits = |id: &&KeyId| fits(&self.entries[*id]);
        // A wanted arc is kept while no key is ready, because its keys may be about to become due.
        self.ready.first_key_value()?;
        while let Some(&arc) = self.wanted.first() {
            let mut in_arc = from(Arcs::start_of(arc).0).take_while(|id| id.arc() == arc).peekable();
            if in_arc.peek().is_some() {
                return in_arc.take(LOOK_AHEAD).find(fits).cloned();
            }
            self.wanted.pop_first();
        }
        let found = from(self.cursor).chain(from(0)).take(LOOK_AHEAD).find(fits)?;
        self.cursor = found.position.wrapping_add(1);
        Some(found.clone())
    }

    /// Moves a ready key into a batch. Returns the key, and when it became ready.
    fn take(&mut self, id: KeyId) -> (DueKey, Instant) {
        let ready_at = self.ready.remove(&id).expect("the key is ready");
        let entry = self.entries.get_mut(&id).expect("a ready key has an entry");
        entry.is_in_batch = true;
        (DueKey { id, epoch: entry.epoch, is_tainted: entry.is_tainted }, ready_at)
    }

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
