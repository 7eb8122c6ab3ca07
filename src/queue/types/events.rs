//! Events as users publish them, and the receipts and totals that users get back.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::json::{RawJson, optional_text_or_integer, text_or_integer};
use crate::problem::{Code, Problem};
use crate::queue::machine::publish::{IncomingEvent, Published};
use crate::queue::machine::records;
use crate::units::Span;

const MAX_DATA_SIZE: usize = 1 << 20;
const MAX_ID_SIZE: usize = 256;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"key": "alice", "data": {"total": 12}}))]
pub struct NewEvent {
    /// The events of one key are delivered in order, to the key's owner. A whole number is read as a string, so `7`
    /// means `"7"`.
    #[serde(deserialize_with = "text_or_integer")]
    #[schema(min_length = 1)]
    pub key: String,
    /// Any JSON, up to 1 MiB. The app receives it byte for byte.
    #[schema(value_type = Value)]
    pub data: RawJson,
    /// Identifies the event. If the queue has seen this `id` within its `id_window`, the event is not stored again.
    #[serde(default, deserialize_with = "optional_text_or_integer", skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false, min_length = 1, max_length = 256)]
    pub id: Option<String>,
    /// How long to wait before the event joins the queue's order.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Span, required = false)]
    pub delay: Option<Span>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Receipt {
    #[schema(example = "order-17")]
    pub id: String,
    /// The event's sequence number. It is null for an event with a `delay`, which is numbered when it falls due.
    #[schema(required, example = 42)]
    pub seq: Option<u64>,
    /// Whether the queue had already seen this `id`. If so, this is the receipt of the original event.
    pub duplicate: bool,
}

/// Counts of events since the queue was created.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = QueueTotals)]
pub struct Totals {
    pub published: u64,
    /// Events that were not stored, because the queue had already seen their `id`.
    pub duplicates: u64,
    pub delivered: u64,
    pub dead_lettered: u64,
    pub replayed: u64,
    /// Events that `conflate` dropped.
    pub conflated: u64,
    /// Events that `ttl` dropped.
    pub expired: u64,
    pub purged: u64,
    /// Dead letters that were discarded.
    pub discarded: u64,
    /// Delivered events that were dropped at the end of `retain`.
    pub forgotten: u64,
}

impl NewEvent {
    pub fn check(&self, max_key_size: usize) -> Result<(), Problem> {
        if !(1..=max_key_size).contains(&self.key.len()) {
            return Err(Code::BadKey.because(format!("`key` must have from 1 to {max_key_size} bytes")));
        }
        if self.id.as_ref().is_some_and(|id| !(1..=MAX_ID_SIZE).contains(&id.len())) {
            return Err(Code::BadRequest.because(format!("`id` must have from 1 to {MAX_ID_SIZE} bytes")));
        }
        if self.data.bytes().len() > MAX_DATA_SIZE {
            return Err(Code::BodyTooLarge.because(format!("`data` may have at most {MAX_DATA_SIZE} bytes")));
        }
        Ok(())
    }
}

impl From<NewEvent> for IncomingEvent {
    fn from(from: NewEvent) -> Self {
        Self { key: from.key, data: from.data, id: from.id, delay: from.delay }
    }
}

impl From<Published> for Receipt {
    fn from(from: Published) -> Self {
        Self { id: from.id, seq: from.seq, duplicate: from.duplicate }
    }
}

impl From<records::Totals> for Totals {
    fn from(from: records::Totals) -> Self {
        Self {
            published: from.published,
            duplicates: from.duplicates,
            delivered: from.delivered,
            dead_lettered: from.dead_lettered,
            replayed: from.replayed,
            conflated: from.conflated,
            expired: from.expired,
            purged: from.purged,
            discarded: from.discarded,
            forgotten: from.forgotten,
        }
    }
}
