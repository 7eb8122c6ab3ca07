//! The list of retired nodes. The store keeps the list, so that retiring a node works even while that node is down.

use std::io;

use serde::{Deserialize, Serialize};

use crate::store::{ApplyContext, Command, Machines, Query, Rows, RowsMut, Table, register_commands};

/// The retired nodes, in a single row, with the most recent last.
const RETIRED: Table<Vec<RetiredNode>> = Table::new("store/retired");
const MAX_RETIRED_NODES: usize = 1000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RetiredNode {
    pub name: String,
    /// The id of the replica in the node's data directory, or 0 if the node had no replica.
    pub replica: u64,
}

impl RetiredNode {
    /// Returns whether this entry refers to the given node. A node with the same name and a different replica is a
    /// new node. An entry with no replica matches by name alone.
    pub fn is(&self, name: &str, replica: u64) -> bool {
        self.name == name && [0, replica].contains(&self.replica)
    }
}

/// A command that adds a node to the list, or removes a node from it.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeRetirement {
    Retire(RetiredNode),
    Reinstate { name: String },
}

/// A long poll for the entry of the node `name`. It waits while the entry equals `seen`.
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
        nodes.drain(..nodes.len().saturating_sub(MAX_RETIRED_NODES));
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

    fn watched_row(&self, rows: &dyn Rows) -> io::Result<Option<String>> {
        Ok((self.find(rows)? == self.seen).then(|| RETIRED.key("")))
    }
}
