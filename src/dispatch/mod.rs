//! The one way to call an app: find the route, the key and its owner, and send the request there.
//!
//! Only the first node chooses. A node that is forwarded a request gives it to its own app whatever its
//! ring says, so a request is served while rings disagree, and can never loop.

mod destination;
mod directory;
pub mod key;
mod path;
mod report;
mod routes;
#[cfg(test)]
mod routes_tests;
mod topology;

use std::sync::Arc;
use std::time::Duration;

use destination::{Destination, Kind};
pub use directory::Directory;
use http::Response;
pub use report::MemberStatus;
use report::Reporter;
pub use routes::{Routes, Routing};
pub use topology::Topology;

use crate::config::{Config, Name};
use crate::events::Events;
use crate::gossip::Membership;
use crate::peer::Links;
use crate::problem::{Code, Problem};
use crate::proxy::{Failure, Outbound, Reply, Upstream};
use crate::ring::Position;
use crate::telemetry::Metrics;

const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Dispatcher {
    pub directory: Arc<Directory>,
    routes: Routes,
    membership: Membership,
}

impl Dispatcher {
    /// Starts to follow the membership.
    pub fn start(
        me: &Name,
        config: &Config,
        membership: Membership,
        links: Arc<Links>,
        events: Events,
        metrics: &Metrics,
    ) -> Self {
        let directory = Directory::new(me.clone(), Destination::app(me, &config.app), links);
        tokio::spawn(directory.clone().follow(membership.view(), Reporter::new(events, metrics)));
        Self { directory, routes: Routes::new(config), membership }
    }

    pub fn app(&self) -> Option<&Arc<Upstream>> {
        self.directory.app.as_ref().map(|app| &app.upstream)
    }

    /// Sends a caller's request to the owner of its key.
    pub async fn dispatch(&self, request: Outbound) -> Result<Response<Reply>, Problem> {
        let Routing { position } = self.routes.resolve(&request.target, &request.headers)?;
        let destination = self.choose(position)?;
        let mut reply = destination.send(&request, REPLY_TIMEOUT).await.inspect_err(|_| {
            if matches!(destination.kind, Kind::Peer) {
                self.membership.doubt(&destination.name);
            }
        })?;
        if Reply::is_endless(&reply) {
            Reply::flow_until(
                &mut reply,
                request,
                moved(self.directory.clone(), position, destination.name.clone()),
            );
        }
        Ok(reply)
    }

    /// Gives a request that another node forwarded to the local app.
    pub async fn deliver(&self, request: Outbound) -> Result<Response<Reply>, Failure> {
        let no_app = || Failure::not_sent(Code::Unreachable, format!("{} has no app", self.directory.me));
        let mut reply = self.directory.app.as_ref().ok_or_else(no_app)?.send(&request, REPLY_TIMEOUT).await?;
        if Reply::is_endless(&reply) {
            Reply::flow_until(&mut reply, request, std::future::pending());
        }
        Ok(reply)
    }

    fn choose(&self, position: Option<Position>) -> Result<Arc<Destination>, Failure> {
        let topology = self.directory.topology();
        let local = topology.owner_named(&self.directory.me).filter(|_| position.is_none());
        let chosen = local
            .or_else(|| topology.preference(position.unwrap_or_else(|| Position(rand::random()))).next());
        chosen.cloned().ok_or_else(|| Failure::not_sent(Code::NoOwner, "no member has a healthy app"))
    }
}

/// Completes when the key belongs to a member other than `holder`.
async fn moved(directory: Arc<Directory>, position: Option<Position>, holder: Name) {
    let mut changes = directory.changes();
    let has_moved = || {
        position.is_some_and(|position| {
            directory.topology().ring.owners(position).next().is_some_and(|owner| *owner != holder)
        })
    };
    while !has_moved() && changes.changed().await.is_ok() {}
}
