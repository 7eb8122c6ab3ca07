//! The roster is the ring that assigns keys for actors and queues. It is built from a member list in the store
//! instead of from gossip.
//!
//! A key's new owner starts a turn only after every earlier owner has either lost its session, or adopted the new
//! version and ended the key's turn. A key that does not move never waits.

mod machine;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};
pub use machine::{
    Command, Fences, KeyFence, Member, Releasing, current_fence, register, reports_of, version,
};
use machine::{CurrentRoster, KeyFences, RosterState, Seat};
use tokio::sync::{Notify, watch};

use crate::config::Name;
use crate::gossip::View;
use crate::process::spawn_forever;
use crate::ring::{Position, Ring};
use crate::runtime::{self, HashSet, select, sleep};
use crate::session::Lease;
use crate::store::{RETRY_PAUSE, Store};

/// This node's copy of the roster, which a long poll keeps up to date.
pub struct Roster {
    store: Store,
    assignment: ArcSwap<KeyAssignment>,
    /// Notified each time `assignment` is replaced.
    changes: watch::Sender<()>,
    /// Notified when a request ends whose key has moved. The node then reports again, because a
    /// new owner may be waiting for that request.
    pub old_request_ended: Notify,
}

/// One revision of the roster, with its rings built for lookups.
#[derive(Default)]
pub struct KeyAssignment {
    state: RosterState,
    fences: KeyFences,
    /// The ring of the current version.
    ring: Arc<Ring>,
    /// The ring of each unsettled version, in the same order as the versions.
    earlier_rings: Vec<Arc<Ring>>,
    /// Each session that is still running turns under an earlier version, with the ring positions of those turns.
    running: Vec<(u64, HashSet<u32>)>,
}

impl KeyAssignment {
    fn new((state, fences): (RosterState, KeyFences)) -> Self {
        let busy = state.members.iter().filter(|(_, member)| !member.running.is_empty());
        Self {
            ring: state.current.ring(),
            earlier_rings: state.unsettled.iter().map(machine::Version::ring).collect(),
            running: busy
                .map(|(session, member)| (*session, member.running.iter().map(|(key, _)| *key).collect()))
                .collect(),
            state,
            fences,
        }
    }

    /// Returns the current version's fence, which rises whenever any key moves.
    pub fn fence(&self) -> u64 {
        self.state.current.fence
    }

    /// Returns the fences for the key's requests. They rise whenever the key's ownership is broken, so each fence of a
    /// key belongs to one session.
    pub fn fences_of(&self, actor: &Name, key: Position) -> Fences {
        self.fences.of(actor, key, self.moved_at(key))
    }

    /// Whether the key may have moved since it had this fence.
    pub fn has_moved(&self, key: Position, fence: u64) -> bool {
        fence < self.moved_at(key)
    }

    fn moved_at(&self, key: Position) -> u64 {
        self.fences.moved_at(key, self.owner(key).map(|seat| &seat.node), self.fence())
    }

    pub fn owner(&self, key: Position) -> Option<&Seat> {
        self.state.current.owner(&self.ring, key)
    }

    /// Returns how many members own keys in the current version.
    pub fn owner_count(&self) -> usize {
        self.state.current.seats.len()
    }

    /// Whether the session is among the owners of keys in the current version.
    pub fn has_seat(&self, session: u64) -> bool {
        self.state.current.seats.iter().any(|seat| seat.session == session)
    }

    /// Returns the earlier owners of the key, other than `session`, that have not let go of it yet.
    pub fn earlier_holders(&self, session: u64, key: Position) -> impl Iterator<Item = &Seat> {
        self.state.unsettled.iter().zip(&self.earlier_rings).filter_map(move |(version, ring)| {
            let seat = version.owner(ring, key).filter(|seat| seat.session != session)?;
            self.state
                .members
                .get(&seat.session)
                .filter(|member| !member.has_adopted(version.fence + 1, key))?;
            Some(seat)
        })
    }

    /// Whether no other session can be running a turn for the key, or can still start one under an earlier version.
    pub fn is_free_for(&self, session: u64, key: Position) -> bool {
        self.earlier_holders(session, key).next().is_none()
            && !self.running.iter().any(|(other, keys)| *other != session && keys.contains(&key.0))
    }
}

