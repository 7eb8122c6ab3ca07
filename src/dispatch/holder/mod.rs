//! The one member that may take a request: a role's leader, or an actor's owner. Nobody stands in for it.

pub mod copies;
pub mod forwarding;
pub mod leader;
pub mod turns;

use std::sync::Arc;
use std::time::Duration;

use http::Response;

use super::{Destination, Dispatcher, Kind};
use crate::mailbox::Actor;
use crate::problem::Code;
use crate::proxy::{Failure, Outbound, Reply};
use turns::Arrival;

#[derive(Clone, Copy)]
pub enum Holder<'a> {
    LeaderOf(&'a str),
    OwnerOf(&'a Actor),
}

/// Why there is nowhere to send the request.
pub enum Vacancy {
    /// A failover may end it.
    Passing(Failure),
    Lasting(Failure),
}

impl Holder<'_> {
    pub fn find(self, dispatcher: &Dispatcher) -> Result<Arc<Destination>, Vacancy> {
        let passing = |why: &str| Vacancy::Passing(self.vacant(why));
        let no_store = || self.vacant(&format!("needs the store, and {}", dispatcher.store.trouble()));
        let reach = |name: &str| dispatcher.directory.topology().destination(name).cloned();
        let found = match self {
            Self::LeaderOf(role) => {
                match dispatcher.roles.standings().borrow().as_ref().map(|all| all.get(role)) {
                    None => Err(Vacancy::Passing(no_store())),
                    Some(None) => Err(passing("does not exist; add it to the config, or PUT it")),
                    Some(Some(standing)) if standing.role.is_stopped => {
                        Err(Vacancy::Lasting(self.vacant("is stopped")))
                    }
                    Some(Some(standing)) => standing
                        .role
                        .leader()
                        .and_then(reach)
                        .ok_or_else(|| passing("has no leader that this node can reach")),
                }
            }
            Self::OwnerOf(actor) => {
                let owner = dispatcher
                    .mailboxes
                    .roster
                    .assignment()
                    .owner(actor.position())
                    .and_then(|seat| reach(seat.node.as_str()));
                owner.ok_or_else(|| passing("has no owner that this node can reach"))
            }
        };
        found.map_err(
            |vacancy| if dispatcher.store.is_founded() { vacancy } else { Vacancy::Lasting(no_store()) },
        )
    }

    /// `found` is what [`Self::find`] gave.
    pub async fn send(
        self,
        dispatcher: &Dispatcher,
        found: &Destination,
        request: &mut Outbound,
        time_limit: Duration,
    ) -> Result<Response<Reply>, Failure> {
        match (self, found.kind) {
            (Self::LeaderOf(role), _) => {
                Box::pin(dispatcher.send_to_leader(found, role, request, time_limit)).await
            }
            (Self::OwnerOf(actor), Kind::App) => {
                dispatcher.take_turn(actor, request, Arrival::Fresh, time_limit).await
            }
            (Self::OwnerOf(actor), _) => dispatcher.forward(found, actor, request, true, time_limit).await,
        }
    }

    fn vacant(self, why: &str) -> Failure {
        match self {
            Self::LeaderOf(role) => Failure::not_sent(Code::NoLeader, format!("the role {role} {why}")),
            Self::OwnerOf(actor) => {
                Failure::not_sent(Code::NoOwner, format!("the actor {} {why}", actor.name))
            }
        }
    }
}
