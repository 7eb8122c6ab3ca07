//! Handles requests that only one member may serve: a role's leader, or an actor's owner. That member is the
//! request's *holder*, and no other member stands in for it.

mod concurrent;
mod copies;
pub mod forwarding;
pub mod leader;
pub mod running;
pub mod transaction;
pub mod turns;

use std::sync::Arc;
use std::time::Duration;

use http::Response;
use leader::Leaders;
use turns::{Actors, Arrival};

use super::destination::directory::Directory;
use super::destination::{Destination, Kind};
use crate::mailbox::Actor;
use crate::problem::Code;
use crate::proxy::{Failure, Outbound, Reply, SendOptions};
use crate::runtime::select;
use crate::session::Lease;
use crate::store::Store;

/// How long a request for an actor waits for this node to have a lease.
const LEASE_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub enum Holder<'a> {
    LeaderOf(&'a str),
    OwnerOf {
        actor: &'a Actor,
        /// Whether the request's route says that it takes no turn.
        is_concurrent: bool,
    },
}

/// Why there is nowhere to send the request.
pub enum Vacancy {
    /// A failover may end the vacancy, so the request should wait.
    Transient(Failure),
    /// Waiting would not help, because the role is stopped or the store has not been founded.
    Permanent(Failure),
}

pub struct Holders {
    pub directory: Arc<Directory>,
    pub leaders: Leaders,
    pub actors: Actors,
    pub store: Store,
    pub lease: Lease,
    /// How long a request waits for its holder. This is the setting `store.leader_wait`.
    pub max_wait: Duration,
}

impl Holders {
    pub(super) fn find(&self, holder: Holder<'_>) -> Result<Arc<Destination>, Vacancy> {
        let transient = |why: &str| Vacancy::Transient(holder.vacant(why));
        let no_store = || holder.vacant(&format!("needs the store, and {}", self.store.unavailable_reason()));
        let found = match holder {
            Holder::LeaderOf(role) => {
                match self.leaders.roles.watch_table().borrow().as_ref().map(|all| all.get(role)) {
                    None => Err(Vacancy::Transient(no_store())),
                    Some(None) => Err(transient("does not exist; add it to the config, or PUT it")),
                    Some(Some(standing)) if standing.role.is_stopped => {
                        Err(Vacancy::Permanent(holder.vacant("is stopped")))
                    }
                    Some(Some(standing)) => standing
                        .role
                        .leader()
                        .and_then(|leader| self.directory.topology().destination(leader).cloned())
                        .ok_or_else(|| transient("has no leader that this node can reach")),
                }
            }
            Holder::OwnerOf { actor, .. } => {
                self.actors.owner_of(actor).ok_or_else(|| transient("has no owner that this node can reach"))
            }
        };
        found
            .map_err(|vacancy| if self.store.is_founded() { vacancy } else { Vacancy::Permanent(no_store()) })
    }

    /// Sends the request to `found`, which is the destination that [`Self::find`] returned for `holder`.
    pub(super) async fn send(
        &self,
        holder: Holder<'_>,
        found: &Destination,
        request: &mut Outbound,
        options: &SendOptions,
    ) -> Result<Response<Reply>, Failure> {
        match (holder, found.kind) {
            (Holder::LeaderOf(role), _) => Box::pin(self.leaders.send(found, role, request, options)).await,
            (Holder::OwnerOf { actor, is_concurrent }, Kind::App)
                if is_concurrent || request.asks_for_upgrade() =>
            {
                Box::pin(self.actors.serve_concurrently(actor, request, options)).await
            }
            (Holder::OwnerOf { actor, .. }, Kind::App) => {
                self.actors.take_turn(actor, request, Arrival::Fresh, options).await
            }
            (Holder::OwnerOf { actor, .. }, _) => {
                self.actors.forwarder.send(found, actor, request, true, options).await
            }
        }
    }

    /// Completes when a role or a key may have a new holder.
    pub(super) async fn next_change(&self) {
        let mut roles = self.leaders.roles.watch_table();
        let mut roster = self.actors.context.roster.changes();
        select! {
            _ = roles.changed() => {}
            _ = roster.changed() => {}
        }
    }

    /// Ends the wait for an actor's owner early if this node has no lease, since the store is then likely down.
    pub(super) fn check_lease(&self, holder: Holder<'_>, waited: Duration) -> Result<(), Failure> {
        if matches!(holder, Holder::OwnerOf { .. })
            && waited >= LEASE_WAIT
            && self.lease.live_session().is_none()
        {
            let detail = format!("actors need the store, and {}", self.store.unavailable_reason());
            return Err(Failure::not_sent(Code::StoreUnavailable, detail));
        }
        Ok(())
    }
}

impl Holder<'_> {
    fn vacant(self, why: &str) -> Failure {
        match self {
            Self::LeaderOf(role) => Failure::not_sent(Code::NoLeader, format!("the role {role} {why}")),
            Self::OwnerOf { actor, .. } => {
                Failure::not_sent(Code::NoOwner, format!("the actor {} {why}", actor.name))
            }
        }
    }
}
