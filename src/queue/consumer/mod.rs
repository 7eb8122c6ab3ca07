//! Drives one queue's [`Scheduler`] on this node, for as long as no hold applies.

pub mod answer;
pub mod catalog;
pub mod cursors;
pub mod delivery;
pub mod scheduler;
#[cfg(test)]
mod tests;
pub mod window;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Fuse, FusedFuture};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, sleep_until};

use super::machine::lifecycle::{Hold, HoldChange};
use super::machine::records::{BatchId, Grant, QueueMetadata};
use super::query::scan::{Found, Range, Reopened, Scan};
use crate::config::Name;
use crate::path::parse_path;
use crate::ring::Position;
use crate::roster::KeyAssignment;
use crate::store::RETRY_PAUSE;
use cursors::Rescan;
pub use delivery::ConsumerContext;
use delivery::Delivery;
use scheduler::{BatchOutcome, Scheduler};

const READY_POLL: Duration = Duration::from_millis(250);
/// Each batch costs two writes, so events that trickle in are gathered this long. A first one is not held.
const TRICKLE_PACE: Duration = Duration::from_millis(10);

/// Work in the background. It is `Fuse::terminated()` while there is none.
type BackgroundTask<T> = Fuse<BoxFuture<'static, T>>;
/// A grant, and the roster that it goes by.
type Standing = (Grant, Arc<KeyAssignment>);

#[derive(Clone)]
pub struct Consumer {
    pub context: Arc<ConsumerContext>,
    pub queue: Name,
    pub metadata: watch::Receiver<Arc<QueueMetadata>>,
}

impl Consumer {
    /// Returns when the queue is deleted.
    pub async fn run(mut self) {
        let context = self.context.clone();
        let (mut roster, mut roles) = (context.roster.changes(), context.roles.standings());
        let mut metadata = self.metadata.borrow().clone();
        let mut settings = Arc::new(metadata.settings.clone());
        let mut scheduler = Scheduler::new(settings.clone(), rand::random());
        let [mut ahead, mut again, mut behind] = std::array::from_fn(|_| Fuse::terminated());
        let (mut flights, mut readiness) = (JoinSet::new(), self.await_app());
        let (mut granted, mut scanned_under, mut number, mut next_scan) = (None, None, 0, None);
        loop {
            let (session, assignment) = (context.lease.live_session(), context.roster.assignment().clone());
            let grant = session
                .filter(|_| readiness.is_terminated())
                .and_then(|session| self.grant(&metadata, &assignment, session));
            if grant != std::mem::replace(&mut granted, grant) {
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
                while let Some(batch) = scheduler.launch(Instant::now()) {
                    number += 1;
                    let Self { context, queue, .. } = self.clone();
                    let ticket = BatchId { grant, number };
                    flights.spawn(
                        Delivery {
                            context,
                            queue,
                            settings: settings.clone(),
                            restored_at: metadata.restored_at,
                            ticket,
                        }
                        .run(batch),
                    );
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
            tokio::select! {
                Some(landed) = flights.join_next() => {
                    let (batch, landing, fates) = landed.expect("a delivery does not panic");
                    scheduler.land(batch, landing, &fates, Instant::now());
                    if landing == BatchOutcome::NotSent && settings.ready_path.is_some() && readiness.is_terminated() {
                        readiness = sleep(READY_POLL).then({ let ready = self.await_app(); |()| ready }).boxed().fuse();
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
                () = sleep_until(wake.unwrap_or_else(Instant::now).into()), if wake.is_some() => {}
                _ = context.lease.await_session(), if session.is_none() => {}
                _ = roster.changed() => {}
                _ = roles.changed(), if settings.is_serial() => {}
                news = self.metadata.changed() => {
                    if news.is_err() {
                        return flights.detach_all();
                    }
                    let before = std::mem::replace(&mut metadata, self.metadata.borrow().clone());
                    if before.settings.ready_path != metadata.settings.ready_path {
                        readiness = self.await_app();
                    }
                }
            }
        }
    }

    /// Only a guess, which spares the store: it checks each batch itself.
    fn grant(&self, metadata: &QueueMetadata, assignment: &KeyAssignment, session: u64) -> Option<Grant> {
        let fence = match metadata.settings.leader_of() {
            _ if !metadata.lets_deliver(&self.context.me, self.context.instance) => return None,
            Some(role) => self.context.roles.admit(role)?.fence(),
            None => assignment.has_seat(session).then(|| assignment.fence())?,
        };
        Some(Grant { queue: metadata.id, epoch: metadata.epoch, fence, session })
    }

    /// What a new grant may have brought: keys that moved here, and lines whose events came back.
    async fn rescan(&self, (old, before): Standing, (new, after): Standing) -> Rescan {
        // When a session ends, the store takes back its flights, whatever the app answered.
        if old.session != new.session {
            return Rescan::Everything;
        }
        let mut reopened = HashSet::new();
        if old.epoch != new.epoch {
            let query = Reopened { queue: self.queue.clone(), after: old.epoch, up_to: new.epoch };
            let Ok(Some(lines)) = self.context.store.read(&query).await else { return Rescan::Everything };
            reopened = lines;
        }
        let owns = move |assignment: &KeyAssignment, key| {
            assignment.owner(key).is_some_and(|seat| seat.session == new.session)
        };
        reopened.retain(|line| owns(&after, Position(*line)));
        if reopened.is_empty() && old.fence == new.fence {
            return Rescan::Nothing;
        }
        let stays = move |key| old.fence == new.fence || (owns(&before, key) && owns(&after, key));
        Rescan::AllBut(Box::new(move |key| stays(key) && !reopened.contains(&key.0)))
    }

    fn scan(
        &self,
        grant: Grant,
        range: Range,
        not_before: Option<Instant>,
    ) -> BackgroundTask<(Range, Found)> {
        let (store, scan) = (self.context.store.clone(), Scan { queue: self.queue.clone(), grant, range });
        let scan = async move {
            if let Some(start) = not_before {
                sleep_until(start.into()).await;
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

    /// Completes once the app is ready. Meanwhile it tells the store of this node's holds, for `GET` to show.
    fn await_app(&self) -> BackgroundTask<()> {
        let Self { context, queue, metadata } = self.clone();
        let instance = context.instance;
        let wait = async move {
            let (me, metadata) = (&context.me, metadata.borrow().clone());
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
