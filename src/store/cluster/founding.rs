//! Founds the store, once, from fresh nodes that were started with `--expect`. Nothing else founds one.
//!
//! The first of them by name asks the rest whether they see the same list. A node agrees only to a list
//! that has stood for longer than a round may take, so no node can agree to two foundings that overlap.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use crate::store::Context;
use crate::store::disk::Disk;
use crate::store::raft::records::{Membership, MembershipRecord};
use crate::store::raft::wire::{ClientRequest, ClientResponse};
use crate::telemetry::Throttle;

const STEADY_FOR: Duration = Duration::from_secs(1);
const ROUND_TIMEOUT: Duration = Duration::from_millis(500);

/// Names and replica ids, sorted by name.
pub type Founders = Vec<(String, u64)>;

/// It is also the base of the store's fences, which so begin above those of any earlier store.
pub fn new_store_id() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros().max(1) as u64
}

impl Context {
    /// Returns the store's id, once this node has founded it or heard of it.
    pub async fn await_store(self: &Arc<Self>, disk: &Disk) -> io::Result<u64> {
        while self.store_id() == 0 {
            let founders = self.founders().unwrap_or_default();
            let is_first = founders.first().is_some_and(|(name, _)| name == self.me.as_str());
            if self.agrees_to_found(&founders) && is_first && self.all_agree(&founders).await {
                return self.found(disk, founders).await;
            }
            if self.expect == 0 {
                self.until_store_id(|id| id != 0).await;
            }
            sleep(Duration::from_millis(50)).await;
        }
        Ok(self.store_id())
    }

    /// Notes the store in the data directory as soon as this node hears of it. Spares that restart by themselves
    /// would otherwise take each other for fresh nodes.
    pub async fn remember_store(self: Arc<Self>) {
        self.until_store_id(|id| id != 0).await;
        let (store, warning) = (self.store_id(), Throttle::default());
        while let Err(error) = self.relabel(move |directory| directory.remember_store(store)).await {
            if warning.allows() {
                tracing::warn!(%error, "cannot note the store in the data directory; will keep trying");
            }
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// The error says what is missing.
    pub fn founders(&self) -> Result<Founders, String> {
        let view = self.view.borrow();
        let fresh = view
            .members
            .iter()
            .filter(|member| member.state.is_live())
            .map(|member| (&member.name, member.profile.store));
        let fresh: Vec<_> =
            fresh.filter(|(_, store)| store.expect > 0 && store.id == 0 && store.replica != 0).collect();
        let Some(expected) = fresh.iter().map(|(_, store)| store.expect as usize).max() else {
            return Err("no node was started with --expect; give --expect 3 to three nodes, or --expect 1 to a lone one".into());
        };
        if fresh.len() < expected {
            return Err(format!(
                "only {} of the {expected} nodes that --expect asks for have joined",
                fresh.len()
            ));
        }
        if !view.have_seeds_answered {
            return Err(
                "not every seed of this node has answered, and one of them might know of a store".into()
            );
        }
        Ok(fresh.into_iter().map(|(name, store)| (name.to_string(), store.replica)).collect())
    }

    pub fn agrees_to_found(&self, proposed: &Founders) -> bool {
        let founders = self.founders().unwrap_or_default();
        let (seen, since) = &mut *self.founders_seen.lock().expect("no holder panics");
        if *seen != founders {
            (*seen, *since) = (founders, Instant::now());
        }
        let is_steady = since.elapsed() >= STEADY_FOR || (seen.len() == 1 && !self.has_seeds);
        self.store_id() == 0 && !seen.is_empty() && seen == proposed && is_steady
    }

    async fn all_agree(self: &Arc<Self>, founders: &Founders) -> bool {
        let (started, ask) = (Instant::now(), ClientRequest::Found { founders: founders.clone() });
        let round = join_all(founders.iter().map(|(name, _)| self.ask(name, &ask)));
        let answers = timeout(ROUND_TIMEOUT, round).await;
        answers.is_ok_and(|answers| {
            answers.iter().all(|response| matches!(response, Ok(ClientResponse::Agreed(true))))
        }) && self.agrees_to_found(founders)
            && started.elapsed() < ROUND_TIMEOUT
    }

    async fn found(&self, disk: &Disk, founders: Founders) -> io::Result<u64> {
        let count = if self.expect == 1 { 1 } else { self.settings.voters as usize };
        let voters: BTreeMap<_, _> =
            founders.into_iter().take(count).map(|(name, replica)| (replica, name)).collect();
        tracing::info!(voters = ?Vec::from_iter(voters.values()), "founding the store");
        let store = new_store_id();
        let record = MembershipRecord::from(&Membership::from(voters));
        disk.set_meta("founders", record).await?;
        self.relabel(move |directory| directory.bind(store)).await?;
        self.membership.describe(move |me| me.store.id = store);
        self.until_store_id(|id| id == store).await;
        Ok(store)
    }
}
