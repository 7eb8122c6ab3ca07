//! The queues' Prometheus metrics.

use std::collections::BTreeMap;

use super::status::{HoldKind, QueueStatus};
use crate::telemetry::Series;

pub fn metrics(queues: &[QueueStatus]) -> Vec<Series> {
    let label = |queue: &QueueStatus| ("queue", queue.name.clone());
    let gauge = |name, help, read: fn(&QueueStatus) -> u64| {
        Series::gauge(
            name,
            help,
            queues.iter().map(|queue| (vec![label(queue)], read(queue).cast_signed())).collect(),
        )
    };
    let totals = queues.iter().flat_map(|queue| {
        let totals: BTreeMap<String, i64> =
            serde_json::to_value(&queue.totals).and_then(serde_json::from_value).unwrap_or_default();
        totals.into_iter().map(move |(what, count)| (vec![label(queue), ("what", what)], count))
    });
    let holds = queues.iter().flat_map(|queue| {
        [HoldKind::Cluster, HoldKind::Node, HoldKind::Readiness].map(|kind| {
            let count = queue.holds.iter().filter(|hold| hold.kind == kind).count();
            (vec![label(queue), ("kind", kind.to_string())], count as i64)
        })
    });
    vec![
        gauge("queue_depth", "Events that are due and not acknowledged", |queue| queue.depth),
        gauge("queue_delayed", "Events whose delay has yet to pass", |queue| queue.delayed),
        gauge("queue_dead_letters", "Dead letters that wait for an operator", |queue| queue.dead_letters),
        gauge("queue_size_bytes", "Bytes that the queue holds", |queue| queue.bytes),
        gauge("queue_limit_bytes", "Bytes that the queue may hold", |queue| queue.settings.max_bytes),
        gauge("queue_oldest_age_seconds", "How long the event at the head has waited", |queue| {
            queue.oldest_age.0 / 1000
        }),
        Series::gauge("queue_holds", "Holds that apply", holds.collect()),
        Series::counter("queue_events", "Events, by what happened to them", totals.collect()),
    ]
}
