//! The states that this node's turns have committed lately, which let it answer a read without the store's leader.
//!
//! A commit asks the store to mark its state as cached. The store then accepts no write from outside a turn until this
//! node has been told to stop caching the key. So a cached state is current for as long as this node holds the key.

use std::time::Duration;

use super::State;
use crate::mailbox::Actor;
use crate::ring::Position;
use crate::runtime::HashMap;

/// How often [`Cache::age`] should be called. A state is kept for one to two such periods.
pub const GENERATION_TIME: Duration = Duration::from_secs(10);
/// A generation also ends when it has taken this many bytes.
const GENERATION_SIZE: usize = 1 << 20;
const MAX_STATE_SIZE: usize = 64 << 10;
/// The approximate bytes of an entry, without its key and its state.
const OVERHEAD: usize = 200;

#[derive(Default)]
pub struct Cache {
    /// The younger generation and the older one, by the keys' positions. Keys that share a position displace each other.
    generations: [HashMap<u32, Entry>; 2],
    /// The bytes that have been added to the younger generation.
    size: usize,
    /// The number of calls to [`Self::stop`].
    stops: u64,
}

enum Entry {
    Cached(Actor, State),
    /// No state at this position may be cached, because one was written from outside a turn.
    Stopped,
}

/// Permission to cache the state that a commit is storing. A call to [`Cache::stop`] during the commit revokes it.
#[derive(Clone, Copy)]
pub struct Ticket(u64);

impl Cache {
    pub fn get(&self, actor: &Actor) -> Option<&State> {
        match self.entry(actor.position())? {
            Entry::Cached(cached, state) if cached == actor => Some(state),
            _ => None,
        }
    }

    /// Forgets the key's state, which a commit is about to replace with `next`. Returns a ticket if `next` may be cached.
    pub fn begin_commit(&mut self, key: Position, next: &State) -> Option<Ticket> {
        if matches!(self.entry(key), Some(Entry::Stopped)) {
            return None;
        }
        self.generations.iter_mut().for_each(|entries| drop(entries.remove(&key.0)));
        (next.state.bytes().len() <= MAX_STATE_SIZE).then_some(Ticket(self.stops))
    }

    pub fn end_commit(&mut self, Ticket(stops): Ticket, actor: Actor, state: State) {
        if stops == self.stops {
            let size = actor.key.len() + state.state.bytes().len();
            self.insert(actor.position(), Entry::Cached(actor, state), size);
        }
    }

    /// Forgets the state at this position, and caches none there for a while. The pause lets the outside write succeed
    /// even if turns keep committing.
    pub fn stop(&mut self, key: Position) {
        self.stops += 1;
        self.insert(key, Entry::Stopped, 0);
    }

    /// Drops the older generation.
    pub fn age(&mut self) {
        self.generations[1] = std::mem::take(&mut self.generations[0]);
        self.size = 0;
    }

    /// An entry of the younger generation hides one of the older generation, and outlasts it.
    fn entry(&self, key: Position) -> Option<&Entry> {
        self.generations.iter().find_map(|entries| entries.get(&key.0))
    }

    fn insert(&mut self, key: Position, entry: Entry, size: usize) {
        if self.size + OVERHEAD + size > GENERATION_SIZE {
            self.age();
        }
        self.size += OVERHEAD + size;
        self.generations[0].insert(key.0, entry);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cart(key: impl ToString) -> Actor {
        Actor { name: "cart".parse().unwrap(), key: key.to_string().into_bytes().into() }
    }

    fn begin(cache: &mut Cache, actor: &Actor) -> Option<Ticket> {
        cache.begin_commit(actor.position(), &State::default())
    }

    #[test]
    fn a_stop_during_a_commit_keeps_its_state_out_of_the_cache_and_later_states_too() {
        let (mut cache, alice) = (Cache::default(), cart("alice"));
        let ticket = begin(&mut cache, &alice).unwrap();
        cache.end_commit(ticket, alice.clone(), State::default());
        assert!(cache.get(&alice).is_some());
        let ticket = begin(&mut cache, &alice).unwrap();
        assert!(cache.get(&alice).is_none());
        cache.stop(alice.position());
        cache.end_commit(ticket, alice.clone(), State::default());
        assert!(cache.get(&alice).is_none() && begin(&mut cache, &alice).is_none());
        cache.age();
        cache.age();
        assert!(begin(&mut cache, &alice).is_some());
    }

    #[test]
    fn the_cache_is_bounded() {
        let mut cache = Cache::default();
        for actor in (0..50_000).map(cart) {
            let ticket = begin(&mut cache, &actor).unwrap();
            cache.end_commit(ticket, actor, State::default());
        }
        assert!(cache.generations.iter().all(|entries| entries.len() <= GENERATION_SIZE / OVERHEAD));
        assert!(cache.get(&cart(49_999)).is_some() && cache.get(&cart(0)).is_none());
    }
}
