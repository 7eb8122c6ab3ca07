//! A destination is an upstream together with its guard, which holds a breaker and a cap on requests in flight.

pub mod directory;
pub mod epochs;
pub mod notices;
pub mod report;
pub mod services;
pub mod subject;
pub mod topology;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, Response};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use utoipa::ToSchema;

use crate::config::{App, Breaker, Config, Limits, Name, Overload};
use crate::events::Events;
use crate::gossip::Member;
use crate::peer::Links;
use crate::problem::{Code, Outcome};
use crate::proxy::headers::RINGWAY_OWNER;
use crate::proxy::{Connector, Failure, Outbound, Reply, SendOptions, Upstream};
use crate::resilience::{BreakerState, Cause, Guard, IfUnreachable, Reading, Refusal, Subject, Verdict};
use crate::runtime::timeout;

/// The time limit for the TCP handshake, TLS and the greeting together. A frozen node still completes the TCP
/// handshake.
const PEER_CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const PEER_IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// A request that still waits for its caller's body after this long stops counting as in flight. Otherwise
/// unfinished uploads could keep other requests from an idle upstream.
const SLOW_UPLOAD: Duration = Duration::from_secs(1);

pub struct Destination {
    pub kind: Kind,
    pub name: Name,
    pub upstream: Arc<Upstream>,
    pub guard: Guard,
    /// The value of `Ringway-Owner` to add to replies. Only the local app's destination has one.
    owner: Option<HeaderValue>,
    owed_notices: notices::OwedNotices,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[schema(as = UpstreamKind)]
pub enum Kind {
    App,
    Peer,
    Service,
}

/// How a request gets past a destination's guard.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Admission {
    /// The request fails, or goes to a stand-in, if the destination cannot be reached.
    Ordinary,
    /// The request is for a leader or an actor, so it waits for this destination.
    Waiting,
    /// The request is for a mailbox on a peer. It waits as with `Waiting`, but does not count as in flight.
    /// Otherwise the requests that wait for one hot key could crowd out all other keys.
    Mailbox,
    /// The request is a queue's batch or a broadcast, which the breaker neither refuses nor counts. Queues back off key
    /// by key, and a broadcast is sent once.
    Delivery,
}

/// The circuit breaker that the answering node keeps for one upstream.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Breaker)]
pub struct BreakerStatus {
    /// The breaker's unique id, which is its kind and its name.
    #[schema(example = "peer/n2")]
    pub id: String,
    pub kind: Kind,
    #[schema(example = "n2")]
    pub name: String,
    pub state: BreakerState,
    /// Whether the state holds only for the keys or paths that failed.
    pub partial: bool,
}

impl BreakerStatus {
    pub(super) fn new(kind: Kind, name: &Name, Reading { state, partial }: Reading) -> Self {
        Self { id: format!("{kind}/{name}"), kind, name: name.to_string(), state, partial }
    }
}

/// Creates destinations that share the same settings for their guards.
#[derive(Clone)]
pub struct DestinationFactory {
    pub breaker: Breaker,
    pub overload: Overload,
    pub limits: Limits,
    pub events: Events,
    pub descriptors: Arc<Semaphore>,
}

impl DestinationFactory {
    pub fn new(config: &Config, events: Events, descriptors: Arc<Semaphore>) -> Self {
        Self {
            breaker: config.breaker,
            overload: config.overload,
            limits: config.limits,
            events,
            descriptors,
        }
    }

    pub fn app(&self, me: &Name, app: &App) -> Option<Arc<Destination>> {
        let connector =
            Connector::App { address: app.url.clone()?, protocol: app.protocol, host: app.host.clone() };
        let upstream = Upstream::new(
            format!("the app on {me}"),
            connector,
            app.connect_timeout,
            app.idle_timeout,
            self.limits,
            self.descriptors.clone(),
        );
        // The name is leaked, so that copying it into each reply touches no reference count shared between threads.
        let owner = Some(HeaderValue::from_static(me.to_string().leak()));
        Some(Arc::new(Destination { owner, ..self.destination(Kind::App, me, upstream) }))
    }

