//! Runs the sagas that this node has claimed, one call at a time, and claims more sagas as they become ready.

pub mod call;

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use super::machine::commands::{Claim, RecordAttempt, Start};
use super::machine::plan::{Plan, Side};
use super::machine::progress::AttemptResult;
use super::machine::records::Claimant;
use super::query::{AnyReady, Load, SagaSnapshot};
use crate::config;
use crate::dispatch::OwnCalls;
use crate::problem::Problem;
use crate::process::{exit_on_panic, run_to_completion};
use crate::runtime::{self, sleep};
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
    /// One permit for each saga that this node may run at the same time, as set by `sagas.concurrency`.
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
        runtime::spawn(runner.clone().keep_claiming());
        runner
    }

    /// Checks the plan and stores the saga. If this node has a free slot, it claims the saga in the same write.
    ///
    /// Returns the saga if it is new, and `None` if it was already started with the same plan.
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
        let nonce = format!("{:032x}", runtime::random::<u128>());
        let runner = self.clone();
        let start = Start { id, nonce, plan, retain: self.settings.retain.into(), trace, claimant };
        // Once the store has granted the claim, this node must run the saga, even if the caller has hung up.
        run_to_completion(async move {
            let written = runner.store.write(&start).await;
            let claim = claimant.zip(slot);
            if let (Err(StoreError::Unavailable(_)), Some(claimant)) = (&written, claimant) {
                // The write may still have taken effect. A claim with no slots finds the saga if the store granted
                // it.
                runtime::spawn(exit_on_panic("claiming sagas", runner.clone().claim(claimant, Vec::new())));
            }
            let Some(saga) = written?? else { return Ok(None) };
            let snapshot =
                SagaSnapshot { outputs: vec![None; start.plan.steps.len()], saga, plan: start.plan };
            if let Some((claimant, slot)) = claim {
                runtime::spawn(exit_on_panic(
                    "running a saga",
                    runner.run(snapshot.clone(), claimant, Some(slot)),
                ));
            }
            Ok(Some(snapshot))
        })
        .await
    }

    async fn keep_claiming(self: Arc<Self>) {
        while !self.stopping.is_cancelled() {
            if !self.store.long_poll(&AnyReady).await {
                continue;
            }
            let first = self.slots.clone().acquire_owned().await.ok();
            let more = std::iter::from_fn(|| self.slots.clone().try_acquire_owned().ok());
            let slots = first.into_iter().chain(more).take(MAX_CLAIMED_AT_ONCE).collect();
            let claimant = claimant(self.lease.await_session().await);
            if !self.stopping.is_cancelled() && self.clone().claim(claimant, slots).await == 0 {
                sleep(RETRY_PAUSE / 10).await;
            }
        }
    }

    /// Claims up to one saga for each slot, and starts every saga that the claimant then holds. Returns the number of
    /// sagas started.
    async fn claim(self: Arc<Self>, claimant: Claimant, mut slots: Vec<OwnedSemaphorePermit>) -> usize {
        let ids =
            self.store.write_until_stored(&Claim { claimant, count: slots.len() }).await.unwrap_or_default();
        for id in &ids {
            let runner = self.clone();
            let load = Load(id.clone());
            let slot = slots.pop();
            let acting = self.lease.act();
            runtime::spawn(async move {
                let _acting = acting;
                if let Some(snapshot) = runner.store.read_when_available(&load).await {
                    exit_on_panic("running a saga", runner.run(snapshot, claimant, slot)).await;
                }
            });
        }
        ids.len()
    }

    /// Makes the saga's calls, and records each result, for as long as the store assigns the next call to `claimant`.
    async fn run(
        self: Arc<Self>,
        mut snapshot: SagaSnapshot,
        claimant: Claimant,
        _slot: Option<OwnedSemaphorePermit>,
    ) {
        let Self { store, lease, .. } = &*self;
        let _acting = lease.act();
        let mut next = snapshot.saga.assignment(claimant);
        while let Some(assignment) = next {
            // A lease that has run out may still be renewed, so wait for it. A different session means that the old
            // session has closed, and the store then takes the saga back.
            if lease.await_session().await != claimant.session {
                return;
            }
            let task = assignment.task;
            let report = lease
                .within(claimant.session, call::attempt(&self.calls, &snapshot, task))
                .await
                .unwrap_or(AttemptResult::Lost);
            if let (AttemptResult::Succeeded(output), Side::Action) = (&report, task.side) {
                snapshot.outputs[task.step] = Some(output.clone());
            }
            let record = RecordAttempt {
                id: snapshot.saga.id.clone(),
                claimant,
                turn: Some(assignment.turn),
                report,
                goes_on: !self.stopping.is_cancelled(),
                chance: runtime::random(),
            };
            next = store.write_until_stored(&record).await.ok().flatten();
        }
    }
}

/// Returns a claimant with a new random token.
fn claimant(session: u64) -> Claimant {
    Claimant { session, token: runtime::random_range(0..1 << 53) }
}
