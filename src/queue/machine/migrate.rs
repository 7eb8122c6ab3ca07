//! Brings queues that earlier data formats stored up to date. Nothing here runs for a queue in the current format.

use std::io;

use serde::{Deserialize, Serialize};

use super::edit::edit;
use super::records::{COUNTERS, EventHeader, EventState, METADATA, QueueCounters, id_size};
use crate::config::Name;
use crate::store::{ApplyContext, Command, Hex, RowsMut, decode};

const ROWS_PER_ROUND: usize = 4096;
const BYTES_PER_ROUND: usize = 4 << 20;

/// Recomputes [`QueueCounters::id_bytes`] for every queue. An upgrade runs this function, because formats before 4
/// did not count the remembered ids.
pub fn count_id_bytes(rows: &mut dyn RowsMut) -> io::Result<()> {
    for (_, metadata) in METADATA.all(rows)? {
        let mut id_bytes = 0;
        metadata.seen_by_time().scan(rows, "", |_, ids| {
            id_bytes += decode::<Vec<&str>>(ids)?.into_iter().map(id_size).sum::<u64>();
            Ok(true)
        })?;
        let counters = COUNTERS.get(rows, Hex(metadata.id))?.unwrap_or_default();
        COUNTERS.put(rows, Hex(metadata.id), &QueueCounters { id_bytes, ..counters });
    }
    Ok(())
}

/// Indexes the next part of a queue that was created in format 2. The work is a command so that every replica does
/// it at the same log entry.
#[derive(Serialize, Deserialize)]
pub struct BuildIndex {
    pub queue: Name,
    /// The salt for the index. Only the first round's salt is used.
    pub salt: u64,
}

impl Command for BuildIndex {
    const NAME: &'static str = "index_queue";
    type Reply = ();

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<()> {
        edit(rows, context, &self.queue, |queue| {
            if queue.metadata().is_indexed() {
                return Ok(());
            }
            let from = queue.metadata().indexed_below;
            let mut events = Vec::new();
            let mut size = 0;
            let mut next = u64::MAX;
            queue.metadata().events(EventState::Waiting).scan(queue.rows, Hex(from), |seq, row| {
                let (seq, _) = Hex::split(seq)?;
                if events.len() == ROWS_PER_ROUND || size > BYTES_PER_ROUND {
                    next = seq;
                    return Ok(false);
                }
                events.push((seq, decode::<EventHeader<'_>>(row)?.key.to_owned()));
                size += row.len();
                Ok(true)
            })?;
            let metadata = queue.metadata_mut();
            metadata.indexed_below = next;
            if from == 0 {
                metadata.salt = self.salt;
            }
            Ok(events.iter().try_for_each(|(seq, key)| queue.index(*seq, key))?)
        })
        .map(drop)
    }
}
