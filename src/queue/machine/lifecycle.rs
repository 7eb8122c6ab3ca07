//! The commands that act on a whole queue: create, hold, purge, replay and delete.

use std::collections::BTreeMap;
use std::io;

use serde::{Deserialize, Serialize};

use super::edit::{edit, next_version};
use super::maintenance::{Maintenance, sweep};
use super::records::{self, COUNTERS, EventState, MAX_QUEUES, METADATA, QueueMetadata, ReplaySelection};
use super::settings::Settings;
use crate::config::Name;
use crate::problem::Code;
use crate::session;
use crate::store::{ApplyContext, Command, CommandResult, Hex, RowsMut, cancel_timer, refusable};
use crate::units::Timestamp;

/// When a queue has records of more nodes than this, it forgets the nodes that have no session. Otherwise pods that
/// restart under new names would make the list grow without bound.
const MAX_NODES: usize = 64;

/// Creates a queue, or replaces the settings of an existing queue.
#[derive(Debug, Serialize, Deserialize)]
pub struct CreateQueue {
    pub queue: Name,
    pub settings: Settings,
    /// The instance of each running node. These instances are not held, because `resume_on_start` applies only to
    /// later starts.
    pub running: BTreeMap<Name, u64>,
    /// A random salt for a new queue's index. A log entry from format 2 has no salt. Such an entry must apply as it
    /// did originally, so it creates a queue with no index.
    #[serde(default)]
    pub salt: Option<u64>,
}

impl Command for CreateQueue {
    const NAME: &'static str = "declare_queue";
    /// Whether the queue is new.
    type Reply = CommandResult<bool>;

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<Self::Reply> {
        let Self { queue: name, settings, running, salt } = self;
        let is_new = !METADATA.has(rows, &name)?;
        if is_new {
            if METADATA.keys(rows, "", MAX_QUEUES)?.len() == MAX_QUEUES {
                return Ok(Err(Code::Conflict
                    .because(format!("the cluster has reached its limit of {MAX_QUEUES} queues"))));
            }
            let metadata = QueueMetadata {
                id: next_version(rows, context)?,
                shelf: next_version(rows, context)?,
                epoch: 0,
                indexed_below: salt.map_or(0, |_| u64::MAX),
                salt: salt.unwrap_or(0),
                // If `resume_on_start` is false, the edit below sees a change and records the running nodes.
                settings: Settings { resume_on_start: true, ..settings.clone() },
                paused_since: settings.start_paused.then_some(Timestamp(context.wall)),
                nodes: BTreeMap::new(),
                replaying_since: None,
                restored_at: Timestamp(0),
            };
            METADATA.put(rows, &name, &metadata);
            COUNTERS.put(rows, Hex(metadata.id), &Default::default());
        }
        edit(rows, context, &name, |queue| {
            let old = &queue.metadata().settings;
            if let Some(field) = old.conflict_with(&settings) {
                let detail = format!(
                    "the queue {name} was created with a different `{field}`, which cannot change; delete the queue first"
                );
                return Err(Code::Conflict.because(detail).into());
            }
            if *old != settings {
                // Consumers rescan if `on_dead_letter` changes or the queue is serial. Otherwise they just renew their grants.
                queue.next_epoch((old.on_dead_letter == settings.on_dead_letter).then_some(&[]));
                let metadata = queue.metadata_mut();
                if metadata.settings.resume_on_start && !settings.resume_on_start {
                    for (node, instance) in running {
                        metadata.nodes.entry(node).or_default().instance = instance;
                    }
                }
                metadata.settings = settings;
                queue.schedule_maintenance(context.now);
            }
            Ok(is_new)
        })
    }
}