impl Roster {
    pub fn start(store: &Store) -> Arc<Self> {
        let roster = Arc::new(Self {
            store: store.clone(),
            assignment: ArcSwap::default(),
            changes: watch::Sender::default(),
            old_request_ended: Notify::new(),
        });
        spawn_forever(&store.thread, "following the roster", roster.clone().follow());
        roster
    }

    /// Returns the latest assignment without taking a lock. Callers should hold the guard only briefly.
    pub fn assignment(&self) -> Guard<Arc<KeyAssignment>> {
        self.assignment.load()
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Wakes the requests that wait for keys and the task that reports, because some keys have been released.
    pub fn note_release(&self) {
        self.changes.send_replace(());
    }

    /// Waits until this node's copy of the roster has at least this fence.
    pub async fn wait_for_fence(&self, at_least: u64) {
        let _ = self.changes().wait_for(|()| self.assignment().fence() >= at_least).await;
    }

    /// Raises the fence of one actor's key. Once this function returns, every turn that this node starts for the key has a
    /// higher fence than `above`. If the key is active, the caller must first make it due for release.
    pub async fn raise(&self, actor: &Name, key: Position, above: u64) {
        let raise = Command::RaiseKey { actor: actor.clone(), position: key.0, above };
        let _ = self.store.write_until_stored(&raise).await;
        let _ = self.changes().wait_for(|()| self.assignment().fences_of(actor, key).current > above).await;
    }

    /// Keeps reporting to the store whether this node can own keys, which version it has adopted, and which earlier
    /// turns it is still running.
    ///
    /// `running` must return the position and fence of every running request. A request that begins after that call
    /// must take its fence from the roster as it is then.
    ///
    /// `unreleased` is called after `running`. It must return the keys that have moved in the assignment, and that
    /// the app has yet to release, and how many keys the app has ever failed to release.
    pub async fn keep_reporting(
        &self,
        me: &Name,
        lease: &Lease,
        mut view: watch::Receiver<View>,
        running: impl Fn() -> Vec<(u32, u64)>,
        unreleased: impl Fn(&KeyAssignment) -> (Vec<Releasing>, u64),
    ) {
        let mut changes = self.changes();
        let mut renewals = lease.watch();
        let mut last_reported = None;
        let mut failures_when_fit = 0;
        loop {
            let session = lease.await_session().await;
            let assignment = self.assignment().clone();
            let mut running = running();
            running.retain(|(position, fence)| assignment.has_moved(Position(*position), *fence));
            running.sort_unstable();
            running.dedup();
            let (adopted, (releasing, failures)) = (assignment.fence(), unreleased(&assignment));
            let (weight, is_fit) = {
                let view = view.borrow_and_update();
                (view.me(me).profile.weight, view.is_fit(me))
            };
            if is_fit {
                failures_when_fit = failures;
            }
            let not_released = failures - failures_when_fit;
            let member =
                Member { node: me.clone(), weight, is_fit, adopted, running, releasing, not_released };
            let current = (session, member);
            if last_reported.as_ref() != Some(&current) {
                let report = Command::Report { session, member: current.1.clone() };
                last_reported = self.store.write(&report).await.ok().map(|()| current);
                if last_reported.is_none() {
                    sleep(RETRY_PAUSE).await;
                    continue;
                }
            }
            select! {
                Ok(()) = view.changed() => {}
                Ok(()) = changes.changed() => {}
                _ = renewals.wait_for(|renewed| renewed.id != session) => {}
                () = self.old_request_ended.notified() => {}
            }
        }
    }

    async fn follow(self: Arc<Self>) {
        let mut roster = self.store.watch::<CurrentRoster>();
        loop {
            let state = roster.next().await;
            // Building a large ring is slow, and must not block the store's thread.
            let Ok(assignment) = runtime::spawn_blocking(|| KeyAssignment::new(state)).await else {
                return;
            };
            self.assignment.store(assignment.into());
            self.changes.send_replace(());
        }
    }
}
