//! Queues as users see them.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::config::Name;
use crate::queue::machine::records;
use crate::queue::machine::records::{CATALOG, CONTROLS, Control, Event, Pile, TALLIES, Tally, Totals};
use crate::queue::machine::settings::Settings;
use crate::store::{Hex, Query, Rows, Stamp, Verdict, refusable};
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
    type Answer = Verdict<Vec<QueueStatus>>;
}

impl Inspect {
    pub fn answer(self, rows: &dyn Rows, stamp: Stamp) -> io::Result<<Self as Query>::Answer> {
        refusable(|| {
            if let Some(name) = &self.queue {
                let (control, tally) = records::find(rows, name)?;
                return Ok(vec![self.status(rows, stamp, name.to_string(), &control, tally)?]);
            }
            let status = |(name, control): (String, Control)| {
                let tally = TALLIES.get(rows, Hex(control.id))?.unwrap_or_default();
                Ok(self.status(rows, stamp, name, &control, tally)?)
            };
            CONTROLS.all(rows)?.into_iter().map(status).collect()
        })
    }

    fn status(
        &self,
        rows: &dyn Rows,
        stamp: Stamp,
        name: String,
        control: &Control,
        tally: Tally,
    ) -> io::Result<QueueStatus> {
        let flights = control.flights().all(rows)?;
        let first = control.pile(Pile::Waiting).page(rows, Hex(tally.floor), 1)?.pop();
        let oldest_age = Span(first.as_ref().map_or(0, |(_, event)| stamp.now.saturating_sub(event.since)));
        let head = |(seq, Event { id, key, .. }): (String, Event)| -> io::Result<Head> {
            let (seq, _) = Hex::split(&seq)?;
            Ok(Head { seq, blocked: control.is_blocked(rows, &tally, &key, seq)?, id, key })
        };
        Ok(QueueStatus {
            name,
            state: match control.paused_since {
                None => State::Running,
                Some(_) if flights.is_empty() => State::Paused,
                Some(_) => State::Pausing,
            },
            depth: tally.count(Pile::Waiting),
            in_flight: flights.iter().map(|(_, flight)| flight.seqs.len() as u64).sum(),
            delayed: tally.count(Pile::Delayed),
            dead_letters: tally.count(Pile::Dead),
            retained: tally.count(Pile::Retained),
            bytes: tally.bytes(),
            oldest_age,
            head: first.map(head).transpose()?,
            holds: control.holds(&self.running, Moment(stamp.wall)),
            publish_rate: tally.publishing.per_second(stamp.now),
            delivery_rate: tally.delivering.per_second(stamp.now),
            last_error: tally.last_error,
            totals: tally.totals,
            settings: control.settings.clone(),
        })
    }
}

impl Control {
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
        let Some(control) = CONTROLS.get(rows, &self.0)? else { return Ok(None) };
        let Process::Flights(node) = &self.1 else {
            return Ok(control.replaying_since.map(|_| CATALOG.key("")));
        };
        let mut flights = control.flights().all(rows)?.into_iter();
        let flight = flights.find(|(_, flight)| node.as_ref().is_none_or(|node| *node == flight.node));
        Ok(flight.map(|(key, _)| control.flights().key(key)))
    }
}
