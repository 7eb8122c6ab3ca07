//! The consumer of one queue on this node. It does the I/O for the queue's [`Scheduler`]: it scans the store for
//! events, and starts deliveries while no hold applies.

pub mod answer;
pub mod catalog;
pub mod cursors;
pub mod delivery;
pub mod scheduler;
#[cfg(test)]
mod tests;
pub mod window;

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Fuse, FusedFuture};
use tokio::sync::watch;

use super::machine::lifecycle::{Hold, HoldChange};
use super::machine::records::{BatchId, Grant, QueueMetadata};
use super::query::scan::{Reopened, Scan};
use super::query::search::{ScanRange, ScanResult};
use crate::config::Name;
use crate::path::parse_path;
use crate::ring::Position;
use crate::roster::KeyAssignment;
use crate::runtime::{self, HashSet, Instant, JoinSet, select, sleep, sleep_until};
use crate::store::RETRY_PAUSE;
use cursors::Rescan;
pub use delivery::ConsumerContext;
use delivery::Delivery;
use scheduler::{BatchOutcome, Scheduler};

const READY_POLL: Duration = Duration::from_millis(250);
/// The pause before the next scan when a scan covered less than a batch. Each batch costs two writes to the store,
/// so events that arrive slowly are collected for this long. The first event after an idle period does not wait.
const TRICKLE_PACE: Duration = Duration::from_millis(10);

/// A future that the consumer's loop polls. The value is `Fuse::terminated()` while there is no work.
type BackgroundTask<T> = Fuse<BoxFuture<'static, T>>;
/// A grant, and the assignment of keys to members that was current under the grant.
type GrantAndAssignment = (Grant, Arc<KeyAssignment>);

#[derive(Clone)]
pub struct Consumer {
    pub context: Arc<ConsumerContext>,
    pub queue: Name,
    pub metadata: watch::Receiver<Arc<QueueMetadata>>,
}

impl Consumer {
    /// Delivers the queue's events until the queue is deleted.
    pub async fn run(mut self) {
        let context = self.context.clone();
        let mut roster = context.roster.changes();
        let mut roles = context.roles.watch_table();
        let mut metadata = self.metadata.borrow().clone();
        let mut settings = Arc::new(metadata.settings.clone());
        let mut scheduler = Scheduler::new(settings.clone(), runtime::random());
        // One scan of each kind can run at a time. See `Window::scan_ahead`, `scan_again` and `scan_behind`.
        let [mut ahead, mut again, mut behind] = std::array::from_fn(|_| Fuse::terminated());
        let mut deliveries = JoinSet::new();
        let mut readiness = self.await_app();
        let mut current_grant = None;
        // The last grant under which the window was filled. It outlasts a hold, unlike `current_grant`.
        let mut scanned_under = None;
        let mut batch_number = 0;
        let mut next_scan = None;
        loop {
            let session = context.lease.live_session();
            let assignment = context.roster.assignment().clone();
            let grant = session
                .filter(|_| readiness.is_terminated())
                .and_then(|session| self.grant(&metadata, &assignment, session));
            let previous_grant = std::mem::replace(&mut current_grant, grant);
            if grant != previous_grant {
                settings = Arc::new(metadata.settings.clone());
                [ahead, again, behind] = std::array::from_fn(|_| Fuse::terminated());
                if let Some(grant) = grant {
                    let rescan = match scanned_under.replace((grant, assignment.clone())) {
                        Some(before) if !settings.is_serial() => {
                            self.rescan(before, (grant, assignment)).await
                        }
                        _ => Rescan::Everything,
                    };
                    scheduler.renew(settings.clone(), rescan, Instant::now());
                }
            }
            if let Some(grant) = grant {
                while let Some(batch) = scheduler.next_batch(Instant::now()) {
                    batch_number += 1;
                    let Self { context, queue, .. } = self.clone();
                    let batch_id = BatchId { grant, number: batch_number };
                    let delivery = Delivery {
                        context,
                        queue,
                        settings: settings.clone(),
                        restored_at: metadata.restored_at,
                        batch_id,
                    };
                    deliveries.spawn(delivery.run(batch));
                }
                if let Some(range) = ahead.is_terminated().then(|| scheduler.window.scan_ahead()).flatten() {
                    ahead = self.scan(grant, range, next_scan.take());
                }
                if let Some(range) = again.is_terminated().then(|| scheduler.window.scan_again()).flatten() {
                    again = self.scan(grant, range, None);
                }
                if let Some(range) = behind.is_terminated().then(|| scheduler.window.scan_behind()).flatten()
                {
                    behind = self.scan(grant, range, None);
                }
            }
            let wake = grant.and_then(|_| scheduler.next_wake());
            select! {
                Some(finished) = deliveries.join_next() => {
                    let (batch, outcome, event_outcomes) = finished.expect("a delivery does not panic");
                    scheduler.complete(batch, outcome, &event_outcomes, Instant::now());
                    let may_be_unready = outcome == BatchOutcome::NotSent && settings.ready_path.is_some();
                    if may_be_unready && readiness.is_terminated() {
                        // The app may have restarted, so delivery waits for a new readiness check.
                        let pause = sleep(READY_POLL);
                        let ready = self.await_app();
                        readiness = pause.then(|()| ready).boxed().fuse();
                    }
                }
                (range, found) = &mut ahead => {
                    let is_trickle = found.next - range.from < settings.batch_size.into() && settings.batch_wait.0 > 0;
                    next_scan = is_trickle.then(|| Instant::now() + TRICKLE_PACE);
                    scheduler.absorb(&range, found, Instant::now());
                }
                (range, found) = &mut again => scheduler.absorb(&range, found, Instant::now()),
                (range, found) = &mut behind => scheduler.absorb(&range, found, Instant::now()),
                () = &mut readiness => {}
                () = sleep_until(wake.unwrap_or_else(Instant::now)), if wake.is_some() => {}
                _ = context.lease.await_session(), if session.is_none() => {}
                _ = roster.changed() => {}
                _ = roles.changed(), if settings.is_serial() => {}
                changed = self.metadata.changed() => {
                    if changed.is_err() {
                        return deliveries.detach_all();
                    }
                    let before = std::mem::replace(&mut metadata, self.metadata.borrow().clone());
                    if before.settings.ready_path != metadata.settings.ready_path {
                        readiness = self.await_app();
                    }
                }
            }
        }
    }

