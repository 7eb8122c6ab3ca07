//! What the store replicates: commands that change rows, queries that read rows, and work that falls due. A
//! feature's state machine consists of the commands and queries that the feature registers.

pub mod apply;
pub mod notices;
pub mod retired;
pub mod rows;
#[cfg(test)]
pub mod sandbox;
pub mod timers;
pub mod watch;

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::raft::records::EncodedCommand;
use crate::problem::Problem;
use rows::{Rows, RowsMut, encode};

/// A change to the rows, which is written to the log and applied by every replica.
pub trait Command: Registered + Serialize + DeserializeOwned + 'static {
    /// The name that identifies the command in the log. It must never change.
    const NAME: &'static str;
    /// Whether this is one of the small commands that leases and handovers wait for. An urgent command never queues
    /// behind users' data.
    const IS_URGENT: bool = false;
    type Reply: Serialize + DeserializeOwned;

    /// Applies the command. This runs on every replica, so it must depend only on its arguments.
    ///
    /// Return a refusal as a `Reply`, and not as an error. An error from the disk stops this replica. Any other
    /// error rolls back the command's writes on every replica.
    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<Self::Reply>;

    /// Returns whether the command stores more data. Such a command is refused while a disk is nearly full.
    fn adds_data(&self) -> bool {
        false
    }

    /// Returns the queue, route or actor that this command's load belongs to. Waiting commands are sent round-robin
    /// by flow, so that a busy flow does not delay the others.
    fn flow(&self) -> &str {
        ""
    }
}

/// Proof that a command is registered, which only [`register_commands`] implements. Code that writes an
/// unregistered command to the log, or sets it as a timer, therefore does not compile.
#[diagnostic::on_unimplemented(message = "add `{Self}` to `register_commands!` in its feature's `register`")]
pub trait Registered {}

/// Adds each of the listed commands to a [`Machines`](super::Machines).
macro_rules! register_commands {
    ($machines:expr, $($command:ty),+ $(,)?) => {$(
        #[allow(non_local_definitions, reason = "the proof of registration stands where the command is registered")]
        impl $crate::store::Registered for $command {}
        $machines.add_command::<$command>();
    )+};
}
pub(crate) use register_commands;

/// A read of the rows. The leader answers it after confirming its leadership and applying all committed entries.
pub trait Query: Serialize + DeserializeOwned + 'static {
    /// The name that identifies the query between nodes.
    const NAME: &'static str;
    /// Whether the query uses a separate link, where it never waits behind users' data.
    const IS_URGENT: bool = false;
    type Answer: Serialize + DeserializeOwned;

    /// Returns whether the leader may answer from these rows without confirming its leadership. This is safe when a
    /// later command validates the answer.
    fn may_be_stale(&self, _: &dyn Rows) -> io::Result<bool> {
        Ok(false)
    }

    /// Makes the query a long poll. While there is nothing new to report, returns the key of a row that any
    /// relevant change will write. Returns `None` when the query should be answered now.
    fn watched_row(&self, _: &dyn Rows) -> io::Result<Option<String>> {
        Ok(None)
    }
}

/// The reason that a command or query stopped early.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub enum ApplyError {
    /// A row could not be read or decoded.
    Disk(#[from] io::Error),
    /// The request was refused, and the caller gets this problem as its reply.
    Refused(#[from] Problem),
}

/// A reply that may be a refusal. A refused command has changed nothing.
pub type CommandResult<T> = Result<T, Problem>;

/// Runs `work`, which may use `?` for both refusals and I/O errors. `work` must refuse before it writes, because a
/// refusal rolls nothing back.
pub fn refusable<T>(work: impl FnOnce() -> Result<T, ApplyError>) -> io::Result<CommandResult<T>> {
    match work() {
        Ok(value) => Ok(Ok(value)),
        Err(ApplyError::Refused(problem)) => Ok(Err(problem)),
        Err(ApplyError::Disk(error)) => Err(error),
    }
}

/// The values that a command gets from its log entry. All commands of one entry share them.
#[derive(Clone, Copy, Debug, Default)]
pub struct ApplyContext {
    /// The entry's fencing token. It is higher than that of every earlier entry, and below 2^53.
    pub fence: u64,
    /// The log time, in milliseconds. It never runs backwards, and it stands still while the store is down.
    pub now: u64,
    /// The leader's wall clock, in milliseconds since 1970. It is only for display, and must not decide any expiry.
    pub wall: u64,
    /// The lowest free space among the voters' disks, in bytes above `store.min_free`.
    ///
    /// This is `None` for an entry from before format 4. Such an entry was acknowledged without a storage budget,
    /// so it must also apply without a budget.
    pub disk_room: Option<u64>,
}

impl EncodedCommand {
    pub(super) fn of<C: Command>(command: &C) -> Self {
        Self { name: C::NAME.into(), body: encode(command) }
    }
}
