//! A tenure is one grant of one role to this node, from promotion to release.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::{info, warn};

use super::commands::Commands;
use super::machine::{Change, Command, Phase};
use super::{RoleTable, Roles};
use crate::gossip::AppHealth;
use crate::runtime::{Instant, select, sleep, sleep_until, timeout};
use crate::store::RETRY_PAUSE;

/// How long a node withdraws as a candidate after its `on_promote` has failed.
const PROMOTION_COOLDOWN: Duration = Duration::from_secs(5);

/// How long a handover waits for open requests once the app is unhealthy. Such an app may have hung.
const UNHEALTHY_APP_GRACE: Duration = Duration::from_secs(1);

pub struct Tenure {
    pub role: String,
    pub fence: u64,
    pub session: u64,
    /// Counts the [`LeaderPermit`]s that are held.
    requests: TaskTracker,
    /// Cancelled when a handover begins, or when `finished` is cancelled. No new request is then admitted, and endless
    /// streams end.
    closing: CancellationToken,
    /// Cancelled when the handover stops waiting for requests, or when the lease runs out. All open requests then
    /// end.
    finished: CancellationToken,
    /// The time at which a permit first saw that `closing` was cancelled. Grace periods are counted from this time.
    closed_at: OnceLock<Instant>,
}

/// Permission for one request to reach the leader's app. A handover waits for the permit to be dropped, up to the
/// role's `timeout`.
#[derive(Clone)]
pub struct LeaderPermit {
    tenure: Arc<Tenure>,
    _open: TaskTrackerToken,
}

impl Tenure {
    pub fn new(role: &str, fence: u64, session: u64) -> Arc<Self> {
        let finished = CancellationToken::new();
        Arc::new(Self {
            role: role.into(),
            fence,
            session,
            requests: TaskTracker::new(),
            closing: finished.child_token(),
            finished,
            closed_at: OnceLock::new(),
        })
    }

    /// Returns a permit unless a handover has begun. The request is counted before `closing` is checked, so a
    /// concurrent handover either waits for the request or refuses it.
    pub fn admit(self: &Arc<Self>) -> Option<LeaderPermit> {
        let permit = LeaderPermit { tenure: self.clone(), _open: self.requests.token() };
        (!self.closing.is_cancelled()).then_some(permit)
    }

    /// Whether the table of roles still shows this grant, and does not ask this node to release the role.
    fn is_granted_in(&self, table: &Option<Arc<RoleTable>>) -> bool {
        let role = table.as_ref().and_then(|table| table.get(&self.role)).map(|standing| &standing.role);
        role.is_some_and(|role| {
            role.fence == self.fence
                && role.holder.as_ref().is_some_and(|holder| holder.phase != Phase::Demoting)
        })
    }
}

impl LeaderPermit {
    pub fn fence(&self) -> u64 {
        self.tenure.fence
    }

    /// Completes once a handover has been under way for `grace`, or sooner if the tenure ends.
    pub async fn handed_over(&self, grace: Duration) {
        self.tenure.closing.cancelled().await;
        let closed_at = *self.tenure.closed_at.get_or_init(Instant::now);
        self.tenure.finished.run_until_cancelled(sleep_until(closed_at + grace)).await;
    }

    /// Completes when the request must stop. An endless stream stops as soon as a handover begins, and any other
    /// request may run until the tenure ends.
    pub async fn ended(&self, is_endless: bool) {
        let stop = if is_endless { &self.tenure.closing } else { &self.tenure.finished };
        stop.cancelled().await;
    }
}

impl Roles {
    /// Runs a whole tenure: promotes this node, leads, demotes this node, and releases the role.
    pub(super) async fn serve(&self, tenure: Arc<Tenure>) {
        let role = tenure.role.as_str();
        let Tenure { fence, session, .. } = *tenure;
        let settings = self.configured.get(role).cloned().unwrap_or_default();
        let commands =
            Commands { settings: &settings, me: &self.me, role, fence, lease: &self.lease, session };
        let acting = self.lease.act();
        let mut has_failed = false;
        if tenure.is_granted_in(&self.table.borrow().clone()) && self.lease.live_session() == Some(session) {
            match commands.promote().await {
                Ok(()) => self.lead(&tenure, &commands).await,
                Err(cause) => {
                    warn!(role, %cause, "`on_promote` failed, so the role goes to another candidate");
                    self.cool_down(role, PROMOTION_COOLDOWN).await;
                    has_failed = true;
                }
            }
            // `on_demote` also runs after a failed promotion, because `on_promote` may have done part of its work.
            if let Err(cause) = commands.demote().await {
                warn!(role, %cause, "`on_demote` failed");
            }
        }
        drop(acting);
        self.report(&tenure, || if has_failed { Change::Fail { fence } } else { Change::Release { fence } })
            .await;
    }

    /// Admits requests and keeps the `run` command alive, until a handover has finished or the lease has run out.
    async fn lead(&self, tenure: &Arc<Tenure>, commands: &Commands<'_>) {
        let role = tenure.role.as_str();
        let fence = tenure.fence;
        let stop_running = CancellationToken::new();
        self.tenures.write().expect("no holder panics").insert(role.into(), tenure.clone());
        info!(role, fence, "this node leads");
        let handover = async {
            let mut table = self.table.subscribe();
            // Report the promotion in the background, and wait until the table of roles no longer grants the role.
            select! {
                _ = table.wait_for(|table| !tenure.is_granted_in(table)) => {}
                never = async { self.report(tenure, || Change::Promoted { fence }).await; std::future::pending().await } => never,
            }
            tenure.closing.cancel();
            tenure.requests.close();
            let app_has_failed = async {
                let _ = self
                    .view
                    .clone()
                    .wait_for(|view| view.me(&self.me).profile.app != AppHealth::Healthy)
                    .await;
                sleep(UNHEALTHY_APP_GRACE).await;
            };
            select! {
                _ = timeout(commands.settings.timeout, tenure.requests.wait()) => {}
                () = app_has_failed => {}
            }
        };
        let hold = async {
            match self.lease.within(tenure.session, handover).await {
                Some(()) => info!(role, fence, "this node lets go of the role"),
                None => warn!(role, fence, "this node's lease ran out, so it no longer leads"),
            }
            tenure.finished.cancel();
            stop_running.cancel();
        };
        tokio::join!(hold, commands.keep_running(&stop_running));
        self.tenures.write().expect("no holder panics").remove(role);
    }

    /// Writes a change to the store, and retries after transient errors. Retries stop once the session has closed,
    /// because the grant ends with the session.
    async fn report(&self, tenure: &Tenure, change: impl Fn() -> Change) {
        while self.lease.watch().borrow().id == tenure.session {
            match self.store.write(&Command::Change { role: tenure.role.clone(), change: change() }).await {
                Err(error) if error.is_transient() => sleep(RETRY_PAUSE).await,
                _ => return,
            }
        }
    }
}
