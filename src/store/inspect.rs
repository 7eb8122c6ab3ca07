//! Lets the simulator's checker look inside a replica. No other build uses this module.
#![allow(dead_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use openraft::Instant;

use super::{Rows, Store};

/// A leader that a majority has answered within this time is still the leader, because an election takes longer.
const CERTAIN_FOR: Duration = Duration::from_millis(300);

/// The store's replicas, as its leader has them.
pub struct Replicas {
    pub term: u64,
    pub voters: BTreeSet<u64>,
    /// Whether the store has no learner, no change of voters under way, and no problem to report.
    pub is_settled: bool,
    /// The highest committed index that each replica has synced, by the replica's id.
    pub synced: BTreeMap<u64, u64>,
}

impl Store {
    pub fn id(&self) -> u64 {
        self.peers.store_id()
    }

    /// The id of this node's replica, while the replica runs.
    pub fn replica_id(&self) -> Option<u64> {
        self.current.get().map(|replica| replica.id)
    }

    /// The last index in the log of this node's replica, once the replica has voted.
    pub fn last_log_index(&self) -> Option<u64> {
        let metrics = self.current.get()?.metrics();
        (metrics.current_term > 0).then_some(metrics.last_log_index.unwrap_or(0))
    }

    /// Returns `None` unless this node is certain that it leads the store.
    pub fn replicas_if_leading(&self) -> Option<Replicas> {
        let replica = self.current.get().filter(|replica| replica.raft.is_leader())?;
        let metrics = replica.metrics();
        metrics.last_quorum_acked.filter(|answered| Instant::elapsed(&**answered) < CERTAIN_FOR)?;
        let membership = metrics.membership_config.membership();
        let shape = replica.shape();
        let matched = metrics.replication.iter().flatten();
        let synced =
            matched.filter_map(|(id, matched)| Some((*id, metrics.last_applied.min(*matched)?.index)));
        Some(Replicas {
            synced: synced.collect(),
            term: metrics.current_term,
            voters: membership.voter_ids().collect(),
            is_settled: metrics.committed_membership_config == metrics.membership_config
                && membership.get_joint_config().len() == 1
                && shape.learners.is_empty()
                && shape.warning.is_none(),
        })
    }

    /// Calls `look` with the last applied index and the rows, unless the replica is empty or has failed.
    pub fn look_at_rows<T>(&self, look: impl FnOnce(u64, &dyn Rows) -> T) -> Option<T> {
        let replica = self.current.get().filter(|replica| replica.state.disk.health.failure().is_none())?;
        let rows = replica.state.rows();
        Some(look(super::raft::records::LogId::from(rows.progress.applied?).index, &*rows))
    }
}
