//! The ring that actors and queues go by, built from a list in the store instead of from gossip.
//!
//! A key's new owner starts only once every earlier owner has finished that key's turn and let go, or has
//! lost its session. A key that does not move never waits.

mod machine;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};
pub use machine::{Command, Member, current_fence, has_stayed, register, version};
use machine::{RosterState, Seat, WatchRoster};
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

use crate::config::Name;
use crate::gossip::View;
use crate::process::spawn_forever;
use crate::ring::{Position, Ring};
use crate::session::Lease;
use crate::store::{RETRY_PAUSE, Store};

pub struct Roster {
    store: Store,
    assignment: ArcSwap<KeyAssignment>,
    changes: watch::Sender<()>,
    /// A turn that held up a move has ended.
    pub let_go: Notify,
}

/// The roster as this node last heard it.
#[derive(Default)]
pub struct KeyAssignment {
    roll: RosterState,
    ring: Arc<Ring>,
    /// Those of the unsettled versions.
    earlier_rings: Vec<Arc<Ring>>,
    /// Each position for which a turn is running under an earlier version, with its session.
    running: Vec<(u64, HashSet<u32>)>,
}

impl KeyAssignment {
    fn new(roll: RosterState) -> Self {
        let busy = roll.members.iter().filter(|(_, member)| !member.running.is_empty());
        Self {
            ring: roll.current.ring(),
            earlier_rings: roll.unsettled.iter().map(machine::Version::ring).collect(),
            running: busy
                .map(|(session, member)| (*session, member.running.iter().map(|(key, _)| *key).collect()))
                .collect(),
            roll,
        }
    }

    /// It rises whenever any key moves.
    pub fn fence(&self) -> u64 {
        self.roll.current.fence
    }

    pub fn owner(&self, key: Position) -> Option<&Seat> {
        self.roll.current.owner(&self.ring, key)
    }

    pub fn has_seat(&self, session: u64) -> bool {
        self.roll.current.seats.iter().any(|seat| seat.session == session)
    }

    /// Whether no session but this one can be running a turn for the key.
    pub fn is_free_for(&self, session: u64, key: Position) -> bool {
        let holds_on = |(version, ring): (&machine::Version, &Arc<Ring>)| {
            version
                .owner(ring, key)
                .is_some_and(|seat| seat.session != session && self.roll.still_goes_by(seat.session, version))
        };
        !self.roll.unsettled.iter().zip(&self.earlier_rings).any(holds_on)
            && !self.running.iter().any(|(other, keys)| *other != session && keys.contains(&key.0))
    }
}

impl Roster {
    pub fn start(store: &Store) -> Arc<Self> {
        let (assignment, changes, let_go) = Default::default();
        let roster = Arc::new(Self { store: store.clone(), assignment, changes, let_go });
        spawn_forever(&store.thread, "following the roster", roster.clone().follow());
        roster
    }

    /// Takes no lock. Hold it only briefly.
    pub fn assignment(&self) -> Guard<Arc<KeyAssignment>> {
        self.assignment.load()
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub async fn until_fence(&self, at_least: u64) {
        let _ = self.changes().wait_for(|()| self.assignment().fence() >= at_least).await;
    }

    /// Returns once every turn that this node starts has a higher fence than this.
    pub async fn raise(&self, above: u64) {
        let _ = self.store.write_until_stored(&Command::Raise { above }).await;
        self.until_fence(above + 1).await;
    }

    /// Keeps the store told whether this node can own keys, and what it has let go of. `running` gives the
    /// turns with a lower fence than the one it is given, and no such turn may begin afterwards.
    pub async fn keep_reporting(
        &self,
        me: &Name,
        lease: &Lease,
        mut view: watch::Receiver<View>,
        running: impl Fn(u64) -> Vec<(u32, u64)>,
    ) {
        let (mut changes, mut renewals, mut told) = (self.changes(), lease.watch(), None);
        loop {
            let (session, adopted) = (lease.await_session().await, self.assignment().fence());
            let (weight, is_fit) = {
                let view = view.borrow_and_update();
                (view.me(me).profile.weight, view.is_fit(me))
            };
            let now =
                (session, Member { node: me.clone(), weight, is_fit, adopted, running: running(adopted) });
            if told.as_ref() != Some(&now) {
                let report = Command::Report { session, member: now.1.clone() };
                told = self.store.write(&report).await.ok().map(|()| now);
                if told.is_none() {
                    sleep(RETRY_PAUSE).await;
                    continue;
                }
            }
            tokio::select! {
                Ok(()) = view.changed() => {}
                Ok(()) = changes.changed() => {}
                _ = renewals.wait_for(|renewed| renewed.id != session) => {}
                () = self.let_go.notified() => {}
            }
        }
    }

    async fn follow(self: Arc<Self>) {
        let mut seen = None;
        loop {
            let roll = self.store.long_poll(&WatchRoster(seen)).await;
            if seen.replace(roll.revision) != Some(roll.revision) {
                // A large ring takes a while to build.
                let Ok(assignment) = tokio::task::spawn_blocking(|| KeyAssignment::new(roll)).await else {
                    return;
                };
                self.assignment.store(assignment.into());
                self.changes.send_replace(());
            }
        }
    }
}
