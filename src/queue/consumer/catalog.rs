//! Follows the list of queues, and keeps one consumer running for each.

use std::sync::Arc;

use serde_json::json;
use tokio::sync::watch;

use super::{Consumer, ConsumerContext};
use crate::dispatch::Directory;
use crate::events::Events;
use crate::gossip::AppHealth;
use crate::process::exit_on_panic;
use crate::queue::machine::records::QueueMetadata;
use crate::queue::query::scan::Catalog;
use crate::queue::query::status::Running;
use crate::runtime::{Handle, HashMap, wall_clock};
use crate::units::Timestamp;

/// Returns the instance of each live member that has an app.
pub fn running(directory: &Directory) -> Running {
    let topology = directory.topology();
    let with_app = topology
        .members
        .iter()
        .filter(|member| member.state.is_live() && member.profile.app != AppHealth::None);
    with_app.map(|member| (member.name.clone(), member.instance)).collect()
}

/// Keeps a consumer running for each queue, on one of the `workers`. Also announces changes to queues.
pub async fn follow_catalog(
    context: Arc<ConsumerContext>,
    directory: Arc<Directory>,
    events: Events,
    workers: Vec<Handle>,
) {
    let mut catalog = context.store.watch::<Catalog>();
    let mut has_loaded = false;
    let mut workers = workers.iter().cycle();
    let mut known = HashMap::<String, watch::Sender<Arc<QueueMetadata>>>::default();
    loop {
        let all_metadata = catalog.next().await;
        let is_update = std::mem::replace(&mut has_loaded, true);
        let is_gone =
            |name: &String, old: &QueueMetadata| all_metadata.get(name).is_none_or(|new| new.id != old.id);
        for (name, _) in known.extract_if(|name, old| is_gone(name, &old.borrow())) {
            events.announce("queue_deleted", &json!({ "name": name }));
        }
        let running = running(&directory);
        let now = Timestamp(wall_clock());
        for (name, metadata) in all_metadata {
            let holds = metadata.holds(&running, now);
            if is_update && known.get(&name).is_none_or(|old| old.borrow().holds(&running, now) != holds) {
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
                        (directory.app_upstream(), name.parse(), workers.next())
                    {
                        let consumer = Consumer { context: context.clone(), queue, metadata };
                        worker.spawn(exit_on_panic("delivering a queue", consumer.run()));
                    }
                    known.insert(name, sender);
                }
            }
        }
    }
}
