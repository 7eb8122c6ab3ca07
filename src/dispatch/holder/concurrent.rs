//! Runs an actor's requests that take no turn: WebSockets, and every request on a route with `concurrent = true`.

use http::Response;

use super::turns::{Actors, add_fence};
use crate::dispatch::destination::{Admission, subject};
use crate::idempotency::RINGWAY_CLAIM;
use crate::mailbox::Actor;
use crate::problem::Code;
use crate::proxy::{Failure, Outbound, Reply, SendOptions};
use crate::runtime::{select, timeout};
use crate::units::Span;

impl Actors {
    /// Gives a request to the local app, if this node holds the key. The key stays here until the reply has ended.
    pub async fn serve_concurrently(
        &self,
        actor: &Actor,
        request: &mut Outbound,
        options: &SendOptions,
    ) -> Result<Response<Reply>, Failure> {
        let me = &self.directory.me;
        let app = self.directory.app.as_ref().ok_or_else(|| self.not_here())?;
        let activation = self.activate(actor);
        let admission =
            timeout(options.time_limit, self.concurrent_requests.admit(actor, activation.as_ref()));
        let too_late = |_| {
            let waited = Span::from(options.time_limit);
            Failure::not_sent(
                Code::Overloaded,
                format!("the key's earlier owner did not let go of it within {waited}"),
            )
        };
        let permit =
            request.unless_abandoned(admission).await?.map_err(too_late)?.ok_or_else(|| self.not_here())?;
        request.headers.remove(RINGWAY_CLAIM);
        add_fence(&mut request.headers, permit.fence);
        let mut reply = select! {
            biased;
            () = permit.ended(false) => {
                Err(Failure::unknown(Code::ConnectionLost, format!("{me} lost the key before its app answered")))
            }
            result = app.send(request, Admission::Waiting, || subject::of(request, Some(actor.position())), options) => result,
        }?;
        let is_endless = Reply::is_endless(&reply, request);
        Reply::flow_until(&mut reply, request, async move { permit.ended(is_endless).await });
        Ok(reply)
    }
}
