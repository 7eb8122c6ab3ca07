//! What couriers ask the store: which queues there are, which events are theirs, and what is in a flight.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::search::search;
use crate::config::Name;
use crate::queue::machine::records;
use crate::queue::machine::records::{
    BatchId, CATALOG, COUNTERS, EventState, Grant, IN_FLIGHT, METADATA, QueueMetadata,
};
use crate::store::{Hex, Query, Rows};

/// It holds the version that was last seen.
#[derive(Serialize, Deserialize)]
pub struct Catalog(pub Option<u64>);

impl Query for Catalog {
    const NAME: &'static str = "queues";
    /// The version, and the queues if that is news.
    type Answer = (u64, Option<BTreeMap<String, QueueMetadata>>);

    fn awaits(&self, rows: &dyn Rows) -> io::Result<Option<String>> {
        Ok((self.0 == Some(CATALOG.get(rows, "")?.unwrap_or(0))).then(|| CATALOG.key("")))
    }
}

impl Catalog {
    pub fn answer(self, rows: &dyn Rows) -> io::Result<<Self as Query>::Answer> {
        let version = CATALOG.get(rows, "")?.unwrap_or(0);
        let all = (self.0 != Some(version)).then(|| METADATA.all(rows)).transpose()?;
        Ok((version, all.map(BTreeMap::from_iter)))
    }
}

/// Finds the waiting events that the grant's holder is to deliver.
#[derive(Debug, Serialize, Deserialize)]
pub struct Scan {
    pub queue: Name,
    pub grant: Grant,
    pub range: Range,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Range {
    pub from: u64,
    /// For keys that lag: where to stop, and the keys.
    pub behind: Option<(u64, HashSet<Arc<str>>)>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Found {
    /// Sequence number, key and size.
    pub events: Vec<(u64, Arc<str>, usize)>,
    /// Keys that have more events than one scan gives, each with the first that is left out.
    pub cut: Vec<(u64, Arc<str>)>,
    /// Everything below this has been looked at.
    pub next: u64,
}

impl Query for Scan {
    const NAME: &'static str = "scan";
    /// `None` if the grant is not this replica's latest, or the index is not yet whole.
    type Answer = Option<Found>;

    fn may_be_stale(&self, _: &dyn Rows) -> io::Result<bool> {
        Ok(true)
    }

    fn awaits(&self, rows: &dyn Rows) -> io::Result<Option<String>> {
        let id = Hex(self.grant.queue);
        Ok(COUNTERS
            .get(rows, id)?
            .filter(|counters| counters.last_seq < self.range.from)
            .map(|_| COUNTERS.key(id)))
    }
}

impl Scan {
    pub fn answer(self, rows: &dyn Rows) -> io::Result<Option<Found>> {
        let Self { grant, range, .. } = self;
        let is_current = |metadata: &Rc<QueueMetadata>| {
            (metadata.id, metadata.epoch) == (grant.queue, grant.epoch) && metadata.is_indexed()
        };
        let Some(metadata) = records::metadata(rows, &self.queue)?.filter(is_current) else {
            return Ok(None);
        };
        search(rows, &metadata, grant, &range)
    }
}

/// Which lines may have had events come back between two epochs.
#[derive(Serialize, Deserialize)]
pub struct Reopened {
    pub queue: Name,
    pub after: u64,
    pub up_to: u64,
}

impl Query for Reopened {
    const NAME: &'static str = "reopened";
    /// Their positions, or `None` if it may be any.
    type Answer = Option<HashSet<u32>>;
}

impl Reopened {
    pub fn answer(self, rows: &dyn Rows) -> io::Result<<Self as Query>::Answer> {
        let Some(metadata) = records::metadata(rows, &self.queue)? else { return Ok(None) };
        let mut all = HashSet::new();
        for epoch in self.after + 1..=self.up_to {
            let Some(lines) = metadata.reopened().get(rows, Hex(epoch))? else { return Ok(None) };
            all.extend(lines);
        }
        Ok(Some(all))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Fetch(pub BatchId);

impl Query for Fetch {
    const NAME: &'static str = "fetch";
    /// A replica that has the flight has all that came before it.
    /// Each sequence number of the flight, with its row unless that is gone.
    type Answer = Option<Vec<(u64, Option<Bytes>)>>;

    fn may_be_stale(&self, _: &dyn Rows) -> io::Result<bool> {
        Ok(true)
    }
}

impl Fetch {
    pub fn answer(self, rows: &dyn Rows) -> io::Result<<Self as Query>::Answer> {
        let Some(flight) = IN_FLIGHT.get(rows, self.0.key())? else { return Ok(None) };
        let metadata =
            records::metadata(rows, &flight.queue)?.filter(|metadata| metadata.id == self.0.grant.queue);
        let Some(waiting) = metadata.map(|metadata| metadata.pile(EventState::Waiting)) else {
            return Ok(None);
        };
        flight
            .seqs
            .into_iter()
            .map(|seq| Ok((seq, waiting.raw(rows, Hex(seq))?)))
            .collect::<io::Result<_>>()
            .map(Some)
    }
}
