//! A storm: faults of the plan's kinds that overlap at random. Only safety is checked meanwhile.

use std::rc::Rc;

use futures_util::future::join_all;

use super::Fault;
use crate::cluster::cluster;
use crate::host::Host;
use crate::runtime;
use crate::world::{random, wait};

/// How many kinds and hosts are tried, if the first choice cannot happen at that moment.
const TRIES: usize = 5;

/// Starts `count` faults, and returns once all of them have been mended.
pub async fn run(count: usize) {
    let mut faults = Vec::new();
    for _ in 0..count {
        wait(cluster().plan.storm_pause.mul_f64(runtime::random())).await;
        faults.push(runtime::spawn(inflict_one()));
    }
    join_all(faults).await;
}

async fn inflict_one() {
    for _ in 0..TRIES {
        let fault: Fault = *random::one_of(&cluster().plan.storm_kinds);
        // Half of the faults outlast a lease.
        let duration = random::seconds(if random::chance(0.5) { 0.02..=3.0 } else { 3.0..=7.0 });
        if fault.inflict(&victim(), duration).await {
            return;
        }
    }
}

/// Picks any host, with a preference for the store's leader.
pub fn victim() -> Rc<Host> {
    cluster().leader().filter(|_| random::chance(0.35)).map_or_else(|| cluster().any_host(), |(host, _)| host)
}
