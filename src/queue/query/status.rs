//! The status of queues as users see it, and the query that waits for a pause or a replay to finish.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::config::Name;
use crate::queue::machine::records::{
    self, CATALOG, COUNTERS, Event, EventState, METADATA, QueueCounters, QueueMetadata,
};
use crate::queue::machine::settings::Settings;
use crate::queue::types::events::Totals;
use crate::queue::types::settings::QueueSettings;
use crate::store::{ApplyContext, CommandResult, Hex, Query, Rows, refusable};
use crate::units::{Span, Timestamp};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Queue)]
pub struct QueueStatus {
    #[schema(example = "receipts")]
    pub name: String,
    pub state: State,
    /// The events that are due and have not been acknowledged, including the events in flight.
    pub depth: u64,
    pub in_flight: u64,
    /// Events whose `delay` has yet to pass.
    pub delayed: u64,
    pub dead_letters: u64,
    pub retained: u64,
    /// The size of everything that counts towards `max_bytes`: the waiting, delayed and retained events, the dead
    /// letters, and the remembered ids.
    pub bytes: u64,
    /// How long the event at the head has waited.
    pub oldest_age: Span,
    /// The oldest waiting event. The field is absent while no event is waiting.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Head, required = false)]
    pub head: Option<Head>,
    /// Why the latest delivery failed, if it did.
    #[schema(required)]
    pub last_error: Option<String>,
    pub holds: Vec<HoldStatus>,
    /// Events published per second, over the last 5 to 10 seconds.
    pub publish_rate: f64,
    /// Events delivered per second, over the last 5 to 10 seconds.
    pub delivery_rate: f64,
    pub totals: Totals,
    #[schema(value_type = QueueSettings)]
    pub settings: Settings,
}

/// A queue that has been paused is `pausing` while a batch is still in flight, and `paused` afterwards.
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
    /// Whether the event waits behind a dead letter.
    pub blocked: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Hold)]
pub struct HoldStatus {
    pub kind: HoldKind,
    /// The member that is held, or null for a hold on the whole cluster.
    #[schema(required, value_type = Option<String>)]
    pub node: Option<Name>,
    pub since: Timestamp,
}

/// The reason for a hold. A `replay` hold lasts only while a replay gathers its events.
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

/// Reads the status of one queue, or of every queue if `queue` is `None`.
#[derive(Serialize, Deserialize)]
pub struct InspectQueues {
    pub queue: Option<Name>,
    pub running: Running,
}

impl Query for InspectQueues {
    const NAME: &'static str = "inspect_queues";
    type Answer = CommandResult<Vec<QueueStatus>>;
}

impl InspectQueues {
    pub fn answer(self, rows: &dyn Rows, context: ApplyContext) -> io::Result<<Self as Query>::Answer> {
        refusable(|| {
            if let Some(name) = &self.queue {
                let (metadata, counters) = records::find(rows, name)?;
                return Ok(vec![self.status(rows, context, name.to_string(), &metadata, counters)?]);
            }
            let status = |(name, metadata): (String, QueueMetadata)| {
                let counters = COUNTERS.get(rows, Hex(metadata.id))?.unwrap_or_default();
                Ok(self.status(rows, context, name, &metadata, counters)?)
            };
            METADATA.all(rows)?.into_iter().map(status).collect()
        })
    }

    fn status(
        &self,
        rows: &dyn Rows,
        context: ApplyContext,
        name: String,
        metadata: &QueueMetadata,
        counters: QueueCounters,
    ) -> io::Result<QueueStatus> {
        let batches = metadata.in_flight_batches().all(rows)?;
        let first = metadata.events(EventState::Waiting).page(rows, Hex(counters.floor), 1)?.pop();
        let oldest_age = Span(first.as_ref().map_or(0, |(_, event)| context.now.saturating_sub(event.since)));
        let head = |(seq, Event { id, key, .. }): (String, Event)| -> io::Result<Head> {
            let (seq, _) = Hex::split(&seq)?;
            Ok(Head { seq, blocked: metadata.is_blocked(rows, &counters, &key, seq)?, id, key })
        };
        Ok(QueueStatus {
            name,
            state: match metadata.paused_since {
                None => State::Running,
                Some(_) if batches.is_empty() => State::Paused,
                Some(_) => State::Pausing,
            },
            depth: counters.count(EventState::Waiting),
            in_flight: batches.iter().map(|(_, batch)| batch.seqs.len() as u64).sum(),
            delayed: counters.count(EventState::Delayed),
            dead_letters: counters.count(EventState::Dead),
            retained: counters.count(EventState::Retained),
            bytes: counters.bytes(),
            oldest_age,
            head: first.map(head).transpose()?,
            holds: metadata.holds(&self.running, Timestamp(context.wall)),
            publish_rate: counters.publishing.per_second(context.now),
            delivery_rate: counters.delivering.per_second(context.now),
            last_error: counters.last_error,
            totals: counters.totals.into(),
            settings: metadata.settings.clone(),
        })
    }
}

impl QueueMetadata {
    /// Lists the holds that apply. A hold on a new start that the store has not yet recorded is dated `now`.
    pub fn holds(&self, running: &Running, now: Timestamp) -> Vec<HoldStatus> {
        let hold = |kind, node: Option<&Name>, since: Option<Timestamp>| {
            Some(HoldStatus { kind, node: node.cloned(), since: since? })
        };
        let mut all = vec![
            hold(HoldKind::Cluster, None, self.paused_since),
            hold(HoldKind::Replay, None, self.replaying_since),
        ];
        // With `resume_on_start: false`, only running nodes are listed. A stopped node will be held at its next
        // start anyway, so its hold tells the user nothing.
        let nodes: BTreeSet<_> =
            self.nodes.keys().filter(|_| self.settings.resume_on_start).chain(running.keys()).collect();
        for node in nodes {
            let holds = self.nodes.get(node).cloned().unwrap_or_default();
            let instance = running.get(node);
            let is_new_start = instance.is_some_and(|instance| self.is_new_start(node, *instance));
            all.push(hold(HoldKind::Node, Some(node), holds.held_since.or(is_new_start.then_some(now))));
            all.push(hold(HoldKind::Readiness, Some(node), instance.and(holds.unready_since)));
        }
        all.into_iter().flatten().collect()
    }
}

/// Asks whether a process in the named queue has finished. The caller can long-poll for the end.
#[derive(Serialize, Deserialize)]
pub struct HasEnded(pub Name, pub QueueActivity);

/// A process whose end [`HasEnded`] can wait for.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QueueActivity {
    /// The in-flight batches of one node, or of every node.
    Flights(Option<Name>),
    /// A replay's gathering of its events.
    Replay,
}

impl Query for HasEnded {
    const NAME: &'static str = "queue_process";
    type Answer = bool;

    fn watched_row(&self, rows: &dyn Rows) -> io::Result<Option<String>> {
        let Some(metadata) = METADATA.get(rows, &self.0)? else { return Ok(None) };
        let QueueActivity::Flights(node) = &self.1 else {
            return Ok(metadata.replaying_since.map(|_| CATALOG.key("")));
        };
        let mut batches = metadata.in_flight_batches().all(rows)?.into_iter();
        let batch = batches.find(|(_, batch)| node.as_ref().is_none_or(|node| *node == batch.node));
        Ok(batch.map(|(key, _)| metadata.in_flight_batches().key(key)))
    }
}
