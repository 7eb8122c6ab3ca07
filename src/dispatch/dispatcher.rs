//! Handles the requests for which this node is the entry node: callers' requests, and the app's calls to services.

use std::sync::Arc;

use http::Response;
use http::header::{CACHE_CONTROL, HeaderValue, SET_COOKIE};

use super::attempts::{Sender, Target};
use super::destination::services::Service;
use super::plan::{CurrentPlan, Plan};
use super::route_policy::RoutePolicy;
use super::routing::{Routing, affinity, key};
use crate::idempotency::{self, IdempotencyKeys, RINGWAY_CLAIM, Scope};
use crate::problem::Problem;
use crate::proxy::{Failure, Outbound, Reply};
use crate::resilience::BodyMemory;

pub struct Dispatcher {
    plan: Arc<CurrentPlan>,
    sender: Arc<Sender>,
    idempotency_keys: IdempotencyKeys,
    body_memory: Arc<BodyMemory>,
    /// The setting `limits.replay_size`.
    replay_size: usize,
}

impl Dispatcher {
    pub fn new(
        plan: Arc<CurrentPlan>,
        sender: Arc<Sender>,
        idempotency_keys: IdempotencyKeys,
        body_memory: Arc<BodyMemory>,
        replay_size: usize,
    ) -> Arc<Self> {
        Arc::new(Self { plan, sender, idempotency_keys, body_memory, replay_size })
    }

    /// Sends a caller's request where its route says.
    pub async fn dispatch(&self, request: &mut Outbound) -> Result<Response<Reply>, Problem> {
        let plan = self.plan.get();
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
        routing.route_policy.reserve_memory(request, &self.body_memory, self.replay_size).await?;
        let target = target_of(&routing, request)?;
        let is_repeatable = routing.route_policy.dedupes || target.is_harmless_to_repeat(&request.method);
        Ok(self.sender.send(request, target, &routing.route_policy.policy, is_repeatable).await?)
    }

    /// Sends an app's request to `below`, a path and query under a service's URL.
    pub async fn call_service(
        &self,
        service: &Service,
        below: &str,
        request: &mut Outbound,
    ) -> Result<Response<Reply>, Problem> {
        service.address(request, below)?;
        let route_policy = &service.route_policy;
        route_policy.reserve_memory(request, &self.body_memory, self.replay_size).await?;
        let target = Target::Service(service);
        let is_repeatable = route_policy.dedupes || target.is_harmless_to_repeat(&request.method);
        Ok(self.sender.send(request, target, &route_policy.policy, is_repeatable).await?)
    }

    /// Gives the request a new affinity cookie, routes it by that cookie, and sets the cookie in the reply.
    async fn dispatch_with_new_affinity(&self, request: &mut Outbound) -> Result<Response<Reply>, Problem> {
        let set_cookie = affinity::assign(&mut request.headers);
        let mut reply = self.dispatch(request).await?;
        reply.headers_mut().append(SET_COOKIE, set_cookie);
        // A shared cache that stored this reply would give every visitor the same key.
        reply.headers_mut().append(CACHE_CONTROL, HeaderValue::from_static("private"));
        Ok(reply)
    }

    /// Sends a request that has an `Idempotency-Key`, unless that key has been used.
    async fn dispatch_once(
        &self,
        plan: Arc<Plan>,
        scope: &Scope<'_>,
        route_policy: &RoutePolicy,
        key: String,
        request: &Outbound,
    ) -> Result<Response<Reply>, Problem> {
        route_policy.reserve_memory(request, &self.body_memory, idempotency::MAX_REQUEST_SIZE).await?;
        let find = |source| key::at(source, &request.target, &request.headers).map(Vec::from).collect();
        let keyed = scope.read_request(request, scope.settings.caller.0.as_ref().map(find)).await?;
        let sender = self.sender.clone();
        let mut request = request.duplicate();
        let _while_the_caller_waits = request.abandoned.get_or_insert_default().clone().drop_guard();
        // This future may outlive the caller, so it cannot borrow the caller's routing.
        let send = async move |claim| {
            let routing = plan.routes.resolve(&request.method, &request.target, &request.headers)?;
            let target = target_of(&routing, &mut request)?;
            request.headers.extend(routing.actor.as_ref().map(|_| (RINGWAY_CLAIM, claim)));
            // The key promises one run, so not even an idempotent method makes the request repeatable.
            let is_repeatable = routing.route_policy.dedupes;
            sender.send(&mut request, target, &routing.route_policy.policy, is_repeatable).await
        };
        let memory = self.body_memory.account(&route_policy.memory);
        self.idempotency_keys.run_once(scope, key, keyed, memory, send).await
    }
}

/// Returns where a caller's request goes. A request for a service is also rewritten to that service's address.
fn target_of<'a>(routing: &'a Routing<'a>, request: &mut Outbound) -> Result<Target<'a>, Failure> {
    if let Some(service) = routing.service {
        let whole_target = request.target.to_string();
        service.address(request, &whole_target)?;
    }
    Ok(Target::from(routing))
}
