//! One place that requests can be sent.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, Response};

use crate::config::{App, Name};
use crate::gossip::Member;
use crate::peer::Links;
use crate::proxy::headers::RINGWAY_OWNER;
use crate::proxy::{Connector, Failure, Outbound, Reply, Upstream};

/// For TCP, TLS and the greeting together. A frozen node still completes the first.
const PEER_CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const PEER_IDLE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Destination {
    pub name: Name,
    pub upstream: Arc<Upstream>,
    pub kind: Kind,
}

pub enum Kind {
    /// With the value of `Ringway-Owner`.
    App(HeaderValue),
    Peer,
}

impl Destination {
    pub fn app(me: &Name, app: &App) -> Option<Arc<Self>> {
        let connector = Connector::App { address: app.url.clone()?, protocol: app.protocol };
        let upstream =
            Upstream::new(format!("the app on {me}"), connector, app.connect_timeout, app.idle_timeout);
        // Never freed, so that copying it into each reply touches no counter shared between threads.
        let owner = HeaderValue::from_static(me.to_string().leak());
        Some(Arc::new(Self { name: me.clone(), upstream, kind: Kind::App(owner) }))
    }

    pub fn peer(member: &Member, links: &Arc<Links>) -> Arc<Self> {
        let name = member.name.clone();
        let connector =
            Connector::Peer { links: links.clone(), name: name.clone(), address: member.profile.peer };
        let upstream =
            Upstream::new(format!("the node {name}"), connector, PEER_CONNECT_TIMEOUT, PEER_IDLE_TIMEOUT);
        Arc::new(Self { name, upstream, kind: Kind::Peer })
    }

    pub async fn send(&self, request: &Outbound, patience: Duration) -> Result<Response<Reply>, Failure> {
        let mut reply = self.upstream.send(request, patience).await?;
        if let Kind::App(owner) = &self.kind {
            reply.headers_mut().insert(RINGWAY_OWNER, owner.clone());
        }
        Ok(reply)
    }
}
