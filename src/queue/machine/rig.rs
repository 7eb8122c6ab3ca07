//! A test fixture with one queue, in a store that has no Raft and no disk.

use std::collections::HashSet;

use super::batches::ClaimBatch;
use super::index::Entry;
use super::publish::Published;
use super::records::{BatchId, Event, Grant, QueueMetadata};
use crate::config::Name;
use crate::json::RawJson;
use crate::queue::query::search::ScanRange;
use crate::queue::query::status::Running;
use crate::queue::*;
use crate::store::{Hex, Sandbox, decode};
use crate::units::Span;
use crate::{roster, session};

pub struct Rig {
    pub store: Sandbox,
    pub session: u64,
    /// The number of the latest batch.
    number: u64,
}

pub fn name() -> Name {
    "q".parse().unwrap()
}

impl Rig {
    pub fn new(settings: serde_json::Value) -> Self {
        Self::salted(settings, Some(1))
    }

    /// With no salt, the queue has no index, like a queue from format 2.
    pub fn salted(settings: serde_json::Value, salt: Option<u64>) -> Self {
        let mut rig = Self {
            store: Sandbox::with(&[session::register, roster::register, register]),
            session: 0,
            number: 0,
        };
        rig.restart_node();
        let settings = serde_json::from_value::<QueueSettings>(settings).unwrap().into();
        assert!(
            rig.store.apply(CreateQueue { queue: name(), settings, running: Running::new(), salt }).unwrap()
        );
        rig
    }

    pub fn restart_node(&mut self) {
        self.store.apply(session::Command::Close { session: self.session });
        self.store.pass(0);
        self.session = self.join("n1");
    }

    /// Adds a node to the roster, and returns the node's session.
    pub fn join(&mut self, node: &str) -> u64 {
        let session = self.store.apply(session::Command::Open { node: node.into() });
        let member = roster::Member {
            node: node.parse().unwrap(),
            weight: 1,
            is_fit: true,
            adopted: 0,
            running: Vec::new(),
            releasing: Vec::new(),
            not_released: 0,
        };
        self.store.apply(roster::Command::Report { session, member });
        session
    }

    pub fn metadata(&self) -> QueueMetadata {
        self.store.current::<Catalog>().remove("q").unwrap()
    }

    pub fn grant(&self, session: u64) -> Grant {
        let metadata = self.metadata();
        let fence = roster::current_fence(&self.store.rows).unwrap();
        Grant { queue: metadata.id, epoch: metadata.epoch, fence, session }
    }

    /// The sequence numbers in the index.
    pub fn indexed(&self) -> Vec<u64> {
        let mut seqs = Vec::new();
        let note = |block: &str, row: &[u8]| {
            seqs.extend(Entry::all_in(row).map(|entry| entry.seq(Hex::split(block).unwrap().0)));
            Ok(true)
        };
        self.metadata().index().scan(&self.store.rows, "", note).unwrap();
        seqs
    }

    pub fn publish(
        &mut self,
        events: &[(&str, Option<String>, Option<Span>)],
    ) -> crate::store::CommandResult<Vec<Published>> {
        let new = |(key, id, delay): &(&str, Option<String>, _)| IncomingEvent {
            key: (*key).into(),
            data: RawJson::default(),
            id: id.clone(),
            delay: *delay,
        };
        self.store.apply(Publish { queue: name(), events: events.iter().map(new).collect(), trace: None })
    }

    /// The bytes that the remembered ids use, computed from their rows instead of read from the counters.
    pub fn recount_id_bytes(&self) -> u64 {
        let mut rows = self.store.rows.clone();
        super::migrate::count_id_bytes(&mut rows).unwrap();
        super::records::find(&rows, &name()).unwrap().1.id_bytes
    }

    /// Claims and fetches up to `count` events whose keys are not `busy`, as a consumer would.
    pub fn claim(&mut self, count: usize, busy: &HashSet<String>) -> Option<(BatchId, Vec<(u64, Event)>)> {
        let grant = self.grant(self.session);
        let found = self
            .store
            .answer(Scan { queue: name(), grant, range: ScanRange { from: 0, behind: None } })
            .unwrap();
        let wanted = found
            .events
            .into_iter()
            .filter(|(_, key, _)| !busy.contains(&**key))
            .map(|(seq, key, _)| (seq, key));
        self.number += 1;
        let batch_id = BatchId { grant, number: self.number };
        self.store.apply(ClaimBatch {
            queue: name(),
            node: name(),
            instance: 0,
            ticket: batch_id,
            wanted: wanted.take(count).collect(),
        })?;
        let rows = self.store.answer(Fetch(batch_id))?;
        Some((batch_id, rows.into_iter().map(|(seq, row)| (seq, decode(&row.unwrap()).unwrap())).collect()))
    }

    pub fn status(&self) -> QueueStatus {
        self.store.answer(InspectQueues { queue: Some(name()), running: Running::new() }).unwrap().remove(0)
    }

    pub fn peek(&self, is_dead: bool) -> Vec<(u64, String, u32)> {
        let (events, _) =
            self.store.answer(Peek { queue: name(), is_dead, key: None, after: 0, limit: 1000 }).unwrap();
        events.into_iter().map(|event| (event.seq, event.key, event.attempts)).collect()
    }
}
