//! Runs the [founding protocol](super::founding) on a node that has a data directory, and records its result.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use super::founding::{Founders, Founding, ROUND_TIMEOUT, founders, new_store_id};
use crate::runtime::{Instant, sleep, timeout};
use crate::store::client::Client;
use crate::store::disk::Disk;
use crate::store::disk::volume::Volume;
use crate::store::peers::Peers;
use crate::store::raft::records::{Membership, MembershipRecord};
use crate::store::raft::wire::{ClientRequest, ClientResponse};
use crate::telemetry::Throttle;

const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Founder {
    pub founding: Arc<Founding>,
    pub peers: Arc<Peers>,
    pub volume: Arc<Volume>,
    pub client: Arc<Client>,
    /// The node's `--expect`, or 0.
    pub expect: u32,
    /// The setting `store.voters`.
    pub voters: usize,
}

impl Founder {
    /// Returns the store's id, once this node has founded the store or heard of it.
    pub async fn await_store(&self, disk: &Disk) -> io::Result<u64> {
        while self.peers.store_id() == 0 {
            let founders = founders(&self.peers.view()).unwrap_or_default();
            let is_first = founders.first().is_some_and(|(name, _)| name == self.peers.me.as_str());
            if self.founding.agrees_to(&founders) && is_first && self.all_agree(&founders).await {
                return self.found(disk, founders).await;
            }
            if self.expect == 0 {
                self.peers.until_store_id(|id| id != 0).await;
            }
            sleep(POLL_INTERVAL).await;
        }
        Ok(self.peers.store_id())
    }

    /// Runs one round of the protocol. Returns whether every founder agreed to the list within [`ROUND_TIMEOUT`].
    async fn all_agree(&self, founders: &Founders) -> bool {
        let started = Instant::now();
        let request = ClientRequest::Found { founders: founders.clone() };
        let round = join_all(founders.iter().map(|(name, _)| self.client.send_to(name, &request)));
        let responses = timeout(ROUND_TIMEOUT, round).await;
        responses.is_ok_and(|responses| {
            responses.iter().all(|response| matches!(response, Ok(ClientResponse::Agreed(true))))
        }) && self.founding.agrees_to(founders)
            && started.elapsed() < ROUND_TIMEOUT
    }

    /// Chooses the first voters and the store's id, saves both, and then gossips the id.
    async fn found(&self, disk: &Disk, founders: Founders) -> io::Result<u64> {
        let count = if self.expect == 1 { 1 } else { self.voters };
        let voters: BTreeMap<_, _> =
            founders.into_iter().take(count).map(|(name, replica)| (replica, name)).collect();
        tracing::info!(voters = ?Vec::from_iter(voters.values()), "founding the store");
        let store = new_store_id();
        let record = MembershipRecord::from(&Membership::from(voters));
        disk.set_meta("founders", record).await?;
        self.volume.relabel(move |directory| directory.bind(store)).await?;
        self.peers.membership.update_profile(move |me| me.store.id = store);
        self.peers.until_store_id(|id| id == store).await;
        Ok(store)
    }
}

/// Records the store's id in the data directory as soon as this node learns it. Otherwise spares that restart while the
/// voters are down would take each other for fresh nodes, and could found a second store.
pub async fn remember_store(peers: Arc<Peers>, volume: Arc<Volume>) {
    peers.until_store_id(|id| id != 0).await;
    let store = peers.store_id();
    let warning = Throttle::default();
    while let Err(error) = volume.relabel(move |directory| directory.remember_store(store)).await {
        if warning.allows() {
            tracing::warn!(%error, "cannot note the store in the data directory; will keep trying");
        }
        sleep(Duration::from_secs(1)).await;
    }
}
