//! Sends this node's commands to the leader.
//!
//! Commands travel in three lanes: urgent ones, small ones and bulk data. Each lane has a link of its own and one
//! entry on its way at a time, with all the commands that came meanwhile, so that they share one sync.
//!
//! - An entry keeps its number however often it is resent, so it applies once.
//! - Once a write has failed with an unknown outcome, it cannot apply after a write that is made later.

use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};

use super::LEADER_TIMEOUT;
use super::backlog::{Backlog, Waiting};
use crate::process::spawn_forever;
use crate::ring::fingerprint32;
use crate::store::client::Client;
use crate::store::raft::records::{EncodedCommand, EntryId, Replies};
use crate::store::raft::wire::{ClientRequest, ClientResponse, Lane, Write};
use crate::store::{Command, StoreError, unavailable};

/// A command or an entry that is larger than this is bulk data.
pub const BULK_SIZE: usize = 32 << 10;
/// An entry takes no further command once it is this large.
pub const ENTRY_SIZE: usize = 512 << 10;
pub const ENTRY_COMMANDS: usize = 1000;
/// Urgent commands are small, but some take long to apply.
const URGENT_ENTRY_COMMANDS: usize = 32;
/// How long the leader may take to answer or to say that a write is pending, and how much longer for each mebibyte.
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);
const TIMEOUT_PER_MIB: Duration = Duration::from_millis(500);
/// How often the backlog is looked at while an entry is on its way.
const REVIEW_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct Writes {
    urgent: mpsc::UnboundedSender<Waiting>,
    small: mpsc::UnboundedSender<Waiting>,
    bulk: mpsc::UnboundedSender<Waiting>,
}

struct LaneSender {
    client: Arc<Client>,
    lane: Lane,
    /// The last entry of each lane that was given up, until an entry that names it has been applied.
    abandoned: Arc<Mutex<Vec<EntryId>>>,
}

impl Writes {
    pub fn start(client: &Arc<Client>, thread: &tokio::runtime::Handle) -> Self {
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
            ..=BULK_SIZE => &self.small,
            _ => &self.bulk,
        };
        let (reply, replied) = oneshot::channel();
        // A lane lasts as long as the process.
        let _ = lane.send(Waiting { command, flow, since: Instant::now(), reply });
        replied
    }
}

impl LaneSender {
    async fn run(self, mut arrivals: mpsc::UnboundedReceiver<Waiting>) {
        let (client, mut backlog) = (rand::random(), Backlog::default());
        let max_commands = if self.lane == Lane::Urgent { URGENT_ENTRY_COMMANDS } else { ENTRY_COMMANDS };
        for number in 1.. {
            if backlog.is_empty() {
                let Some(first) = arrivals.recv().await else { return };
                backlog.push(first);
            }
            self.review(&mut backlog, &mut arrivals);
            let entry = backlog.take_entry(ENTRY_SIZE, max_commands);
            let result = {
                let mut sending = pin!(self.send(&entry, EntryId { client, number, floor: number }));
                loop {
                    tokio::select! {
                        biased;
                        result = &mut sending => break result,
                        () = sleep(REVIEW_INTERVAL) => self.review(&mut backlog, &mut arrivals),
                    }
                }
            };
            let mut entry = entry.into_iter();
            match result {
                Ok(replies) => {
                    replies.into_iter().zip(&mut entry).for_each(|(reply, waiting)| waiting.answer(reply));
                    backlog.put_back(entry);
                }
                Err(error) => entry.for_each(|waiting| waiting.answer(Err(error.clone()))),
            }
        }
    }

    /// Takes in the commands that have arrived, and refuses those that have waited too long.
    fn review(&self, backlog: &mut Backlog, arrivals: &mut mpsc::UnboundedReceiver<Waiting>) {
        std::iter::from_fn(|| arrivals.try_recv().ok()).for_each(|waiting| backlog.push(waiting));
        let expired = backlog.take_older_than(Instant::now() - LEADER_TIMEOUT);
        if !expired.is_empty() {
            let refusal = self.client.refusal();
            expired.into_iter().for_each(|waiting| waiting.answer(Err(refusal.clone())));
        }
    }

    async fn send(&self, entry: &[Waiting], sender: EntryId) -> Result<Replies, StoreError> {
        let Some(since) = entry.iter().map(|waiting| waiting.since).max() else { return Ok(Replies::new()) };
        let abandoned = self.abandoned().clone();
        let commands = entry.iter().map(|waiting| waiting.command.clone()).collect();
        let write = Write { commands, sender, lane: self.lane, abandoned: abandoned.clone() };
        let per_try = WRITE_TIMEOUT + TIMEOUT_PER_MIB * (write.size() >> 20) as u32;
        match self.client.ask_leader(&ClientRequest::Write(write), per_try, since).await {
            Ok(ClientResponse::Written(replies)) if !replies.is_empty() => {
                self.abandoned().retain(|earlier| !abandoned.contains(earlier));
                Ok(replies)
            }
            failed => {
                let mut abandoned = self.abandoned();
                abandoned.retain(|earlier| earlier.client != sender.client);
                abandoned.push(sender);
                Err(failed.err().unwrap_or_else(|| unavailable("the leader's answer makes no sense")))
            }
        }
    }

    fn abandoned(&self) -> MutexGuard<'_, Vec<EntryId>> {
        self.abandoned.lock().expect("no holder panics")
    }
}
