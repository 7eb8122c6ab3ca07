//! Resolves the seeds periodically, because the addresses behind a DNS name change.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::{mpsc, watch};

use super::View;
use crate::config::{DEFAULT_PEER_PORT, HostPort};
use crate::runtime::net::lookup_host;
use crate::runtime::{sleep, timeout};
use crate::telemetry::Throttle;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
/// The time between lookups while this node is the only live member.
const INTERVAL_WHILE_ALONE: Duration = Duration::from_millis(500);
/// The time between lookups once this node knows another live member.
const INTERVAL: Duration = Duration::from_secs(5);

/// The addresses of each seed. A seed that did not resolve has an empty list.
#[derive(Clone, Default)]
pub struct Seeds(Vec<Vec<SocketAddr>>);

impl Seeds {
    /// The addresses of all the seeds, without duplicates.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        let distinct: BTreeSet<_> = self.0.iter().flatten().copied().collect();
        distinct.into_iter().collect()
    }

    /// Whether every seed has answered at one address or more, and at all its addresses of the same IP version as
    /// `me`. The other version is not required, because a name such as `localhost` resolves to both.
    pub fn have_all_answered(&self, me: SocketAddr, has_answered: impl Fn(SocketAddr) -> bool) -> bool {
        self.0.iter().all(|seed| {
            seed.iter().any(|address| has_answered(*address))
                && seed.iter().all(|address| address.is_ipv4() != me.is_ipv4() || has_answered(*address))
        })
    }
}

/// Sends the seeds' addresses to the driver after each lookup. With no seeds, the function sends one empty result
/// and returns.
pub async fn keep_resolving(seeds: Vec<HostPort>, view: watch::Receiver<View>, driver: mpsc::Sender<Seeds>) {
    let warning = Throttle::default();
    loop {
        let found = join_all(seeds.iter().map(|seed| resolve(seed, &warning))).await;
        if driver.send(Seeds(found)).await.is_err() || seeds.is_empty() {
            return;
        }
        sleep(INTERVAL_WHILE_ALONE).await;
        if view.borrow().members.iter().filter(|member| member.state.is_live()).count() > 1 {
            sleep(INTERVAL - INTERVAL_WHILE_ALONE).await;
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
