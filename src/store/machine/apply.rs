//! Applies one log entry to the rows. Every replica reaches the same rows and the same replies.
//!
//! - An entry applies only once, even if its client resends it.
//! - A command is atomic. A failure that this replica's disk did not cause happens on every replica, so the command
//!   is rolled back and the log continues.
//! - An entry stops early when its replies or writes reach a limit. Its sender then proposes the remaining commands
//!   again.

use std::collections::BTreeMap;
use std::io;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::timers;
use crate::store::disk::directory::FORMAT;
use crate::store::disk::health::DiskHealth;
use crate::store::disk::layers::{Layers, Written};
use crate::store::raft::records::{EncodedCommand, LogId, Proposal, Replies};
use crate::store::{ApplyContext, Machines, StoreError, Table, decode, notify};

/// The latest log time, in a single row with an empty key.
pub const CLOCK: Table<u64> = Table::new("store/clock");
/// Each client's record for deduplication, by the client's id.
pub const CLIENTS: Table<ClientRecord> = Table::new("store/client/");
/// How long an idle client's record is kept, in log time. A client resends an entry for only a few seconds.
const CLIENT_EXPIRY_MS: u64 = 3600 * 1000;
/// An entry applies no more commands once its replies are this large.
const MAX_REPLY_BYTES: usize = 512 << 10;
/// An entry applies no more commands once the rows that it has written are this large.
const MAX_WRITTEN_BYTES: usize = 4 << 20;
/// An entry fires no more timers once it has written this many rows.
const MAX_TIMER_WRITES: usize = 2000;

/// What the store remembers about a client, so that a resent entry gets its original replies.
#[derive(Default, Serialize, Deserialize)]
pub struct ClientRecord {
    /// The lowest entry number that may still apply. It never decreases.
    pub floor: u64,
    /// The replies of the applied entries that the client may still resend, by entry number.
    pub replies: BTreeMap<u64, Replies>,
    /// The log time at which this record was last updated.
    pub last_seen: u64,
}

/// Applies a single log entry.
pub struct Applier<'a> {
    machines: &'a Machines,
    health: &'a DiskHealth,
    rows: &'a mut Layers,
    /// The store's id. An entry's fence is this number plus the entry's log index.
    fence_base: u64,
    /// The write totals before this entry, from which the entry's own writes are measured.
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

    /// Applies the entry, and returns a reply for each command that it applied. After an error, the rows may hold
    /// part of the entry, and the replica must stop.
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
        let context = ApplyContext { fence: self.fence_base + id.index, now, wall: proposal.wall, disk_room };
        // An entry with no sender is the leader's own. Its commands apply only in the term that proposed them.
        let Some(sender) = proposal.sender else {
            self.fire_timers(context)?;
            let is_from_other_term = proposal.term.is_some_and(|term| term != id.leader_id.term);
            return if is_from_other_term {
                Ok(Replies::new())
            } else {
                self.apply_commands(proposal, context)
            };
        };
        for abandoned in &proposal.abandoned {
            let client = self.load_client(abandoned.client, now)?;
            let floor = client.floor.max(abandoned.number + 1);
            CLIENTS.put(self.rows, abandoned.client, &ClientRecord { floor, last_seen: now, ..client });
        }
        let mut client = self.load_client(sender.client, now)?;
        // An abandoned entry does not apply, and a duplicate gets the original replies.
        if sender.number < client.floor || client.replies.contains_key(&sender.number) {
            return Ok(client.replies.remove(&sender.number).unwrap_or_default());
        }
        client.replies.insert(sender.number, self.apply_commands(proposal, context)?);
        client.floor = client.floor.max(sender.floor);
        client.last_seen = now;
        client.replies = client.replies.split_off(&client.floor);
        CLIENTS.put(self.rows, sender.client, &client);
        Ok(client.replies.remove(&sender.number).unwrap_or_default())
    }

    /// Returns a client's record, or an empty record for a new client. A new client also triggers the removal of
    /// expired records.
    fn load_client(&mut self, id: u64, now: u64) -> io::Result<ClientRecord> {
        if let Some(known) = CLIENTS.get(self.rows, id)? {
            return Ok(known);
        }
        for (other, client) in CLIENTS.all(self.rows)? {
            if client.last_seen + CLIENT_EXPIRY_MS < now {
                CLIENTS.remove(self.rows, other);
            }
        }
        Ok(ClientRecord::default())
    }

    fn fire_timers(&mut self, context: ApplyContext) -> io::Result<()> {
        let rows_before = self.rows.written.rows;
        for key in timers::due(self.rows, context.now)? {
            if self.rows.written.rows - rows_before >= MAX_TIMER_WRITES || self.is_full(context, 0) {
                break;
            }
            if let Some(command) = timers::take(self.rows, &key)? {
                // A timer has no caller to reply to. `apply_command` has already published a notice of any failure.
                let _reply = self.apply_command(&command, context)?;
            }
        }
        Ok(())
    }

    fn apply_commands(&mut self, proposal: &Proposal, context: ApplyContext) -> io::Result<Replies> {
        let mut replies = Replies::with_capacity(proposal.commands.len());
        let mut reply_bytes = 0;
        for command in &proposal.commands {
            let reply = self.apply_command(command, context)?;
            reply_bytes += reply.as_ref().map_or(0, Bytes::len);
            replies.push(reply);
            if self.is_full(context, reply_bytes) {
                break;
            }
        }
        Ok(replies)
    }

    /// Returns whether the entry has reached its limit on replies or writes.
    fn is_full(&self, context: ApplyContext, reply_bytes: usize) -> bool {
        let written_bytes = self.rows.written.bytes - self.written_before.bytes;
        // An entry from before format 4 has no `disk_room`. It was acknowledged as a whole, so it has no limit.
        context.disk_room.is_some() && (reply_bytes >= MAX_REPLY_BYTES || written_bytes >= MAX_WRITTEN_BYTES)
    }

    /// Applies one command. The outer error is a failure of this replica's disk. The inner result is the command's
    /// reply, which is the same on every replica.
    fn apply_command(
        &mut self,
        EncodedCommand { name, body }: &EncodedCommand,
        context: ApplyContext,
    ) -> io::Result<Result<Bytes, StoreError>> {
        self.rows.checkpoint();
        let applied = match name.as_str() {
            EncodedCommand::REFUSED => decode(body).map(Err),
            name => self
                .machines
                .command_named(name)
                .and_then(|command| (command.apply)(body, self.rows, context))
                .map(Ok),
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
