//! One grant of one role on this node, from promotion to release.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::{info, warn};

use super::commands::Commands;
use super::machine::{Change, Command, Phase};
use super::{Roles, Standings};
use crate::gossip::AppHealth;
use crate::store::RETRY_PAUSE;

/// How long a node stays out of the running after its `on_promote` failed.
const REST: Duration = Duration::from_secs(5);

/// How long a handover waits for the requests of an app that is unhealthy, and may have hung.
const SICK_APP_GRACE: Duration = Duration::from_secs(1);

pub struct Tenure {
    pub role: String,
    pub fence: u64,
    pub session: u64,
    requests: TaskTracker,
    /// No new request is admitted, and endless streams end.
    closing: CancellationToken,
    /// Requests that are still open end too.
    over: CancellationToken,
    closed_at: OnceLock<Instant>,
}

/// Leave for one request to reach the leader's app. A handover waits until it is dropped.
#[derive(Clone)]
pub struct LeaderPermit {
    tenure: Arc<Tenure>,
    _open: TaskTrackerToken,
}

impl Tenure {
    pub fn new(role: &str, fence: u64, session: u64) -> Arc<Self> {
        let over = CancellationToken::new();
        Arc::new(Self {
            role: role.into(),
            fence,
            session,
            requests: TaskTracker::new(),
            closing: over.child_token(),
            over,
            closed_at: OnceLock::new(),
        })
    }

    /// Counted before it is checked, so that a handover either waits for the request or refuses it.
    pub fn admit(self: &Arc<Self>) -> Option<LeaderPermit> {
        Some(LeaderPermit { tenure: self.clone(), _open: self.requests.token() })
            .filter(|_| !self.closing.is_cancelled())
    }

    fn is_wanted_in(&self, standings: &Option<Arc<Standings>>) -> bool {
        let role =
            standings.as_ref().and_then(|standings| standings.get(&self.role)).map(|standing| &standing.role);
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

    /// Completes once a handover has been under way for `grace`.
    pub async fn handed_over(&self, grace: Duration) {
        self.tenure.closing.cancelled().await;
        self.tenure
            .over
            .run_until_cancelled(sleep_until(*self.tenure.closed_at.get_or_init(Instant::now) + grace))
            .await;
    }

    /// Completes when the request must stop.
    pub async fn ended(&self, is_endless: bool) {
        if is_endless { &self.tenure.closing } else { &self.tenure.over }.cancelled().await;
    }
}

impl Roles {
    pub(super) async fn serve(&self, tenure: Arc<Tenure>) {
        let (role, fence, session) = (tenure.role.as_str(), tenure.fence, tenure.session);
        let settings = self.configured.get(role).cloned().unwrap_or_default();
        let commands =
            Commands { settings: &settings, me: &self.me, role, fence, lease: &self.lease, session };
        let (acting, mut has_failed) = (self.lease.act(), false);
        if tenure.is_wanted_in(&self.standings.borrow().clone()) && self.lease.live_session() == Some(session)
        {
            match commands.promote().await {
                Ok(()) => self.lead(&tenure, &commands).await,
                Err(cause) => {
                    warn!(role, %cause, "`on_promote` failed, so the role goes to another candidate");
                    self.rest_from(role, REST).await;
                    has_failed = true;
                }
            }
            // After a failed promotion too, which may have got halfway.
            if let Err(cause) = commands.demote().await {
                warn!(role, %cause, "`on_demote` failed");
            }
        }
        drop(acting);
        self.report(&tenure, || if has_failed { Change::Fail { fence } } else { Change::Release { fence } })
            .await;
    }

    async fn lead(&self, tenure: &Arc<Tenure>, commands: &Commands<'_>) {
        let (role, fence, stop_running) = (tenure.role.as_str(), tenure.fence, CancellationToken::new());
        self.tenures.write().expect("no holder panics").insert(role.into(), tenure.clone());
        info!(role, fence, "this node leads");
        let until_asked_to_let_go = async {
            let mut standings = self.standings.subscribe();
            tokio::select! {
                _ = standings.wait_for(|standings| !tenure.is_wanted_in(standings)) => {}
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
                sleep(SICK_APP_GRACE).await;
            };
            tokio::select! {
                _ = timeout(commands.settings.timeout, tenure.requests.wait()) => {}
                () = app_has_failed => {}
            }
        };
        let hold = async {
            tokio::select! {
                () = until_asked_to_let_go => info!(role, fence, "this node lets go of the role"),
                () = self.lease.lapse(tenure.session) => warn!(role, fence, "this node's lease ran out, so it no longer leads"),
            }
            tenure.over.cancel();
            stop_running.cancel();
        };
        tokio::join!(hold, commands.keep_running(&stop_running));
        self.tenures.write().expect("no holder panics").remove(role);
    }

    /// Tries until the store has it, or the session has closed and taken the grant with it.
    async fn report(&self, tenure: &Tenure, change: impl Fn() -> Change) {
        while self.lease.watch().borrow().id == tenure.session {
            match self.store.write(&Command::Change { role: tenure.role.clone(), change: change() }).await {
                Err(error) if error.is_transient() => sleep(RETRY_PAUSE).await,
                _ => return,
            }
        }
    }
}
