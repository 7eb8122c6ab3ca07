//! Tells the app which keys it must let go of, and saves the states that it returns for an actor's keys.
//!
//! An actor's next owner waits for the release, so the release is the key's last turn on this node. A sticky key's next
//! owner does not wait, so that release is only a notice.

mod reply;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use reply::Released;
use serde_json::json;
use tokio::sync::Mutex;
use tracing::warn;

use crate::actor::{MAX_STATE_SIZE, SaveReleased, States};
use crate::dispatch::{OwnCalls, Transactions, describe_reply};
use crate::gossip::AppHealth;
use crate::json::RawJson;
use crate::mailbox::{ActiveKeys, Batch, DueKey, MAX_CONCURRENT_BATCHES, Reason, ReleaseFailure};
use crate::problem::Outcome;
use crate::process::spawn_forever;
use crate::proxy::SendOptions;
use crate::ring::Position;
use crate::roster::Roster;
use crate::runtime::{Handle, Instant, JoinSet, select, sleep, sleep_until, timeout_at};
use crate::store::{RETRY_PAUSE, Store};
use crate::telemetry::{Counters, Throttle};

/// How often idle keys are looked for.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// How long an unhealthy app gets for all the keys that have moved.
const UNHEALTHY_TIMEOUT: Duration = Duration::from_secs(1);
/// The states of one reply are saved in parts of about this size.
const SAVE_SIZE: usize = 2 << 20;

/// Releases either the active keys of actors, or those of sticky routes.
pub struct Releaser {
    pub keys: Arc<ActiveKeys>,
    pub is_for_actors: bool,
    pub calls: Arc<OwnCalls>,
    pub store: Store,
    pub states: States,
    pub roster: Arc<Roster>,
    /// The time for all the attempts to release the keys of one move. It is shorter than `store.leader_wait`.
    pub timeout: Duration,
    /// Counts keys by their `outcome`, which is `released` or `not_released`.
    pub outcomes: Counters,
    pub warning: Throttle,
    /// Held while a large reply is read and saved.
    pub large_reply: Arc<Mutex<()>>,
}

/// Why an attempt failed.
struct Refusal {
    cause: String,
    /// Whether the app may still be working on the release.
    may_be_running: bool,
    /// Whether the app answered with a 2xx that could not be used.
    is_lost_reply: bool,
}

/// How many keys of a batch have lost what the app had not saved of them, and one of the causes.
#[derive(Default)]
struct Losses {
    count: u64,
    cause: String,
}

impl Losses {
    fn add(&mut self, count: usize, cause: impl ToString) {
        if count > 0 {
            *self = Self { count: self.count + count as u64, cause: cause.to_string() };
        }
    }
}

impl Refusal {
    fn because(cause: impl ToString) -> Self {
        Self { cause: cause.to_string(), may_be_running: false, is_lost_reply: false }
    }
}

impl Releaser {
    pub fn start(self, thread: &Handle) -> Arc<Self> {
        let releaser = Arc::new(self);
        spawn_forever(thread, "releasing keys", releaser.clone().run());
        releaser
    }