    /// Returns the grant under which this node may deliver, judging by its local copies of the store's state. The
    /// check only spares the store useless claims, because the store checks each batch itself.
    fn grant(&self, metadata: &QueueMetadata, assignment: &KeyAssignment, session: u64) -> Option<Grant> {
        let fence = match metadata.settings.leader_role() {
            _ if !metadata.lets_deliver(&self.context.me, self.context.instance) => return None,
            Some(role) => self.context.roles.admit(role)?.fence(),
            None => assignment.has_seat(session).then(|| assignment.fence())?,
        };
        Some(Grant { queue: metadata.id, epoch: metadata.epoch, fence, session })
    }

    /// Decides which keys must be rescanned under a new grant. These are the keys that moved to or from this node,
    /// and the keys that a new epoch reopened.
    async fn rescan(
        &self,
        (old, old_assignment): GrantAndAssignment,
        (new, new_assignment): GrantAndAssignment,
    ) -> Rescan {
        // When a session ends, the store puts back the events of its in-flight batches, whatever the app answered.
        if old.session != new.session {
            return Rescan::Everything;
        }
        let mut reopened = HashSet::default();
        if old.epoch != new.epoch {
            let query = Reopened { queue: self.queue.clone(), after: old.epoch, up_to: new.epoch };
            let Ok(Some(positions)) = self.context.store.read(&query).await else {
                return Rescan::Everything;
            };
            reopened = positions;
        }
        let owns = move |assignment: &KeyAssignment, key| {
            assignment.owner(key).is_some_and(|seat| seat.session == new.session)
        };
        reopened.retain(|position| owns(&new_assignment, Position(*position)));
        if reopened.is_empty() && old.fence == new.fence {
            return Rescan::Nothing;
        }
        let stays =
            move |key| old.fence == new.fence || (owns(&old_assignment, key) && owns(&new_assignment, key));
        Rescan::AllBut(Box::new(move |key| stays(key) && !reopened.contains(&key.0)))
    }

    /// Long-polls the store for the events in `range`, and retries until the store accepts the grant.
    fn scan(
        &self,
        grant: Grant,
        range: ScanRange,
        not_before: Option<Instant>,
    ) -> BackgroundTask<(ScanRange, ScanResult)> {
        let store = self.context.store.clone();
        let scan = Scan { queue: self.queue.clone(), grant, range };
        let scan = async move {
            if let Some(start) = not_before {
                sleep_until(start).await;
            }
            loop {
                if let Some(found) = store.long_poll(&scan).await {
                    return (scan.range, found);
                }
                sleep(RETRY_PAUSE).await;
            }
        };
        scan.boxed().fuse()
    }

    /// Returns a task that completes once the app is ready. The task also reports this node's holds to the store,
    /// so that the queue's status shows them.
    fn await_app(&self) -> BackgroundTask<()> {
        let Self { context, queue, metadata } = self.clone();
        let instance = context.instance;
        let wait = async move {
            let me = &context.me;
            let metadata = metadata.borrow().clone();
            let report = async |change| {
                let hold = Hold { queue: queue.clone(), node: Some((me.clone(), instance)), change };
                let _ = context.store.write_until_stored(&hold).await;
            };
            if metadata.is_new_start(me, instance) {
                report(HoldChange::Started).await;
            }
            let mut is_reported = metadata.nodes.get(me).is_some_and(|holds| holds.unready_since.is_some());
            let path = metadata.settings.ready_path.as_deref().and_then(|path| parse_path("", path).ok());
            while let Some(path) = &path
                && !context.calls.is_app_ready(path, metadata.settings.timeout.duration()).await
            {
                if !std::mem::replace(&mut is_reported, true) {
                    report(HoldChange::Unready).await;
                }
                sleep(READY_POLL).await;
            }
            if is_reported {
                report(HoldChange::Ready).await;
            }
        };
        wait.boxed().fuse()
    }
}
