//! One run of this node's replica, from its start until it stops. The supervisor creates a new one for each run.

use std::sync::{Arc, Mutex};

use openraft::async_runtime::WatchReceiver;
use openraft::{Raft, RaftMetrics};
use tokio_util::sync::CancellationToken;

use super::followers::Followers;
use super::leader::Clock;
use super::log::Log;
use super::proposals::Proposals;
use super::records::Types;
use super::state::State;
use crate::config;
use crate::store::Machines;
use crate::store::client::Client;
use crate::store::cluster::voters::Absences;
use crate::store::disk::volume::Volume;
use crate::store::peers::Peers;

pub struct Replica {
    pub id: u64,
    pub raft: Raft<Types, State>,
    pub log: Log,
    pub state: State,
    pub peers: Arc<Peers>,
    pub volume: Arc<Volume>,
    /// Reaches the leader while this replica is a follower.
    pub client: Arc<Client>,
    pub machines: Arc<Machines>,
    pub settings: config::Store,
    /// Whether the node was started with `--expect 1`.
    pub is_started_alone: bool,
    /// The source of log time for the latest term in which this replica was the leader.
    pub clock: Mutex<Option<Clock>>,
    /// Held during a membership change, so that each change is planned on the result of the previous one.
    pub membership_change: tokio::sync::Mutex<()>,
    pub followers: Followers,
    pub proposals: Proposals,
    pub absences: Mutex<Absences>,
    /// Cancelled when this run ends. That ends the requests that still hold the replica, which would otherwise keep its
    /// file from being opened again.
    pub stopped: CancellationToken,
}

impl Replica {
    pub fn metrics(&self) -> RaftMetrics<Types> {
        self.raft.metrics().borrow_watched().clone()
    }
}
