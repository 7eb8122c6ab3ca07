//! Tells the app which keys it must let go of, and saves the states that it returns for an actor's keys.
//!
//! An actor's next owner waits for the release, so the release is the key's last turn on this node. A sticky key's next
//! owner does not wait, so that release is only a notice.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde_json::json;
use tracing::warn;

use crate::actor::{MAX_STATE_SIZE, SaveReleased, States};
use crate::dispatch::{OwnCalls, Transactions, describe_reply};
use crate::gossip::AppHealth;
use crate::json::RawJson;
use crate::mailbox::{ActiveKeys, Batch, DueKey, Reason};
use crate::problem::Outcome;
use crate::process::spawn_forever;
use crate::proxy::{Read, SendOptions};
use crate::ring::Position;
use crate::roster::Roster;
use crate::runtime::{Handle, Instant, JoinSet, select, sleep, sleep_until, timeout_at};
use crate::store::{RETRY_PAUSE, Store};
use crate::telemetry::{Counters, Throttle};

const MAX_CONCURRENT_BATCHES: usize = 8;
/// How often idle keys are looked for.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// How long an unhealthy app gets for all the keys that have moved.
const UNHEALTHY_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_REPLY_SIZE: usize = 16 << 20;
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
}

/// The app's reply to the release of an actor's keys.
#[derive(Default, Deserialize)]
struct Released {
    states: Option<BTreeMap<String, RawJson>>,
}

/// Why an attempt failed.
struct Refusal {
    cause: String,
    /// Whether the app may still be working on the release.
    may_be_running: bool,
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

    async fn run(self: Arc<Self>) {
        let mut releases = JoinSet::new();
        let mut next_sweep = Instant::now();
        loop {
            if Instant::now() >= next_sweep {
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

    async fn release(self: Arc<Self>, batch: Batch) {
        let count = batch.keys.len() as u64;
        let (lost, cause) = match self.keep_posting(&batch).await {
            Ok(released) => self.save(&batch, released).await,
            Err(refusal) => {
                if refusal.may_be_running && self.is_for_actors && batch.reason == Reason::Idle {
                    self.raise_fences(&batch).await;
                }
                (count, refusal.cause)
            }
        };
        self.keys.finish(&batch);
        if self.is_for_actors {
            self.roster.note_release();
        }
        self.outcomes.get_or_create(&[("outcome", "released")]).inc_by(count - lost);
        self.outcomes.get_or_create(&[("outcome", "not_released")]).inc_by(lost);
        if lost > 0 && self.warning.allows() {
            let name = &batch.policy.name;
            warn!(%name, %cause, "{lost} keys were not released, so what the app had not saved of them is lost; `ringway_keys_released_total` counts any further such keys");
        }
    }

    /// Posts the release until the app accepts it or its time is up. No one waits for an idle key, so its time begins
    /// only now.
    async fn keep_posting(&self, batch: &Batch) -> Result<Released, Refusal> {
        let began = if batch.reason == Reason::Moved { batch.ready_at } else { Instant::now() };
        let mut refusal =
            Refusal { cause: "the time for the move had run out".into(), may_be_running: false };
        loop {
            let is_healthy = self.is_app_healthy();
            let deadline =
                began + if is_healthy { self.timeout } else { self.timeout.min(UNHEALTHY_TIMEOUT) };
            if Instant::now() >= deadline {
                return Err(refusal);
            }
            let too_slow =
                || Refusal { cause: "the app did not answer in time".into(), may_be_running: true };
            match timeout_at(deadline, self.post(batch)).await.unwrap_or_else(|_| Err(too_slow())) {
                Ok(released) => return Ok(released),
                Err(latest) => {
                    refusal =
                        Refusal { may_be_running: latest.may_be_running || refusal.may_be_running, ..latest }
                }
            }
            if !is_healthy {
                return Err(refusal);
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn post(&self, batch: &Batch) -> Result<Released, Refusal> {
        let mut request = self.calls.post(batch.policy.path.clone(), "release", self.body_of(batch));
        let options = SendOptions::within(self.timeout);
        let mut reply =
            self.calls.send_to_local_app(&mut request, None, &options).await.map_err(|failure| Refusal {
                may_be_running: failure.outcome == Outcome::Unknown,
                cause: failure.detail,
            })?;
        let refusal = |cause| Refusal { cause, may_be_running: false };
        match reply.body_mut().read_up_to(MAX_REPLY_SIZE).await {
            Read::Whole(body) | Read::Beginning(body) if !reply.status().is_success() => {
                self.calls.note_answer(batch.policy.path.path(), reply.status(), &body);
                Err(refusal(describe_reply(reply.status(), &body)))
            }
            Read::Whole(body) if self.is_for_actors => read_states(&body, batch).map_err(refusal),
            Read::Whole(_) => Ok(Released::default()),
            _ => {
                Err(refusal(format!("the app's reply was cut off, or has more than {MAX_REPLY_SIZE} bytes")))
            }
        }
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

    /// Saves the states that the app has returned. Returns how many were lost, and why.
    async fn save(&self, batch: &Batch, released: Released) -> (u64, String) {
        let mut states = released.states.unwrap_or_default();
        let mut lost = (0, String::new());
        let mut keys = batch.keys.iter().filter(|due| !due.is_tainted).filter_map(|due| {
            let (key, state) = states.remove_entry(str::from_utf8(&due.id.key).ok()?)?;
            self.states.stop_caching(Position(due.id.position));
            Some((key, state, due.epoch))
        });
        loop {
            let mut size = 0;
            let part = std::iter::from_fn(|| {
                (size < SAVE_SIZE).then(|| keys.next())?.inspect(|(_, state, _)| size += state.bytes().len())
            });
            let save = SaveReleased { actor: batch.policy.name.clone(), states: part.collect() };
            if save.states.is_empty() {
                return lost;
            }
            // The app no longer has these states, so they are kept for as long as the store is unavailable.
            match self.store.write_until_stored(&save).await {
                Ok(0) => {}
                Ok(refused) => {
                    lost =
                        (lost.0 + refused, "this node's session had ended, so its states were refused".into())
                }
                Err(error) => lost = (lost.0 + save.states.len() as u64, error.to_string()),
            }
        }
    }

    /// An idle key stays on this node. If its release may still be running, its next turn needs a higher fence.
    async fn raise_fences(&self, batch: &Batch) {
        let raises = batch.keys.iter().map(|due| self.roster.raise(Position(due.id.position), due.epoch));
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

/// Reads the states in a 2xx reply. A reply that tries to return states and cannot be understood is an error, because
/// accepting it would lose them.
fn read_states(body: &[u8], batch: &Batch) -> Result<Released, String> {
    if !body.trim_ascii_start().starts_with(b"{") {
        let is_garbled = memchr::memmem::find(body, b"states").is_some() || str::from_utf8(body).is_err();
        return if is_garbled {
            Err("the app's reply is not a plain JSON object".into())
        } else {
            Ok(Released::default())
        };
    }
    let released: Released = serde_json::from_slice(body)
        .map_err(|error| format!("the app's `states` cannot be read: {error}"))?;
    for (key, state) in released.states.iter().flatten() {
        if !batch.keys.iter().any(|due| *due.id.key == *key.as_bytes()) {
            return Err("the app's `states` has a key that the release does not name".into());
        }
        if state.bytes().len() > MAX_STATE_SIZE {
            return Err(format!("a state in the app's reply has more than {MAX_STATE_SIZE} bytes"));
        }
    }
    Ok(released)
}
