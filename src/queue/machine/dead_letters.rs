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

/// The most dead letters that one [`DeadLetterSelection::From`] selects.
pub const MAX_RESOLVED: usize = 1000;

impl Queue<'_> {
    /// Stores an event as a dead letter. The caller must already have withdrawn the event.
    pub fn add_dead_letter(&mut self, seq: u64, event: Event) -> io::Result<()> {
        let settings = &self.metadata().settings;
        let blocked = self.metadata().blocked();
        if settings.on_dead_letter == OnDeadLetter::Hold {
            let fifo_key = settings.fifo_of(&event.key);
            let mut blockers = blocked.get(self.rows, fifo_key)?.unwrap_or_default();
            blockers.push(seq);
            blocked.put(self.rows, fifo_key, &blockers);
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

    /// Removes a dead letter, so that it no longer blocks its FIFO, and returns the event.
    fn remove_dead_letter(&mut self, seq: u64) -> io::Result<Option<Event>> {
        let Some(event) = self.remove_and_decode(EventState::Dead, Hex(seq))? else { return Ok(None) };
        let fifo_key = self.metadata().settings.fifo_of(&event.key);
        let blocked = self.metadata().blocked();
        let mut blockers = blocked.get(self.rows, fifo_key)?.unwrap_or_default();
        blockers.retain(|blocker| *blocker != seq);
        if blockers.is_empty() {
            blocked.remove(self.rows, fifo_key)
        } else {
            blocked.put(self.rows, fifo_key, &blockers)
        }
        Ok(Some(event))
    }
}

/// Makes a waiting event a dead letter, at an operator's request.
#[derive(Debug, Serialize, Deserialize)]
pub struct AddDeadLetter {
    pub queue: Name,
    pub seq: u64,
}

impl Command for AddDeadLetter {
    const NAME: &'static str = "bury";
    type Reply = CommandResult<()>;

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<Self::Reply> {
        edit(rows, context, &self.queue, |queue| {
            let gone = || Code::NotFound.because(format!("no event with the `seq` {} is waiting", self.seq));
            let mut event = queue.withdraw(self.seq)?.ok_or_else(gone)?;
            // The event may be in flight, so it is marked as a possible duplicate.
            let past = event.past.get_or_insert_default();
            let cause = past.error.take().or_else(|| queue.counters.last_error.clone());
            past.error = Some(cause.unwrap_or_else(|| "an operator made it a dead letter".into()));
            // The new epoch makes the consumer rescan the key, so the key's FIFO does not wait out its backoff.
            queue.next_epoch(Some(std::slice::from_ref(&event.key)));
            Ok(queue.add_dead_letter(self.seq, event)?)
        })
    }
}

/// Retries or discards dead letters.
#[derive(Debug, Serialize, Deserialize)]
pub struct ResolveDeadLetters {
    pub queue: Name,
    pub is_retry: bool,
    pub which: DeadLetterSelection,
}

/// Selects the dead letters that a [`ResolveDeadLetters`] acts on.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeadLetterSelection {
    /// The dead letters with these sequence numbers. The list should be short, because each event may be large.
    These(Vec<u64>),
    /// Up to [`MAX_RESOLVED`] dead letters, starting at this sequence number.
    From(u64),
}

impl Command for ResolveDeadLetters {
    const NAME: &'static str = "settle_dead_letters";
    /// The sequence numbers of the dead letters that were retried or discarded.
    type Reply = CommandResult<Vec<u64>>;

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<Self::Reply> {
        edit(rows, context, &self.queue, |queue| {
            let seqs = match self.which {
                DeadLetterSelection::These(seqs) => seqs,
                DeadLetterSelection::From(from) => {
                    let page = queue.metadata().events(EventState::Dead).page(
                        queue.rows,
                        Hex(from),
                        MAX_RESOLVED,
                    )?;
                    page.iter().map(|(key, _)| Ok(Hex::split(key)?.0)).collect::<io::Result<_>>()?
                }
            };
            let mut settled = Vec::new();
            let mut keys = Vec::new();
            for seq in seqs {
                let Some(event) = queue.remove_dead_letter(seq)? else { continue };
                settled.push(seq);
                keys.push(event.key.clone());
                if self.is_retry { queue.requeue(seq, event)? } else { queue.counters.totals.discarded += 1 }
            }
            if !settled.is_empty() {
                queue.next_epoch(Some(&keys));
            }
            Ok(settled)
        })
    }
}
