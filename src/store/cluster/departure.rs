//! How a node leaves the store: for a while when it stops, or for good when it is retired.

use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::gossip::Member;
use crate::store::machine::retired::{ChangeRetirement, RetiredNode, RetirementOf};
use crate::store::raft::wire::{ClientRequest, Retirement};
use crate::store::{RETRY_PAUSE, Store, StoreError};
use crate::telemetry::Throttle;

/// The longest that a stopping voter waits for a spare to catch up.
const HANDOVER_TIMEOUT: Duration = Duration::from_mins(10);
const ASK_TIMEOUT: Duration = Duration::from_secs(2);

impl Store {
    /// Passes on the store's leadership, if this node has it.
    pub async fn hand_over(&self) {
        if let Some(replica) = self.current.get() {
            let _ = timeout(ASK_TIMEOUT, self.thread.spawn(async move { replica.hand_over().await })).await;
        }
    }

    /// Waits while stopping this node would end a majority that a spare could save.
    pub async fn until_dispensable(&self) {
        let notice = Throttle::default();
        let wait = async {
            while self.is_needed().await {
                if notice.allows() {
                    info!(
                        "the store would lose its majority without this node, so it waits for a spare to take a seat"
                    );
                }
                sleep(RETRY_PAUSE).await;
            }
        };
        if timeout(HANDOVER_TIMEOUT, wait).await.is_err() {
            warn!("no spare has caught up, so this node stops although the store needs it; start it again");
        }
    }

    async fn is_needed(&self) -> bool {
        let Some(replica) = self.current.get().map(|replica| replica.id) else {
            return false;
        };
        // The leader alone knows who votes, but it need not be asked while no node could take a seat.
        let might_take_a_seat = |member: &Member| {
            member.state.is_live() && !member.profile.is_draining() && member.profile.store.replica != 0
        };
        let is_anyone_staying = || self.peers.view().members.iter().any(|member| might_take_a_seat(member));
        if !self.is_founded() || !is_anyone_staying() {
            return false;
        }
        // With no leader there is no majority left to save.
        matches!(self.ask(ClientRequest::Depart { replica }, ASK_TIMEOUT).await, Ok(false))
    }

    /// Returns the id of the member's replica, if that was a voter.
    pub async fn retire(&self, name: &str, step: Retirement) -> Result<Option<u64>, StoreError> {
        self.ask(ClientRequest::Retire { name: name.into(), step }, ASK_TIMEOUT).await
    }

    pub async fn remember_retired(&self, name: &str, replica: u64) -> Result<(), StoreError> {
        self.write(&ChangeRetirement::Retire(RetiredNode { name: name.into(), replica })).await
    }

    pub async fn reinstate(&self, name: &str) -> Result<(), StoreError> {
        self.write(&ChangeRetirement::Reinstate { name: name.into() }).await
    }

    /// Keeps this node drained for as long as the store says that it is retired. The data directory has a copy, so
    /// that a retired node owns no keys even before it has reached the store.
    pub async fn follow_retirement(self) {
        let (directory, name) = (self.volume.directory.as_ref(), self.peers.me.to_string());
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
                if let Err(error) = self.volume.relabel(move |it| it.remember_retirement(is_retired)).await {
                    warn!(%error, "cannot note this node's retirement in its data directory");
                }
            }
            entry = self.long_poll(&RetirementOf { name: name.clone(), seen: entry }).await;
        }
    }
}
