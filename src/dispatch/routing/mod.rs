//! Decides where a request goes, by its route and its key. A path is refused if apps could read it in ways that
//! would be routed differently.

pub mod affinity;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod key;
pub mod path;
pub mod table;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use http::header::ACCESS_CONTROL_REQUEST_METHOD;
use http::{HeaderMap, Method, Uri};

use super::destination::services::{Service, Services};
use crate::config::{Config, KeySource, Mode, Name};
use crate::idempotency::Scope;
use crate::mailbox::{Activation, Actor, ReleasePolicy};
use crate::problem::{Code, Problem};
use crate::proxy::headers::RINGWAY_KEY;
use crate::ring::Position;
use key::Key;
use path::Segment;
use table::{Route, Table, release_policy};

use super::route_policy::RoutePolicy;

pub struct Routes {
    table: Table,
    /// The policy for requests that match no route.
    pub default_policy: RoutePolicy,
    max_key_size: usize,
    /// Whether any route leads to an outside service.
    pub has_service_route: bool,
    /// How the keys of each actor with `on_release` are released.
    actor_releases: BTreeMap<Name, Arc<ReleasePolicy>>,
}

/// Where a request should go.
pub struct Routing<'a> {
    /// The key's position on the ring. It is `None` for a request with no key, which any app may serve.
    pub position: Option<Position>,
    pub service: Option<&'a Service>,
    pub role: Option<&'a str>,
    pub actor: Option<Actor>,
    /// Whether the route says that the actor's requests take no turn.
    pub is_concurrent: bool,
    /// The key, if it belongs to a sticky route with `on_release`.
    pub activation: Option<Activation>,
    pub route_policy: &'a RoutePolicy,
    /// The scope of the request's `Idempotency-Key`, if the route honours that header.
    pub scope: Option<Scope<'a>>,
    /// Whether the route has `key = "affinity"`, and the request does not yet have that cookie.
    pub needs_affinity: bool,
}

impl Routes {
    pub fn new(config: &Config, services: &Services) -> Self {
        Self {
            table: Table::new(config, services),
            default_policy: RoutePolicy::usual(config),
            max_key_size: config.limits.key_size,
            actor_releases: (config.routes.iter().filter(|(_, route)| route.mode == Mode::Actor))
                .filter_map(|(name, route)| release_policy(name, route))
                .map(|policy| (policy.name.clone(), policy))
                .collect(),
            has_service_route: config.routes.values().any(|route| route.service.is_some()),
        }
    }

    /// Returns a checksum that is equal on nodes that route every request alike, whatever their routes are named.
    pub fn checksum(&self) -> u32 {
        self.table.checksum
    }

    /// Returns the key that a request for this actor makes active, if the actor has `on_release`.
    pub fn activation_of(&self, actor: &Actor) -> Option<Activation> {
        Some(Activation { policy: self.actor_releases.get(&actor.name)?.clone(), key: actor.key.clone() })
    }

