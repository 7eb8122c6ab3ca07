//! The replicated state of sessions. Opening and closing a session are log entries, but a renewal writes nothing.

use std::collections::BTreeSet;
use std::io;

use serde::{Deserialize, Serialize};

use crate::store::{self, ApplyContext, Hex, Machines, Rows, RowsMut, Table, register_commands};

/// The name of the node that holds each open session, keyed by session id.
pub const OPEN: Table<String> = Table::new("session/");

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    /// Opens a session. The session's id is the log entry's fence, so a later session has a higher id.
    Open {
        node: String,
    },
    Close {
        session: u64,
    },
}

pub fn register(machines: &mut Machines) {
    register_commands!(machines, Command);
    // A restore closes every session, which frees all the grants in the backup.
    machines.on_restore(|rows, _| {
        OPEN.keys(rows, "", usize::MAX)?.iter().for_each(|session| OPEN.remove(rows, session));
        Ok(())
    });
}

pub fn is_open(rows: &dyn Rows, session: u64) -> io::Result<bool> {
    OPEN.has(rows, session)
}

/// Returns the name of the session's node, or `None` if the session has closed.
pub fn node_of(rows: &dyn Rows, session: u64) -> io::Result<Option<String>> {
    OPEN.get(rows, session)
}

/// Returns the names of the nodes that have an open session.
pub fn open_nodes(rows: &dyn Rows) -> io::Result<BTreeSet<String>> {
    Ok(OPEN.all(rows)?.into_iter().map(|(_, node)| node).collect())
}

/// Returns the closed sessions that still have rows in `table`. Each key of the table must start with a session's id,
/// written as [`Hex`].
pub fn closed_holders<T>(rows: &dyn Rows, table: &Table<T>) -> io::Result<Vec<u64>> {
    let mut closed = Vec::new();
    let mut from = 0;
    while let Some(key) = table.keys(rows, Hex(from), 1)?.pop() {
        let (session, _) = Hex::split(&key)?;
        closed.extend((!is_open(rows, session)?).then_some(session));
        from = session + 1;
    }
    Ok(closed)
}

impl store::Command for Command {
    const NAME: &'static str = "sessions";
    const IS_URGENT: bool = true;
    /// The session's id.
    type Reply = u64;

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<u64> {
        match self {
            Command::Open { node } => {
                OPEN.put(rows, context.fence, &node);
                Ok(context.fence)
            }
            Command::Close { session } => {
                OPEN.remove(rows, session);
                Ok(session)
            }
        }
    }
}
