//! The paths under `/_ringway`, for load balancers.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::Response;
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use tokio_util::sync::CancellationToken;

use crate::dispatch::{CurrentPlan, Directory};
use crate::gossip::{AppHealth, Profile};
use crate::problem::{Code, PROXY_STATUS, Problem};
use crate::proxy::Reply;
use crate::role::Roles;

pub struct HealthChecks {
    pub directory: Arc<Directory>,
    pub plan: Arc<CurrentPlan>,
    pub roles: Arc<Roles>,
    /// Set while one of the node's threads makes no progress.
    pub is_stuck: Arc<AtomicBool>,
    /// Cancelled when the node begins to stop.
    pub stopping: CancellationToken,
}

impl HealthChecks {
    /// `None` for a path that belongs to the app.
    pub(super) fn answer(&self, path: &str) -> Option<Response<Reply>> {
        let verdict = match path.strip_prefix("/_ringway")? {
            "/live" => self.liveness().map(|()| "live\n"),
            "/ready" => self.liveness().and_then(|()| self.readiness()).map(|()| "ready\n"),
            "/app" => self.app_health().map(|()| "healthy\n"),
            rest if let Some(role) = rest.strip_prefix("/leader/") => {
                let is_leader = self.roles.is_leader(role).then_some("leader\n");
                is_leader.ok_or_else(|| Code::NotReady.because("this node does not lead that role"))
            }
            rest if rest.is_empty() || rest.starts_with('/') => Err(Code::NotFound.because(
                "the reserved paths are `/_ringway/live`, `/_ringway/ready`, `/_ringway/app` and `/_ringway/leader/ROLE`",
            )),
            _ => return None,
        };
        Some(verdict.map_or_else(|problem| problem.reply(), passed))
    }

    fn liveness(&self) -> Result<(), Problem> {
        require(!self.is_stuck.load(Relaxed), "one of this node's threads is stuck")
    }

    /// It goes by the cluster's view, in which an app that hangs counts as unhealthy only while another app is healthy.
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

fn passed(text: &'static str) -> Response<Reply> {
    Response::builder()
        .header(CONTENT_TYPE, "text/plain")
        .header(CACHE_CONTROL, "no-store")
        .header(PROXY_STATUS, "ringway; error=proxy_internal_response")
        .body(Bytes::from(text).into())
        .expect("the headers are constants")
}
