//! Handles requests for a role's leader. The entry node finds the leader, and the leader's node checks its own
//! lease.

use std::sync::Arc;

use http::{HeaderName, Response};

use super::copies::Copies;
use crate::dispatch::destination::directory::Directory;
use crate::dispatch::destination::{Admission, Destination, Kind, subject};
use crate::events::Events;
use crate::problem::{Code, Outcome};
use crate::proxy::headers::RINGWAY_FENCE;
use crate::proxy::{Failure, Outbound, Reply, SendOptions};
use crate::role::Roles;
use crate::runtime::select;
use crate::telemetry::Metrics;

/// The header that tells another node which role's leader a request is for.
pub const RINGWAY_LEADER_OF: HeaderName = HeaderName::from_static("ringway-leader-of");

pub struct Leaders {
    directory: Arc<Directory>,
    pub(super) roles: Arc<Roles>,
    copies: Copies,
}

impl Leaders {
    /// A standby gets no copy of a request whose body is larger than `replay_size`.
    pub fn new(
        directory: Arc<Directory>,
        roles: Arc<Roles>,
        replay_size: usize,
        events: Events,
        metrics: &Metrics,
    ) -> Self {
        let copies = Copies::new(directory.clone(), roles.clone(), replay_size, events, metrics);
        Self { directory, roles, copies }
    }

    pub(super) async fn send(
        &self,
        leader: &Destination,
        role: &str,
        request: &mut Outbound,
        options: &SendOptions,
    ) -> Result<Response<Reply>, Failure> {
        if leader.kind == Kind::App {
            return self.lead(role, request, options).await;
        }
        request.headers.insert(RINGWAY_LEADER_OF, role.try_into().expect("a checked name"));
        leader.send(request, Admission::Waiting, || subject::of(request, None), options).await
    }

    /// Gives a request to the local app, if this node leads the role at this very moment.
    pub async fn lead(
        &self,
        role: &str,
        request: &mut Outbound,
        options: &SendOptions,
    ) -> Result<Response<Reply>, Failure> {
        let not_leader = || {
            Failure::not_sent(Code::NoLeader, format!("{} does not lead the role {role}", self.directory.me))
        };
        let (permit, app) = self.roles.admit(role).zip(self.directory.app.as_ref()).ok_or_else(not_leader)?;
        request.headers.remove(RINGWAY_LEADER_OF);
        let copy = self.copies.send_to_standbys(role, &permit, request);
        request.headers.insert(RINGWAY_FENCE, permit.fence().into());
        let result = select! {
            biased;
            () = permit.ended(false) => Err(Failure::unknown(Code::ConnectionLost, format!("{} lost the role {role} before its app answered", self.directory.me))),
            result = app.send(request, Admission::Waiting, || subject::of(request, None), options) => result,
        };
        request.headers.remove(RINGWAY_FENCE);
        let was_not_sent = result.as_ref().is_err_and(|failure| failure.outcome == Outcome::NotSent);
        if let Some(copy) = copy.filter(|_| was_not_sent) {
            copy.withdraw();
        }
        let mut reply = result?;
        let is_endless = Reply::is_endless(&reply, request);
        Reply::flow_until(&mut reply, request, async move { permit.ended(is_endless).await });
        Ok(reply)
    }
}
