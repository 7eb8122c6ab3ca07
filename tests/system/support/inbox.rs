//! The events that a cluster's apps were given, in order of arrival.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use serde_json::Value;

use super::app::Seen;
use super::{Cluster, ok, until};

/// Each event also has the index of its app, as `app`.
#[derive(Clone, Default)]
pub struct Inbox(Arc<Mutex<Vec<Value>>>);

impl Inbox {
    /// Has every app acknowledge everything.
    pub fn of(cluster: &Cluster) -> Self {
        let inbox = Self::default();
        let kept = inbox.clone();
        cluster.play(move |app, seen| {
            kept.note(app, &seen);
            async { ok() }
        });
        inbox
    }

    pub fn note(&self, app: usize, seen: &Seen) {
        let mut events = seen.json()["events"].as_array().unwrap().clone();
        events.iter_mut().for_each(|event| event["app"] = app.into());
        self.0.lock().unwrap().extend(events);
    }

    pub fn all(&self) -> Vec<Value> {
        self.0.lock().unwrap().clone()
    }

    pub fn data(&self) -> Value {
        self.all().iter().map(|event| event["data"].clone()).collect()
    }

    pub async fn await_count(&self, count: usize) -> Vec<Value> {
        until(&format!("{count} events have arrived"), async || self.0.lock().unwrap().len() >= count).await;
        self.all()
    }

    /// Checks that each key's events first came in order, and that every repeat was marked. Returns the ids.
    pub fn check(&self) -> HashSet<String> {
        let (mut ids, mut latest) = (HashSet::new(), HashMap::new());
        for event in self.all() {
            if ids.insert(event["id"].as_str().unwrap().to_owned()) {
                let seq = event["seq"].as_u64();
                assert!(
                    latest.insert(event["key"].to_string(), seq).flatten() < seq,
                    "out of order: {event}"
                );
            } else {
                assert_eq!(event["possible_duplicate"], true, "{event}");
            }
        }
        ids
    }
}
