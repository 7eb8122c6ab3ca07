//! Tracks the requests that run on a key's owner without taking a turn, such as WebSockets.
//!
//! Such a request holds its key as a turn does: the key's next owner starts only when the request has ended. But it may
//! never end by itself, so it is told to stop when this node loses the key.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::ownership::{Ownership, Permission};
use super::{Activation, ActiveKeys, Actor, InUse};
use crate::runtime::{HashMap, Instant, select, sleep_until};
use crate::session::{ActivityGuard, Lease};

/// How long a request may go on after its key has moved, unless it is an endless stream.
pub const GRACE: Duration = Duration::from_secs(2);

pub struct ConcurrentRequests {
    ownership: Box<dyn Ownership>,
    active: Arc<ActiveKeys>,
    /// The running requests, by their key and their fence.
    groups: Mutex<HashMap<(Actor, u64), Group>>,
}

/// The requests that share a key and a fence.
struct Group {
    count: usize,
    /// Cancelled when the key no longer has this fence, or when `finished` is cancelled.
    closing: CancellationToken,
    finished: CancellationToken,
    /// When `finished` is cancelled, once the key has gone to another node.
    deadline: Option<Instant>,
    /// Keeps the key from being released until the requests have ended or `finished` is cancelled.
    in_use: Option<InUse>,
}

/// Permission for one request to reach the app. The key does not move until the permit is dropped.
pub struct KeyPermit {
    requests: Arc<ConcurrentRequests>,
    actor: Actor,
    pub fence: u64,
    closing: CancellationToken,
    finished: CancellationToken,
    _acting: ActivityGuard,
}

impl ConcurrentRequests {
    pub fn new(ownership: impl Ownership + 'static, active: Arc<ActiveKeys>) -> Arc<Self> {
        Arc::new(Self { ownership: Box::new(ownership), active, groups: Mutex::default() })
    }

    /// Waits until no earlier owner can be running the key. Returns `None` if this node does not own the key, or its
    /// lease has run out.
    pub async fn admit(
        self: &Arc<Self>,
        actor: &Actor,
        activation: Option<&Activation>,
    ) -> Option<KeyPermit> {
        let admit = || {
            // As for a turn, the lock is held from reading the assignment to recording the request.
            let mut groups = self.groups();
            let (fence, in_use) = match self.ownership.permission(actor) {
                Permission::Granted(fences) => self.active.try_use(activation, fences)?,
                Permission::NotYet => return None,
                Permission::Denied => return Some(None),
            };
            let group = groups.entry((actor.clone(), fence)).or_insert_with(Group::new);
            // A lease can run out and then be renewed in the same session, which leaves the fence as it was.
            if group.finished.is_cancelled() {
                *group = Group { count: group.count, ..Group::new() };
            }
            group.count += 1;
            group.in_use = in_use;
            let (closing, finished) = (group.closing.clone(), group.finished.clone());
            let _acting = self.ownership.activity_guard();
            Some(Some(KeyPermit {
                requests: self.clone(),
                actor: actor.clone(),
                fence,
                closing,
                finished,
                _acting,
            }))
        };
        self.ownership.keep_trying(admit).await
    }

    /// Returns the position and fence of each key that has running requests. A request that has been told to stop does
    /// not count, because a caller who reads nothing could keep it from ever noticing.
    pub fn running(&self) -> Vec<(u32, u64)> {
        let groups = self.groups();
        let running = groups.iter().filter(|(_, group)| !group.finished.is_cancelled());
        running.map(|((actor, fence), _)| (actor.position().0, *fence)).collect()
    }

    /// Stops requests as their keys move, and all requests whenever the lease runs out. It never returns.
    pub async fn keep_stopping(self: Arc<Self>, lease: Lease) {
        loop {
            let session = lease.await_session().await;
            lease.within(session, self.follow_moves()).await;
            self.groups().iter_mut().for_each(|(id, group)| self.finish(id, group));
        }
    }

    async fn follow_moves(&self) {
        let mut changes = self.ownership.changes();
        loop {
            let next_deadline = self.stop_outdated(Instant::now());
            select! {
                _ = changes.changed() => {}
                () = sleep_until(next_deadline.unwrap_or_else(Instant::now)), if next_deadline.is_some() => {}
            }
        }
    }

    /// Tells the requests whose keys have another fence to stop. Returns when the next grace period ends.
    pub(super) fn stop_outdated(&self, now: Instant) -> Option<Instant> {
        let mut groups = self.groups();
        for (id, group) in groups.iter_mut() {
            match (self.ownership.permission(&id.0), &group.in_use) {
                (Permission::Granted(fences), None) if id.1 == fences.current => continue,
                (Permission::Granted(fences), Some(key)) if id.1 >= fences.oldest && !key.is_leaving() => {
                    continue;
                }
                // This node still has the key, and need not release it. Only the streams must end, so that they
                // reconnect with the new fence.
                (Permission::Granted(_), None) => {}
                _ => group.deadline = group.deadline.or(Some(now + GRACE)),
            }
            group.closing.cancel();
            if group.deadline.is_some_and(|deadline| deadline <= now) {
                self.finish(id, group);
            }
        }
        groups.values().filter_map(|group| group.deadline).filter(|deadline| *deadline > now).min()
    }

    fn finish(&self, (actor, fence): &(Actor, u64), group: &mut Group) {
        if !group.finished.is_cancelled() {
            group.finished.cancel();
            group.in_use = None;
            self.ownership.end_request(actor.position(), *fence);
        }
    }

    fn groups(&self) -> MutexGuard<'_, HashMap<(Actor, u64), Group>> {
        self.groups.lock().expect("no holder panics")
    }
}

impl Group {
    fn new() -> Self {
        let finished = CancellationToken::new();
        Self { count: 0, closing: finished.child_token(), finished, deadline: None, in_use: None }
    }
}

impl KeyPermit {
    /// Completes when the request must stop. An endless stream stops as soon as its key has another fence. Any other
    /// request stops [`GRACE`] after its key has moved. Both stop when the lease runs out.
    pub async fn ended(&self, is_endless: bool) {
        let stop = if is_endless { &self.closing } else { &self.finished };
        stop.cancelled().await;
    }
}

impl Drop for KeyPermit {
    fn drop(&mut self) {
        let mut groups = self.requests.groups();
        let id = (self.actor.clone(), self.fence);
        let group = groups.get_mut(&id).expect("a permit is counted in its group");
        group.count -= 1;
        if group.count == 0 {
            groups.remove(&id);
            self.requests.ownership.end_request(self.actor.position(), self.fence);
        }
    }
}
