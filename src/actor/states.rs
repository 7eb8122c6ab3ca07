//! Reads and writes actors' states for this node's API, and holds the saves of this node's running turns.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::cache::{Cache, GENERATION_TIME};
use super::{Address, Cached, CommitTurn, Erase, Save, State, WasCommitted, WriteResult};
use crate::config::Name;
use crate::dispatch::{CommitError, Companion, Directory, HeldSave, Transactions};
use crate::json::RawJson;
use crate::mailbox::{Actor, RosterOwnership, Turn};
use crate::problem::{Code, Problem};
use crate::process::spawn_forever;
use crate::queue::{AckBatch, IncomingEvent, MAX_BATCH_BYTES, MAX_BATCH_EVENTS, Publish};
use crate::ring::Position;
use crate::runtime::{Handle, HashMap, Instant, sleep};
use crate::store::{Command, RETRY_PAUSE, Store, StoreError};

const SHARDS: usize = 16;
/// How long a write waits for a node to stop caching its key. It is long enough for a dead node's session to expire.
const CACHE_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct States(Arc<Shared>);

struct Shared {
    store: Store,
    ownership: RosterOwnership,
    directory: Arc<Directory>,
    /// The turns and the cache, split by ring position to reduce lock contention.
    shards: [Mutex<Shard>; SHARDS],
}

#[derive(Default)]
struct Shard {
    turns: HashMap<Actor, OpenTurn>,
    cache: Cache,
}

/// A running turn that still accepts saves.
struct OpenTurn {
    turn: Turn,
    /// The version that the turn's work is based on. The commit is refused if the state has another version by then.
    read_version: Option<u64>,
    save: Option<TurnSave>,
    /// The memory that is reserved for the saves whose events are held.
    event_reservations: Vec<Box<dyn Send>>,
}

/// What the app saves in a turn.
pub struct TurnSave {
    pub state: RawJson,
    /// The events to publish, each with its queue.
    pub send: Vec<(Name, IncomingEvent)>,
    /// The `traceparent` to attach to the events.
    pub trace: Option<String>,
    /// A guard for the memory that the save takes.
    pub reservation: Option<Box<dyn Send>>,
}

/// The save of a turn that has closed.
struct ClosedTurn {
    states: States,
    actor: Actor,
    open: OpenTurn,
    save: TurnSave,
}

impl States {
    pub fn start(store: Store, ownership: RosterOwnership, directory: Arc<Directory>) -> Self {
        let states = Self(Arc::new(Shared { store, ownership, directory, shards: Default::default() }));
        let shared = states.0.clone();
        spawn_forever(&Handle::current(), "ageing the cache of actors' states", async move {
            loop {
                sleep(GENERATION_TIME).await;
                shared.shards.iter().for_each(|shard| lock(shard).cache.age());
            }
        });
        states
    }

    /// Returns the key's state. If `turn` is the id of the key's running turn, a save that it holds is returned instead,
    /// with the version that follows the stored version.
    pub async fn read(&self, address: &Address, turn: Option<u64>) -> Result<State, Problem> {
        let (actor, key) = (address.to_actor(), address.position());
        let (running, cached) = {
            let shard = self.shard(key);
            (shard.turns.get(&actor).map(|open| open.turn.id), shard.cache.get(&actor).cloned())
        };
        let saved = match cached.filter(|cached| self.0.ownership.has_held_since(&actor, cached.fence)) {
            Some(cached) => cached,
            None => self.0.store.read(address).await?,
        };
        let mut shard = self.shard(key);
        let Some(open) = shard.turns.get_mut(&actor).filter(|open| Some(open.turn.id) == running) else {
            return Ok(saved);
        };
        match &open.save {
            Some(save) if turn == running => {
                return Ok(State {
                    state: save.state.clone(),
                    version: saved.version + 1,
                    fence: open.turn.fence,
                    ..saved
                });
            }
            None if turn == running => open.read_version = Some(saved.version),
            // A read that names no turn may be the turn's own, so the first such read counts too.
            None => open.read_version = open.read_version.or(Some(saved.version)),
            Some(_) => {}
        }
        Ok(saved)
    }

    /// Holds a save until its turn ends, and returns the turn's fence. A later save replaces the state of an earlier one,
    /// and adds to its events.
    pub fn hold(&self, address: &Address, turn: Option<u64>, mut save: TurnSave) -> Result<u64, Problem> {
        let mut shard = self.shard(address.position());
        let Some(open) = shard.turns.get_mut(&address.to_actor()).filter(|open| Some(open.turn.id) == turn)
        else {
            return Err(Code::Stale.because(format!(
                "no such turn of this actor and key is open on {}; send the request's `Ringway-Turn` to the app's own node, before the reply begins",
                self.0.directory.me
            )));
        };
        let has_events = !save.send.is_empty();
        if let Some(earlier) = open.save.as_mut().filter(|earlier| !earlier.send.is_empty()) {
            let events = || earlier.send.iter().chain(&save.send);
            let size: usize = events().map(|(_, event)| event.size()).sum();
            if events().count() > MAX_BATCH_EVENTS || size > MAX_BATCH_BYTES {
                return Err(Code::BodyTooLarge.because(format!(
                    "one turn may send at most {MAX_BATCH_EVENTS} events, of {MAX_BATCH_BYTES} bytes in all; its earlier saves are still held"
                )));
            }
            save.send.splice(..0, earlier.send.drain(..));
            save.trace = earlier.trace.take().or(save.trace);
        }
        // Events stay until the turn ends, but a state is replaced by the next.
        open.event_reservations.extend(save.reservation.take_if(|_| has_events));
        open.save = Some(save);
        Ok(open.turn.fence)
    }