    /// Releases every key, because the node is stopping.
    pub async fn release_all(&self) {
        while self.keys.count() > 0 {
            self.keys.mark_moved(|_, _| true);
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Reports the keys that are still active as lost, because the node can wait no longer to stop.
    pub fn give_up(&self) {
        let count = self.keys.count() as u64;
        if count > 0 {
            self.outcomes.get_or_create(&[("outcome", "not_released")]).inc_by(count);
            warn!(
                "{count} keys were not released before `shutdown.timeout`, so what the app had not saved of them is lost"
            );
        }
    }

    async fn run(self: Arc<Self>) {
        let mut releases = JoinSet::new();
        let mut next_sweep = Instant::now();
        loop {
            if Instant::now() >= next_sweep {
                if self.is_for_actors && self.keys.count() > 0 && self.is_store_about_to_stop() {
                    self.keys.mark_moved(|_, _| true);
                    self.wake_waiters();
                }
                self.keys.mark_idle(Instant::now());
                next_sweep = Instant::now() + SWEEP_INTERVAL;
            }
            while let Some(batch) =
                (releases.len() < MAX_CONCURRENT_BATCHES).then(|| self.keys.next_batch()).flatten()
            {
                releases.spawn(self.clone().release(batch));
            }
            select! {
                Some(_) = releases.join_next() => {}
                () = self.keys.has_work.notified() => {}
                () = sleep_until(next_sweep) => {}
            }
        }
    }

    /// Makes one attempt to release the batch. Its keys are then forgotten, or put back for another attempt.
    async fn release(self: Arc<Self>, batch: Batch) {
        let count = batch.keys.len() as u64;
        let is_healthy = self.is_app_healthy();
        // No one waits for an idle key, so its time begins only now.
        let began = if batch.reason == Reason::Moved { batch.ready_at } else { Instant::now() };
        let deadline = began + if is_healthy { self.timeout } else { self.timeout.min(UNHEALTHY_TIMEOUT) };
        let result = if Instant::now() < deadline {
            let too_slow =
                |_| Refusal { may_be_running: true, ..Refusal::because("the app did not answer in time") };
            timeout_at(deadline, self.post(&batch)).await.map_err(too_slow).flatten()
        } else {
            Err(Refusal::because(
                batch.failure.as_ref().map_or("the time for the move had run out", |last| &last.cause),
            ))
        };
        let Losses { count: lost, cause } = match (result, batch.reason) {
            (Ok(released), _) => self.save(&batch, released).await,
            (Err(refusal), Reason::Moved) if is_healthy && Instant::now() < deadline => {
                return self.try_again(&batch, refusal).await;
            }
            (Err(refusal), Reason::Idle) if refusal.may_be_running && self.is_for_actors => {
                self.raise_fences(&batch).await;
                Losses { count, cause: refusal.cause }
            }
            (Err(refusal), Reason::Idle) if !refusal.is_lost_reply && !self.keys.is_overfull() => {
                return self.try_again(&batch, refusal).await;
            }
            (Err(refusal), _) => Losses { count, cause: refusal.cause },
        };
        let lost = lost.min(count);
        self.keys.not_released.fetch_add(lost, SeqCst);
        self.keys.finish(&batch);
        self.wake_waiters();
        self.outcomes.get_or_create(&[("outcome", "released")]).inc_by(count - lost);
        self.outcomes.get_or_create(&[("outcome", "not_released")]).inc_by(lost);
        if lost > 0 && self.warning.allows() {
            let name = &batch.policy.name;
            warn!(%name, %cause, "{lost} keys were not released, so what the app had not saved of them is lost; `ringway_keys_released_total` counts any further such keys");
        }
    }

    /// Puts the keys back, to be released in halves. One key that the app cannot release then costs no other key.
    async fn try_again(&self, batch: &Batch, refusal: Refusal) {
        if batch.keys.len() == 1 {
            sleep(RETRY_PAUSE).await;
        }
        let failure = ReleaseFailure {
            cause: refusal.cause,
            has_lost_reply: refusal.is_lost_reply
                || batch.failure.as_ref().is_some_and(|last| last.has_lost_reply),
            max_batch_size: batch.keys.len().div_ceil(2),
        };
        self.keys.put_back(batch, failure);
        self.wake_waiters();
    }

    fn wake_waiters(&self) {
        if self.is_for_actors {
            self.roster.note_release();
        }
    }

    /// Whether the voters that are stopping will leave the store without a majority, as when a whole cluster is stopped
    /// one node at a time. No state can be saved after that.
    fn is_store_about_to_stop(&self) -> bool {
        let topology = self.calls.directory.topology();
        let voters = self.store.shape().map(|shape| shape.voters).unwrap_or_default();
        let live =
            voters.iter().filter_map(|name| topology.member(name)).filter(|voter| voter.state.is_live());
        let (stopping, staying): (Vec<_>, Vec<_>) = live.partition(|voter| voter.profile.is_stopping);
        !stopping.is_empty() && staying.len() <= voters.len() / 2
    }

    async fn post(&self, batch: &Batch) -> Result<Released, Refusal> {
        let mut request = self.calls.post(batch.policy.path.clone(), "release", self.body_of(batch));
        let options = SendOptions::within(self.timeout);
        let mut reply =
            self.calls.send_to_local_app(&mut request, None, &options).await.map_err(|failure| Refusal {
                may_be_running: failure.outcome == Outcome::Unknown,
                ..Refusal::because(failure.detail)
            })?;
        if !reply.status().is_success() {
            let body = reply.body_mut().read_opening().await;
            self.calls.note_answer(batch.policy.path.path(), reply.status(), &body);
            return Err(Refusal::because(describe_reply(reply.status(), &body)));
        }
        if !self.is_for_actors {
            return Ok(Released::default());
        }
        let is_released = |key: &str| batch.keys.iter().any(|due| *due.id.key == *key.as_bytes());
        let read = reply::read(reply.body_mut(), &self.large_reply, is_released).await;
        read.map_err(|cause| Refusal { is_lost_reply: true, ..Refusal::because(cause) })
    }

    fn body_of(&self, Batch { policy, reason, keys, .. }: &Batch) -> bytes::Bytes {
        let keys = Vec::from_iter(keys.iter().map(|DueKey { id, epoch, .. }| {
            // The epoch is a string, as in its header.
            let mut key = json!({ "key": String::from_utf8_lossy(&id.key), "epoch": epoch.to_string() });
            if self.is_for_actors {
                key["fence"] = json!(epoch);
            }
            key
        }));
        let kind = if self.is_for_actors { "actor" } else { "route" };
        RawJson::of(&json!({ kind: policy.name, "reason": reason, "keys": keys })).into()
    }

    /// Saves the states that the app has returned. A state that cannot be saved does not keep the others from it.
    async fn save(&self, batch: &Batch, mut released: Released) -> Losses {
        let mut losses = Losses::default();
        let mut states = Vec::new();
        let lost_reply = batch.failure.as_ref().filter(|failure| failure.has_lost_reply);
        for due in &batch.keys {
            match str::from_utf8(&due.id.key).ok().and_then(|key| released.states.remove_entry(key)) {
                Some(_) if due.is_tainted => {
                    losses.add(1, "a turn's save had been discarded, so the state may be wrong")
                }
                Some((_, state)) if state.bytes().len() > MAX_STATE_SIZE => {
                    losses.add(1, format!("a state has more than {MAX_STATE_SIZE} bytes"));
                }
                Some((key, state)) => {
                    self.states.stop_caching(Position(due.id.position));
                    states.push((key, state, due.epoch));
                }
                None => lost_reply.iter().for_each(|failure| losses.add(1, &failure.cause)),
            }
        }
        losses.add(
            released.states.len(),
            "`states` has a key that the release does not name, or that is not UTF-8",
        );
        let mut states = states.into_iter().peekable();
        while states.peek().is_some() {
            let mut size = 0;
            let part = std::iter::from_fn(|| {
                (size < SAVE_SIZE)
                    .then(|| states.next())?
                    .inspect(|(_, state, _)| size += state.bytes().len())
            });
            let save = SaveReleased { actor: batch.policy.name.clone(), states: part.collect() };
            // The app no longer has these states, so they are kept for as long as the store is unavailable.
            match self.store.write_until_stored(&save).await {
                Ok(refused) => {
                    losses.add(refused as usize, "this node's session had ended, so its states were refused")
                }
                Err(error) => losses.add(save.states.len(), error),
            }
        }
        losses
    }

    /// An idle key stays on this node. If its release may still be running, its next turn needs a higher fence.
    async fn raise_fences(&self, batch: &Batch) {
        let raises = batch
            .keys
            .iter()
            .map(|due| self.roster.raise(&batch.policy.name, Position(due.id.position), due.epoch));
        futures_util::future::join_all(raises).await;
    }

    fn is_app_healthy(&self) -> bool {
        let directory = &self.calls.directory;
        directory
            .topology()
            .member(directory.me.as_str())
            .is_some_and(|me| me.profile.app == AppHealth::Healthy)
    }
}
