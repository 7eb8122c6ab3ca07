//! What operators and apps do to a queue as a whole: declare, hold, purge, replay and delete it.

use std::collections::BTreeMap;
use std::io;

use serde::{Deserialize, Serialize};

use super::edit::{edit, next_version};
use super::maintenance::{Maintenance, sweep};
use super::records;
use super::records::{COUNTERS, EventState, MAX_QUEUES, METADATA, QueueMetadata, Selection};
use super::settings::Settings;
use crate::config::Name;
use crate::problem::Code;
use crate::session;
use crate::store::{ApplyContext, Command, CommandResult, Hex, RowsMut, cancel_timer, refusable};
use crate::units::Moment;

/// Past this many, a queue forgets the nodes that are gone, as pods with new names leave them behind.
const MAX_NODES: usize = 64;

#[derive(Debug, Serialize, Deserialize)]
pub struct Declare {
    pub queue: Name,
    pub settings: Settings,
    /// The instance of each running node. `resume_on_start` concerns only later starts.
    pub running: BTreeMap<Name, u64>,
    /// Random, for a new queue's index. An entry of format 2 has none, and must apply as it did then: with no index.
    #[serde(default)]
    pub salt: Option<u64>,
}

impl Command for Declare {
    const NAME: &'static str = "declare_queue";
    /// Whether the queue is new.
    type Reply = CommandResult<bool>;