    /// Stores a save that names a version and a fence. Returns the new version.
    pub async fn save(&self, save: Save) -> Result<u64, Problem> {
        self.write(save.address.position(), save, |save| &mut save.uncached).await
    }

    pub async fn erase(&self, erase: Erase) -> Result<(), Problem> {
        self.write(erase.address.position(), erase, |erase| &mut erase.uncached).await
    }

    /// Writes a command from outside a turn. If a node has the state in its cache, that node is first told to stop.
    async fn write<T, C: Command<Reply = WriteResult<T>>>(
        &self,
        key: Position,
        mut command: C,
        uncached: fn(&mut C) -> &mut Option<u64>,
    ) -> Result<T, Problem> {
        let Shared { store, ownership, directory, .. } = &*self.0;
        let deadline = Instant::now() + CACHE_WAIT;
        loop {
            let Cached { node, session, version } = match store.write(&command).await?? {
                Ok(reply) => return Ok(reply),
                Err(cached) => cached,
            };
            if Instant::now() >= deadline {
                return Err(Code::StoreUnavailable.because(format!(
                    "{node} has this state in its cache, and cannot be reached; nothing was stored"
                )));
            }
            self.stop_caching(key);
            let is_own_session = ownership.lease.watch().borrow().id == session;
            if is_own_session || directory.stop_caching(&node, session, key).await {
                *uncached(&mut command) = Some(version);
            } else {
                sleep(RETRY_PAUSE).await;
            }
        }
    }

    fn shard(&self, key: Position) -> MutexGuard<'_, Shard> {
        lock(&self.0.shards[key.0 as usize % SHARDS])
    }
}

impl Transactions for States {
    fn open(&self, actor: &Actor, turn: Turn) {
        self.shard(actor.position()).turns.insert(
            actor.clone(),
            OpenTurn { turn, read_version: None, save: None, event_reservations: Vec::new() },
        );
    }

    fn close(&self, actor: &Actor) -> Option<Box<dyn HeldSave>> {
        let (actor, mut open) = self.shard(actor.position()).turns.remove_entry(actor)?;
        let save = open.save.take()?;
        Some(Box::new(ClosedTurn { states: self.clone(), actor, open, save }))
    }

    fn stop_caching(&self, key: Position) {
        self.shard(key).cache.stop(key);
    }
}

impl HeldSave for ClosedTurn {
    fn commit(self: Box<Self>, companion: Companion) -> BoxFuture<'static, Result<(), CommitError>> {
        self.write(companion).boxed()
    }
}

impl ClosedTurn {
    async fn write(self, companion: Companion) -> Result<(), CommitError> {
        let Self { states, actor, open, save } = self;
        let OpenTurn { turn, read_version, event_reservations: _reservations, .. } = open;
        let TurnSave { state, send, trace, reservation: _reservation } = save;
        let key = actor.position();
        let mut state = State { state, fence: turn.fence, turn: Some(turn.id), ..State::default() };
        let ticket = states.shard(key).cache.begin_commit(key, &state);
        state.cached_by = ticket.and_then(|_| states.0.ownership.lease.live_session());
        let (reply, batch) = match companion {
            Companion::Nothing => (None, None),
            Companion::Reply(reply) => (Some(reply), None),
            Companion::Batch { key, seqs } => (
                None,
                Some(AckBatch { flight: key, was_sent: true, acknowledged: seqs, ..AckBatch::default() }),
            ),
        };
        let publish = |(queue, events)| Publish { queue, events, trace: trace.clone() };
        let sends = by_queue(send).into_iter().map(publish).collect();
        // A save names its key as text, so this key is valid UTF-8.
        let address = Address { actor: actor.name.clone(), key: String::from_utf8_lossy(&actor.key).into() };
        let commit = CommitTurn { address, state, read_version, sends, reply, batch };
        let store = &states.0.store;
        match store.write(&commit).await {
            Ok(Ok(version)) => {
                if let Some(ticket) = ticket.filter(|_| commit.state.cached_by.is_some()) {
                    states.shard(key).cache.end_commit(ticket, actor, State { version, ..commit.state });
                }
                Ok(())
            }
            Ok(Err(problem)) => Err(CommitError::Refused(problem.detail)),
            Err(error @ StoreError::Unavailable(_)) => {
                let (store, question) =
                    (store.clone(), WasCommitted { address: commit.address, turn: turn.id });
                let answer = async move { store.write_until_stored(&question).await.unwrap_or(false) };
                Err(CommitError::InDoubt(error.to_string(), answer.boxed()))
            }
            Err(error) => Err(CommitError::Refused(error.to_string())),
        }
    }
}

impl Address {
    fn to_actor(&self) -> Actor {
        Actor { name: self.actor.clone(), key: self.key.as_bytes().into() }
    }
}

/// Groups events by their queues, and keeps the order within each queue.
pub fn by_queue(events: Vec<(Name, IncomingEvent)>) -> BTreeMap<Name, Vec<IncomingEvent>> {
    let mut queues = BTreeMap::<_, Vec<_>>::new();
    events.into_iter().for_each(|(queue, event)| queues.entry(queue).or_default().push(event));
    queues
}

fn lock(shard: &Mutex<Shard>) -> MutexGuard<'_, Shard> {
    shard.lock().expect("no holder panics")
}
