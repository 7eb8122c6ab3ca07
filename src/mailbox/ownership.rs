//! Tells the mailboxes whether this node may start a turn for a key.

use std::sync::Arc;

use tokio::sync::watch;

use crate::ring::Position;
use crate::roster::Roster;
use crate::session::{ActivityGuard, Lease};

#[derive(Clone, Copy)]
pub enum Permission {
    Granted {
        fence: u64,
    },
    /// This node owns the key, but an earlier owner may still be running a turn for it.
    NotYet,
    /// Another node owns the key, or this node's lease has run out.
    Denied,
}

pub trait Ownership: Send + Sync {
    fn permission(&self, key: Position) -> Permission;

    /// Returns a receiver that is notified when a permission may have changed.
    fn changes(&self) -> watch::Receiver<()>;

    /// Notes that a turn with this fence has ended. The fence is 0 if the turn never began.
    fn end_turn(&self, fence: u64);

    /// Returns a guard that keeps a stopping node from giving up its keys.
    fn activity_guard(&self) -> ActivityGuard;
}

/// A node owns the keys that the roster assigns to its session, for as long as its lease is valid.
pub struct RosterOwnership {
    pub roster: Arc<Roster>,
    pub lease: Lease,
}

impl Ownership for RosterOwnership {
    fn permission(&self, key: Position) -> Permission {
        let assignment = self.roster.assignment();
        let owner = assignment.owner(key).map(|seat| seat.session);
        match self.lease.live_session().filter(|session| owner == Some(*session)) {
            Some(session) if assignment.is_free_for(session, key) => {
                Permission::Granted { fence: assignment.fence() }
            }
            Some(_) => Permission::NotYet,
            None => Permission::Denied,
        }
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.roster.changes()
    }

    fn end_turn(&self, fence: u64) {
        // If the turn began under an earlier version of the roster, a new owner may be waiting for it to end.
        if (1..self.roster.assignment().fence()).contains(&fence) {
            self.roster.old_turn_ended.notify_one();
        }
    }

    fn activity_guard(&self) -> ActivityGuard {
        self.lease.act()
    }
}
