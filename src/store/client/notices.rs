//! Logs the store's notices on this node, and publishes them on the node's control stream.

use crate::events::Events;
use crate::json::RawJson;
use crate::store::Store;
use crate::store::machine::notices::NewNotices;

impl Store {
    pub async fn announce_notices(self, events: Events) {
        let mut notices = self.watch::<NewNotices>();
        loop {
            for (kind, data) in notices.next().await {
                // The `error` field is not logged, because it quotes an app's reply, which may hold a secret.
                let mut logged: serde_json::Map<_, _> =
                    serde_json::from_slice(data.bytes()).unwrap_or_default();
                logged.remove("error");
                tracing::warn!("{kind}: {}", RawJson::of(&logged));
                events.announce(&kind, &data);
            }
        }
    }
}
