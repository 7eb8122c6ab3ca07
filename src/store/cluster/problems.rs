//! Watches this node's disk, and says in words what is wrong with the store.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use crate::gossip::StoreProfile;
use crate::store::disk::health::STALL_LIMIT;
use crate::store::raft::wire::Shape;
use crate::store::{Context, Store};
use crate::telemetry::Throttle;

const WATCH_INTERVAL: Duration = Duration::from_millis(200);
/// A disk is reported as slow for this long after its last stall, so that one that keeps stalling stays reported.
const SLOW_FOR: Duration = Duration::from_secs(3);

impl Store {
    /// Why the store may not answer, and what to do.
    pub fn trouble(&self) -> String {
        self.context.trouble()
    }

    /// Whether any live member has lately met a node of another store under this cluster's name.
    pub fn has_conflict(&self) -> bool {
        !self.context.members_whose(|store| store.meets_other_store).is_empty()
    }

    /// What gossip says is wrong with the members' disks and stores. It needs no leader.
    pub fn warnings(&self) -> Vec<String> {
        let conflicts = self.context.members_whose(|store| store.meets_other_store).into_iter().map(|name| {
            format!(
                "{name} has met a node of another store with the same cluster name, so data may be split between the two; its log has that node's address"
            )
        });
        let slow_disks = self.context.members_whose(|store| store.is_disk_slow).into_iter();
        let slow_disks = slow_disks
            .map(|name| format!("the disk of {name} is slow, and keeps writes waiting for over a second"));
        // The leader takes a moment to miss a voter, and this node knows at once.
        let has_seat = self
            .shape()
            .is_some_and(|shape| shape.voters.iter().any(|voter| voter == self.context.me.as_str()));
        let own = self.context.replica_trouble.load_full().filter(|_| has_seat);
        let own = own.map(|_| {
            format!(
                "the replica on {} has stopped or is being replaced; see that node's log",
                self.context.me
            )
        });
        conflicts.chain(slow_disks).chain(own).collect()
    }
}

impl Context {
    /// Measures the free space, and tells the other nodes when the disk is low or slow.
    pub async fn watch_disk(self: Arc<Self>) {
        let (warning, mut last_stall, mut response) = (Throttle::default(), None, (false, false));
        loop {
            let free_bytes = self.directory.as_ref().and_then(|directory| directory.free_bytes().ok());
            *self.free_bytes.lock().expect("no holder panics") = free_bytes;
            if self.disk_health.stall() >= STALL_LIMIT {
                last_stall = Some(Instant::now());
                if warning.allows() {
                    tracing::warn!("this node's disk has kept a write waiting for over a second");
                }
            }
            let state = (self.disk_room() == Some(0), last_stall.is_some_and(|at| at.elapsed() < SLOW_FOR));
            if std::mem::replace(&mut response, state) != state {
                self.membership.describe(move |me| (me.store.is_disk_low, me.store.is_disk_slow) = state);
            }
            sleep(WATCH_INTERVAL).await;
        }
    }

    pub fn free_bytes(&self) -> Option<u64> {
        *self.free_bytes.lock().expect("no holder panics")
    }

    /// The free space above `store.min_free`.
    pub fn disk_room(&self) -> Option<u64> {
        self.free_bytes().map(|free| free.saturating_sub(self.settings.min_free as u64))
    }

    /// The names of the live members whose part in the store is so.
    fn members_whose(&self, is_so: impl Fn(&StoreProfile) -> bool) -> Vec<String> {
        let view = self.view.borrow();
        let members =
            view.members.iter().filter(|member| member.state.is_live() && is_so(&member.profile.store));
        members.map(|member| member.name.to_string()).collect()
    }

    pub fn trouble(&self) -> String {
        if self.store_id() == 0 {
            let missing = self
                .founders()
                .err()
                .unwrap_or_else(|| "the founders have yet to agree; see `ringway status` on each".into());
            return format!("it has not been founded, because {missing}");
        }
        let own =
            self.replica_trouble.load().as_ref().map(|trouble| format!(". {trouble}")).unwrap_or_default();
        let advice = match self.client.shape() {
            Some(Shape { voters, .. }) => {
                let running = self.members_whose(|store| store.replica != 0);
                let absent = Vec::from_iter(voters.iter().filter(|voter| !running.contains(voter)).cloned());
                let start = if absent.is_empty() { String::new() } else { format!(", so bring back {}", absent.join(", ")) };
                format!("most of the voters ({}) must be running and reachable{start}", voters.join(", "))
            }
            None => "most of the voters must be running and reachable, so start every node that has a data directory".into(),
        };
        format!("no leader answers; {advice}{own}")
    }
}
