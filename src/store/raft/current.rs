//! The slot that holds this node's replica while it runs. The supervisor fills it, and the other parts read it.

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use tokio::sync::watch;

use super::replica::Replica;

#[derive(Default)]
pub struct CurrentReplica {
    /// `None` while the replica opens or restarts, and on a node that has no data directory.
    pub running: ArcSwapOption<Replica>,
    /// Says what last stopped the replica. It is cleared when the replica is a voter again.
    pub failure: ArcSwapOption<String>,
    /// The replica's id, which is known before the store is founded. It is 0 while the replica's file is not open.
    pub id: watch::Sender<u64>,
}

impl CurrentReplica {
    pub fn get(&self) -> Option<Arc<Replica>> {
        self.running.load_full()
    }

    /// Waits until the replica's file is open, and returns the replica's id.
    pub async fn await_id(&self) -> u64 {
        self.id.subscribe().wait_for(|id| *id != 0).await.map_or(0, |id| *id)
    }
}