    pub fn peer(&self, member: &Member, links: &Arc<Links>) -> Arc<Destination> {
        let name = &member.name;
        let connector =
            Connector::Peer { links: links.clone(), name: name.clone(), address: member.profile.peer };
        let upstream = Upstream::new(
            format!("the node {name}"),
            connector,
            PEER_CONNECT_TIMEOUT,
            PEER_IDLE_TIMEOUT,
            self.limits,
            self.descriptors.clone(),
        );
        Arc::new(self.destination(Kind::Peer, name, upstream))
    }

    pub fn destination(&self, kind: Kind, name: &Name, upstream: Arc<Upstream>) -> Destination {
        let events = self.events.clone();
        let breaker_name = name.clone();
        let guard = Guard::new(self.breaker, self.overload, move |reading| {
            let status = BreakerStatus::new(kind, &breaker_name, reading);
            tracing::info!(state = %status.state, partial = status.partial, "breaker {}", status.id);
            events.announce("breaker", &status);
        });
        Destination {
            kind,
            name: name.clone(),
            upstream,
            guard,
            owner: None,
            owed_notices: Default::default(),
        }
    }
}

impl Destination {
    /// Sends a request through the guard, and records the outcome in the breaker.
    pub async fn send(
        &self,
        request: &Outbound,
        admission: Admission,
        subject: impl Fn() -> Subject,
        options: &SendOptions,
    ) -> Result<Response<Reply>, Failure> {
        let pass = match admission {
            Admission::Ordinary => self.guard.admit(subject, IfUnreachable::Leaves),
            Admission::Waiting | Admission::Mailbox => self.guard.admit(subject, IfUnreachable::Waits),
            Admission::Delivery => Ok(self.guard.bypass_breaker(subject)),
        };
        let mut pass = pass.map_err(|refusal| self.explain(refusal))?;
        if admission != Admission::Mailbox {
            pass.acquire_slot().await.map_err(|refusal| self.explain(refusal))?;
        }
        let mut sending = pin!(self.upstream.send(request, options));
        let mut result = loop {
            if !request.body.is_arriving() {
                break sending.await;
            }
            match timeout(SLOW_UPLOAD, &mut sending).await {
                Ok(result) => break result,
                Err(_) if request.body.is_waiting_for_caller() => pass.release_slot(),
                Err(_) => {}
            }
        };
        pass.verdict = classify(&result);
        if let (Ok(reply), Some(owner)) = (&mut result, &self.owner) {
            reply.headers_mut().insert(RINGWAY_OWNER, owner.clone());
        }
        result
    }

    fn explain(&self, refusal: Refusal) -> Failure {
        let title = self.upstream.title();
        match refusal {
            Refusal::BreakerOpen(Cause::Unreachable) => Failure {
                is_unreachable: true,
                ..Failure::not_sent(
                    Code::BreakerOpen,
                    format!("{title} could not be reached, so its breaker is open"),
                )
            },
            Refusal::BreakerOpen(Cause::Failing) => Failure::not_sent(
                Code::BreakerOpen,
                format!("{title} has been failing, so its breaker is open"),
            ),
            Refusal::Overloaded => Failure::not_sent(
                Code::Overloaded,
                format!("{title} has reached its limit of requests in flight"),
            ),
        }
    }
}

/// Classifies a result for the breaker. Only 502, 503 and 504 count as failed replies. A failure that the caller or
/// a guard caused says nothing about the upstream.
fn classify(result: &Result<Response<Reply>, Failure>) -> Verdict {
    match result {
        Ok(reply) if matches!(reply.status().as_u16(), 502..=504) => Verdict::Failed,
        Ok(_) => Verdict::Healthy,
        Err(Failure { outcome: Outcome::NotSent, code: Code::Unreachable, .. }) => Verdict::Unreachable,
        Err(Failure { code: Code::ConnectionLost, .. }) => Verdict::ConnectionLost,
        Err(Failure { code: Code::BadReply | Code::Timeout, .. }) => Verdict::Failed,
        Err(_) => Verdict::Inconclusive,
    }
}
