//! Builds the index of each queue that format 2 stored. A node does this once, when it starts.

use rand::seq::IteratorRandom;

use super::machine::migrate::BuildIndex;
use super::query::scan::Catalog;
use crate::runtime;
use crate::store::Store;

/// Returns when every queue has an index. Each round picks a random queue, so that the nodes share the work and a
/// large queue does not delay the small ones.
pub async fn index_old_queues(store: Store) {
    loop {
        let queues = store.watch::<Catalog>().next().await;
        let unindexed = queues.iter().filter(|(_, metadata)| !metadata.is_indexed());
        let Some(queue) = unindexed.filter_map(|(name, _)| name.parse().ok()).choose(&mut runtime::rng())
        else {
            return;
        };
        if store.write_until_stored(&BuildIndex { queue, salt: runtime::random() }).await.is_err() {
            runtime::sleep(crate::store::RETRY_PAUSE).await;
        }
    }
}
