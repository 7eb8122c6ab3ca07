//! Sends this node's commands to the leader.
//!
//! Commands travel in three lanes: urgent commands, small commands and bulk data. Each lane has its own connection, and
//! at most one entry in flight. The commands that arrive meanwhile are batched into the next entry, so that they share
//! one sync.
//!
//! - An entry keeps its number however often it is resent, so `machine::apply` detects a duplicate.
//! - Once a write has failed with an unknown outcome, it cannot apply after a write that is made later.

use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};

use super::LEADER_TIMEOUT;
use super::backlog::{Backlog, QueuedCommand};
use crate::process::spawn_forever;
use crate::ring::fingerprint32;
use crate::runtime::{self, Instant, scaled, select, sleep};
use crate::store::client::Client;
use crate::store::raft::records::{EncodedCommand, EntryId, Replies};
use crate::store::raft::wire::{ClientRequest, ClientResponse, Lane, Write};
use crate::store::{Command, StoreError, unavailable};

/// A command or an entry that is larger than this is bulk data.
pub const BULK_SIZE: usize = 32 << 10;
/// An entry takes no further command once it is this large.
pub const MAX_ENTRY_SIZE: usize = 512 << 10;
/// The most commands that one entry holds.
pub const MAX_ENTRY_COMMANDS: usize = 1000;
/// The urgent lane has a lower limit, because some of its commands are small but slow to apply.
const MAX_URGENT_ENTRY_COMMANDS: usize = 32;
/// How long the leader may take to answer a write, or to say that the write is pending.
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);
/// The time that is added to [`WRITE_TIMEOUT`] for each mebibyte of an entry.
const TIMEOUT_PER_MIB: Duration = Duration::from_millis(500);
/// How often the backlog is updated while an entry is in flight.
const BACKLOG_INTERVAL: Duration = Duration::from_millis(50);

/// A handle that submits each command to the task of its lane.
#[derive(Clone)]
pub struct Writes {
    urgent: mpsc::UnboundedSender<QueuedCommand>,
    small: mpsc::UnboundedSender<QueuedCommand>,
    bulk: mpsc::UnboundedSender<QueuedCommand>,
}

/// The task that batches one lane's commands into entries, and sends the entries one at a time.
struct LaneSender {
    client: Arc<Client>,
    lane: Lane,
    /// The last entry that each lane gave up on. All lanes share this list, and send it with every entry. An id is
    /// removed once an entry that carried it has been applied.
    abandoned: Arc<Mutex<Vec<EntryId>>>,
}

impl Writes {
    pub fn start(client: &Arc<Client>, thread: &runtime::Handle) -> Self {
        let abandoned = Arc::<Mutex<_>>::default();
        let start_lane = |lane| {
            let (commands, arrivals) = mpsc::unbounded_channel();
            let sender = LaneSender { client: client.clone(), lane, abandoned: abandoned.clone() };
            spawn_forever(thread, "sending writes to the store", sender.run(arrivals));
            commands
        };
        Self {
            urgent: start_lane(Lane::Urgent),
            small: start_lane(Lane::Small),
            bulk: start_lane(Lane::Bulk),
        }
    }

    pub fn submit<C: Command>(&self, command: &C) -> oneshot::Receiver<Result<Bytes, StoreError>> {
        let flow = (C::NAME, fingerprint32(command.flow().as_bytes()));
        let command = EncodedCommand::of(command);
        let lane = match command.size() {
            _ if C::IS_URGENT => &self.urgent,
            size if size <= scaled(BULK_SIZE) => &self.small,
            _ => &self.bulk,
        };
        let (reply, replied) = oneshot::channel();
        // The send cannot fail, because a lane's task runs as long as the process.
        let _ = lane.send(QueuedCommand { command, flow, since: Instant::now(), reply });
        replied
    }
}

impl LaneSender {
    async fn run(self, mut arrivals: mpsc::UnboundedReceiver<QueuedCommand>) {
        let client = runtime::random();
        let mut backlog = Backlog::default();
        let max_commands =
            if self.lane == Lane::Urgent { MAX_URGENT_ENTRY_COMMANDS } else { MAX_ENTRY_COMMANDS };
        for number in 1.. {
            if backlog.is_empty() {
                let Some(first) = arrivals.recv().await else { return };
                backlog.push(first);
            }
            self.update_backlog(&mut backlog, &mut arrivals);
            let entry = backlog.take_entry(scaled(MAX_ENTRY_SIZE), max_commands);
            let result = {
                let mut sending = pin!(self.send(&entry, EntryId { client, number, floor: number }));
                loop {
                    select! {
                        biased;
                        result = &mut sending => break result,
                        () = sleep(BACKLOG_INTERVAL) => self.update_backlog(&mut backlog, &mut arrivals),
                    }
                }
            };
            let mut entry = entry.into_iter();
            match result {
                Ok(replies) => {
                    replies.into_iter().zip(&mut entry).for_each(|(reply, queued)| queued.answer(reply));
                    // An entry that reached its limit left its last commands unapplied. They go in a later entry.
                    backlog.put_back(entry);
                }
                Err(error) => entry.for_each(|queued| queued.answer(Err(error.clone()))),
            }
        }
    }

    /// Moves newly submitted commands into the backlog, and refuses the commands that have waited too long.
    fn update_backlog(&self, backlog: &mut Backlog, arrivals: &mut mpsc::UnboundedReceiver<QueuedCommand>) {
        std::iter::from_fn(|| arrivals.try_recv().ok()).for_each(|queued| backlog.push(queued));
        let expired = backlog.take_older_than(Instant::now() - LEADER_TIMEOUT);
        if !expired.is_empty() {
            let refusal = self.client.refusal();
            expired.into_iter().for_each(|queued| queued.answer(Err(refusal.clone())));
        }
    }

    /// Sends one entry to the leader. If that fails, the entry is recorded as abandoned.
    async fn send(&self, entry: &[QueuedCommand], sender: EntryId) -> Result<Replies, StoreError> {
        let Some(since) = entry.iter().map(|queued| queued.since).max() else { return Ok(Replies::new()) };
        let abandoned = self.abandoned().clone();
        let commands = entry.iter().map(|queued| queued.command.clone()).collect();
        let write = Write { commands, sender, lane: self.lane, abandoned: abandoned.clone() };
        let attempt_timeout = WRITE_TIMEOUT + TIMEOUT_PER_MIB * (write.size() >> 20) as u32;
        match self.client.send_to_leader(&ClientRequest::Write(write), attempt_timeout, since).await {
            Ok(ClientResponse::Written(replies)) if !replies.is_empty() => {
                self.abandoned().retain(|earlier| !abandoned.contains(earlier));
                Ok(replies)
            }
            failed => {
                let mut abandoned = self.abandoned();
                abandoned.retain(|earlier| earlier.client != sender.client);
                abandoned.push(sender);
                Err(failed
                    .err()
                    .unwrap_or_else(|| unavailable("the leader sent an unexpected kind of response")))
            }
        }
    }

    fn abandoned(&self) -> MutexGuard<'_, Vec<EntryId>> {
        self.abandoned.lock().expect("no holder panics")
    }
}
