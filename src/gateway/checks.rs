//! Serves the health checks under `/_ringway`, which are for load balancers.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use axum::Router;
use axum::extract::{Path, State};
use axum::response::IntoResponse;
use axum::routing::any;
use http::header::CACHE_CONTROL;
use tokio_util::sync::CancellationToken;

use crate::dispatch::{CurrentPlan, Directory};
use crate::gossip::{AppHealth, Profile};
use crate::problem::{Code, PROXY_STATUS, Problem};
use crate::role::Roles;

pub const LIVE: &str = "/_ringway/live";

type Checks = State<Arc<HealthChecks>>;

pub struct HealthChecks {
    pub directory: Arc<Directory>,
    pub plan: Arc<CurrentPlan>,
    pub roles: Arc<Roles>,
    /// Whether one of the node's threads makes no progress.
    pub is_stuck: Arc<AtomicBool>,
    /// A token that is cancelled when the node begins to stop.
    pub stopping: CancellationToken,
}

impl HealthChecks {
    pub(super) fn routes(self) -> Router {
        let live = async |checks: Checks| checks.liveness().map(|()| passed("live\n"));
        let ready =
            async |checks: Checks| checks.liveness().and(checks.readiness()).map(|()| passed("ready\n"));
        let app = async |checks: Checks| checks.app_health().map(|()| passed("healthy\n"));
        let leader = async |checks: Checks, Path(role): Path<String>| {
            require(checks.roles.is_leader(&role), "this node does not lead that role")
                .map(|()| passed("leader\n"))
        };
        let unknown = any(async || {
            Code::NotFound.because(
                "the reserved paths are `/_ringway/live`, `/_ringway/ready`, `/_ringway/app` and `/_ringway/leader/ROLE`",
            )
        });
        Router::new()
            .route(LIVE, any(live))
            .route("/_ringway/ready", any(ready))
            .route("/_ringway/app", any(app))
            .route("/_ringway/leader/{role}", any(leader))
            .route("/_ringway", unknown.clone())
            .route("/_ringway/", unknown.clone())
            .route("/_ringway/{*rest}", unknown)
            .with_state(Arc::new(self))
    }

    fn liveness(&self) -> Result<(), Problem> {
        require(!self.is_stuck.load(Relaxed), "one of this node's threads is stuck")
    }

    /// Checks the app's health as gossip reports it. There, a hung app is unhealthy only while another app is
    /// healthy.
    fn app_health(&self) -> Result<(), Problem> {
        require(self.own_profile_has(|me| me.app == AppHealth::Healthy), "this node has no healthy app")
    }

    /// A node is ready when it can get a request served: by its own app, by another's, or by a service.
    fn readiness(&self) -> Result<(), Problem> {
        require(
            !self.stopping.is_cancelled() && !self.own_profile_has(|me| me.is_drained),
            "this node is draining",
        )?;
        let has_healthy_app = !self.directory.topology().ring.members().is_empty();
        let only_forwards = self.directory.app_upstream().is_none() && self.plan.has_route_to_service();
        require(has_healthy_app || only_forwards, "no member has a healthy app")
    }

    fn own_profile_has(&self, condition: impl Fn(&Profile) -> bool) -> bool {
        self.directory.topology().member(self.directory.me.as_str()).is_some_and(|me| condition(&me.profile))
    }
}

fn require(condition: bool, otherwise: &str) -> Result<(), Problem> {
    condition.then_some(()).ok_or_else(|| Code::NotReady.because(otherwise))
}

fn passed(text: &'static str) -> impl IntoResponse {
    ([(CACHE_CONTROL, "no-store"), (PROXY_STATUS, "ringway; error=proxy_internal_response")], text)
}
