//! The routes, services and policies that are in force. A reload replaces them all at once.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use arc_swap::ArcSwap;
use tokio::sync::Semaphore;

use super::destination::DestinationFactory;
use super::destination::services::{self, Service, Services};
use super::routing::Routes;
use crate::config::Config;
use crate::events::Events;
use crate::gossip::Membership;
use crate::mailbox::{Activation, Actor};

/// The routes and services of one version of the config. A request keeps the plan that it began with.
pub struct Plan {
    pub(super) routes: Routes,
    pub(super) services: Services,
}

impl Plan {
    /// Checks that a node could build its routes and services from this config.
    pub fn check(config: &Config) -> Result<()> {
        let factory = DestinationFactory::new(config, Events::default(), Semaphore::new(0).into());
        Self::new(config, &factory, &Services::new()).map(drop)
    }

    fn new(config: &Config, factory: &DestinationFactory, before: &Services) -> Result<Self> {
        let services = services::build(config, factory, before)?;
        let routes = Routes::new(config, &services);
        for (name, route) in &config.routes {
            let checked = route
                .release()
                .map_or(Ok(()), |(path, _)| routes.check_internal("on_release", &path.clone().into()));
            checked.map_err(|problem| anyhow!("in the route `{name}`, {}", problem.detail))?;
        }
        Ok(Self { routes, services })
    }
}

pub struct CurrentPlan {
    plan: ArcSwap<Plan>,
    factory: DestinationFactory,
    /// The handle through which a checksum of the routes is gossiped, so that `status` can show differing routes.
    membership: Membership,
}

impl CurrentPlan {
    pub fn new(config: &Config, factory: DestinationFactory, membership: Membership) -> Result<Arc<Self>> {
        let plan = ArcSwap::from_pointee(Plan::new(config, &factory, &Services::new())?);
        let current = Self { plan, factory, membership };
        current.publish_checksum();
        Ok(current.into())
    }

    /// Replaces the routes, services and policies. After an error nothing has changed.
    pub fn reload(&self, config: &Config) -> Result<()> {
        self.plan.store(Plan::new(config, &self.factory, &self.get().services)?.into());
        self.publish_checksum();
        Ok(())
    }

    pub fn service(&self, name: &str) -> Option<Arc<Service>> {
        self.plan.load().services.get(name).cloned()
    }

    pub(super) fn activation_of(&self, actor: &Actor) -> Option<Activation> {
        self.plan.load().routes.activation_of(actor)
    }

    pub fn has_route_to_service(&self) -> bool {
        self.plan.load().routes.has_service_route
    }

    pub(super) fn get(&self) -> Arc<Plan> {
        self.plan.load_full()
    }

    fn publish_checksum(&self) {
        let checksum = self.get().routes.checksum();
        self.membership.update_profile(move |me| me.routes_checksum = checksum);
    }
}
