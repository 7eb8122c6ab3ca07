//! Finds a request's route, and from it the key.
//!
//! An internal route beats every route that is not written below it. Otherwise, from left to right, a
//! literal beats a parameter, and then the longer route wins.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use http::{HeaderMap, Uri};
use serde_json::json;

use super::key::Key;
use super::path::{self, Segment};
use super::{Service, Services, key};
use crate::config::{Config, Idempotency, KeySource, Mode, Name, PRIMARY, Policy, fold_case};
use crate::idempotency::Scope;
use crate::mailbox::Actor;
use crate::problem::{Code, Problem};
use crate::proxy::headers::RINGWAY_KEY;
use crate::ring::{Position, fingerprint32};

pub struct Routes {
    root: Branch,
    internal: Vec<Arc<Route>>,
    /// For requests that match no route.
    default_terms: Terms,
    max_key_size: usize,
    checksum: u32,
    pub lead_to_a_service: bool,
}

/// How a request may be retried.
pub struct Terms {
    pub policy: Policy,
    pub dedupes: bool,
}

struct Route {
    /// The literals in place, with `None` for each parameter.
    shape: Vec<Option<String>>,
    key: Option<KeySource>,
    /// Where the key is, if it is in the path.
    key_segment: Option<usize>,
    is_internal: bool,
    terms: Terms,
    service: Option<Arc<Service>>,
    /// For a leader route.
    role: Option<String>,
    /// For an actor route.
    actor: Option<Name>,
    /// With the route's name.
    idempotency: Option<(Name, Idempotency)>,
}

#[derive(Default)]
struct Branch {
    literals: BTreeMap<Vec<u8>, Branch>,
    parameter: Option<Box<Branch>>,
    route: Option<Arc<Route>>,
}

/// Where a request should go.
pub struct Routing<'a> {
    /// `None` for a request with no key, which any app may serve.
    pub position: Option<Position>,
    pub service: Option<&'a Service>,
    pub role: Option<&'a str>,
    pub actor: Option<Actor>,
    pub terms: &'a Terms,
    /// On a route that honours `Idempotency-Key`.
    pub scope: Option<Scope<'a>>,
}

impl Routes {
    pub fn new(config: &Config, services: &Services) -> Self {
        let default_terms = || Terms { policy: config.policy(None), dedupes: false };
        let internal = Route {
            shape: vec![Some("internal".into())],
            key: None,
            key_segment: None,
            is_internal: true,
            terms: default_terms(),
            service: None,
            role: None,
            actor: None,
            idempotency: None,
        };
        let mut routes = Self {
            root: Branch::default(),
            internal: Vec::new(),
            default_terms: default_terms(),
            max_key_size: config.limits.key_size,
            checksum: 0,
            lead_to_a_service: config.routes.values().any(|route| route.service.is_some()),
        };
        for (name, route) in &config.routes {
            let (path, key) = (route.path.get_ref(), route.key.as_ref().map(|key| key.get_ref().clone()));
            let key_segment =
                if let Some(KeySource::Path(name)) = &key { path.position_of(name) } else { None };
            let is_internal = route.internal.unwrap_or(path.shape() == internal.shape);
            let service = route.service.as_ref().and_then(|name| services.get(name.get_ref())).cloned();
            let inherited = service.as_ref().map_or(&routes.default_terms, |service| &service.terms);
            let policy = route
                .policy
                .as_ref()
                .map_or_else(|| inherited.policy.clone(), |name| config.policy(Some(name)));
            let terms = Terms { policy, dedupes: route.dedupes || inherited.dedupes };
            let role = (route.mode == Mode::Leader)
                .then(|| route.role.as_ref().map_or(PRIMARY, |role| role.get_ref().as_str()).into());
            let actor = (route.mode == Mode::Actor)
                .then(|| route.actor.as_ref().map_or(name, |actor| actor.get_ref()).clone());
            routes.add(Route {
                shape: path.shape(),
                key,
                key_segment,
                is_internal,
                terms,
                service,
                role,
                actor,
                idempotency: route.idempotency.clone().map(|settings| (name.clone(), settings)),
            });
        }
        routes.add(internal);
        routes
    }

    /// Equal on nodes that send every request to the same place, whatever their routes are named.
    pub fn checksum(&self) -> u32 {
        self.checksum
    }

