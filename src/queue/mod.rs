//! Event queues that can be paused.
//!
//! - An event is durable before it is accepted. It stays until the app acknowledges it, or until a setting or an
//!   operator drops it. Every drop is counted.
//! - Each key's events reach the key's owner in order and at least once. An event that may have been delivered
//!   before is marked as a possible duplicate.
//! - The store must admit every batch, so no batch starts while a hold applies.
//!
//! The store keeps the events. Each node runs one consumer for each queue, which finds the events of that node's
//! keys and delivers them to the local app.
//!
//! Order is kept within a *FIFO*. Each key has its own FIFO, except in a serial queue, where one FIFO holds every
//! event.

mod consumer;
mod machine;
mod migrate;
mod query;
mod types;

pub use consumer::ConsumerContext;
pub use consumer::catalog::{follow_catalog, running};
pub use machine::batches::{AckBatch, batches_in_flight_on};
pub use machine::dead_letters::{AddDeadLetter, DeadLetterSelection, MAX_RESOLVED, ResolveDeadLetters};
pub use machine::lifecycle::{CreateQueue, Delete, Hold, HoldChange, Purge, Replay};
pub use machine::publish::{IncomingEvent, Publish};
pub use machine::records::ReplaySelection;
pub use machine::settings::{MAX_BATCH_BYTES, MAX_BATCH_EVENTS, Settings};
pub use migrate::index_old_queues;
pub use query::metrics::metrics;
pub use query::peek::{Peek, StoredEvent};
use query::scan::{Catalog, Fetch, Reopened, Scan};
pub use query::status::{HasEnded, HoldKind, HoldStatus, InspectQueues, QueueActivity, QueueStatus, State};
pub use types::events::{NewEvent, Receipt};
pub use types::settings::QueueSettings;

use crate::store::{Machines, Query, register_commands};

/// Registers the queues' commands, queries and hooks with the store.
pub fn register(machines: &mut Machines) {
    register_commands!(
        machines,
        CreateQueue,
        Delete,
        Hold,
        Purge,
        Replay,
        Publish,
        machine::batches::ClaimBatch,
        machine::batches::AckBatch,
        AddDeadLetter,
        ResolveDeadLetters,
        machine::migrate::BuildIndex,
        machine::maintenance::Maintenance,
        machine::maintenance::Sweep
    );
    machines
        .watched::<Catalog>()
        .query(|query: Scan, rows, _| query.answer(rows))
        .query(|query: Reopened, rows, _| query.answer(rows))
        .query(|query: Fetch, rows, _| query.answer(rows))
        .query(|query: Peek, rows, _| query.answer(rows))
        .query(|query: InspectQueues, rows, leader_term| query.answer(rows, leader_term.context))
        .query(|query: HasEnded, rows, _| Ok(query.watched_row(rows)?.is_none()))
        .due(|rows, _| machine::batches::ack_orphaned_batches(rows))
        .on_upgrade(machine::migrate::count_id_bytes)
        .on_restore(machine::lifecycle::after_restore);
}
