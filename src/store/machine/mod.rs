//! What the store replicates: commands that change rows, queries that read them, and work that falls due.
//! A feature's state machine is the commands and queries that it registers.

pub mod apply;
pub mod notices;
pub mod retired;
pub mod rows;
#[cfg(test)]
pub mod sandbox;
pub mod timers;

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::raft::records::EncodedCommand;
use crate::problem::Problem;
use rows::{Rows, RowsMut, encode};

pub trait Command: Registered + Serialize + DeserializeOwned + 'static {
    /// Written in the log, so it never changes.
    const NAME: &'static str;
    /// Set for the small commands that leases and handovers wait for. They never queue behind users' data.
    const IS_URGENT: bool = false;
    type Reply: Serialize + DeserializeOwned;

    /// Runs on every replica, so it may depend on nothing but its arguments. A refusal is a `Reply`. An error that
    /// came from the disk stops this replica. Any other error undoes the command's writes, on every replica alike.
    fn apply(self, rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<Self::Reply>;

    /// Such a command is refused while a disk is nearly full.
    fn adds_data(&self) -> bool {
        false
    }

    /// The queue, route or actor whose load this command is. Waiting commands are sent in turns by flow, so that
    /// one busy flow delays no other.
    fn flow(&self) -> &str {
        ""
    }
}

/// Implemented only by [`register_commands`]. So a command that no replica could apply does not compile, whether it
/// is written to the log or set as a timer.
#[diagnostic::on_unimplemented(message = "add `{Self}` to `register_commands!` in its feature's `register`")]
pub trait Registered {}

/// Adds each of these commands to the [`Machines`].
macro_rules! register_commands {
    ($machines:expr, $($command:ty),+ $(,)?) => {$(
        #[allow(non_local_definitions, reason = "the proof of registration stands where the command is registered")]
        impl $crate::store::Registered for $command {}
        $machines.add_command::<$command>();
    )+};
}
pub(crate) use register_commands;

/// It is answered by the leader, once that has confirmed that it leads and has applied its log.
pub trait Query: Serialize + DeserializeOwned + 'static {
    const NAME: &'static str;
    /// It gets a link of its own, where it waits behind no data.
    const IS_URGENT: bool = false;
    type Answer: Serialize + DeserializeOwned;

    /// Whether the leader may answer from these rows without confirming, because a command checks what was found.
    fn may_be_stale(&self, _: &dyn Rows) -> io::Result<bool> {
        Ok(false)
    }

    /// For a query that asks for news while there is none: the row that any news will write.
    fn awaits(&self, _: &dyn Rows) -> io::Result<Option<String>> {
        Ok(None)
    }
}

/// Why a command or query did not get to its end.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub enum ApplyError {
    Disk(#[from] io::Error),
    Refused(#[from] Problem),
}

/// A reply that may be a refusal, and then nothing was changed.
pub type CommandResult<T> = Result<T, Problem>;

/// Lets `work` use `?` for refusals too. It must refuse before it writes.
pub fn refusable<T>(work: impl FnOnce() -> Result<T, ApplyError>) -> io::Result<CommandResult<T>> {
    match work() {
        Ok(value) => Ok(Ok(value)),
        Err(ApplyError::Refused(problem)) => Ok(Err(problem)),
        Err(ApplyError::Disk(error)) => Err(error),
    }
}

/// What the leader wrote on a log entry. The commands of one entry share it.
#[derive(Clone, Copy, Debug, Default)]
pub struct ApplyContext {
    /// Higher for each entry, and below 2^53.
    pub fence: u64,
    /// Log time, in milliseconds. It never runs backwards, and stands still while the store is down.
    pub now: u64,
    /// Milliseconds since 1970 by the leader's clock. It is for showing to users, and expires nothing.
    pub wall: u64,
    /// The least free space on a voter's disk, above `store.min_free`. It is `None` in an entry from before format 4.
    /// Such an entry was acknowledged under no storage budget, so it must apply under none.
    pub disk_room: Option<u64>,
}

impl EncodedCommand {
    pub(super) fn of<C: Command>(command: &C) -> Self {
        Self { name: C::NAME.into(), body: encode(command) }
    }
}
