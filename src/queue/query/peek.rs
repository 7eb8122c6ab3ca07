//! The query that lists a queue's events for users.

use std::io;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::config::Name;
use crate::json::RawJson;
use crate::queue::machine::records::{self, Event, EventHeader, EventState};
use crate::store::{CommandResult, Hex, Query, Rows, decode, refusable};
use crate::units::Timestamp;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct StoredEvent {
    pub id: String,
    pub key: String,
    pub seq: u64,
    /// When the event was published.
    pub time: Timestamp,
    #[schema(value_type = Value)]
    pub data: RawJson,
    /// The failures that have counted towards `max_attempts`.
    pub attempts: u32,
    #[schema(required)]
    pub error: Option<String>,
}

/// Reads a page of waiting events or of dead letters.
#[derive(Serialize, Deserialize)]
pub struct Peek {
    pub queue: Name,
    pub is_dead: bool,
    pub key: Option<String>,
    /// The page starts after this sequence number.
    pub after: u64,
    pub limit: usize,
}

impl Query for Peek {
    const NAME: &'static str = "peek";
    /// The events, and the `after` of the next page if there may be more events.
    type Answer = CommandResult<(Vec<StoredEvent>, Option<u64>)>;
}

impl Peek {
    /// A page ends once more than this many bytes have been read.
    const MAX_READ: usize = 4 << 20;

    pub fn answer(self, rows: &dyn Rows) -> io::Result<<Self as Query>::Answer> {
        refusable(|| {
            let state = if self.is_dead { EventState::Dead } else { EventState::Waiting };
            let table = records::find(rows, &self.queue)?.0.events(state);
            let mut events = Vec::new();
            let mut size = 0;
            let mut last = self.after;
            let mut next = None;
            table.scan(rows, Hex(self.after.saturating_add(1)), |seq, row| {
                if events.len() == self.limit || size > Self::MAX_READ {
                    next = Some(last);
                    return Ok(false);
                }
                last = Hex::split(seq)?.0;
                size += row.len();
                let EventHeader { key, .. } = decode(row)?;
                if self.key.as_ref().is_none_or(|wanted| wanted == key) {
                    let Event { id, key, time, data, past, .. } = decode(row)?;
                    let records::DeliveryHistory { attempts, error } = past.unwrap_or_default();
                    events.push(StoredEvent { id, key, seq: last, time, data, attempts, error });
                }
                Ok(true)
            })?;
            Ok((events, next))
        })
    }
}
