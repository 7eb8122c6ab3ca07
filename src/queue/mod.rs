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
mod types;

pub use consumer::ConsumerContext;
pub use consumer::catalog::{follow_catalog, running};
pub use machine::dead_letters::{Bury, MAX_SETTLED, Settle, Which};
pub use machine::lifecycle::{Declare, Delete, Hold, HoldChange, Purge, Replay};
pub use machine::publish::{IncomingEvent, Publish};
pub use machine::records::Selection;
pub use machine::settings::{MAX_BATCH_EVENTS, MAX_BATCH_SIZE, Settings};
pub use query::metrics::metrics;
pub use query::peek::{Peek, StoredEvent};
use query::scan::{Catalog, Fetch, Reopened, Scan};
pub use query::status::{HoldKind, HoldStatus, Inspect, IsOver, Process, QueueStatus, State};
pub use types::events::{NewEvent, Receipt};
pub use types::settings::QueueSettings;

use crate::store::{Machines, Query, register_commands};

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
