//! Event queues that can be paused.
//!
//! - An event is durable before it is accepted, and stays until the app acknowledges it, or a setting or an
//!   operator drops it. Every drop is counted.
//! - Each key's events reach its owner in order, at least once, and marked if they may have come before.
//! - Every batch is admitted by the store, so none starts under a hold.
//!
//! The store keeps the events. On each node a courier per queue finds the node's own, and delivers them.

mod consumer;
mod machine;
mod query;

use std::collections::HashMap;
use std::sync::Arc;

use consumer::Consumer;
pub use machine::dead_letters::{Bury, MAX_SETTLED, Settle, Which};
pub use machine::lifecycle::{Declare, Delete, Hold, HoldChange, Purge, Replay};
pub use machine::publish::{NewEvent, Publish, Receipt};
use machine::records::QueueMetadata;
pub use machine::records::Selection;
pub use machine::settings::{MAX_BATCH_EVENTS, MAX_BATCH_SIZE, Settings};
pub use query::metrics::metrics;
pub use query::peek::{Peek, StoredEvent};
use query::scan::{Catalog, Fetch, Reopened, Scan};
pub use query::status::{HoldKind, HoldStatus, Inspect, IsOver, Process, QueueStatus, Running, State};
use rand::seq::IteratorRandom;
use serde_json::json;
use tokio::runtime::Handle;
use tokio::sync::watch;

use crate::dispatch::Dispatcher;
use crate::events::Events;
use crate::gossip::AppHealth;
use crate::process::{vital, wall_clock};
use crate::store::{Machines, Query, register_commands};
use crate::units::Moment;

pub fn register(machines: &mut Machines) {
    register_commands!(
        machines,
        Declare,
        Delete,
        Hold,
        Purge,
        Replay,
        Publish,
        machine::batches::ClaimBatch,
        machine::batches::AckBatch,
        Bury,
        Settle,
        machine::index::BuildIndex,
        machine::maintenance::Maintenance,
        machine::maintenance::Sweep
    );
    machines
        .query(|query: Catalog, rows, _| query.answer(rows))
        .query(|query: Scan, rows, _| query.answer(rows))
        .query(|query: Reopened, rows, _| query.answer(rows))
        .query(|query: Fetch, rows, _| query.answer(rows))
        .query(|query: Peek, rows, _| query.answer(rows))
        .query(|query: Inspect, rows, leader_term| query.answer(rows, leader_term.stamp))
        .query(|query: IsOver, rows, _| Ok(query.awaits(rows)?.is_none()))
        .due(|rows, _| machine::batches::orphans(rows))
        .on_upgrade(machine::records::count_id_bytes)
        .on_restore(machine::lifecycle::after_restore);
}

pub fn running(dispatcher: &Dispatcher) -> Running {
    let topology = dispatcher.directory.topology();
    let with_app = topology
        .members
        .iter()
        .filter(|member| member.state.is_live() && member.profile.app != AppHealth::None);
    with_app.map(|member| (member.name.clone(), member.instance)).collect()
}

/// Keeps a courier running for each queue, on one of the `workers`.
pub async fn follow_catalog(dispatcher: Arc<Dispatcher>, events: Events, workers: Vec<Handle>) {
    let instance = dispatcher.membership.view().borrow().me(&dispatcher.directory.me).instance;
    let (mut seen, mut workers) = (None, workers.iter().cycle());
    let mut known = HashMap::<String, watch::Sender<Arc<QueueMetadata>>>::new();
    loop {
        let (version, Some(all_metadata)) = dispatcher.store.long_poll(&Catalog(seen)).await else {
            continue;
        };
        let is_news = seen.replace(version).is_some();
        let is_gone =
            |name: &String, old: &QueueMetadata| all_metadata.get(name).is_none_or(|new| new.id != old.id);
        for (name, _) in known.extract_if(|name, old| is_gone(name, &old.borrow())) {
            events.announce("queue_deleted", &json!({ "name": name }));
        }
        let (running, now) = (running(&dispatcher), Moment(wall_clock()));
        let unindexed = all_metadata.iter().filter(|(_, metadata)| !metadata.is_indexed());
        let chosen = unindexed.choose(&mut rand::rng());
        if let Some(Ok(queue)) = chosen.map(|(name, _)| name.parse()) {
            // It changes the catalog, which brings the next round.
            let _ = dispatcher
                .store
                .write_until_stored(&machine::index::BuildIndex { queue, salt: rand::random() })
                .await;
        }
        for (name, metadata) in all_metadata {
            let holds = metadata.holds(&running, now);
            if is_news && known.get(&name).is_none_or(|old| old.borrow().holds(&running, now) != holds) {
                events.announce(
                    "queue",
                    &json!({ "name": name, "paused": metadata.paused_since.is_some(), "holds": holds }),
                );
            }
            match known.get(&name) {
                Some(old) if **old.borrow() == metadata => {}
                Some(old) => drop(old.send_replace(metadata.into())),
                None => {
                    let (sender, metadata) = watch::channel(metadata.into());
                    if let (Some(_), Ok(queue), Some(worker)) =
                        (dispatcher.app(), name.parse(), workers.next())
                    {
                        let consumer = Consumer { dispatcher: dispatcher.clone(), queue, instance, metadata };
                        worker.spawn(vital("delivering a queue", consumer.run()));
                    }
                    known.insert(name, sender);
                }
            }
        }
    }
}
