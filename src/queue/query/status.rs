//! Queues as users see them.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::config::Name;
use crate::queue::machine::records;
use crate::queue::machine::records::{
    CATALOG, COUNTERS, Event, EventState, METADATA, QueueCounters, QueueMetadata,
};
use crate::queue::machine::settings::Settings;
use crate::queue::types::events::Totals;
use crate::queue::types::settings::QueueSettings;
use crate::store::{ApplyContext, CommandResult, Hex, Query, Rows, refusable};
use crate::units::{Moment, Span};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Queue)]
pub struct QueueStatus {
    #[schema(example = "receipts")]
    pub name: String,
    pub state: State,
    /// Events that are due and have not been acknowledged, with those in flight.
    pub depth: u64,
    pub in_flight: u64,
    /// Events whose `delay` has yet to pass.
    pub delayed: u64,
    pub dead_letters: u64,
    pub retained: u64,
    /// Of all of those together.
    pub bytes: u64,
    /// How long the event at the head has waited.
    pub oldest_age: Span,
    /// Absent while the queue is empty.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Head, required = false)]
    pub head: Option<Head>,
    /// Why the latest delivery failed, if it did.
    #[schema(required)]
    pub last_error: Option<String>,
    pub holds: Vec<HoldStatus>,
    /// Events a second, over the last 5 to 10 seconds.
    pub publish_rate: f64,
    pub delivery_rate: f64,
    pub totals: Totals,
    #[schema(value_type = QueueSettings)]
    pub settings: Settings,
}

/// `pausing` lasts while a batch is still in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[schema(as = QueueState)]
pub enum State {
    Running,
    Pausing,
    Paused,
}

/// The oldest waiting event.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = QueueHead)]
pub struct Head {
    pub seq: u64,
    pub id: String,
    pub key: String,
    /// Whether it waits behind a dead letter.
    pub blocked: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Hold)]
pub struct HoldStatus {
    pub kind: HoldKind,
    /// Null for a hold on the whole cluster.
    #[schema(required, value_type = Option<String>)]
    pub node: Option<Name>,
    pub since: Moment,
}

/// `replay` lasts only while a replay gathers its events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum HoldKind {
    Cluster,
    Node,
    Readiness,
    Replay,
}

/// The instance of each running member that has an app.
pub type Running = BTreeMap<Name, u64>;

/// One queue, or all of them.
#[derive(Serialize, Deserialize)]
pub struct Inspect {
    pub queue: Option<Name>,
    pub running: Running,
}

impl Query for Inspect {
    const NAME: &'static str = "inspect_queues";
    type Answer = CommandResult<Vec<QueueStatus>>;
}

impl Inspect {
    pub fn answer(self, rows: &dyn Rows, stamp: ApplyContext) -> io::Result<<Self as Query>::Answer> {
        refusable(|| {
            if let Some(name) = &self.queue {
                let (metadata, counters) = records::find(rows, name)?;
                return Ok(vec![self.status(rows, stamp, name.to_string(), &metadata, counters)?]);
            }
            let status = |(name, metadata): (String, QueueMetadata)| {
                let counters = COUNTERS.get(rows, Hex(metadata.id))?.unwrap_or_default();
                Ok(self.status(rows, stamp, name, &metadata, counters)?)
            };
            METADATA.all(rows)?.into_iter().map(status).collect()
        })
    }

    fn status(
        &self,
        rows: &dyn Rows,
        stamp: ApplyContext,
        name: String,
        metadata: &QueueMetadata,
        counters: QueueCounters,
    ) -> io::Result<QueueStatus> {
        let flights = metadata.flights().all(rows)?;
        let first = metadata.pile(EventState::Waiting).page(rows, Hex(counters.floor), 1)?.pop();
        let oldest_age = Span(first.as_ref().map_or(0, |(_, event)| stamp.now.saturating_sub(event.since)));
        let head = |(seq, Event { id, key, .. }): (String, Event)| -> io::Result<Head> {
            let (seq, _) = Hex::split(&seq)?;
            Ok(Head { seq, blocked: metadata.is_blocked(rows, &counters, &key, seq)?, id, key })
        };
        Ok(QueueStatus {
            name,
            state: match metadata.paused_since {
                None => State::Running,
                Some(_) if flights.is_empty() => State::Paused,
                Some(_) => State::Pausing,
            },
            depth: counters.count(EventState::Waiting),
            in_flight: flights.iter().map(|(_, flight)| flight.seqs.len() as u64).sum(),
            delayed: counters.count(EventState::Delayed),
            dead_letters: counters.count(EventState::Dead),
            retained: counters.count(EventState::Retained),
            bytes: counters.bytes(),
            oldest_age,
            head: first.map(head).transpose()?,
            holds: metadata.holds(&self.running, Moment(stamp.wall)),
            publish_rate: counters.publishing.per_second(stamp.now),
            delivery_rate: counters.delivering.per_second(stamp.now),
            last_error: counters.last_error,
            totals: counters.totals.into(),
            settings: metadata.settings.clone(),
        })
    }
}

impl QueueMetadata {
    pub fn holds(&self, running: &Running, now: Moment) -> Vec<HoldStatus> {
        let hold = |kind, node: Option<&Name>, since: Option<Moment>| {
            Some(HoldStatus { kind, node: node.cloned(), since: since? })
        };
        let mut all = vec![
            hold(HoldKind::Cluster, None, self.paused_since),
            hold(HoldKind::Replay, None, self.replaying_since),
        ];
        // Where every start is held anyway, the hold of a node that is down says nothing.
        let nodes: BTreeSet<_> =
            self.nodes.keys().filter(|_| self.settings.resume_on_start).chain(running.keys()).collect();
        for node in nodes {
            let (holds, instance) = (self.nodes.get(node).cloned().unwrap_or_default(), running.get(node));
            let is_new_start = instance.is_some_and(|instance| self.is_new_start(node, *instance));
            all.push(hold(HoldKind::Node, Some(node), holds.held_since.or(is_new_start.then_some(now))));
            all.push(hold(HoldKind::Readiness, Some(node), instance.and(holds.unready_since)));
        }
        all.into_iter().flatten().collect()
    }
}

/// Whether something that an order began is over. It can be waited for.
#[derive(Serialize, Deserialize)]
pub struct IsOver(pub Name, pub Process);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Process {
    /// Those of one node, or of all.
    Flights(Option<Name>),
    Replay,
}

impl Query for IsOver {
    const NAME: &'static str = "queue_process";
    type Answer = bool;

    fn awaits(&self, rows: &dyn Rows) -> io::Result<Option<String>> {
        let Some(metadata) = METADATA.get(rows, &self.0)? else { return Ok(None) };
        let Process::Flights(node) = &self.1 else {
            return Ok(metadata.replaying_since.map(|_| CATALOG.key("")));
        };
        let mut flights = metadata.flights().all(rows)?.into_iter();
        let flight = flights.find(|(_, flight)| node.as_ref().is_none_or(|node| *node == flight.node));
        Ok(flight.map(|(key, _)| metadata.flights().key(key)))
    }
}
