//! Events as users publish them, and what they are told of them.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::json::{Verbatim, optional_text_or_integer, text_or_integer};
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
    /// Events of one key are delivered in order, to its owner. A whole number stands for its digits.
    #[serde(deserialize_with = "text_or_integer")]
    #[schema(min_length = 1)]
    pub key: String,
    /// Any JSON up to 1 MiB. It is delivered byte for byte.
    #[schema(value_type = Value)]
    pub data: Verbatim,
    /// An event whose `id` was seen within the queue's `id_window` is not stored again.
    #[serde(default, deserialize_with = "optional_text_or_integer", skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false, min_length = 1, max_length = 256)]
    pub id: Option<String>,
    /// It joins the order after this long.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Span, required = false)]
    pub delay: Option<Span>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Receipt {
    #[schema(example = "order-17")]
    pub id: String,
    /// Null for an event with a `delay`, which gets one when it falls due.
    #[schema(required, example = 42)]
    pub seq: Option<u64>,
    /// Its `id` had been seen, and this is the first one's receipt.
    pub duplicate: bool,
}

/// Events since the queue was declared.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = QueueTotals)]
pub struct Totals {
    pub published: u64,
    /// Not stored, since their `id` had been seen.
    pub duplicates: u64,
    pub delivered: u64,
    pub dead_lettered: u64,
    pub replayed: u64,
    /// Dropped by `conflate`.
    pub conflated: u64,
    /// Dropped by `ttl`.
    pub expired: u64,
    pub purged: u64,
    /// Dead letters that were discarded.
    pub discarded: u64,
    /// Delivered, and dropped at the end of `retain`.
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
