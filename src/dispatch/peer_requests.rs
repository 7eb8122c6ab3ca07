//! Handles the requests that another node has forwarded. Each goes to this node's app once, whatever this node's
//! ring says. An actor's request may instead follow its key to a new owner.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::HOST;
use http::{HeaderMap, Response};
use tokio_util::sync::CancellationToken;

use super::destination::directory::Directory;
use super::destination::epochs::{KeyInUse, RINGWAY_POSITION};
use super::destination::notices::{Notice, RINGWAY_STOP_CACHING};
use super::destination::{Admission, subject};
use super::holder::Holders;
use super::holder::forwarding::{ForwardedTurn, RINGWAY_MAILBOX, RINGWAY_WITHDRAW};
use super::holder::leader::RINGWAY_LEADER_OF;
use super::plan::{CurrentPlan, Plan};
use super::route_policy::RoutePolicy;
use super::routing::Routing;
use crate::config::Limits;
use crate::mailbox::Activation;
use crate::problem::Code;
use crate::proxy::headers::RINGWAY_SOURCE;
use crate::proxy::{Failure, Outbound, Reply, SendOptions};
use crate::resilience::BodyMemory;
use crate::ring::Position;

pub struct PeerRequests {
    pub plan: Arc<CurrentPlan>,
    pub directory: Arc<Directory>,
    pub holders: Arc<Holders>,
    pub body_memory: Arc<BodyMemory>,
    pub limits: Limits,
    /// A token that is cancelled when the node stops, to cut the WebSockets and event streams that the node
    /// carries.
    pub stop_streams: CancellationToken,
}

/// Where this node's routes send a forwarded request.
struct Forwarded<'a> {
    role: Option<String>,
    key: Option<Position>,
    activation: Option<Activation>,
    is_concurrent: bool,
    route_policy: &'a RoutePolicy,
}

impl PeerRequests {
    /// Gives a forwarded request to the local app. The entry node enforces the route's timeout, by closing the
    /// link.
    pub async fn deliver(&self, request: &mut Outbound) -> Result<Response<Reply>, Failure> {
        if request.target == "/_ringway" && !request.headers.contains_key(RINGWAY_SOURCE) {
            return self.take_notice(&request.headers).map(|()| Response::new(Bytes::new().into()));
        }
        let forwarded_turn = request.headers.get(RINGWAY_MAILBOX).and_then(ForwardedTurn::read);
        let plan = self.plan.get();
        let Forwarded { role, key, activation, is_concurrent, route_policy } =
            self.validate_forwarded(&plan, request, forwarded_turn.as_ref())?;
        route_policy.reserve_memory(request, &self.body_memory, self.limits.replay_size).await?;
        let no_app = || Failure::not_sent(Code::Unreachable, format!("{} has no app", self.directory.me));
        let app = self.directory.app.as_ref().ok_or_else(no_app)?;
        let options = SendOptions::within(self.limits.stream_timeout);
        if request.is_own_call() {
            request.headers.insert(HOST, app.upstream.connector.host());
        }
        let mut reply = match (role, forwarded_turn) {
            (Some(role), _) => Box::pin(self.holders.leaders.lead(&role, request, &options)).await?,
            (_, Some(forwarded_turn)) => {
                Box::pin(self.holders.actors.serve_forwarded(forwarded_turn, is_concurrent, request)).await?
            }
            _ if let Some(key) = key => {
                self.directory.send_sticky(app, request, key, activation.as_ref(), &options).await?
            }
            _ => app.send(request, Admission::Ordinary, || subject::of(request, None), &options).await?,
        };
        if Reply::is_endless(&reply, request) {
            let in_use = reply.extensions_mut().remove::<KeyInUse>();
            Reply::flow_until(
                &mut reply,
                request,
                self.stop_streams.child_token().cancelled_owned().map(|()| drop(in_use)),
            );
        }
        Ok(reply)
    }

    /// Handles a request that is for this node itself, and not for its app.
    fn take_notice(&self, headers: &HeaderMap) -> Result<(), Failure> {
        let actors = &self.holders.actors;
        if let Some(ticket) = headers.get(RINGWAY_WITHDRAW) {
            return actors.forwarder.withdraw(ticket);
        }
        if let Some(value) = headers.get(RINGWAY_STOP_CACHING) {
            // An earlier process with this node's name could still be caching, so the session must be this process's.
            let session = format!("{} ", self.holders.lease.watch().borrow().id);
            let key = value.to_str().ok().and_then(|text| text.strip_prefix(&session)?.parse().ok());
            let key =
                key.ok_or_else(|| Failure::not_sent(Code::NotFound, "this node has another session"))?;
            actors.context.transactions.stop_caching(Position(key));
        }
        Notice::StoodIn.read(headers).into_iter().for_each(|arcs| self.directory.epochs.note_stand_in(arcs));
        Notice::Waiting.read(headers).into_iter().for_each(|arcs| actors.active.want(arcs));
        Ok(())
    }

    /// Routes a forwarded request by this node's own routes.
    ///
    /// The request is refused if this node's routes require a leader or an actor that the sender's routes did not.
    /// A config change that has reached only some nodes therefore breaks no promise.
    fn validate_forwarded<'a>(
        &self,
        plan: &'a Plan,
        request: &Outbound,
        forwarded_turn: Option<&ForwardedTurn>,
    ) -> Result<Forwarded<'a>, Failure> {
        let headers = &request.headers;
        let role =
            headers.get(RINGWAY_LEADER_OF).map(|role| String::from_utf8_lossy(role.as_bytes()).into_owned());
        let source = headers.get(RINGWAY_SOURCE);
        let actor = forwarded_turn.map(|forwarded_turn| &forwarded_turn.actor);
        let sent_key =
            headers.get(RINGWAY_POSITION).and_then(|value| value.to_str().ok()?.parse().ok()).map(Position);
        let is_from = |name: &str| source.is_some_and(|source| source == name);
        let ours = if request.is_own_call() {
            plan.routes.resolve_own(&request.target, actor.map(|actor| &*actor.key))
        } else {
            plan.routes.resolve(&request.method, &request.target, headers)
        };
        let differ = |mode| {
            let detail = format!(
                "{} has {mode} route for this path, and the node that forwarded it has another",
                self.directory.me
            );
            Err(Failure::not_sent(Code::RoutesDiffer, detail))
        };
        match ours {
            Ok(ours) if ours.role.is_some() && ours.role != role.as_deref() && !is_from("copy") => {
                differ("a leader")
            }
            Ok(ours) if ours.actor.is_some() && ours.actor.as_ref() != actor => differ("an actor"),
            Ok(Routing { position, activation, is_concurrent, route_policy, .. }) => {
                Ok(Forwarded { role, key: position.or(sent_key), activation, is_concurrent, route_policy })
            }
            Err(problem) if problem.code == Code::BadKey => Ok(Forwarded {
                role,
                key: sent_key,
                activation: None,
                is_concurrent: false,
                route_policy: &plan.routes.default_policy,
            }),
            Err(problem) => Err(problem.into()),
        }
    }
}
