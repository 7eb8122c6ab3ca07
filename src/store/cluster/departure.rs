//! How a node leaves the store: temporarily when it stops, or permanently when it is retired.

use std::time::Duration;

use tracing::{info, warn};

use crate::gossip::Member;
use crate::runtime::{sleep, timeout};
use crate::store::machine::retired::{ChangeRetirement, RetiredNode, RetirementOf};
use crate::store::raft::wire::{ClientRequest, Retirement};
use crate::store::{RETRY_PAUSE, Store, StoreError};
use crate::telemetry::Throttle;

/// The longest that a stopping voter waits for a spare to catch up.
const HANDOVER_TIMEOUT: Duration = Duration::from_mins(10);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

impl Store {
    /// Transfers the store's leadership to another voter, if this node is the leader.
    pub async fn hand_over(&self) {
        if let Some(replica) = self.current.get() {
            let _ =
                timeout(REQUEST_TIMEOUT, self.thread.spawn(async move { replica.hand_over().await })).await;
        }
    }

    /// Waits for as long as stopping this node would cost the store a majority that promoting a spare could preserve.
    pub async fn until_dispensable(&self) {
        let notice = Throttle::default();
        let wait = async {
            while self.is_needed().await {
                if notice.allows() {
                    info!(
                        "the store would lose its majority without this node, so it waits for a spare to replace it as a voter"
                    );
                }
                sleep(RETRY_PAUSE).await;
            }
        };
        if timeout(HANDOVER_TIMEOUT, wait).await.is_err() {
            warn!("no spare has caught up, so this node stops although the store needs it; start it again");
        }
    }

    /// Whether the leader wants this node to keep running for now.
    async fn is_needed(&self) -> bool {
        let Some(replica) = self.current.get().map(|replica| replica.id) else {
            return false;
        };
        // Only the leader knows the current voters. There is no need to ask it if no node could replace this one.
        let might_become_voter = |member: &Member| {
            member.state.is_live() && !member.profile.is_draining() && member.profile.store.replica != 0
        };
        let is_anyone_staying = || self.peers.view().members.iter().any(|member| might_become_voter(member));
        if !self.is_founded() || !is_anyone_staying() {
            return false;
        }
        // If no leader answers, the majority is already lost, and this node may stop.
        matches!(self.request(ClientRequest::Depart { replica }, REQUEST_TIMEOUT).await, Ok(false))
    }

    /// Removes the member's replica from the voters, or only checks that it could be removed, as `step` says. Returns
    /// the replica's id if it was a voter.
    pub async fn retire(&self, name: &str, step: Retirement) -> Result<Option<u64>, StoreError> {
        self.request(ClientRequest::Retire { name: name.into(), step }, REQUEST_TIMEOUT).await
    }

    /// Records in the store that the member is retired.
    pub async fn remember_retired(&self, name: &str, replica: u64) -> Result<(), StoreError> {
        self.write(&ChangeRetirement::Retire(RetiredNode { name: name.into(), replica })).await
    }

    /// Removes the record that the member is retired.
    pub async fn reinstate(&self, name: &str) -> Result<(), StoreError> {
        self.write(&ChangeRetirement::Reinstate { name: name.into() }).await
    }

    /// Keeps this node drained for as long as the store says that it is retired. The data directory has a copy of the
    /// flag, so that a retired node owns no keys even before it has reached the store.
    pub async fn follow_retirement(self) {
        let directory = self.volume.directory.as_ref();
        let name = self.peers.me.to_string();
        let replica_id = async || if directory.is_some() { self.current.await_id().await } else { 0 };
        let mut is_retired = directory.is_some_and(|directory| directory.is_retired());
        let mut entry = self.read_when_available(&RetirementOf { name: name.clone(), seen: None }).await;
        loop {
            let is_retired_now = match &entry {
                Some(entry) => is_retired || entry.is(&name, replica_id().await),
                None => false,
            };
            if std::mem::replace(&mut is_retired, is_retired_now) != is_retired_now {
                self.peers
                    .membership
                    .update_profile(move |me| (me.is_retired, me.is_drained) = (is_retired, is_retired));
                if let Err(error) =
                    self.volume.relabel(move |directory| directory.remember_retirement(is_retired)).await
                {
                    warn!(%error, "cannot note this node's retirement in its data directory");
                }
            }
            entry = self.long_poll(&RetirementOf { name: name.clone(), seen: entry }).await;
        }
    }
}
