//! Dead letters: events that are set aside until an operator retries or discards them.

use std::io;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::edit::{Queue, edit};
use super::records::{Event, Pile};
use super::settings::OnDeadLetter;
use crate::config::Name;
use crate::problem::Code;
use crate::store::{Command, Hex, RowsMut, Stamp, Verdict, notify};

pub const MAX_SETTLED: usize = 1000;

impl Queue<'_> {
    /// The event must have been withdrawn.
    pub fn bury(&mut self, seq: u64, event: Event) -> io::Result<()> {
        let (settings, blocked) = (&self.control().settings, self.control().blocked());
        if settings.on_dead_letter == OnDeadLetter::Hold {
            let line = settings.line_of(&event.key);
            let mut holders = blocked.get(self.rows, line)?.unwrap_or_default();
            holders.push(seq);
            blocked.put(self.rows, line, &holders);
        }
        self.add(Pile::Dead, Hex(seq), &event);
        self.tally.totals.dead_lettered += 1;
        let error = event.past.and_then(|past| past.error);
        notify(
            self.rows,
            "dead_letter",
            &json!({ "queue": self.name, "seq": seq, "id": event.id, "key": event.key, "error": error }),
        )
    }

    fn exhume(&mut self, seq: u64) -> io::Result<Option<Event>> {
        let Some(event) = self.pull(Pile::Dead, Hex(seq))? else { return Ok(None) };
        let (line, blocked) = (self.control().settings.line_of(&event.key), self.control().blocked());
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
    type Reply = Verdict<()>;

    fn apply(self, rows: &mut dyn RowsMut, stamp: Stamp) -> io::Result<Self::Reply> {
        edit(rows, stamp, &self.queue, |queue| {
            let gone = || Code::NotFound.because(format!("no event with the `seq` {} is waiting", self.seq));
            let mut event = queue.withdraw(self.seq)?.ok_or_else(gone)?;
            // It may be in flight.
            let past = event.past.get_or_insert_default();
            let cause = past.error.take().or_else(|| queue.tally.last_error.clone());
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
    type Reply = Verdict<Vec<u64>>;

    fn apply(self, rows: &mut dyn RowsMut, stamp: Stamp) -> io::Result<Self::Reply> {
        edit(rows, stamp, &self.queue, |queue| {
            let seqs = match self.which {
                Which::These(seqs) => seqs,
                Which::From(from) => {
                    let page = queue.control().pile(Pile::Dead).page(queue.rows, Hex(from), MAX_SETTLED)?;
                    page.iter().map(|(key, _)| Ok(Hex::split(key)?.0)).collect::<io::Result<_>>()?
                }
            };
            let (mut settled, mut keys) = (Vec::new(), Vec::new());
            for seq in seqs {
                let Some(event) = queue.exhume(seq)? else { continue };
                settled.push(seq);
                keys.push(event.key.clone());
                if self.is_retry { queue.revive(seq, event)? } else { queue.tally.totals.discarded += 1 }
            }
            if !settled.is_empty() {
                queue.next_epoch(Some(&keys));
            }
            Ok(settled)
        })
    }
}
