//! Applies one log entry to the rows. Every replica reaches the same rows and the same replies.
//!
//! - An entry that a client resends applies once.
//! - A command applies whole or not at all. One that fails for any cause but this replica's disk fails on every
//!   replica, so it is undone and the log goes on.
//! - An entry stops at a limit on its replies and its writes, and its sender proposes the rest again.

use std::collections::BTreeMap;
use std::io;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::timers;
use crate::store::disk::directory::FORMAT;
use crate::store::disk::health::DiskHealth;
use crate::store::disk::layers::{Layers, Written};
use crate::store::raft::records::{EncodedCommand, EntryId, LogId, Proposal, Replies};
use crate::store::{ApplyContext, Machines, StoreError, Table, decode, notify};

/// One row, with an empty key: the latest log time.
pub const CLOCK: Table<u64> = Table::new("store/clock");
pub const CLIENTS: Table<ClientRecord> = Table::new("store/client/");
/// In log time. A client resends for a few seconds.
const REMEMBER_CLIENTS_MS: u64 = 3600 * 1000;
/// An entry applies no further command once its replies, or the rows that it has written, are this large.
const MAX_REPLY_BYTES: usize = 512 << 10;
const MAX_WRITTEN_BYTES: usize = 4 << 20;
/// An entry rings no further timer once it has written this many rows.
const MAX_TIMER_WRITES: usize = 2000;

/// The replies that a client may still ask for again.
#[derive(Default, Serialize, Deserialize)]
pub struct ClientRecord {
    /// No entry with a lower number applies any more.
    pub floor: u64,
    pub replies: BTreeMap<u64, Replies>,
    pub last_seen: u64,
}

pub struct Applier<'a> {
    machines: &'a Machines,
    health: &'a DiskHealth,
    rows: &'a mut Layers,
    fence_base: u64,
    written_before: Written,
}

impl<'a> Applier<'a> {
    pub fn new(
        machines: &'a Machines,
        health: &'a DiskHealth,
        rows: &'a mut Layers,
        fence_base: u64,
    ) -> Self {
        Self { machines, health, written_before: rows.written, rows, fence_base }
    }

    /// After an error the rows hold half an entry, and the replica must stop.
    pub fn apply(mut self, id: LogId, proposal: &Proposal) -> io::Result<Replies> {
        if proposal.format > FORMAT {
            let format = proposal.format;
            return Err(io::Error::other(format!(
                "the log has an entry of format {format}; upgrade this node"
            )));
        }
        let now = CLOCK.get(self.rows, "")?.unwrap_or(0).max(proposal.time);
        CLOCK.put(self.rows, "", &now);
        let disk_room = (proposal.format > 0).then_some(proposal.disk_room);
        let stamp = ApplyContext { fence: self.fence_base + id.index, now, wall: proposal.wall, disk_room };
        let Some(sender) = proposal.sender else {
            self.ring_timers(stamp)?;
            let is_void = proposal.term.is_some_and(|term| term != id.leader_id.term);
            return if is_void { Ok(Replies::new()) } else { self.apply_commands(proposal, stamp) };
        };
        for EntryId { client: id, number, .. } in &proposal.abandoned {
            let client = self.client(*id, now)?;
            CLIENTS.put(
                self.rows,
                id,
                &ClientRecord { floor: client.floor.max(number + 1), last_seen: now, ..client },
            );
        }
        let mut client = self.client(sender.client, now)?;
        if sender.number < client.floor || client.replies.contains_key(&sender.number) {
            return Ok(client.replies.remove(&sender.number).unwrap_or_default());
        }
        client.replies.insert(sender.number, self.apply_commands(proposal, stamp)?);
        (client.floor, client.last_seen) = (client.floor.max(sender.floor), now);
        client.replies = client.replies.split_off(&client.floor);
        CLIENTS.put(self.rows, sender.client, &client);
        Ok(client.replies.remove(&sender.number).unwrap_or_default())
    }

    /// A new client is also the occasion to forget those that have gone.
    fn client(&mut self, id: u64, now: u64) -> io::Result<ClientRecord> {
        if let Some(known) = CLIENTS.get(self.rows, id)? {
            return Ok(known);
        }
        for (other, client) in CLIENTS.all(self.rows)? {
            if client.last_seen + REMEMBER_CLIENTS_MS < now {
                CLIENTS.remove(self.rows, other);
            }
        }
        Ok(ClientRecord::default())
    }

    fn ring_timers(&mut self, stamp: ApplyContext) -> io::Result<()> {
        let rows_before = self.rows.written.rows;
        for key in timers::due(self.rows, stamp.now)? {
            if self.rows.written.rows - rows_before >= MAX_TIMER_WRITES || self.is_full(stamp, 0) {
                break;
            }
            if let Some(command) = timers::take(self.rows, &key)? {
                let _failure_is_announced = self.apply_command(&command, stamp)?;
            }
        }
        Ok(())
    }

    fn apply_commands(&mut self, proposal: &Proposal, stamp: ApplyContext) -> io::Result<Replies> {
        let (mut replies, mut reply_bytes) = (Replies::with_capacity(proposal.commands.len()), 0);
        for command in &proposal.commands {
            let reply = self.apply_command(command, stamp)?;
            reply_bytes += reply.as_ref().map_or(0, Bytes::len);
            replies.push(reply);
            if self.is_full(stamp, reply_bytes) {
                break;
            }
        }
        Ok(replies)
    }

    fn is_full(&self, stamp: ApplyContext, reply_bytes: usize) -> bool {
        let written_bytes = self.rows.written.bytes - self.written_before.bytes;
        // An entry of an earlier format was acknowledged as a whole.
        stamp.disk_room.is_some() && (reply_bytes >= MAX_REPLY_BYTES || written_bytes >= MAX_WRITTEN_BYTES)
    }

    /// The outer error is this replica's own, and the inner one is the command's reply on every replica.
    fn apply_command(
        &mut self,
        EncodedCommand { name, body }: &EncodedCommand,
        stamp: ApplyContext,
    ) -> io::Result<Result<Bytes, StoreError>> {
        self.rows.checkpoint();
        let applied = match name.as_str() {
            EncodedCommand::REFUSED => decode(body).map(Err),
            name => {
                self.machines.command_named(name).and_then(|it| (it.apply)(body, self.rows, stamp)).map(Ok)
            }
        };
        match applied {
            Ok(reply) => Ok(reply),
            Err(error) if self.health.failure().is_some() => Err(error),
            Err(error) => {
                self.rows.roll_back();
                notify(self.rows, "command_failed", &json!({ "command": name, "error": error.to_string() }))?;
                Ok(Err(StoreError::Failed(format!("the command `{name}`: {error}"))))
            }
        }
    }
}
