//! Mailboxes: on a key's owner, one turn at a time, in order of arrival.
//!
//! A turn starts only while the roster gives this node the key and its lease is good. A mailbox exists only
//! while something is in it.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;

use crate::config::Name;
use crate::gossip::View;
use crate::ring::Position;
use crate::roster::Roster;
use crate::session::{Acting, Lease};
use crate::store::RETRY_PAUSE;

const SHARDS: usize = 64;

/// Keys compare as bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Actor {
    pub name: Name,
    pub key: Arc<[u8]>,
}

pub struct Mailboxes {
    roster: Arc<Roster>,
    lease: Lease,
    /// How many may wait behind the one that runs.
    capacity: usize,
    shards: [Mutex<HashMap<Actor, Arc<Mailbox>>>; SHARDS],
}

struct Mailbox {
    position: Position,
    /// Fair, so it is the queue. Only its holder may wait for `front`, beside those that have followed the key here.
    /// A request that follows the key elsewhere keeps it until its reply, so that the others stay behind.
    next: Semaphore,
    front: Semaphore,
    /// Those of the running turn, or 0.
    fence: AtomicU64,
    id: AtomicU64,
}

/// Nothing was sent.
#[derive(Debug, PartialEq, Eq)]
pub enum Refusal {
    Full,
    /// The request waits on the very turn that waits on it.
    Cycle,
}

/// A request's place in a mailbox. Dropping it lets the next one in.
pub struct MailboxSlot {
    mailboxes: Arc<Mailboxes>,
    actor: Actor,
    /// `None` only while it is being dropped.
    mailbox: Option<Arc<Mailbox>>,
    has_followed: bool,
    is_next: bool,
    is_in_front: bool,
    _acting: Acting,
}

#[derive(Clone, Copy)]
pub struct Turn {
    pub fence: u64,
    /// For `Ringway-Chain`.
    pub id: u64,
}

impl Actor {
    pub fn position(&self) -> Position {
        Position::of(&self.key)
    }
}

impl Mailboxes {
    /// `capacity` is how many requests may wait for one key.
    pub fn new(capacity: u32, roster: Arc<Roster>, lease: Lease) -> Arc<Self> {
        let shards = std::array::from_fn(|_| Mutex::default());
        Arc::new(Self { roster, lease, capacity: capacity as usize, shards })
    }

    /// Keeps the roster told which turns still run under its earlier versions.
    pub async fn keep_reporting(self: Arc<Self>, me: Name, view: watch::Receiver<View>) {
        self.roster.keep_reporting(&me, &self.lease, view, |fence| self.running_below(fence)).await
    }

    /// `chain` holds the ids of the turns that wait on this request. One that `has_followed` its key here has
    /// had its wait, so it is not refused, and does not go to the back.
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
                next: Semaphore::new(1),
                front: Semaphore::new(1),
                fence: 0.into(),
                id: 0.into(),
            })
        });
        let running = mailbox.id.load(Relaxed);
        if running != 0 && chain.contains(&running) {
            return Err(Refusal::Cycle);
        }
        // The map holds one reference, and each place another.
        if Arc::strong_count(mailbox) > self.capacity + 1 && !has_followed {
            return Err(Refusal::Full);
        }
        let (mailboxes, mailbox) = (self.clone(), Some(mailbox.clone()));
        Ok(MailboxSlot {
            mailboxes,
            actor: actor.clone(),
            mailbox,
            has_followed,
            is_next: false,
            is_in_front: false,
            _acting: self.lease.act(),
        })
    }

    pub fn count(&self) -> usize {
        self.shards.iter().map(|shard| lock(shard).len()).sum()
    }

    fn running_below(&self, fence: u64) -> Vec<(u32, u64)> {
        let mut running = Vec::new();
        for shard in &self.shards {
            let turn = |mailbox: &Arc<Mailbox>| (mailbox.position.0, mailbox.fence.load(Relaxed));
            running.extend(lock(shard).values().map(turn).filter(|(_, theirs)| (1..fence).contains(theirs)));
        }
        running.sort_unstable();
        running
    }

    fn shard(&self, position: Position) -> MutexGuard<'_, HashMap<Actor, Arc<Mailbox>>> {
        lock(&self.shards[position.0 as usize % SHARDS])
    }
}

impl MailboxSlot {
    /// Waits for this place's turn. `None` if by then the key is not this node's, or its lease has run out.
    pub async fn turn(&mut self) -> Option<Turn> {
        let mailbox = self.mailbox.as_ref()?;
        if !self.has_followed && !self.is_next {
            mailbox.next.acquire().await.ok()?.forget();
            self.is_next = true;
        }
        mailbox.front.acquire().await.ok()?.forget();
        self.is_in_front = true;
        let turn = self.begin_turn(mailbox).await;
        if turn.is_none() {
            // If the key moves back, a request that follows it here may be the very one that this one waits for.
            self.is_in_front = false;
            mailbox.front.add_permits(1);
        } else if std::mem::take(&mut self.is_next) {
            mailbox.next.add_permits(1);
        }
        turn
    }

    /// Waits until no other node can be running a turn for the key.
    async fn begin_turn(&self, mailbox: &Mailbox) -> Option<Turn> {
        let all = &self.mailboxes;
        let mut changes = None;
        loop {
            {
                // Under the lock, so that a report either shows this turn or is older than what it read.
                let (_shard, assignment) = (all.shard(mailbox.position), all.roster.assignment());
                let session = all.lease.live_session()?;
                assignment.owner(mailbox.position).filter(|seat| seat.session == session)?;
                if assignment.is_free_for(session, mailbox.position) {
                    let turn = Turn { fence: assignment.fence(), id: rand::random_range(1..=u64::MAX) };
                    mailbox.fence.store(turn.fence, Relaxed);
                    mailbox.id.store(turn.id, Relaxed);
                    return Some(turn);
                }
            }
            match &mut changes {
                None => changes = Some(all.roster.changes()),
                Some(changes) => drop(Box::pin(timeout(RETRY_PAUSE, changes.changed())).await),
            }
        }
    }
}

impl Drop for MailboxSlot {
    fn drop(&mut self) {
        let Some(mailbox) = self.mailbox.take() else { return };
        let (roster, mut shard) = (&self.mailboxes.roster, self.mailboxes.shard(mailbox.position));
        if self.is_in_front {
            mailbox.id.store(0, Relaxed);
            if (1..roster.assignment().fence()).contains(&mailbox.fence.swap(0, Relaxed)) {
                roster.let_go.notify_one();
            }
            mailbox.front.add_permits(1);
        }
        if self.is_next {
            mailbox.next.add_permits(1);
        }
        if Arc::strong_count(&mailbox) == 2 {
            shard.remove(&self.actor);
        }
        // While the lock is held, so that the count is never read halfway.
        drop(mailbox);
    }
}

fn lock<T>(shard: &Mutex<T>) -> MutexGuard<'_, T> {
    shard.lock().expect("no holder panics")
}
