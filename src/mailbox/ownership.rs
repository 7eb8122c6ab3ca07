//! Says whether this node may start a request for a key.

use std::sync::Arc;

use tokio::sync::watch;

use super::Actor;
use crate::ring::Position;
use crate::roster::{Fences, Roster};
use crate::runtime::timeout;
use crate::session::{ActivityGuard, Lease};
use crate::store::RETRY_PAUSE;

#[derive(Clone, Copy)]
pub enum Permission {
    Granted(Fences),
    /// This node owns the key, but an earlier owner may still be running a turn for it.
    NotYet,
    /// Another node owns the key, or this node's lease has run out.
    Denied,
}

pub trait Ownership: Send + Sync {
    fn permission(&self, actor: &Actor) -> Permission;

    /// Returns a receiver that is notified when a permission may have changed.
    fn changes(&self) -> watch::Receiver<()>;

    /// Notes that a request with this fence has ended.
    fn end_request(&self, key: Position, fence: u64);

    /// Returns a guard that keeps a stopping node from giving up its keys.
    fn activity_guard(&self) -> ActivityGuard;
}

impl dyn Ownership {
    /// Calls `begin` until it returns a result, again whenever a permission may have changed.
    pub(super) async fn keep_trying<T>(&self, mut begin: impl FnMut() -> Option<T>) -> T {
        let mut changes = None;
        loop {
            if let Some(result) = begin() {
                return result;
            }
            match &mut changes {
                None => changes = Some(self.changes()),
                Some(changes) => drop(Box::pin(timeout(RETRY_PAUSE, changes.changed())).await),
            }
        }
    }
}

/// A node owns the keys that the roster assigns to its session, for as long as its lease is valid.
#[derive(Clone)]
pub struct RosterOwnership {
    pub roster: Arc<Roster>,
    pub lease: Lease,
}

impl Ownership for RosterOwnership {
    fn permission(&self, actor: &Actor) -> Permission {
        let (assignment, key) = (self.roster.assignment(), actor.position());
        let owner = assignment.owner(key).map(|seat| seat.session);
        match self.lease.live_session().filter(|session| owner == Some(*session)) {
            Some(session) if assignment.is_free_for(session, key) => {
                Permission::Granted(assignment.fences_of(&actor.name, key))
            }
            Some(_) => Permission::NotYet,
            None => Permission::Denied,
        }
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.roster.changes()
    }

    fn end_request(&self, key: Position, fence: u64) {
        if self.roster.assignment().has_moved(key, fence) {
            self.roster.old_request_ended.notify_one();
        }
    }

    fn activity_guard(&self) -> ActivityGuard {
        self.lease.act()
    }
}

impl RosterOwnership {
    /// Whether this node holds the key now, and has done so ever since it had this fence.
    pub fn has_held_since(&self, actor: &Actor, fence: u64) -> bool {
        matches!(self.permission(actor), Permission::Granted(fences) if fence >= fences.oldest)
    }
}
