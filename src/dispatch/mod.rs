//! The one way to call an app or a service: find the route, the key and its owner, and keep trying for
//! as long as that is safe.
//!
//! Only the first node chooses and retries. A node that is forwarded a request gives it to its own app
//! once, whatever its ring says, so attempts never multiply and no request can loop.

mod app_errors;
mod attempts;
mod destination;
mod forwarded;
mod holder;
mod own_calls;
mod routing;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
pub use app_errors::AppErrors;
use arc_swap::ArcSwap;
use attempts::{Attempts, Target};
pub use destination::BreakerStatus;
pub use destination::directory::Directory;
pub use destination::report::MemberStatus;
use destination::report::Reporter;
pub use destination::services::Service;
use destination::services::Services;
pub use destination::topology::Topology;
use destination::{Admission, Destination, DestinationFactory, Kind};
use futures_util::FutureExt;
use holder::copies::Copies;
use holder::forwarding::Tickets;
use http::Response;
use http::header::SET_COOKIE;
pub use own_calls::{Addressee, describe_reply, parse_path};
#[cfg(any(test, fuzzing))]
pub use routing::fuzz;
pub use routing::key;
use routing::table::RoutePolicy;
use routing::{Routes, Routing};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::config::{Config, Limits, Name};
use crate::events::Events;
use crate::gossip::Membership;
use crate::idempotency;
use crate::idempotency::Scope;
use crate::mailbox::Mailboxes;
use crate::peer::Links;
use crate::problem::{Code, Problem};
use crate::process::spawn_forever;
use crate::proxy::{Failure, Outbound, Reply, Upstream};
use crate::resilience::{BodyMemory, Budget};
use crate::role::Roles;
use crate::session::Lease;
use crate::store::Store;
use crate::telemetry::{Counters, Metrics};

/// How often breakers are read, so that one that turns half-open is announced even with no traffic.
const BREAKER_TICK: Duration = Duration::from_millis(500);

pub struct Dispatcher {
    pub directory: Arc<Directory>,
    pub membership: Membership,
    pub roles: Arc<Roles>,
    pub mailboxes: Arc<Mailboxes>,
    pub store: Store,
    pub lease: Lease,
    pub body_memory: Arc<BodyMemory>,
    pub app_errors: Arc<AppErrors>,
    turn_limit: Duration,
    tickets: Tickets,
    copies: Copies,
    leader_wait: Duration,
    plan: ArcSwap<Plan>,
    factory: DestinationFactory,
    budget: Budget,
    limits: Limits,
    retries: Counters,
    ending_streams: CancellationToken,
}

/// What a dispatcher is built on.
pub struct Dependencies {
    pub membership: Membership,
    pub links: Arc<Links>,
    pub store: Store,
    pub lease: Lease,
    pub roles: Arc<Roles>,
    /// For connections to upstreams.
    pub descriptors: Arc<Semaphore>,
}

/// What a reload replaces, as one. A request keeps the plan that it began with.
pub struct Plan {
    routes: Routes,
    services: Services,
}

impl Plan {
    /// Fails as a node would on this config.
    pub fn check(config: &Config) -> Result<()> {
        let factory = DestinationFactory::new(config, Events::default(), Semaphore::new(0).into());
        Self::new(config, &factory, &Services::new()).map(drop)
    }

    fn new(config: &Config, factory: &DestinationFactory, before: &Services) -> Result<Self> {
        let services = destination::services::build(config, factory, before)?;
        Ok(Self { routes: Routes::new(config, &services), services })
    }
}

