//! The routing table, which matches a path to a route.
//!
//! Segments are compared from left to right. A literal beats a parameter, and then the longer route wins. An
//! internal route overrides that order: it beats every route except those whose paths extend its own. For example,
//! `/internal` beats `/{tenant}/reports`, but not `/internal/hooks`.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::json;

use super::path::Segment;
use crate::config::{self, Config, Idempotency, KeySource, Mode, Name, PRIMARY, fold_case};
use crate::dispatch::destination::services::{Service, Services};
use crate::dispatch::route_policy::RoutePolicy;
use crate::mailbox::ReleasePolicy;
use crate::ring::fingerprint32;

#[derive(Default)]
pub struct Table {
    root: Branch,
    internal: Vec<Arc<Route>>,
    pub checksum: u32,
}

pub struct Route {
    /// The path's segments: the text of each literal, and `None` for each parameter.
    shape: Vec<Option<String>>,
    pub key: Option<KeySource>,
    /// The index of the segment that holds the key, if the key is in the path.
    pub key_segment: Option<usize>,
    pub is_internal: bool,
    pub route_policy: RoutePolicy,
    pub service: Option<Arc<Service>>,
    /// The role, if this is a leader route.
    pub role: Option<String>,
    /// The actor's name, if this is an actor route.
    pub actor: Option<Name>,
    /// Whether the actor's requests on this route take no turn.
    pub is_concurrent: bool,
    /// How the keys of this sticky route are released, if it has `on_release`.
    pub release: Option<Arc<ReleasePolicy>>,
    /// The route's name and its idempotency settings, if the route honours `Idempotency-Key`.
    pub idempotency: Option<(Name, Idempotency)>,
}

/// A node in the trie of path segments.
#[derive(Default)]
struct Branch {
    literals: BTreeMap<Vec<u8>, Branch>,
    parameter: Option<Box<Branch>>,
    route: Option<Arc<Route>>,
}

impl Table {
    pub fn new(config: &Config, services: &Services) -> Self {
        let mut table = Self::default();
        for (name, route) in &config.routes {
            table.add(Route::new(name, route, config, services));
        }
        table.add(Route::internal(config));
        table
    }

    /// Adds a route, unless the table already has a route with the same shape.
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

    pub fn find(&self, segments: &[Segment<'_>]) -> Option<&Route> {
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
    fn new(name: &Name, route: &config::Route, config: &Config, services: &Services) -> Self {
        let path = route.path.get_ref();
        let key = route.key.as_ref().map(|key| key.get_ref().clone());
        let service = route.service.as_ref().and_then(|name| services.get(name.get_ref())).cloned();
        let internal = Self::internal(config);
        let inherited = service.as_ref().map_or(&internal.route_policy, |service| &service.route_policy);
        let policy =
            route.policy.as_ref().map_or_else(|| inherited.policy.clone(), |name| config.policy(Some(name)));
        let role = route.role.as_ref().map_or(PRIMARY, |role| role.get_ref().as_str());
        Self {
            shape: path.shape(),
            key_segment: if let Some(KeySource::Path(name)) = &key { path.position_of(name) } else { None },
            key,
            is_internal: route.internal.unwrap_or(path.shape() == internal.shape),
            route_policy: RoutePolicy::new(policy, route.dedupes || inherited.dedupes),
            service,
            role: (route.mode == Mode::Leader).then(|| role.into()),
            actor: route.actor_name(name).cloned(),
            is_concurrent: route.concurrent.as_ref().is_some_and(|concurrent| *concurrent.get_ref()),
            release: release_policy(name, route).filter(|_| route.mode == Mode::Sticky),
            idempotency: route.idempotency.clone().map(|settings| (name.clone(), settings)),
        }
    }

    /// Returns the built-in route for `/internal`.
    fn internal(config: &Config) -> Self {
        Self {
            shape: vec![Some("internal".into())],
            key: None,
            key_segment: None,
            is_internal: true,
            route_policy: RoutePolicy::usual(config),
            service: None,
            role: None,
            actor: None,
            is_concurrent: false,
            release: None,
            idempotency: None,
        }
    }

    fn fingerprint(&self) -> u32 {
        let key = match &self.key {
            Some(KeySource::Path(_)) | None => json!(self.key_segment),
            Some(KeySource::Header(name)) => json!({ "header": name.as_str() }),
            Some(KeySource::Query(name)) => json!({ "query": name }),
            Some(KeySource::Cookie(name)) => json!({ "cookie": name }),
            Some(KeySource::Affinity) => json!("affinity"),
        };
        let service = self.service.as_ref().map(|service| &service.destination.name);
        let behaviour = json!([
            self.shape,
            key,
            self.is_internal,
            self.route_policy.dedupes,
            service,
            self.role,
            self.actor,
            self.is_concurrent,
            self.idempotency.as_ref().map(|(name, _)| name)
        ]);
        fingerprint32(behaviour.to_string().as_bytes())
    }

    fn matches(&self, segments: &[Segment<'_>]) -> bool {
        let fits = |(part, segment): (&Option<String>, _)| {
            part.as_ref().is_none_or(|text| folded(segment) == text.as_bytes())
        };
        self.shape.len() <= segments.len()
            && self.shape.iter().zip(segments.iter().map(|segment| &**segment)).all(fits)
    }

    /// Whether `other` is this route, or has a path that extends this route's path.
    fn covers(&self, other: &Self) -> bool {
        self.shape.len() <= other.shape.len()
            && self.shape.iter().zip(&other.shape).all(|(a, b)| a.is_none() || a == b)
    }
}

/// Returns how the route called `name` releases its keys, or those of its actor.
pub fn release_policy(name: &Name, route: &config::Route) -> Option<Arc<ReleasePolicy>> {
    let (path, idle_time) = route.release()?;
    Some(
        ReleasePolicy { name: route.actor_name(name).unwrap_or(name).clone(), path: path.clone(), idle_time }
            .into(),
    )
}

/// Folds a segment's case. Lower-case ASCII needs no allocation.
fn folded(segment: &[u8]) -> Cow<'_, [u8]> {
    if segment.iter().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase()) {
        return segment.into();
    }
    fold_case(&String::from_utf8_lossy(segment)).into_bytes().into()
}
