//! The queries that consumers send to the store. They ask which queues exist, which events a node should deliver,
//! and what an in-flight batch contains.

use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::search::{ScanRange, ScanResult, search};
use crate::config::Name;
use crate::queue::machine::records::{
    self, BatchId, CATALOG, COUNTERS, EventState, Grant, IN_FLIGHT, METADATA, QueueMetadata,
};
use crate::runtime::HashSet;
use crate::store::{Hex, Query, Rows, Watched};

/// Every queue's metadata, by the queue's name.
pub struct Catalog;

impl Watched for Catalog {
    const NAME: &'static str = "queues";
    type Value = BTreeMap<String, QueueMetadata>;

    fn version_row() -> String {
        CATALOG.key("")
    }

    fn read(rows: &dyn Rows, _: Option<u64>) -> io::Result<Self::Value> {
        METADATA.all(rows).map(BTreeMap::from_iter)
    }
}

/// Finds the waiting events that the grant's holder should deliver.
#[derive(Debug, Serialize, Deserialize)]
pub struct Scan {
    pub queue: Name,
    pub grant: Grant,
    pub range: ScanRange,
}

impl Query for Scan {
    const NAME: &'static str = "scan";
    /// `None` if the grant does not match this replica's state, or if the index is not yet complete.
    type Answer = Option<ScanResult>;

    fn may_be_stale(&self, _: &dyn Rows) -> io::Result<bool> {
        Ok(true)
    }

    fn watched_row(&self, rows: &dyn Rows) -> io::Result<Option<String>> {
        let id = Hex(self.grant.queue);
        Ok(COUNTERS
            .get(rows, id)?
            .filter(|counters| counters.last_seq < self.range.from)
            .map(|_| COUNTERS.key(id)))
    }
}

impl Scan {
    pub fn answer(self, rows: &dyn Rows) -> io::Result<Option<ScanResult>> {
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

/// Finds the keys that must be rescanned because of the epochs `after + 1..=up_to`.
#[derive(Serialize, Deserialize)]
pub struct Reopened {
    pub queue: Name,
    pub after: u64,
    pub up_to: u64,
}

impl Query for Reopened {
    const NAME: &'static str = "reopened";
    /// The ring positions of those keys, or `None` if any key may be affected.
    type Answer = Option<HashSet<u32>>;
}

impl Reopened {
    pub fn answer(self, rows: &dyn Rows) -> io::Result<<Self as Query>::Answer> {
        let Some(metadata) = records::metadata(rows, &self.queue)? else { return Ok(None) };
        let mut all = HashSet::default();
        for epoch in self.after + 1..=self.up_to {
            let Some(positions) = metadata.reopened().get(rows, Hex(epoch))? else { return Ok(None) };
            all.extend(positions);
        }
        Ok(Some(all))
    }
}

/// Reads the events of an in-flight batch.
#[derive(Serialize, Deserialize)]
pub struct Fetch(pub BatchId);

impl Query for Fetch {
    const NAME: &'static str = "fetch";
    /// Each sequence number in the batch, with the event's row unless the event is gone. `None` if the batch or its
    /// queue is unknown.
    type Answer = Option<Vec<(u64, Option<Bytes>)>>;

    /// A stale read is safe, because a replica that has the batch's record also has every earlier write.
    fn may_be_stale(&self, _: &dyn Rows) -> io::Result<bool> {
        Ok(true)
    }
}

impl Fetch {
    pub fn answer(self, rows: &dyn Rows) -> io::Result<<Self as Query>::Answer> {
        let Some(batch) = IN_FLIGHT.get(rows, self.0.key())? else { return Ok(None) };
        let metadata =
            records::metadata(rows, &batch.queue)?.filter(|metadata| metadata.id == self.0.grant.queue);
        let Some(waiting) = metadata.map(|metadata| metadata.events(EventState::Waiting)) else {
            return Ok(None);
        };
        batch
            .seqs
            .into_iter()
            .map(|seq| Ok((seq, waiting.raw(rows, Hex(seq))?)))
            .collect::<io::Result<_>>()
            .map(Some)
    }
}
