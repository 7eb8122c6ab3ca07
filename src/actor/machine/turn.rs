//! The command that makes a turn one transaction.

use std::io;

use serde::{Deserialize, Serialize};

use super::{Address, State};
use crate::idempotency::TurnOutcome;
use crate::problem::Code;
use crate::queue::{AckBatch, Publish};
use crate::store::{ApplyContext, Command, CommandResult, RowsMut, refusable};

/// Stores all the effects of a turn, or none: its state, its events, and the end of the request or batch that caused it.
///
/// The command is refused if that request or batch has already ended. A repeat of a turn therefore has no effect.
#[derive(Debug, Serialize, Deserialize)]
pub struct CommitTurn {
    pub address: Address,
    /// The new value, with the turn's fence and id. Its version is not used.
    pub state: State,
    /// The version that the turn read, if it read one.
    pub read_version: Option<u64>,
    pub sends: Vec<Publish>,
    pub reply: Option<TurnOutcome>,
    pub batch: Option<AckBatch>,
}

/// Asks whether the key's state is the one that this turn committed.
///
/// This is a command, because a [`CommitTurn`] that timed out cannot apply after a later write from the same node. A
/// read would give no such promise.
#[derive(Debug, Serialize, Deserialize)]
pub struct WasCommitted {
    pub address: Address,
    pub turn: u64,
}

impl Command for CommitTurn {
    const NAME: &'static str = "commit_turn";
    /// The new version.
    type Reply = CommandResult<u64>;

    fn adds_data(&self) -> bool {
        true
    }

    fn flow(&self) -> &str {
        self.address.actor.as_str()
    }

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<Self::Reply> {
        let Self { address, state, read_version, sends, reply, batch } = self;
        refusable(|| {
            let record = reply.as_ref().map(|reply| reply.validate(rows)).transpose()?;
            if let Some(batch) = &batch
                && !batch.is_in_flight(rows)?
            {
                return Err(Code::Conflict.because("its batch had already ended").into());
            }
            let checked = address.check(rows, context, read_version, Some(state.fence))?;
            let version = checked.save(rows, context, state, sends)?;
            if let Some((reply, record)) = reply.zip(record) {
                reply.store(record, rows, context)?;
            }
            if let Some(batch) = batch {
                batch.apply(rows, context)?;
            }
            Ok(version)
        })
    }
}

impl Command for WasCommitted {
    const NAME: &'static str = "was_committed";
    type Reply = bool;

    fn apply(self, rows: &mut dyn RowsMut, _: ApplyContext) -> io::Result<bool> {
        Ok(self.address.load(rows)?.turn == Some(self.turn))
    }
}
