//! Publishing. The events of one command are stored all together or not at all.

use std::io;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::edit::edit;
use super::records::{self, Event, EventState, QueueCounters, QueueMetadata, id_size};
use crate::config::Name;
use crate::json::RawJson;
use crate::problem::Code;
use crate::store::{ApplyContext, ApplyError, Command, CommandResult, Rows, RowsMut};
use crate::units::{Span, Timestamp};

/// The approximate bytes that a row uses in addition to the event's id, key and data.
const OVERHEAD: usize = 64;

/// An event as a command carries it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IncomingEvent {
    pub key: String,
    pub data: RawJson,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delay: Option<Span>,
}

/// The receipt for one event of a [`Publish`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Published {
    pub id: String,
    /// The sequence number, or `None` for a delayed event.
    pub seq: Option<u64>,
    pub duplicate: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Publish {
    pub queue: Name,
    pub events: Vec<IncomingEvent>,
    /// The `traceparent` header of the request.
    pub trace: Option<String>,
}

impl IncomingEvent {
    /// Returns the bytes of the event's id, key and data.
    pub fn size(&self) -> usize {
        self.id.as_ref().map_or(0, String::len) + self.key.len() + self.data.bytes().len()
    }

    /// Returns the original event's receipt if this event's `id` was seen within `id_window`.
    fn duplicate_receipt(
        &self,
        rows: &dyn Rows,
        metadata: &QueueMetadata,
        now: u64,
    ) -> io::Result<Option<Published>> {
        let Some(id) = &self.id else { return Ok(None) };
        let seen = metadata.seen().get(rows, id)?.filter(|(at, _)| now < at + metadata.settings.id_window.0);
        Ok(seen.map(|(_, seq)| Published { id: id.clone(), seq, duplicate: true }))
    }
}

impl Publish {
    /// Returns the refusal that applying the command would give, without changing anything.
    pub fn validate(&self, rows: &dyn Rows, context: ApplyContext) -> Result<(), ApplyError> {
        let (metadata, counters) = records::find(rows, &self.queue)?;
        self.check_room(rows, &metadata, &counters, context)
    }

    /// Refuses if the events that are not duplicates would take the queue past `max_bytes`.
    fn check_room(
        &self,
        rows: &dyn Rows,
        metadata: &QueueMetadata,
        counters: &QueueCounters,
        context: ApplyContext,
    ) -> Result<(), ApplyError> {
        // A log entry from before format 4 has no `disk_room`. Remembered ids did not count towards `max_bytes`
        // then.
        let counts_ids = context.disk_room.is_some();
        let held = counters.bytes() - if counts_ids { 0 } else { counters.id_bytes };
        let mut size = 0;
        for event in &self.events {
            if event.duplicate_receipt(rows, metadata, context.now)?.is_none() {
                size += (OVERHEAD + event.size()) as u64;
                size += event
                    .id
                    .as_deref()
                    .filter(|_| counts_ids && metadata.settings.id_window.0 > 0)
                    .map_or(0, id_size);
            }
        }
        let name = &self.queue;
        let limit = ByteSize(metadata.settings.max_bytes);
        if size > limit.0 {
            let detail =
                format!("these events are larger than the `max_bytes` of the queue {name}, which is {limit}");
            return Err(Code::BodyTooLarge.because(detail).into());
        }
        if size > 0 && held + size > limit.0 {
            let ids = match counters.id_bytes {
                0 => String::new(),
                bytes => {
                    format!(", of which {} are ids that it remembers for its `id_window`", ByteSize(bytes))
                }
            };
            let detail =
                format!("the queue {name} has reached its `max_bytes` of {limit}{ids}; nothing was stored");
            return Err(Code::QueueFull.because(detail).into());
        }
        Ok(())
    }
}

impl Command for Publish {
    const NAME: &'static str = "publish";
    type Reply = CommandResult<Vec<Published>>;

    fn adds_data(&self) -> bool {
        true
    }

    fn flow(&self) -> &str {
        self.queue.as_str()
    }

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<Self::Reply> {
        let ApplyContext { fence, now, wall, .. } = context;
        edit(rows, context, &self.queue.clone(), |queue| {
            self.check_room(queue.rows, queue.metadata(), &queue.counters, context)?;
            let mut receipts = Vec::with_capacity(self.events.len());
            let mut ids = Vec::new();
            let published_before = queue.counters.totals.published;
            let id_window = queue.metadata().settings.id_window.0;
            for new in self.events {
                if let Some(receipt) = new.duplicate_receipt(queue.rows, queue.metadata(), now)? {
                    queue.counters.totals.duplicates += 1;
                    receipts.push(receipt);
                    continue;
                }
                queue.counters.totals.published += 1;
                let is_remembered = new.id.is_some() && id_window > 0;
                let id = new.id.unwrap_or_else(|| format!("{fence:x}-{}", queue.counters.totals.published));
                let time = Timestamp(wall);
                let trace = self.trace.clone();
                let event = Event {
                    id: id.clone(),
                    key: new.key,
                    time,
                    since: now,
                    data: new.data,
                    trace,
                    past: None,
                };
                let seq = match new.delay {
                    None | Some(Span(0)) => Some(queue.append(event)?),
                    Some(Span(delay)) => {
                        let key = queue.unique_time_key(now + delay);
                        queue.add(EventState::Delayed, key, &event);
                        queue.schedule_maintenance(now + delay);
                        None
                    }
                };
                if is_remembered {
                    queue.metadata().seen().put(queue.rows, &id, &(now, seq));
                    queue.counters.id_bytes += id_size(&id);
                    ids.push(id.clone());
                }
                receipts.push(Published { id, seq, duplicate: false });
            }
            if !ids.is_empty() {
                let key = queue.unique_time_key(now);
                queue.metadata().seen_by_time().put(queue.rows, key, &ids);
                queue.schedule_maintenance(now + id_window);
            }
            queue.counters.publishing.add(now, queue.counters.totals.published - published_before);
            Ok(receipts)
        })
    }
}