    /// Routes a request from outside, to which internal routes are closed.
    pub fn resolve(&self, target: &Uri, headers: &HeaderMap) -> Result<Routing<'_>, Problem> {
        let segments = path::segments(target.path());
        let route = self.find(&segments);
        let is_internal = |route: Option<&Route>| route.is_some_and(|route| route.is_internal);
        if !is_internal(route)
            && let Some(split_further) = path::segments_with_slashes_decoded(target.path())
            && self.find(&split_further).map(std::ptr::from_ref) != route.map(std::ptr::from_ref)
        {
            return Err(Code::AmbiguousPath
                .because("this path has one route if `%2F` is a slash, and another if it is not"));
        }
        if is_internal(route) || path::any_reading(target.path(), |segments| is_internal(self.find(segments)))
        {
            return Err(
                Code::InternalRoute.because("this path is internal, and closed to callers of the gateway")
            );
        }
        let is_guarded = |route: Option<&Route>| {
            route.is_some_and(|route| route.actor.is_some() || route.idempotency.is_some())
        };
        let is_ambiguous = match is_guarded(route) {
            // Some apps read a backslash as a slash, and so would find another key.
            true => target.path().contains('\\'),
            false => path::any_reading(target.path(), |segments| is_guarded(self.find(segments))),
        };
        if is_ambiguous {
            return Err(Code::AmbiguousPath
                .because("apps would differ on this path's actor or idempotency scope; spell it plainly"));
        }
        self.routing(route, target, self.key(route, &segments, target, headers)?)
    }

    /// Routes a call that a queue or saga makes. `key` counts unless the route finds one in the target.
    pub fn resolve_own(&self, target: &Uri, key: Option<&[u8]>) -> Result<Routing<'_>, Problem> {
        let (segments, no_headers) = (path::segments(target.path()), HeaderMap::new());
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

    /// The actor or role whose turn any request to this path must wait for.
    pub fn guardians(&self, target: &Uri) -> Result<(Option<Name>, Option<String>), Problem> {
        self.find_own(target).map(|route| (route.actor.clone(), route.role.clone()))
    }

    fn find_own(&self, target: &Uri) -> Result<&Route, Problem> {
        let (path, route) = (target.path(), self.find(&path::segments(target.path())));
        let is_another = |segments: &[Segment<'_>]| {
            self.find(segments).map(std::ptr::from_ref) != route.map(std::ptr::from_ref)
        };
        if path::could_climb(path) || path::any_reading(path, is_another) {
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
        let terms = route.map_or(&self.default_terms, |route| &route.terms);
        Ok(Routing {
            position: key.as_ref().map(|key| Position::of(key)),
            scope: route.and_then(|route| route.idempotency.as_ref()).map(|(route, settings)| Scope {
                route,
                settings,
                dedupes: terms.dedupes,
                routing_key: key.unwrap_or_default().into(),
            }),
            service: route.and_then(|route| route.service.as_deref()),
            role: route.and_then(|route| route.role.as_deref()),
            terms,
            actor,
        })
    }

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
        match source {
            KeySource::Path(_) => {
                let segment = route.key_segment.and_then(|index| segments.get(index));
                key::only(segment.map(|segment| Cow::Borrowed(&**segment)).into_iter(), source, max_size)
            }
            KeySource::Header(name) => key::only(key::in_header(headers, name), source, max_size),
            KeySource::Query(name) => key::only(key::in_query(target.query(), name), source, max_size),
            KeySource::Cookie(name) => key::only(key::in_cookies(headers, name), source, max_size),
        }
        .map(Some)
    }

    /// Of two routes with one shape, the first stays.
    fn add(&mut self, route: Route) {
        let branch = route.shape.iter().fold(&mut self.root, |branch, part| match part {
            Some(literal) => branch.literals.entry(literal.clone().into()).or_default(),
            None => branch.parameter.get_or_insert_default(),
        });
        if branch.route.is_none() {
            let route = branch.route.insert(route.into());
            self.checksum ^= route.fingerprint();
            self.internal.extend(route.is_internal.then(|| route.clone()));
        }
    }

    fn find(&self, segments: &[Segment<'_>]) -> Option<&Route> {
        let internal: Vec<&Route> =
            self.internal.iter().filter(|route| route.matches(segments)).map(Arc::as_ref).collect();
        let is_unbeaten = |route: &Route| internal.iter().all(|internal| internal.covers(route));
        self.root.find(segments, &is_unbeaten).or(internal.first().copied())
    }
}

impl Branch {
    fn find(&self, segments: &[Segment<'_>], is_eligible: &impl Fn(&Route) -> bool) -> Option<&Route> {
        let deeper = segments.split_first().and_then(|(first, rest)| {
            let literal = if self.literals.is_empty() { None } else { self.literals.get(&*folded(first)) };
            literal
                .into_iter()
                .chain(self.parameter.as_deref())
                .find_map(|branch| branch.find(rest, is_eligible))
        });
        deeper.or_else(|| self.route.as_deref().filter(|route| is_eligible(route)))
    }
}

impl Route {
    fn fingerprint(&self) -> u32 {
        let key = match &self.key {
            Some(KeySource::Path(_)) | None => json!(self.key_segment),
            Some(KeySource::Header(name)) => json!({ "header": name.as_str() }),
            Some(KeySource::Query(name)) => json!({ "query": name }),
            Some(KeySource::Cookie(name)) => json!({ "cookie": name }),
        };
        let service = self.service.as_ref().map(|service| &service.destination.name);
        fingerprint32(
            json!([
                self.shape,
                key,
                self.is_internal,
                self.terms.dedupes,
                service,
                self.role,
                self.actor,
                self.idempotency.as_ref().map(|(name, _)| name)
            ])
            .to_string()
            .as_bytes(),
        )
    }

    fn matches(&self, segments: &[Segment<'_>]) -> bool {
        let fits = |(part, segment): (&Option<String>, _)| {
            part.as_ref().is_none_or(|text| folded(segment) == text.as_bytes())
        };
        self.shape.len() <= segments.len()
            && self.shape.iter().zip(segments.iter().map(|segment| &**segment)).all(fits)
    }

    /// Whether `other` is this route, or is written below it.
    fn covers(&self, other: &Self) -> bool {
        self.shape.len() <= other.shape.len()
            && self.shape.iter().zip(&other.shape).all(|(a, b)| a.is_none() || a == b)
    }
}

fn folded(segment: &[u8]) -> Cow<'_, [u8]> {
    if segment.iter().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase()) {
        return segment.into();
    }
    fold_case(&String::from_utf8_lossy(segment)).into_bytes().into()
}