    fn apply(self, rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<Self::Reply> {
        let Self { queue: name, settings, running, salt } = self;
        let is_new = !METADATA.has(rows, &name)?;
        if is_new {
            if METADATA.keys(rows, "", MAX_QUEUES)?.len() == MAX_QUEUES {
                return Ok(Err(
                    Code::Conflict.because(format!("the cluster has its limit of {MAX_QUEUES} queues"))
                ));
            }
            let metadata = QueueMetadata {
                id: next_version(rows, stamp)?,
                shelf: next_version(rows, stamp)?,
                epoch: 0,
                indexed_below: salt.map_or(0, |_| u64::MAX),
                salt: salt.unwrap_or(0),
                settings: Settings { resume_on_start: true, ..settings.clone() },
                paused_since: settings.start_paused.then_some(Moment(stamp.wall)),
                nodes: BTreeMap::new(),
                replaying_since: None,
                restored_at: Moment(0),
            };
            METADATA.put(rows, &name, &metadata);
            COUNTERS.put(rows, Hex(metadata.id), &Default::default());
        }
        edit(rows, stamp, &name, |queue| {
            let old = &queue.metadata().settings;
            if let Some(field) = old.conflict_with(&settings) {
                let detail =
                    format!("the queue {name} has another `{field}`, which cannot change; delete it first");
                return Err(Code::Conflict.because(detail).into());
            }
            if *old != settings {
                queue.next_epoch((old.on_dead_letter == settings.on_dead_letter).then_some(&[]));
                let metadata = queue.metadata_mut();
                if metadata.settings.resume_on_start && !settings.resume_on_start {
                    for (node, instance) in running {
                        metadata.nodes.entry(node).or_default().instance = instance;
                    }
                }
                metadata.settings = settings;
                queue.maintain_by(stamp.now);
            }
            Ok(is_new)
        })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Hold {
    pub queue: Name,
    /// A member and its instance. Without one, the whole cluster.
    pub node: Option<(Name, u64)>,
    pub change: HoldChange,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HoldChange {
    Pause,
    Resume,
    /// The node says that it has started, so that its hold has a time.
    Started,
    Ready,
    Unready,
}

impl Command for Hold {
    const NAME: &'static str = "hold_queue";
    const IS_URGENT: bool = true;
    /// Whether it changed anything.
    type Reply = CommandResult<bool>;

    fn apply(self, rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<Self::Reply> {
        let (change, now) = (self.change, Moment(stamp.wall));
        edit(rows, stamp, &self.queue, |queue| {
            let mut metadata = queue.metadata().clone();
            let since = match self.node {
                None => &mut metadata.paused_since,
                Some((node, instance)) => {
                    let is_new_start = metadata.is_new_start(&node, instance);
                    let holds = metadata.nodes.entry(node).or_default();
                    holds.instance = instance;
                    if is_new_start {
                        holds.held_since.get_or_insert(now);
                    }
                    match change {
                        HoldChange::Ready | HoldChange::Unready => &mut holds.unready_since,
                        _ => &mut holds.held_since,
                    }
                }
            };
            let is_changed = match change {
                HoldChange::Pause | HoldChange::Unready => {
                    since.is_none().then(|| *since = Some(now)).is_some()
                }
                HoldChange::Resume | HoldChange::Ready => since.take().is_some(),
                HoldChange::Started => false,
            };
            if metadata.nodes.len() > MAX_NODES {
                let (open, keeps_holds) =
                    (session::open_nodes(queue.rows)?, metadata.settings.resume_on_start);
                metadata.nodes.retain(|node, holds| {
                    open.contains(node.as_str()) || (keeps_holds && holds.held_since.is_some())
                });
            }
            if metadata != *queue.metadata() {
                *queue.metadata_mut() = metadata;
            }
            Ok(is_changed)
        })
    }
}

/// Drops the events that wait or are delayed.
#[derive(Debug, Serialize, Deserialize)]
pub struct Purge(pub Name);

impl Command for Purge {
    const NAME: &'static str = "purge_queue";
    /// How many.
    type Reply = CommandResult<u64>;

    fn apply(self, rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<Self::Reply> {
        edit(rows, stamp, &self.0, |queue| {
            let (old, new) = (queue.metadata().shelf, next_version(queue.rows, stamp)?);
            sweep(queue.rows, stamp, old);
            queue.move_to_shelf(new);
            queue.end_replay();
            let emptied = [EventState::Waiting, EventState::Delayed]
                .map(|pile| std::mem::take(&mut queue.counters.piles[pile as usize]));
            let count = emptied.iter().map(|size| size.0).sum();
            queue.counters.totals.purged += count;
            queue.counters.last_error = None;
            Ok(count)
        })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Replay {
    pub queue: Name,
    pub selection: Selection,
}

impl Command for Replay {
    const NAME: &'static str = "replay_queue";
    /// The total of replayed events before this one.
    type Reply = CommandResult<u64>;

    fn apply(self, rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<Self::Reply> {
        edit(rows, stamp, &self.queue, |queue| {
            if queue.metadata().settings.retain.is_none() {
                return Err(Code::Conflict
                    .because("the queue keeps no delivered events; declare it with `retain`")
                    .into());
            }
            if queue.counters.replay.is_some() {
                return Err(Code::Conflict.because("an earlier replay is still gathering its events").into());
            }
            queue.counters.replay = Some(self.selection);
            queue.metadata_mut().replaying_since = Some(Moment(stamp.wall));
            queue.maintain_by(stamp.now);
            Ok(queue.counters.totals.replayed)
        })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Delete {
    pub queue: Name,
    pub is_forced: bool,
}

impl Command for Delete {
    const NAME: &'static str = "delete_queue";
    type Reply = CommandResult<()>;

    fn apply(self, rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<Self::Reply> {
        refusable(|| {
            let (metadata, counters) = records::find(rows, &self.queue)?;
            let held: u64 = counters.piles.iter().map(|size| size.0).sum();
            if held > 0 && !self.is_forced {
                let detail = format!(
                    "the queue holds events ({held} waiting, dead or retained); `force=true` or `--force` drops them"
                );
                return Err(Code::Conflict.because(detail).into());
            }
            METADATA.remove(rows, &self.queue);
            COUNTERS.remove(rows, Hex(metadata.id));
            if let Some(planned) = counters.chores_at {
                cancel_timer::<Maintenance>(rows, planned, &self.queue);
            }
            sweep(rows, stamp, metadata.id);
            sweep(rows, stamp, metadata.shelf);
            next_version(rows, stamp)?;
            Ok(())
        })
    }
}

/// Pauses every queue, since it may repeat work.
pub fn after_restore(rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<()> {
    for name in METADATA.keys(rows, "", MAX_QUEUES)?.iter().filter_map(|name| name.parse().ok()) {
        let _ = edit(rows, stamp, &name, |queue| {
            let metadata = queue.metadata_mut();
            metadata.restored_at = Moment(stamp.wall);
            metadata.paused_since.get_or_insert(metadata.restored_at);
            // Past those that the old store gave out after the backup.
            queue.counters.last_seq += 1 << 32;
            Ok(())
        })?;
    }
    Ok(())
}
