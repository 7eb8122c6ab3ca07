//! This process's session with the store. Every grant belongs to a session, and ends when that session closes.
//!
//! A node's lease ends 2.5 s after the node *sent* its last successful renewal. The store's leader closes the session
//! 3 s after it *received* that renewal. So the node always stops acting before a successor can start.

mod expiry;
mod machine;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use expiry::Renew;
pub use machine::{Command, closed_holders, is_open, node_of, open_nodes};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::{info, warn};

use crate::config::Name;
use crate::runtime::{self, sleep, uptime};
use crate::store::{Machines, Store};

const RENEW_EVERY: Duration = Duration::from_millis(250);
/// The length of a lease, counted from when its renewal was sent. This must be shorter than the leader's `EXPIRY`.
const GOOD_FOR: Duration = Duration::from_millis(2500);

pub fn register(machines: &mut Machines) {
    machine::register(machines);
    expiry::register(machines);
}

/// This node's current session, and the end of its lease.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Session {
    /// The session's id, or 0 if the node has no session.
    pub id: u64,
    /// The [`uptime`] at which the lease ends. Uptime includes the time for which the machine was suspended.
    pub good_until: Duration,
}

/// A guard that shows that the node is acting on a grant. [`Lease::close`] waits until every guard is dropped.
pub type ActivityGuard = TaskTrackerToken;

/// A handle to this node's session, which says whether the node may act on its grants.
#[derive(Clone)]
pub struct Lease {
    store: Store,
    session: watch::Sender<Session>,
    /// Cancelled to stop the task that opens and renews sessions.
    closing: CancellationToken,
    /// Counts the [`ActivityGuard`] guards.
    acting: TaskTracker,
    is_stuck: Arc<AtomicBool>,
}

impl Lease {
    /// Starts a task that keeps a session open, and opens a new session whenever the current one expires.
    ///
    /// The task sends no renewal while `is_stuck` is set, because a stuck node could not act on its grants.
    pub fn start(me: Name, store: Store, is_stuck: Arc<AtomicBool>) -> Self {
        let lease = Self {
            store,
            session: watch::Sender::default(),
            closing: CancellationToken::new(),
            acting: TaskTracker::new(),
            is_stuck,
        };
        lease
            .store
            .thread
            .spawn(lease.closing.clone().run_until_cancelled_owned(lease.clone().keep_session_open(me)));
        lease
    }

    pub fn watch(&self) -> watch::Receiver<Session> {
        self.session.subscribe()
    }

    /// Returns the session's id if the lease is valid at this moment.
    pub fn live_session(&self) -> Option<u64> {
        let session = *self.session.borrow();
        (uptime() < session.good_until).then_some(session.id)
    }

    /// Returns the uptime at which this session's lease ends. The result is zero if `session` is no longer the
    /// current session.
    pub fn good_until(&self, session: u64) -> Duration {
        Some(*self.session.borrow()).filter(|current| current.id == session).unwrap_or_default().good_until
    }

    /// Waits until this session's lease has run out.
    async fn lapse(&self, session: u64) {
        while let Some(left) = self.good_until(session).checked_sub(uptime()) {
            sleep(left.min(RENEW_EVERY)).await;
        }
    }

    /// Runs `work` only while the session's lease is valid, and returns `None` if the lease runs out first. The lease
    /// is checked before every poll, so a process that wakes from a freeze does not continue the work.
    pub async fn within<T>(&self, session: u64, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        let mut lapse = pin!(self.lapse(session));
        std::future::poll_fn(|cx| {
            if self.live_session() != Some(session) || lapse.as_mut().poll(cx).is_ready() {
                return Poll::Ready(None);
            }
            work.as_mut().poll(cx).map(Some)
        })
        .await
    }

    /// Waits until the node has a valid lease, and returns the session's id.
    pub async fn await_session(&self) -> u64 {
        let mut session = self.watch();
        session.wait_for(|session| uptime() < session.good_until).await.expect("the sender is in `self`").id
    }

    /// Returns a guard that the caller must hold while acting on a grant.
    pub fn act(&self) -> ActivityGuard {
        self.acting.token()
    }

    /// Waits until nothing is acting on a grant, and then closes the session, which gives up all its grants. The node
    /// must already be draining.
    pub async fn close(&self) {
        self.acting.close();
        self.acting.wait().await;
        self.closing.cancel();
        let live_session = self.live_session();
        self.session.send_replace(Session::default());
        if let Some(session) = live_session {
            // If this write fails, the session expires by itself.
            let _ =
                runtime::timeout(Duration::from_secs(1), self.store.write(&Command::Close { session })).await;
        }
    }

    async fn keep_session_open(self, me: Name) {
        self.store.until_founded().await;
        loop {
            match self.store.write(&Command::Open { node: me.to_string() }).await {
                Ok(id) => self.renew_until_closed(id).await,
                Err(_) => sleep(RENEW_EVERY).await,
            }
        }
    }

    async fn renew_until_closed(&self, id: u64) {
        let mut was_available = false;
        loop {
            while self.is_stuck.load(Relaxed) {
                sleep(RENEW_EVERY).await;
            }
            let sent_at = uptime();
            let renewed = self.store.read(&Renew(id)).await;
            match &renewed {
                Ok(true) => self
                    .session
                    .send_modify(|session| *session = Session { id, good_until: sent_at + GOOD_FOR }),
                Ok(false) => break,
                Err(error) if was_available => warn!("{error}"),
                Err(_) => {}
            }
            if renewed.is_ok() && !was_available {
                info!("the store is available");
            }
            was_available = renewed.is_ok();
            sleep((sent_at + RENEW_EVERY).saturating_sub(uptime())).await;
        }
        self.session.send_replace(Session::default());
        warn!("this node's session with the store expired; opening another");
    }
}
