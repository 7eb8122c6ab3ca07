//! Dead letters: events that are set aside until an operator retries or discards them.

use std::io;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::edit::{Queue, edit};
use super::records::{Event, EventState};
use super::settings::OnDeadLetter;
use crate::config::Name;
use crate::problem::Code;
use crate::store::{ApplyContext, Command, CommandResult, Hex, RowsMut, notify};

pub const MAX_SETTLED: usize = 1000;

impl Queue<'_> {
    /// The event must have been withdrawn.
    pub fn bury(&mut self, seq: u64, event: Event) -> io::Result<()> {
        let (settings, blocked) = (&self.metadata().settings, self.metadata().blocked());
        if settings.on_dead_letter == OnDeadLetter::Hold {
            let line = settings.line_of(&event.key);
            let mut holders = blocked.get(self.rows, line)?.unwrap_or_default();
            holders.push(seq);
            blocked.put(self.rows, line, &holders);
        }
        self.add(EventState::Dead, Hex(seq), &event);
        self.counters.totals.dead_lettered += 1;
        let error = event.past.and_then(|past| past.error);
        notify(
            self.rows,
            "dead_letter",
            &json!({ "queue": self.name, "seq": seq, "id": event.id, "key": event.key, "error": error }),
        )
    }

    fn exhume(&mut self, seq: u64) -> io::Result<Option<Event>> {
        let Some(event) = self.pull(EventState::Dead, Hex(seq))? else { return Ok(None) };
        let (line, blocked) = (self.metadata().settings.line_of(&event.key), self.metadata().blocked());
        let mut holders = blocked.get(self.rows, line)?.unwrap_or_default();
        holders.retain(|holder| *holder != seq);
        if holders.is_empty() {
            blocked.remove(self.rows, line)
        } else {
            blocked.put(self.rows, line, &holders)
        }
        Ok(Some(event))
    }
}

/// An operator makes a waiting event a dead letter.
#[derive(Debug, Serialize, Deserialize)]
pub struct Bury {
    pub queue: Name,
    pub seq: u64,
}

impl Command for Bury {
    const NAME: &'static str = "bury";
    type Reply = CommandResult<()>;

    fn apply(self, rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<Self::Reply> {
        edit(rows, stamp, &self.queue, |queue| {
            let gone = || Code::NotFound.because(format!("no event with the `seq` {} is waiting", self.seq));
            let mut event = queue.withdraw(self.seq)?.ok_or_else(gone)?;
            // It may be in flight.
            let past = event.past.get_or_insert_default();
            let cause = past.error.take().or_else(|| queue.counters.last_error.clone());
            past.error = Some(cause.unwrap_or_else(|| "an operator made it a dead letter".into()));
            // So that its line does not wait out its backoff.
            queue.next_epoch(Some(std::slice::from_ref(&event.key)));
            Ok(queue.bury(self.seq, event)?)
        })
    }
}

/// Retries or discards dead letters.
#[derive(Debug, Serialize, Deserialize)]
pub struct Settle {
    pub queue: Name,
    pub is_retry: bool,
    pub which: Which,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Which {
    /// Few, since each may be large.
    These(Vec<u64>),
    /// The first [`MAX_SETTLED`] from this sequence number.
    From(u64),
}

impl Command for Settle {
    const NAME: &'static str = "settle_dead_letters";
    /// Those that were dead letters.
    type Reply = CommandResult<Vec<u64>>;

    fn apply(self, rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<Self::Reply> {
        edit(rows, stamp, &self.queue, |queue| {
            let seqs = match self.which {
                Which::These(seqs) => seqs,
                Which::From(from) => {
                    let page =
                        queue.metadata().pile(EventState::Dead).page(queue.rows, Hex(from), MAX_SETTLED)?;
                    page.iter().map(|(key, _)| Ok(Hex::split(key)?.0)).collect::<io::Result<_>>()?
                }
            };
            let (mut settled, mut keys) = (Vec::new(), Vec::new());
            for seq in seqs {
                let Some(event) = queue.exhume(seq)? else { continue };
                settled.push(seq);
                keys.push(event.key.clone());
                if self.is_retry { queue.revive(seq, event)? } else { queue.counters.totals.discarded += 1 }
            }
            if !settled.is_empty() {
                queue.next_epoch(Some(&keys));
            }
            Ok(settled)
        })
    }
}
