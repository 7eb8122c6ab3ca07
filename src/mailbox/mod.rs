//! Mailboxes make the requests for one key take turns on the key's owner, in order of arrival.
//!
//! A turn starts only while the roster assigns the key to this node and the node's lease is valid. A mailbox exists
//! only while it holds a request.

mod active;
mod concurrent;
mod ownership;
#[cfg(test)]
mod tests;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};

pub use active::{
    Activation, ActiveKeys, BATCH_SIZE, Batch, DueKey, InUse, MAX_CONCURRENT_BATCHES, Reason, ReleaseFailure,
    ReleasePolicy,
};
pub use concurrent::ConcurrentRequests;
pub use ownership::RosterOwnership;
use ownership::{Ownership, Permission};
use tokio::sync::Semaphore;

use crate::config::Name;
use crate::ring::Position;
use crate::runtime::{self, HashMap};
use crate::session::ActivityGuard;

const SHARDS: usize = 64;

/// The identity of one mailbox: an actor's name and one of its keys. Keys are compared as bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Actor {
    pub name: Name,
    pub key: Arc<[u8]>,
}

/// All the mailboxes on this node.
pub struct Mailboxes {
    ownership: Box<dyn Ownership>,
    pub active: Arc<ActiveKeys>,
    /// The number of requests that may wait for one key, not counting the request that is running.
    capacity: usize,
    /// The mailboxes, split by ring position to reduce lock contention.
    shards: [Mutex<HashMap<Actor, Arc<Mailbox>>>; SHARDS],
}

/// The queue for one key. A request acquires `queue_head`, then acquires `turn_lock`, and releases `queue_head` once
/// its turn begins.
struct Mailbox {
    position: Position,
    /// The single permit for being first in the queue. The semaphore is fair, so its waiters form the queue.
    ///
    /// A request that is forwarded to the key's new owner keeps this permit until its reply arrives, so the requests
    /// behind it stay in order.
    queue_head: Semaphore,
    /// The single permit for running a turn. Only the holder of `queue_head` waits for this permit, along with any
    /// requests that have followed the key here from its previous owner.
    turn_lock: Semaphore,
    /// The fence of the running turn, or 0 if no turn is running.
    fence: AtomicU64,
    /// The id of the running turn, or 0 if no turn is running.
    turn_id: AtomicU64,
}

/// The reason why a request could not join a mailbox. The request was not sent to the app.
#[derive(Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The mailbox already has `capacity` waiting requests.
    Full,
    /// The key's running turn is waiting for this request, so the request would deadlock.
    Cycle,
}

/// A request's slot in a mailbox. Dropping the slot ends the request's turn, and lets the next request proceed.
pub struct MailboxSlot {
    mailboxes: Arc<Mailboxes>,
    actor: Actor,
    /// The mailbox, which is `None` only while the slot is being dropped.
    mailbox: Option<Arc<Mailbox>>,
    /// Whether the request followed the key here from its previous owner. Such a request skips the queue.
    has_followed: bool,
    /// Whether this slot holds the mailbox's `queue_head` permit.
    is_queue_head: bool,
    /// Whether this slot holds the mailbox's `turn_lock` permit.
    holds_turn_lock: bool,
    /// The request's key, if its actor has `on_release`.
    pub activation: Option<Activation>,
    /// Keeps that key from being released during the turn.
    pub in_use: Option<InUse>,
    _acting: ActivityGuard,
}

/// A turn that has begun.
#[derive(Clone, Copy)]
pub struct Turn {
    pub fence: u64,
    /// A random, non-zero id that identifies the turn in `Ringway-Turn` and `Ringway-Chain`.
    pub id: u64,
}

impl Actor {
    pub fn position(&self) -> Position {
        Position::of(&self.key)
    }
}

impl Mailboxes {
    /// `capacity` is how many requests may wait for one key.
    pub fn new(capacity: u32, ownership: impl Ownership + 'static, active: Arc<ActiveKeys>) -> Arc<Self> {
        let shards = std::array::from_fn(|_| Mutex::default());
        Arc::new(Self { ownership: Box::new(ownership), active, capacity: capacity as usize, shards })
    }

