//! Outside services, which are the only addresses beyond the cluster that Ringway calls.
//!
//! A connection goes to the configured host whatever the request says, and no redirect is followed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use http::HeaderValue;
use http::header::{HOST, VIA};

use super::{Destination, DestinationFactory, Kind};
use crate::config::{self, Config, Name, ServiceUrl};
use crate::dispatch::route_policy::RoutePolicy;
use crate::dispatch::routing::path;
use crate::problem::{Code, Problem};
use crate::proxy::{Connector, Outbound, Upstream, headers};
use crate::resilience::Budget;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long an idle connection is kept. The time is short, because some servers close such a connection after 2 s.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
const OUR_VIA: &str = "1.1 ringway";
/// The most Ringway clusters that may forward one request. The count comes from `Via`.
const MAX_FORWARDS: usize = 8;

pub type Services = BTreeMap<Name, Arc<Service>>;

pub struct Service {
    pub route_policy: RoutePolicy,
    pub destination: Arc<Destination>,
    pub budget: Arc<Budget>,
    settings: config::Service,
    authorities: Vec<rustls::pki_types::CertificateDer<'static>>,
}

/// Builds the config's services. A service whose settings and certificates are the same as in `before` keeps its
/// connections, breaker and retry budget.
pub fn build(config: &Config, factory: &DestinationFactory, before: &Services) -> Result<Services> {
    let build_one = |name: &Name, settings: &config::Service| -> Result<Service> {
        let authorities = crate::proxy::authorities_of(settings)?;
        let unchanged =
            before.get(name).filter(|old| old.settings == *settings && old.authorities == authorities);
        let (destination, budget) = match unchanged {
            Some(old) => (old.destination.clone(), old.budget.clone()),
            None => {
                let connector = Connector::service(settings, &authorities)?;
                let upstream = Upstream::new(
                    format!("the service {name}"),
                    connector,
                    CONNECT_TIMEOUT,
                    IDLE_TIMEOUT,
                    factory.limits,
                    factory.descriptors.clone(),
                );
                let breaker = settings.breaker.unwrap_or(factory.breaker);
                let overload = settings.overload.unwrap_or(factory.overload);
                let factory = DestinationFactory { breaker, overload, ..factory.clone() };
                let destination = factory.destination(Kind::Service, name, upstream);
                (destination.into(), Budget::new(config.retry_budget).into())
            }
        };
        let route_policy = RoutePolicy::new(config.policy(settings.policy.as_ref()), settings.dedupes);
        Ok(Service { route_policy, destination, budget, settings: settings.clone(), authorities })
    };
    let entry = |(name, settings): (&Name, _)| {
        let service = build_one(name, settings).with_context(|| format!("the service `{name}`"))?;
        Ok((name.clone(), service.into()))
    };
    config.services.iter().map(entry).collect()
}

impl Service {
    pub fn url(&self) -> &ServiceUrl {
        &self.settings.url
    }

    /// Points the request at `below`, a path and query under the service's URL.
    pub fn address(&self, request: &mut Outbound, below: &str) -> Result<(), Problem> {
        if path::has_parent_segment(below.split('?').next().unwrap_or_default()) {
            return Err(Code::AmbiguousPath
                .because("a path to a service may have no `..` segment, however it is spelled"));
        }
        let forwards =
            headers::elements(&request.headers, &VIA).filter(|hop| *hop == OUR_VIA.as_bytes()).count();
        if forwards >= MAX_FORWARDS {
            return Err(Code::Loop.because(format!(
                "{MAX_FORWARDS} clusters have forwarded this request; check their routes for a cycle"
            )));
        }
        let ServiceUrl { address, path, .. } = self.url();
        let root = if path.is_empty() && !below.starts_with('/') { "/" } else { path };
        let target = format!("{root}{below}")
            .parse()
            .ok()
            .filter(|_| below.is_empty() || below.starts_with(['/', '?']));
        request.target = target
            .ok_or_else(|| Code::BadRequest.because("the target is not a path that a service can be sent"))?;
        request.headers.insert(HOST, HeaderValue::try_from(address.to_string()).expect("a checked address"));
        request.headers.append(VIA, HeaderValue::from_static(OUR_VIA));
        Ok(())
    }
}
