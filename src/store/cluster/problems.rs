//! Describes what is wrong with the store, for errors and for `ringway status`.

use super::founding::founders;
use crate::store::Store;
use crate::store::peers::Peers;
use crate::store::raft::current::CurrentReplica;
use crate::store::raft::wire::Shape;

impl Store {
    /// Says why the store may not answer, and what to do about it.
    pub fn unavailable_reason(&self) -> String {
        self.client.unavailable_reason()
    }

    /// Whether any live member has lately met a node of another store under this cluster's name.
    pub fn has_conflict(&self) -> bool {
        !self.peers.members_whose(|store| store.meets_other_store).is_empty()
    }

    /// The problems with members' disks and stores that gossip reports. They are available without a leader.
    pub fn warnings(&self) -> Vec<String> {
        let conflicts = self.peers.members_whose(|store| store.meets_other_store).into_iter().map(|name| {
            format!(
                "{name} has met a node of another store with the same cluster name, so data may be split between the two; its log has that node's address"
            )
        });
        let slow_disks = self.peers.members_whose(|store| store.is_disk_slow).into_iter();
        let slow_disks = slow_disks
            .map(|name| format!("the disk of {name} is slow, and keeps writes waiting for over a second"));
        // This node reports its own stopped replica at once, because the leader takes a moment to notice.
        let is_voter = self
            .shape()
            .is_some_and(|shape| shape.voters.iter().any(|voter| voter == self.peers.me.as_str()));
        let own_failure = self.current.failure.load_full().filter(|_| is_voter);
        let own_failure = own_failure.map(|_| {
            format!("the replica on {} has stopped or is being replaced; see that node's log", self.peers.me)
        });
        conflicts.chain(slow_disks).chain(own_failure).collect()
    }
}

/// Says why the store may not answer. `shape` is the last report of the voters from a leader.
pub fn unavailable_reason(peers: &Peers, shape: Option<Shape>, current: &CurrentReplica) -> String {
    if peers.store_id() == 0 {
        let missing = founders(&peers.view())
            .err()
            .unwrap_or_else(|| "the founders have yet to agree; see `ringway status` on each".into());
        return format!("it has not been founded, because {missing}");
    }
    let own_failure =
        current.failure.load().as_ref().map(|failure| format!(". {failure}")).unwrap_or_default();
    let advice = match shape {
        Some(Shape { voters, .. }) => {
            let running = peers.members_whose(|store| store.replica != 0);
            let absent = Vec::from_iter(voters.iter().filter(|voter| !running.contains(voter)).cloned());
            let start = if absent.is_empty() {
                String::new()
            } else {
                format!(", so bring back {}", absent.join(", "))
            };
            format!("most of the voters ({}) must be running and reachable{start}", voters.join(", "))
        }
        None => {
            "most of the voters must be running and reachable, so start every node that has a data directory"
                .into()
        }
    };
    format!("no leader answers; {advice}{own_failure}")
}