    /// Adds a request to the actor's mailbox. `chain` holds the ids of the turns that are waiting for this request.
    ///
    /// A request that `has_followed` its key here has already waited on the previous owner. Such a request skips the
    /// queue, and is accepted even if the mailbox is full.
    pub fn join(
        self: &Arc<Self>,
        actor: &Actor,
        chain: &[u64],
        has_followed: bool,
    ) -> Result<MailboxSlot, Refusal> {
        let position = actor.position();
        let mut shard = self.shard(position);
        let mailbox = shard.entry(actor.clone()).or_insert_with(|| {
            Arc::new(Mailbox {
                position,
                queue_head: Semaphore::new(1),
                turn_lock: Semaphore::new(1),
                fence: 0.into(),
                turn_id: 0.into(),
            })
        });
        let running = mailbox.turn_id.load(Relaxed);
        if running != 0 && chain.contains(&running) {
            return Err(Refusal::Cycle);
        }
        // The map holds one reference to the mailbox, and each slot holds another.
        if Arc::strong_count(mailbox) > self.capacity + 1 && !has_followed {
            return Err(Refusal::Full);
        }
        Ok(MailboxSlot {
            mailboxes: self.clone(),
            actor: actor.clone(),
            mailbox: Some(mailbox.clone()),
            has_followed,
            is_queue_head: false,
            holds_turn_lock: false,
            activation: None,
            in_use: None,
            _acting: self.ownership.activity_guard(),
        })
    }

    /// Returns the number of mailboxes that exist.
    pub fn count(&self) -> usize {
        self.shards.iter().map(|shard| lock(shard).len()).sum()
    }

    /// Returns the position and fence of each running turn.
    pub fn running(&self) -> Vec<(u32, u64)> {
        let mut running = Vec::new();
        for shard in &self.shards {
            let turn = |mailbox: &Arc<Mailbox>| (mailbox.position.0, mailbox.fence.load(Relaxed));
            running.extend(lock(shard).values().map(turn).filter(|(_, fence)| *fence != 0));
        }
        running
    }

    fn shard(&self, position: Position) -> MutexGuard<'_, HashMap<Actor, Arc<Mailbox>>> {
        lock(&self.shards[position.0 as usize % SHARDS])
    }
}

impl MailboxSlot {
    /// Waits for this slot's turn. Returns `None` if by then this node no longer owns the key, or its lease has run
    /// out.
    pub async fn turn(&mut self) -> Option<Turn> {
        let mailbox = self.mailbox.as_ref()?;
        if !self.has_followed && !self.is_queue_head {
            mailbox.queue_head.acquire().await.ok()?.forget();
            self.is_queue_head = true;
        }
        mailbox.turn_lock.acquire().await.ok()?.forget();
        self.holds_turn_lock = true;
        let (turn, in_use) = self.begin_turn(mailbox).await.unzip();
        self.in_use = in_use.flatten();
        if turn.is_none() {
            // Release `turn_lock` while this request is forwarded. If the key moves back, a request that is ahead of this
            // request on the new owner may follow the key here. Holding `turn_lock` would then deadlock the two requests.
            self.holds_turn_lock = false;
            mailbox.turn_lock.add_permits(1);
        } else if std::mem::take(&mut self.is_queue_head) {
            mailbox.queue_head.add_permits(1);
        }
        turn
    }

    /// Waits until no other node can be running a turn for the key and no release is under way, and then begins the turn.
    async fn begin_turn(&self, mailbox: &Mailbox) -> Option<(Turn, Option<InUse>)> {
        let mailboxes = &self.mailboxes;
        let begin = || {
            // The shard stays locked from reading the assignment to recording the turn. A report to the roster
            // therefore either sees this turn, or adopts a version no newer than this turn's.
            let _shard = mailboxes.shard(mailbox.position);
            match mailboxes.ownership.permission(&self.actor) {
                Permission::Granted(fences) => {
                    let (fence, in_use) = mailboxes.active.try_use(self.activation.as_ref(), fences)?;
                    let turn = Turn { fence, id: runtime::random_range(1..=u64::MAX) };
                    mailbox.fence.store(turn.fence, Relaxed);
                    mailbox.turn_id.store(turn.id, Relaxed);
                    Some(Some((turn, in_use)))
                }
                Permission::NotYet => None,
                Permission::Denied => Some(None),
            }
        };
        mailboxes.ownership.keep_trying(begin).await
    }
}

impl Drop for MailboxSlot {
    fn drop(&mut self) {
        let Some(mailbox) = self.mailbox.take() else { return };
        let mut shard = self.mailboxes.shard(mailbox.position);
        if self.holds_turn_lock {
            mailbox.turn_id.store(0, Relaxed);
            let fence = mailbox.fence.swap(0, Relaxed);
            if fence != 0 {
                self.mailboxes.ownership.end_request(mailbox.position, fence);
            }
            mailbox.turn_lock.add_permits(1);
        }
        if self.is_queue_head {
            mailbox.queue_head.add_permits(1);
        }
        if Arc::strong_count(&mailbox) == 2 {
            // Only the map and this slot refer to the mailbox, so the mailbox is empty.
            shard.remove(&self.actor);
        }
        // Drop the reference while the shard is locked, so that no other thread counts the reference of a slot that
        // has left.
        drop(mailbox);
    }
}

fn lock<T>(shard: &Mutex<T>) -> MutexGuard<'_, T> {
    shard.lock().expect("no holder panics")
}
