//! Implements the input gate, which copies a leader's requests to its standbys in the order they were admitted.
//!
//! Each standby has a bounded queue, and the leader never waits for a standby. A copy that does not fit in the
//! queue is dropped and counted.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::HeaderValue;
use http_body_util::BodyExt;
use prometheus_client::metrics::counter::Counter;
use serde_json::json;
use tokio::sync::mpsc;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::config::Gate;
use crate::dispatch::destination::directory::Directory;
use crate::events::Events;
use crate::proxy::headers::RINGWAY_SOURCE;
use crate::proxy::{Outbound, Reply, SendOptions};
use crate::role::{LeaderPermit, Roles};
use crate::runtime::{self, HashMap, select, timeout, timeout_at};
use crate::telemetry::{Metrics, Throttle};

const QUEUE_LENGTH: usize = 1024;
const COPY_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a copy waits to learn whether the leader's app got the original. After that, the copy is sent anyway.
const HEAD_START: Duration = Duration::from_millis(250);

/// The longest that queued copies can delay a handover.
const HANDOVER_GRACE: Duration = Duration::from_secs(2);

pub struct Copies {
    directory: Arc<Directory>,
    roles: Arc<Roles>,
    replay_size: usize,
    /// One queue for each pair of role and standby.
    queues: Mutex<HashMap<(String, String), Queue>>,
    lost: Counter,
    events: Events,
}

struct Queue {
    copies: mpsc::Sender<Arc<RequestCopy>>,
    losses: Arc<Losses>,
}

/// A copy of one request, which the queues of all standbys share.
struct RequestCopy {
    request: Outbound,
    /// The permit that makes a handover wait, so that old copies do not arrive after the new leader's requests.
    permit: LeaderPermit,
    /// A token that is cancelled once the leader's app has answered the original, or has failed to answer.
    settled: CancellationToken,
    is_withdrawn: AtomicBool,
}

/// A guard that is held while the leader's app handles the original request. Dropping it releases the copies.
pub struct Original(Arc<RequestCopy>, #[expect(dead_code, reason = "it acts when dropped")] DropGuard);

impl Original {
    /// Cancels the copies. Call this if the leader's app never saw the request, so that no standby sees it either.
    pub fn withdraw(self) {
        self.0.is_withdrawn.store(true, Relaxed);
    }
}

/// Counts and announces the copies that one standby did not get.
struct Losses {
    role: String,
    standby: String,
    count: Counter,
    /// The metric `copies_lost`, which covers all standbys.
    all: Counter,
    events: Events,
    announcement: Throttle,
}

impl Copies {
    pub fn new(
        directory: Arc<Directory>,
        roles: Arc<Roles>,
        replay_size: usize,
        events: Events,
        metrics: &Metrics,
    ) -> Self {
        let lost = metrics.register("copies_lost", "Copies that a standby did not get", Counter::default());
        Self { directory, roles, replay_size, queues: Mutex::default(), lost, events }
    }

    /// Queues a copy of the request for each standby. Returns `None` if the input gate is not enabled.
    pub fn send_to_standbys(
        &self,
        role: &str,
        permit: &LeaderPermit,
        request: &mut Outbound,
    ) -> Option<Original> {
        self.roles.gates(role).ok().filter(|gates| gates.input == Gate::Enabled)?;
        let standings = self.roles.watch_table().borrow().clone()?;
        let standbys = &standings.get(role)?.candidates;
        request.keep_body(self.replay_size);
        let copy = Arc::new(RequestCopy {
            request: request.duplicate(),
            permit: permit.clone(),
            settled: CancellationToken::new(),
            is_withdrawn: false.into(),
        });

        // The lock is held across all standbys, so that they all get their copies in the same order.
        let mut queues = self.queues.lock().expect("no holder panics");
        queues.retain(|(of_role, standby), _| of_role != role || standbys.contains(standby));
        for standby in standbys.iter().filter(|standby| *standby != self.directory.me.as_str()) {
            let queue = queues
                .entry((role.into(), standby.clone()))
                .or_insert_with(|| self.open_queue(role, standby));
            if queue.copies.try_send(copy.clone()).is_err() {
                queue.losses.add("the standby is too slow");
            }
        }
        Some(Original(copy.clone(), copy.settled.clone().drop_guard()))
    }

    /// Creates a standby's queue, and spawns the task that sends its copies one at a time.
    fn open_queue(&self, role: &str, standby: &str) -> Queue {
        let losses = Arc::new(Losses {
            role: role.into(),
            standby: standby.into(),
            count: Counter::default(),
            all: self.lost.clone(),
            events: self.events.clone(),
            announcement: Throttle::default(),
        });
        let (copies, mut queue) = mpsc::channel::<Arc<RequestCopy>>(QUEUE_LENGTH);
        let directory = self.directory.clone();
        let roles = self.roles.clone();
        let task_losses = losses.clone();
        runtime::spawn(async move {
            while let Some(copy) = queue.recv().await {
                let is_open = roles.gates(&task_losses.role).is_ok_and(|gates| gates.input == Gate::Enabled);
                let sent = select! {
                    biased;
                    () = async {}, if !is_open => Err("the input gate was closed".into()),
                    () = copy.permit.handed_over(HANDOVER_GRACE) => Err("the role was handed over".into()),
                    sent = copy.send(&directory, &task_losses.standby) => sent,
                };
                if let Err(cause) = sent {
                    task_losses.add(&cause);
                }
            }
        });
        Queue { copies, losses }
    }
}

impl RequestCopy {
    async fn send(&self, directory: &Directory, standby: &str) -> Result<(), String> {
        let _ = timeout_at(self.request.arrived + HEAD_START, self.settled.cancelled()).await;
        // The body may still be streaming to the leader's app.
        if self.request.with_own_body().is_none() {
            let _ = timeout(COPY_TIMEOUT, self.settled.cancelled()).await;
        }
        if self.is_withdrawn.load(Relaxed) {
            return Ok(());
        }
        let mut request =
            self.request.with_own_body().ok_or("the body was too large, or did not arrive whole")?;
        request.headers.insert(RINGWAY_SOURCE, HeaderValue::from_static("copy"));
        let to = directory.topology().destination(standby).cloned().ok_or("the standby is gone")?;
        let mut reply = to
            .upstream
            .send(&request, &SendOptions::within(COPY_TIMEOUT))
            .await
            .map_err(|failure| failure.detail)?;
        if !Reply::is_endless(&reply, &request) {
            // The app may still be working until its reply ends, and the next copy must not overlap this one.
            let _ = timeout(COPY_TIMEOUT, async { while let Some(Ok(_)) = reply.frame().await {} }).await;
        }
        Ok(())
    }
}

impl Losses {
    fn add(&self, cause: &str) {
        self.all.inc();
        let lost = self.count.inc() + 1;
        let Self { role, standby, .. } = self;
        if self.announcement.allows() {
            tracing::warn!(role, standby, lost, cause, "a standby is losing copies");
            self.events.announce(
                "copies_lost",
                &json!({ "role": role, "standby": standby, "lost": lost, "cause": cause }),
            );
        }
    }
}
