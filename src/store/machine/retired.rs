//! Which nodes are retired. The store keeps the list, so that a node stays retired even if it was down at the time.

use std::io;

use serde::{Deserialize, Serialize};

use crate::store::{ApplyContext, Command, Machines, Query, Rows, RowsMut, Table, register_commands};

/// One row, with the most recent retirement last.
const RETIRED: Table<Vec<RetiredNode>> = Table::new("store/retired");
const MAX_REMEMBERED: usize = 1000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RetiredNode {
    pub name: String,
    /// The id of the replica in its data directory, or 0 if it had none.
    pub replica: u64,
}

impl RetiredNode {
    /// A node with the same name and another data directory is a new node.
    pub fn is(&self, name: &str, replica: u64) -> bool {
        self.name == name && [0, replica].contains(&self.replica)
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeRetirement {
    Retire(RetiredNode),
    Reinstate { name: String },
}

/// Asks for this name's entry, and waits while that is the one in `seen`.
#[derive(Serialize, Deserialize)]
pub struct RetirementOf {
    pub name: String,
    pub seen: Option<RetiredNode>,
}

pub fn register(machines: &mut Machines) {
    register_commands!(machines, ChangeRetirement);
    machines.query(|query: RetirementOf, rows, _| query.find(rows));
}

pub fn all(rows: &dyn Rows) -> io::Result<Vec<RetiredNode>> {
    Ok(RETIRED.get(rows, "")?.unwrap_or_default())
}

impl Command for ChangeRetirement {
    const NAME: &'static str = "change_retirement";
    type Reply = ();

    fn apply(self, rows: &mut dyn RowsMut, _: ApplyContext) -> io::Result<()> {
        let (Self::Retire(RetiredNode { name, .. }) | Self::Reinstate { name }) = &self;
        let mut nodes = all(rows)?;
        nodes.retain(|node| node.name != *name);
        if let Self::Retire(node) = self {
            nodes.push(node);
        }
        nodes.drain(..nodes.len().saturating_sub(MAX_REMEMBERED));
        RETIRED.put(rows, "", &nodes);
        Ok(())
    }
}

impl RetirementOf {
    fn find(&self, rows: &dyn Rows) -> io::Result<Option<RetiredNode>> {
        Ok(all(rows)?.into_iter().find(|node| node.name == self.name))
    }
}

impl Query for RetirementOf {
    const NAME: &'static str = "retirement";
    type Answer = Option<RetiredNode>;

    fn awaits(&self, rows: &dyn Rows) -> io::Result<Option<String>> {
        Ok((self.find(rows)? == self.seen).then(|| RETIRED.key("")))
    }
}