/// Sets or lifts a hold on a queue.
#[derive(Debug, Serialize, Deserialize)]
pub struct Hold {
    pub queue: Name,
    /// The member to which the hold applies, and its instance. `None` means the whole cluster.
    pub node: Option<(Name, u64)>,
    pub change: HoldChange,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HoldChange {
    Pause,
    Resume,
    /// The node reports that it has started, so that the hold from `resume_on_start: false` gets a start time.
    Started,
    /// The node reports that its app answers 200 at `ready_path`.
    Ready,
    /// The node reports that its app does not answer 200 at `ready_path`.
    Unready,
}

impl Command for Hold {
    const NAME: &'static str = "hold_queue";
    const IS_URGENT: bool = true;
    /// Whether the requested hold was set or lifted. `false` means that the hold was already in that state.
    type Reply = CommandResult<bool>;

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<Self::Reply> {
        let change = self.change;
        let now = Timestamp(context.wall);
        edit(rows, context, &self.queue, |queue| {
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
                    let is_new_hold = since.is_none();
                    since.get_or_insert(now);
                    is_new_hold
                }
                HoldChange::Resume | HoldChange::Ready => since.take().is_some(),
                HoldChange::Started => false,
            };
            if metadata.nodes.len() > MAX_NODES {
                let open = session::open_nodes(queue.rows)?;
                let keeps_holds = metadata.settings.resume_on_start;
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

/// Drops the waiting and delayed events of the named queue.
#[derive(Debug, Serialize, Deserialize)]
pub struct Purge(pub Name);

impl Command for Purge {
    const NAME: &'static str = "purge_queue";
    /// The number of events that were dropped.
    type Reply = CommandResult<u64>;

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<Self::Reply> {
        edit(rows, context, &self.0, |queue| {
            let old_generation = queue.metadata().shelf;
            let new_generation = next_version(queue.rows, context)?;
            sweep(queue.rows, context, old_generation);
            queue.start_generation(new_generation);
            queue.end_replay();
            let emptied = [EventState::Waiting, EventState::Delayed]
                .map(|state| std::mem::take(&mut queue.counters.piles[state as usize]));
            let count = emptied.iter().map(|size| size.0).sum();
            queue.counters.totals.purged += count;
            queue.counters.last_error = None;
            Ok(count)
        })
    }
}

/// Starts a replay of retained events. Maintenance then requeues the selected events.
#[derive(Debug, Serialize, Deserialize)]
pub struct Replay {
    pub queue: Name,
    pub selection: ReplaySelection,
}

impl Command for Replay {
    const NAME: &'static str = "replay_queue";
    /// The queue's total of replayed events before this replay.
    type Reply = CommandResult<u64>;

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<Self::Reply> {
        edit(rows, context, &self.queue, |queue| {
            if queue.metadata().settings.retain.is_none() {
                return Err(Code::Conflict
                    .because("the queue keeps no delivered events; create it with `retain`")
                    .into());
            }
            if queue.counters.replay.is_some() {
                return Err(Code::Conflict.because("an earlier replay is still gathering its events").into());
            }
            queue.counters.replay = Some(self.selection);
            queue.metadata_mut().replaying_since = Some(Timestamp(context.wall));
            queue.schedule_maintenance(context.now);
            Ok(queue.counters.totals.replayed)
        })
    }
}

/// Deletes a queue. Unless `is_forced` is set, the queue must hold no events.
#[derive(Debug, Serialize, Deserialize)]
pub struct Delete {
    pub queue: Name,
    pub is_forced: bool,
}

impl Command for Delete {
    const NAME: &'static str = "delete_queue";
    type Reply = CommandResult<()>;

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<Self::Reply> {
        refusable(|| {
            let (metadata, counters) = records::find(rows, &self.queue)?;
            let held: u64 = counters.piles.iter().map(|size| size.0).sum();
            if held > 0 && !self.is_forced {
                let detail = format!(
                    "the queue holds events ({held} waiting, delayed, dead or retained); `force=true` or `--force` drops them"
                );
                return Err(Code::Conflict.because(detail).into());
            }
            METADATA.remove(rows, &self.queue);
            COUNTERS.remove(rows, Hex(metadata.id));
            if let Some(planned) = counters.chores_at {
                cancel_timer::<Maintenance>(rows, planned, &self.queue);
            }
            sweep(rows, context, metadata.id);
            sweep(rows, context, metadata.shelf);
            next_version(rows, context)?;
            Ok(())
        })
    }
}

/// Pauses every queue after a restore from a backup, because a restored queue may deliver events again.
pub fn after_restore(rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<()> {
    for name in METADATA.keys(rows, "", MAX_QUEUES)?.iter().filter_map(|name| name.parse().ok()) {
        let _ = edit(rows, context, &name, |queue| {
            let metadata = queue.metadata_mut();
            metadata.restored_at = Timestamp(context.wall);
            metadata.paused_since.get_or_insert(metadata.restored_at);
            // The jump skips the sequence numbers that the old store assigned after the backup was taken.
            queue.counters.last_seq += 1 << 32;
            Ok(())
        })?;
    }
    Ok(())
}