impl Dispatcher {
    /// Starts to follow the membership.
    pub fn start(
        me: &Name,
        config: &Config,
        Dependencies { membership, links, store, lease, roles, descriptors }: Dependencies,
        events: Events,
        metrics: &Metrics,
    ) -> Result<Arc<Self>> {
        let factory = DestinationFactory::new(config, events.clone(), descriptors);
        let directory = Directory::new(me.clone(), factory.app(me, &config.app), factory.clone(), links);
        let dispatcher = Arc::new(Self {
            plan: ArcSwap::from_pointee(Plan::new(config, &factory, &Services::new())?),
            directory,
            mailboxes: Mailboxes::start(me, config.actors.mailbox_size, &store, &lease, membership.view()),
            store,
            lease,
            body_memory: BodyMemory::new(config.limits.body_memory),
            tickets: Tickets::default(),
            turn_limit: config.actors.turn_limit,
            app_errors: AppErrors::new(membership.clone()).into(),
            membership,
            roles,
            copies: Copies::new(events.clone(), metrics),
            leader_wait: config.store.leader_wait,
            factory,
            budget: Budget::new(config.retry_budget),
            limits: config.limits,
            retries: metrics.register(
                "retries",
                "Further tries of a request, and those that the budget refused",
                Counters::default(),
            ),
            ending_streams: CancellationToken::new(),
        });
        dispatcher.publish_routes();
        let mailboxes = dispatcher.mailboxes.clone();
        metrics.register_reader("mailboxes", "Actors with a turn running or waiting", move || {
            vec![(Vec::new(), mailboxes.count() as i64)]
        });
        destination::report::register_upstreams(&dispatcher, metrics);
        let memory = dispatcher.body_memory.clone();
        metrics.register_reader("body_memory_bytes", "What bodies take of `limits.body_memory`", move || {
            vec![(Vec::new(), memory.used() as i64)]
        });
        let following =
            dispatcher.directory.clone().follow(dispatcher.membership.view(), Reporter::new(events, metrics));
        spawn_forever(&Handle::current(), "following the members", following);
        spawn_forever(&Handle::current(), "watching the breakers", dispatcher.clone().watch_breakers());
        Ok(dispatcher)
    }

    /// Takes on new routes, services and policies. After an error nothing has changed.
    pub fn reload(&self, config: &Config) -> Result<()> {
        self.plan.store(Plan::new(config, &self.factory, &self.plan.load().services)?.into());
        self.publish_routes();
        Ok(())
    }

    pub fn app(&self) -> Option<&Arc<Upstream>> {
        self.directory.app.as_ref().map(|app| &app.upstream)
    }

    pub fn service(&self, name: &str) -> Option<Arc<Service>> {
        self.plan.load().services.get(name).cloned()
    }

    /// Sorted by id.
    pub fn breakers(&self) -> Vec<BreakerStatus> {
        let status = |to: &Arc<Destination>| BreakerStatus::new(to.kind, &to.name, to.guard.read());
        let mut breakers: Vec<_> = self.destinations().iter().map(status).collect();
        breakers.sort_by(|a, b| a.id.cmp(&b.id));
        breakers
    }

    /// Whether there is any app or service that a request could be sent to.
    pub fn can_serve(&self) -> bool {
        !self.directory.topology().ring.members().is_empty()
            || (self.app().is_none() && self.plan.load().routes.lead_to_a_service)
    }

    /// Cuts every WebSocket and event stream, so that their clients reconnect elsewhere.
    pub fn end_streams(&self) {
        self.ending_streams.cancel();
    }

    /// Sends a caller's request where its route says.
    pub async fn dispatch(self: &Arc<Self>, request: &mut Outbound) -> Result<Response<Reply>, Problem> {
        let plan = self.plan.load_full();
        let routing = plan.routes.resolve(&request.method, &request.target, &request.headers)?;
        if routing.needs_affinity {
            return Box::pin(self.dispatch_with_new_affinity(request)).await;
        }
        if let Some(scope) = &routing.scope
            && let Some(key) = scope.key_of(request)?
        {
            return Box::pin(self.dispatch_once(plan.clone(), scope, routing.route_policy, key, request))
                .await;
        }
        self.reserve_memory(request, routing.route_policy, self.limits.replay_size).await?;
        Ok(self.follow(&routing, request).await?)
    }

    async fn dispatch_with_new_affinity(
        self: &Arc<Self>,
        request: &mut Outbound,
    ) -> Result<Response<Reply>, Problem> {
        let set_cookie = routing::affinity::assign(&mut request.headers);
        let mut reply = self.dispatch(request).await?;
        reply.headers_mut().append(SET_COOKIE, set_cookie);
        Ok(reply)
    }

