//! Runs the sagas that this node has claimed, call by call, and claims more as they become ready.

pub mod call;

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::machine::commands::{Claim, Record, Start};
use super::machine::plan::{Plan, Side};
use super::machine::progress::Report;
use super::machine::records::Claimant;
use super::query::{AnyReady, Load, SagaSnapshot};
use crate::config;
use crate::dispatch::OwnCalls;
use crate::problem::Problem;
use crate::process::{see_through, vital};
use crate::session::Lease;
use crate::store::{RETRY_PAUSE, Store, StoreError};

const MAX_CLAIMED_AT_ONCE: usize = 64;

pub struct Runner {
    store: Store,
    lease: Lease,
    calls: Arc<OwnCalls>,
    /// Cancelled when the node begins to stop. The runner then claims no more work.
    stopping: CancellationToken,
    settings: config::Sagas,
    slots: Arc<Semaphore>,
}

impl Runner {
    pub fn start(
        settings: config::Sagas,
        store: Store,
        lease: Lease,
        calls: Arc<OwnCalls>,
        stopping: CancellationToken,
    ) -> Arc<Self> {
        let runner = Arc::new(Self {
            store,
            lease,
            calls,
            stopping,
            settings,
            slots: Semaphore::new(settings.concurrency as usize).into(),
        });
        tokio::spawn(runner.clone().keep_claiming());
        runner
    }

    /// Checks the plan and stores it. Returns the saga if it is new.
    pub async fn begin(
        self: &Arc<Self>,
        id: String,
        plan: Plan,
        trace: Option<String>,
    ) -> Result<Option<SagaSnapshot>, Problem> {
        plan.check(|call| call::validate(&self.calls, call))?;
        let slot = self.slots.clone().try_acquire_owned().ok();
        let claimant = self
            .lease
            .live_session()
            .filter(|_| slot.is_some() && !self.stopping.is_cancelled())
            .map(claimant);
        let (nonce, runner) = (format!("{:032x}", rand::random::<u128>()), self.clone());
        let start = Start { id, nonce, plan, retain: self.settings.retain.into(), trace, claimant };
        // A claim that was given must be taken up, even if the caller has gone.
        see_through(async move {
            let (written, claim) = (runner.store.write(&start).await, claimant.zip(slot));
            if let (Err(StoreError::Unavailable(_)), Some(claimant)) = (&written, claimant) {
                tokio::spawn(vital("claiming sagas", runner.clone().claim(claimant, Vec::new())));
            }
            let Some(saga) = written?? else { return Ok(None) };
            let snapshot =
                SagaSnapshot { outputs: vec![None; start.plan.steps.len()], saga, plan: start.plan };
            if let Some((claimant, slot)) = claim {
                tokio::spawn(vital("running a saga", runner.run(snapshot.clone(), claimant, Some(slot))));
            }
            Ok(Some(snapshot))
        })
        .await
    }

    async fn keep_claiming(self: Arc<Self>) {
        let (store, lease) = (&self.store, &self.lease);
        while !self.stopping.is_cancelled() {
            if !store.long_poll(&AnyReady).await {
                continue;
            }
            let first = self.slots.clone().acquire_owned().await.ok();
            let more = std::iter::from_fn(|| self.slots.clone().try_acquire_owned().ok());
            let slots = first.into_iter().chain(more).take(MAX_CLAIMED_AT_ONCE).collect();
            let claimant = claimant(lease.await_session().await);
            if !self.stopping.is_cancelled() && self.clone().claim(claimant, slots).await == 0 {
                sleep(RETRY_PAUSE / 10).await;
            }
        }
    }

    /// Claims a saga for each slot, and starts all that the claimant then has. Returns how many.
    async fn claim(self: Arc<Self>, claimant: Claimant, mut slots: Vec<OwnedSemaphorePermit>) -> usize {
        let ids =
            self.store.write_until_stored(&Claim { claimant, count: slots.len() }).await.unwrap_or_default();
        for id in &ids {
            let (runner, load, slot, acting) =
                (self.clone(), Load(id.clone()), slots.pop(), self.lease.act());
            tokio::spawn(async move {
                let _acting = acting;
                if let Some(snapshot) = runner.store.read_when_available(&load).await {
                    vital("running a saga", runner.run(snapshot, claimant, slot)).await;
                }
            });
        }
        ids.len()
    }

    async fn run(
        self: Arc<Self>,
        mut snapshot: SagaSnapshot,
        claimant: Claimant,
        _slot: Option<OwnedSemaphorePermit>,
    ) {
        let (store, lease) = (&self.store, &self.lease);
        let (_acting, mut next) = (lease.act(), snapshot.saga.assignment(claimant));
        while let Some(assignment) = next {
            // A lease that has lapsed may yet be renewed. If the session has closed, the store has taken the saga back.
            if lease.await_session().await != claimant.session {
                return;
            }
            let task = assignment.task;
            let report = lease
                .within(claimant.session, call::attempt(&self.calls, &snapshot, task))
                .await
                .unwrap_or(Report::Lost);
            if let (Report::Succeeded(output), Side::Action) = (&report, task.side) {
                snapshot.outputs[task.step] = Some(output.clone());
            }
            let (id, turn, goes_on) =
                (snapshot.saga.id.clone(), Some(assignment.turn), !self.stopping.is_cancelled());
            next = store
                .write_until_stored(&Record { id, claimant, turn, report, chance: rand::random(), goes_on })
                .await
                .ok()
                .flatten();
        }
    }
}

fn claimant(session: u64) -> Claimant {
    Claimant { session, token: rand::random_range(0..1 << 53) }
}
