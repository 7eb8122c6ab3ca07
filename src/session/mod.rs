//! This process's session with the store. Every grant names one, and ends with it.
//!
//! The holder counts from when it *sent* a renewal and stops at 2.5 s. The leader counts from when it
//! *got* that renewal and closes at 3 s. So the holder always stops before a successor can start.

mod expiry;
mod machine;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use expiry::Renew;
pub use machine::{Command, closed_holders, is_open, open_nodes};
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::{info, warn};

use crate::config::Name;
use crate::process::uptime;
use crate::store::{Machines, Store};

const RENEW_EVERY: Duration = Duration::from_millis(250);
const GOOD_FOR: Duration = Duration::from_millis(2500);

pub fn register(machines: &mut Machines) {
    machine::register(machines);
    expiry::register(machines);
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Session {
    /// 0 for none.
    pub id: u64,
    /// In uptime, which counts a suspend too.
    pub good_until: Duration,
}

pub type Acting = TaskTrackerToken;

#[derive(Clone)]
pub struct Lease {
    store: Store,
    session: watch::Sender<Session>,
    closing: CancellationToken,
    acting: TaskTracker,
    is_stuck: Arc<AtomicBool>,
}

impl Lease {
    /// Keeps a session open from now on, opening another whenever one expires. While `is_stuck` is set it renews
    /// nothing, since the node could not act on what it holds.
    pub fn start(me: Name, store: Store, is_stuck: Arc<AtomicBool>) -> Self {
        let lease = Self {
            store,
            session: watch::Sender::default(),
            closing: CancellationToken::new(),
            acting: TaskTracker::new(),
            is_stuck,
        };
        lease.store.thread.spawn(lease.closing.clone().run_until_cancelled_owned(lease.clone().keep(me)));
        lease
    }

    pub fn watch(&self) -> watch::Receiver<Session> {
        self.session.subscribe()
    }

    /// The session's id, if it is good at this very moment.
    pub fn live_session(&self) -> Option<u64> {
        let session = *self.session.borrow();
        (uptime() < session.good_until).then_some(session.id)
    }

    /// When this session's time runs out: in the past, if it is no longer the current one.
    pub fn good_until(&self, session: u64) -> Duration {
        Some(*self.session.borrow()).filter(|current| current.id == session).unwrap_or_default().good_until
    }

    pub async fn lapse(&self, session: u64) {
        while let Some(left) = self.good_until(session).checked_sub(uptime()) {
            sleep(left.min(RENEW_EVERY)).await;
        }
    }

    /// Runs `work` only while the session is good. That is judged before each step, so a process that
    /// wakes from a freeze does nothing more of it.
    pub async fn within<T>(&self, session: u64, work: impl Future<Output = T>) -> Option<T> {
        let (mut work, mut lapse) = (pin!(work), pin!(self.lapse(session)));
        std::future::poll_fn(|cx| {
            if self.live_session() != Some(session) || lapse.as_mut().poll(cx).is_ready() {
                return Poll::Ready(None);
            }
            work.as_mut().poll(cx).map(Some)
        })
        .await
    }

    /// Waits until a session is good, and returns its id.
    pub async fn await_session(&self) -> u64 {
        let mut session = self.watch();
        session.wait_for(|session| uptime() < session.good_until).await.expect("the sender is in `self`").id
    }

    /// To be held while acting on a grant.
    pub fn act(&self) -> Acting {
        self.acting.token()
    }

    /// Gives up all grants at once, when nothing is acting on one. The node must already be draining.
    pub async fn close(&self) {
        self.acting.close();
        self.acting.wait().await;
        self.closing.cancel();
        let was_live = self.live_session();
        self.session.send_replace(Session::default());
        if let Some(session) = was_live {
            // Failing that, it expires.
            let _ =
                tokio::time::timeout(Duration::from_secs(1), self.store.write(&Command::Close { session }))
                    .await;
        }
    }

    async fn keep(self, me: Name) {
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
            if !std::mem::replace(&mut was_available, renewed.is_ok()) && renewed.is_ok() {
                info!("the store is available");
            }
            sleep((sent_at + RENEW_EVERY).saturating_sub(uptime())).await;
        }
        self.session.send_replace(Session::default());
        warn!("this node's session with the store expired; opening another");
    }
}
