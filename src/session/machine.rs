//! Sessions as the store keeps them. Opening and closing are log entries; renewing writes nothing.

use std::collections::BTreeSet;
use std::io;

use serde::{Deserialize, Serialize};

use crate::store::{self, ApplyContext, Hex, Machines, Rows, RowsMut, Table, register_commands};

/// The name of each open session's node.
pub const OPEN: Table<String> = Table::new("session/");

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    Open { node: String },
    Close { session: u64 },
}

pub fn register(machines: &mut Machines) {
    register_commands!(machines, Command);
    machines.on_restore(|rows, _| {
        OPEN.keys(rows, "", usize::MAX)?.iter().for_each(|session| OPEN.remove(rows, session));
        Ok(())
    });
}

pub fn is_open(rows: &dyn Rows, session: u64) -> io::Result<bool> {
    OPEN.has(rows, session)
}

pub fn open_nodes(rows: &dyn Rows) -> io::Result<BTreeSet<String>> {
    Ok(OPEN.all(rows)?.into_iter().map(|(_, node)| node).collect())
}

/// The closed sessions that still have rows in a table whose keys start with a session's id.
pub fn closed_holders<T>(rows: &dyn Rows, table: &Table<T>) -> io::Result<Vec<u64>> {
    let (mut closed, mut from) = (Vec::new(), 0);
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

    fn apply(self, rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<u64> {
        match self {
            Command::Open { node } => {
                OPEN.put(rows, stamp.fence, &node);
                Ok(stamp.fence)
            }
            Command::Close { session } => {
                OPEN.remove(rows, session);
                Ok(session)
            }
        }
    }
}