    /// Routes a request from outside. Internal routes refuse such a request.
    pub fn resolve(
        &self,
        method: &Method,
        target: &Uri,
        headers: &HeaderMap,
    ) -> Result<Routing<'_>, Problem> {
        let segments = path::segments(target.path());
        let route = self.table.find(&segments);
        if !path::is_plain(target.path()) || route.is_some_and(|route| route.is_internal) {
            self.check_readings(target.path(), route)?;
        }
        let key = self.key(route, &segments, target, headers);
        // A browser sends a CORS preflight without cookies or custom headers, so its key may be missing. A
        // preflight changes nothing in the app, so it needs no actor's turn.
        if method == Method::OPTIONS && headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD) {
            return Ok(Routing {
                actor: None,
                needs_affinity: false,
                ..self.routing(route, target, key.unwrap_or(None))?
            });
        }
        self.routing(route, target, key?)
    }

    /// Refuses a path that some app might read differently from Ringway, in any of these cases:
    ///
    /// - Reading `%2F` as a slash would change the route.
    /// - Any reading of the path is an internal route.
    /// - Another reading could bypass an actor's turn or an idempotency key.
    fn check_readings(&self, path: &str, route: Option<&Route>) -> Result<(), Problem> {
        let is_internal = |route: Option<&Route>| route.is_some_and(|route| route.is_internal);
        if !is_internal(route)
            && let Some(split_further) = path::segments_with_slashes_decoded(path)
            && self.table.find(&split_further).map(std::ptr::from_ref) != route.map(std::ptr::from_ref)
        {
            return Err(Code::AmbiguousPath
                .because("this path has one route if `%2F` is a slash, and another if it is not"));
        }
        if is_internal(route) || path::any_reading(path, |segments| is_internal(self.table.find(segments))) {
            return Err(
                Code::InternalRoute.because("this path is internal, and closed to callers of the gateway")
            );
        }
        let is_guarded = |route: Option<&Route>| {
            route.is_some_and(|route| route.actor.is_some() || route.idempotency.is_some())
        };
        let is_ambiguous = match is_guarded(route) {
            // Some apps read a backslash as a slash, and so would find another key.
            true => path.contains('\\'),
            false => path::any_reading(path, |segments| is_guarded(self.table.find(segments))),
        };
        if is_ambiguous {
            return Err(Code::AmbiguousPath
                .because("apps would differ on this path's actor or idempotency scope; spell it plainly"));
        }
        Ok(())
    }

    /// Routes a call that a queue or saga makes. `key` is used unless the route takes its key from the path or
    /// query.
    pub fn resolve_own(&self, target: &Uri, key: Option<&[u8]>) -> Result<Routing<'_>, Problem> {
        let segments = path::segments(target.path());
        let no_headers = HeaderMap::new();
        let route = self.find_own(target)?;
        let in_target = matches!(route.key, Some(KeySource::Path(_) | KeySource::Query(_)));
        let found = match key {
            Some(key) if !in_target => {
                Some(key::only([key.into()].into_iter(), &"given as `key`", self.max_key_size)?)
            }
            None if !in_target && route.actor.is_some() => {
                return Err(Code::BadKey.because("a call to an actor needs a `key`"));
            }
            None if !in_target => None,
            _ => self.key(Some(route), &segments, target, &no_headers)?,
        };
        self.routing(Some(route), target, found.filter(|_| route.role.is_none()))
    }

    /// Returns the actor and the role of this path's route. A request to the path must go through whichever is set.
    pub fn actor_and_role(&self, target: &Uri) -> Result<(Option<Name>, Option<String>), Problem> {
        self.find_own(target).map(|route| (route.actor.clone(), route.role.clone()))
    }

    /// Checks the path of a broadcast or a release, which must be internal and must belong to no actor or role.
    /// `field` names the user's setting in the error.
    pub fn check_internal(&self, field: &str, target: &Uri) -> Result<(), Problem> {
        match self.find_own(target)? {
            Route { is_internal: true, actor: None, role: None, .. } => Ok(()),
            _ => Err(Code::BadRequest.because(format!(
                "`{field}` must be an internal path that belongs to no actor or role, and {:?} is not; put it under `/internal`",
                target.path()
            ))),
        }
    }

    /// Finds the route for one of Ringway's own calls. The path must be unambiguous, and must have a route to the
    /// app.
    fn find_own(&self, target: &Uri) -> Result<&Route, Problem> {
        let path = target.path();
        let route = self.table.find(&path::segments(path));
        let is_another = |segments: &[Segment<'_>]| {
            self.table.find(segments).map(std::ptr::from_ref) != route.map(std::ptr::from_ref)
        };
        if path::has_parent_segment(path) || path::any_reading(path, is_another) {
            return Err(Code::AmbiguousPath
                .because(format!("apps would differ on where {path:?} leads; spell it plainly")));
        }
        route.filter(|route| route.service.is_none()).ok_or_else(|| {
            Code::BadRequest.because(format!(
                "an outsider could forge a call to {path:?}; put it under `/internal`, or under a route to the app that the config names"
            ))
        })
    }

    fn routing<'a>(
        &'a self,
        route: Option<&'a Route>,
        target: &Uri,
        key: Option<Key<'_>>,
    ) -> Result<Routing<'a>, Problem> {
        let actor =
            route.and_then(|route| Some(Actor { name: route.actor.clone()?, key: key.as_deref()?.into() }));
        if let Some((actor, index)) = actor.as_ref().zip(route.and_then(|route| route.key_segment))
            && path::segments_with_slashes_decoded(target.path())
                .is_some_and(|split| split.get(index).is_none_or(|other| **other != *actor.key))
        {
            return Err(Code::AmbiguousPath
                .because("this path has one actor if `%2F` is a slash, and another if it is not"));
        }
        let route_policy = route.map_or(&self.default_policy, |route| &route.route_policy);
        let has_affinity = route.is_some_and(|route| route.key == Some(KeySource::Affinity));
        Ok(Routing {
            needs_affinity: has_affinity && key.is_none(),
            activation: route.and_then(|route| {
                Some(Activation { policy: route.release.clone()?, key: key.as_deref()?.into() })
            }),
            position: key.as_ref().map(|key| Position::of(key)),
            scope: route.and_then(|route| route.idempotency.as_ref()).map(|(route, settings)| Scope {
                route,
                settings,
                dedupes: route_policy.dedupes,
                // An affinity cookie is left out. A caller whose first reply was lost has no cookie yet, so its
                // retry gets a different one.
                routing_key: key.filter(|_| !has_affinity).unwrap_or_default().into(),
            }),
            service: route.and_then(|route| route.service.as_deref()),
            role: route.and_then(|route| route.role.as_deref()),
            is_concurrent: route.is_some_and(|route| route.is_concurrent),
            route_policy,
            actor,
        })
    }

    /// Extracts the key from the place that the route names, or else from `Ringway-Key`.
    fn key<'a>(
        &'a self,
        route: Option<&'a Route>,
        segments: &'a [Segment<'_>],
        target: &'a Uri,
        headers: &'a HeaderMap,
    ) -> Result<Option<Key<'a>>, Problem> {
        let max_size = self.max_key_size;
        if route.is_some_and(|route| route.service.is_some() || route.role.is_some()) {
            return Ok(None);
        }
        let Some((route, source)) = route.and_then(|route| Some((route, route.key.as_ref()?))) else {
            let mut keys = key::in_header(headers, &RINGWAY_KEY).peekable();
            let needs_one = keys.peek().is_some() || route.is_some_and(|route| route.actor.is_some());
            return needs_one.then(|| key::only(keys, &"the header `Ringway-Key`", max_size)).transpose();
        };
        let in_path =
            route.key_segment.and_then(|index| segments.get(index)).map(|key| Cow::Borrowed(&**key));
        // A browser has no cookie on its first visit, and may have an empty one after it has logged out.
        let is_optional =
            route.actor.is_none() && matches!(source, KeySource::Cookie(_) | KeySource::Affinity);
        let found = in_path.into_iter().chain(key::at(source, target, headers));
        let mut keys = found.filter(|key| !(is_optional && key.is_empty())).peekable();
        (!is_optional || keys.peek().is_some()).then(|| key::only(keys, source, max_size)).transpose()
    }
}
