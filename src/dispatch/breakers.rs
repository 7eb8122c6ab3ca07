//! Reports this node's circuit breakers: one for its app, one for each peer and one for each service.

use std::sync::Arc;
use std::time::Duration;

use super::destination::directory::Directory;
use super::destination::{BreakerStatus, Destination};
use super::plan::CurrentPlan;
use crate::process::spawn_forever;
use crate::runtime::{self, Handle};
use crate::telemetry::Metrics;

/// How often the breakers are read, so that a change to half-open is announced even when there is no traffic.
const READ_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Breakers {
    directory: Arc<Directory>,
    plan: Arc<CurrentPlan>,
}

impl Breakers {
    pub fn start(directory: Arc<Directory>, plan: Arc<CurrentPlan>, metrics: &Metrics) -> Self {
        let breakers = Self { directory, plan };
        breakers.register_metric(
            metrics,
            "breaker_state",
            "0 when closed, 1 when half-open and 2 when open",
            |to| to.guard.read().state as i64,
        );
        breakers.register_metric(
            metrics,
            "upstream_in_flight",
            "Requests whose replies have not begun",
            |to| to.guard.in_flight() as i64,
        );
        spawn_forever(&Handle::current(), "watching the breakers", breakers.clone().keep_reading());
        breakers
    }

    /// The state of every breaker, sorted by id.
    pub fn statuses(&self) -> Vec<BreakerStatus> {
        let status = |to: &Arc<Destination>| BreakerStatus::new(to.kind, &to.name, to.guard.read());
        let mut breakers: Vec<_> = self.destinations().iter().map(status).collect();
        breakers.sort_by(|a, b| a.id.cmp(&b.id));
        breakers
    }

    fn destinations(&self) -> Vec<Arc<Destination>> {
        let plan = self.plan.get();
        let services = plan.services.values().map(|service| &service.destination);
        self.directory.topology().destinations().chain(services).cloned().collect()
    }

    fn register_metric(
        &self,
        metrics: &Metrics,
        name: &'static str,
        help: &'static str,
        read: fn(&Destination) -> i64,
    ) {
        let breakers = self.clone();
        let sample = move |to: &Arc<Destination>| {
            (vec![("kind", to.kind.to_string()), ("name", to.name.to_string())], read(to))
        };
        metrics.register_reader(name, help, move || breakers.destinations().iter().map(sample).collect());
    }

    async fn keep_reading(self) {
        loop {
            runtime::sleep(READ_INTERVAL).await;
            for destination in self.destinations().iter().filter(|destination| !destination.guard.is_calm()) {
                destination.guard.read();
            }
        }
    }
}