    /// Charges the request's body to its route. Up to `keep_limit` bytes of the body may be kept.
    async fn reserve_memory(
        &self,
        request: &Outbound,
        route_policy: &RoutePolicy,
        keep_limit: usize,
    ) -> Result<(), Failure> {
        if !request.body.needs_memory() {
            return Ok(());
        }
        Box::pin(request.reserve_memory(self.body_memory.account(&route_policy.memory), keep_limit)).await
    }

    async fn dispatch_once(
        self: &Arc<Self>,
        plan: Arc<Plan>,
        scope: &Scope<'_>,
        route_policy: &RoutePolicy,
        key: String,
        request: &Outbound,
    ) -> Result<Response<Reply>, Problem> {
        self.reserve_memory(request, route_policy, idempotency::MAX_REQUEST_SIZE).await?;
        let find =
            |source| routing::key::at(source, &request.target, &request.headers).map(Vec::from).collect();
        let keyed = scope.read_request(request, scope.settings.caller.0.as_ref().map(find)).await?;
        let (dispatcher, mut request) = (self.clone(), request.duplicate());
        request.is_keyed = true;
        let _while_the_caller_waits = request.abandoned.get_or_insert_default().clone().drop_guard();
        // This may outlive the caller, and the routing that was borrowed for it.
        let send = async move {
            dispatcher
                .follow(
                    &plan.routes.resolve(&request.method, &request.target, &request.headers)?,
                    &mut request,
                )
                .await
        };
        scope
            .run_once(
                key,
                keyed,
                &self.store,
                &self.lease,
                self.body_memory.account(&route_policy.memory),
                send,
            )
            .await
    }

    async fn follow(
        &self,
        routing: &Routing<'_>,
        request: &mut Outbound,
    ) -> Result<Response<Reply>, Failure> {
        if let Some(service) = routing.service {
            let whole_target = request.target.to_string();
            service.address(request, &whole_target)?;
        }
        if routing.actor.is_some() && request.asks_for_upgrade() {
            let detail = "an actor route takes no WebSocket, which would hold its key; use a sticky route";
            return Err(Failure::not_sent(Code::BadRequest, detail));
        }
        self.send(request, Target::from(routing), routing.route_policy).await
    }

    /// Sends an app's request to `below`, a path and query under a service's URL.
    pub async fn call(
        &self,
        service: &Service,
        below: &str,
        request: &mut Outbound,
    ) -> Result<Response<Reply>, Problem> {
        service.address(request, below)?;
        self.reserve_memory(request, &service.route_policy, self.limits.replay_size).await?;
        Ok(self.send(request, Target::Service(service), &service.route_policy).await?)
    }

    async fn send(
        &self,
        request: &mut Outbound,
        target: Target<'_>,
        route_policy: &RoutePolicy,
    ) -> Result<Response<Reply>, Failure> {
        request.keep_body(self.limits.replay_size);
        let (mut reply, holder) = Attempts::new(self, &mut *request, target, route_policy).run().await?;
        if Reply::is_endless(&reply, request) {
            let (moved, ending) =
                (self.directory.moved_from(&holder.name, target.key()), self.ending_streams.child_token());
            Reply::flow_until(&mut reply, request, ending.run_until_cancelled_owned(moved).map(drop));
        }
        Ok(reply)
    }

    fn destinations(&self) -> Vec<Arc<Destination>> {
        let (topology, plan) = (self.directory.topology(), self.plan.load());
        topology
            .destinations()
            .chain(plan.services.values().map(|service| &service.destination))
            .cloned()
            .collect()
    }

    fn publish_routes(&self) {
        let checksum = self.plan.load().routes.checksum();
        self.membership.describe(move |me| me.routes_checksum = checksum);
    }

    fn count_retry(&self, kind: &'static str) {
        self.retries.get_or_create(&[("kind", kind)]).inc();
    }

    async fn watch_breakers(self: Arc<Self>) {
        loop {
            tokio::time::sleep(BREAKER_TICK).await;
            for destination in self.destinations().iter().filter(|destination| !destination.guard.is_calm()) {
                destination.guard.read();
            }
        }
    }
}
