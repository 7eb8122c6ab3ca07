//! Requests for a role's leader. The first node finds it, and the node beside the app checks its lease.

use std::time::Duration;

use http::{HeaderName, Response};

use crate::dispatch::destination::subject;
use crate::dispatch::{Admission, Destination, Dispatcher, Kind};
use crate::problem::{Code, Outcome};
use crate::proxy::headers::RINGWAY_FENCE;
use crate::proxy::{Failure, Outbound, Reply};

/// Between nodes: the role whose leader a request is for.
pub const RINGWAY_LEADER_OF: HeaderName = HeaderName::from_static("ringway-leader-of");

impl Dispatcher {
    pub async fn send_to_leader(
        &self,
        leader: &Destination,
        role: &str,
        request: &mut Outbound,
        time_limit: Duration,
    ) -> Result<Response<Reply>, Failure> {
        if leader.kind == Kind::App {
            return self.lead(role, request, time_limit).await;
        }
        request.headers.insert(RINGWAY_LEADER_OF, role.try_into().expect("a checked name"));
        leader.send(request, Admission::Waiting, || subject::of(request, None), time_limit).await
    }

    /// Gives a request to the local app, if this node leads the role at this very moment.
    pub async fn lead(
        &self,
        role: &str,
        request: &mut Outbound,
        time_limit: Duration,
    ) -> Result<Response<Reply>, Failure> {
        let not_leader = || {
            Failure::not_sent(Code::NoLeader, format!("{} does not lead the role {role}", self.directory.me))
        };
        let (turn, app) = self.roles.admit(role).zip(self.directory.app.as_ref()).ok_or_else(not_leader)?;
        request.headers.remove(RINGWAY_LEADER_OF);
        let copy = self.copy_to_standbys(role, &turn, request);
        request.headers.insert(RINGWAY_FENCE, turn.fence().into());
        let result = tokio::select! {
            biased;
            () = turn.ended(false) => Err(Failure::unknown(Code::ConnectionLost, format!("{} lost the role {role} before its app answered", self.directory.me))),
            result = app.send(request, Admission::Waiting, || subject::of(request, None), time_limit) => result,
        };
        request.headers.remove(RINGWAY_FENCE);
        if let Some(copy) =
            copy.filter(|_| result.as_ref().is_err_and(|failure| failure.outcome == Outcome::NotSent))
        {
            copy.withdraw();
        }
        let mut reply = result?;
        let is_endless = Reply::is_endless(&reply, request);
        Reply::flow_until(&mut reply, request, async move { turn.ended(is_endless).await });
        Ok(reply)
    }
}
