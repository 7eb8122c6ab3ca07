//! Resolves the seeds again and again, since the addresses behind a name change.

use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::net::lookup_host;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use super::View;
use crate::config::{DEFAULT_PEER_PORT, HostPort};
use crate::telemetry::Throttle;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
const PAUSE_WHILE_ALONE: Duration = Duration::from_millis(500);
const PAUSE: Duration = Duration::from_secs(5);

/// The addresses of each seed.
#[derive(Clone, Default)]
pub struct Seeds(Vec<Vec<SocketAddr>>);

impl Seeds {
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.0.iter().flatten().copied().collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }

    /// A name such as `localhost` also gives addresses of an IP version that this node does not use.
    pub fn have_all_answered(&self, me: SocketAddr, has_answered: impl Fn(SocketAddr) -> bool) -> bool {
        self.0.iter().all(|seed| {
            seed.iter().any(|at| has_answered(*at))
                && seed.iter().all(|at| at.is_ipv4() != me.is_ipv4() || has_answered(*at))
        })
    }
}

pub async fn keep_resolving(seeds: Vec<HostPort>, view: watch::Receiver<View>, driver: mpsc::Sender<Seeds>) {
    let warning = Throttle::default();
    loop {
        let found = join_all(seeds.iter().map(|seed| resolve(seed, &warning))).await;
        if driver.send(Seeds(found)).await.is_err() || seeds.is_empty() {
            return;
        }
        sleep(PAUSE_WHILE_ALONE).await;
        if view.borrow().members.iter().filter(|member| member.state.is_live()).count() > 1 {
            sleep(PAUSE - PAUSE_WHILE_ALONE).await;
        }
    }
}

async fn resolve(seed: &HostPort, warning: &Throttle) -> Vec<SocketAddr> {
    let lookup = lookup_host((seed.host.as_str(), seed.port.unwrap_or(DEFAULT_PEER_PORT)));
    match timeout(LOOKUP_TIMEOUT, lookup).await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
        Ok(addresses) => addresses.collect(),
        Err(error) => {
            if warning.allows() {
                tracing::warn!(%seed, %error, "cannot resolve a seed; will keep trying");
            }
            Vec::new()
        }
    }
}
