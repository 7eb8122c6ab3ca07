//! The paths under `/_ringway`, for load balancers.

use bytes::Bytes;
use http::Response;
use http::header::{CACHE_CONTROL, CONTENT_TYPE};

use super::Gateway;
use crate::gossip::AppHealth;
use crate::problem::{Code, PROXY_STATUS, Problem};
use crate::proxy::Reply;

impl Gateway {
    /// `None` for a path that belongs to the app.
    pub(super) fn answer_check(&self, path: &str) -> Option<Response<Reply>> {
        let verdict = match path.strip_prefix("/_ringway")? {
            "/live" => self.liveness().map(|()| "live\n"),
            "/ready" => self.liveness().and_then(|()| self.readiness()).map(|()| "ready\n"),
            "/app" => self.app_health().map(|()| "healthy\n"),
            rest if let Some(role) = rest.strip_prefix("/leader/") => {
                let is_leader = self.dispatcher.roles.is_leader(role).then_some("leader\n");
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
        let is_stuck =
            self.dispatcher.membership.view().borrow().me(&self.dispatcher.directory.me).profile.is_stuck;
        if is_stuck { Err(Code::NotReady.because("one of this node's threads is stuck")) } else { Ok(()) }
    }

    fn app_health(&self) -> Result<(), Problem> {
        let health = self.dispatcher.membership.view().borrow().me(&self.dispatcher.directory.me).profile.app;
        (health == AppHealth::Healthy)
            .then_some(())
            .ok_or_else(|| Code::NotReady.because("this node has no healthy app"))
    }

    /// A node is ready when it can get a request served, by its own app or another's.
    fn readiness(&self) -> Result<(), Problem> {
        let topology = self.dispatcher.directory.topology();
        if topology.member(self.dispatcher.directory.me.as_str()).is_some_and(|me| me.profile.is_draining()) {
            return Err(Code::NotReady.because("this node is draining"));
        }
        if !self.dispatcher.can_serve() {
            return Err(Code::NotReady.because("no member has a healthy app"));
        }
        Ok(())
    }
}

fn passed(text: &'static str) -> Response<Reply> {
    Response::builder()
        .header(CONTENT_TYPE, "text/plain")
        .header(CACHE_CONTROL, "no-store")
        .header(PROXY_STATUS, "ringway; error=proxy_internal_response")
        .body(Bytes::from(text).into())
        .expect("the headers are constants")
}
