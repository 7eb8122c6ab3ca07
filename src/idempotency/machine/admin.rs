//! The queries and commands with which operators look up and clear idempotency keys.

use std::io;

use serde::{Deserialize, Serialize};

use super::{RECORDS, Record, row};
use crate::config::Name;
use crate::store::{ApplyContext, Command, Rows, RowsMut};

/// The most records that one lookup returns. One idempotency key may have been used with many routing keys.
pub const MAX_LISTED: usize = 100;
const CLEARED_AT_ONCE: usize = 500;

/// Selects the records of one idempotency key on one route. Without a `routing_key`, the lookup matches every routing
/// key.
#[derive(Debug, Serialize, Deserialize)]
pub struct Lookup {
    pub route: Name,
    pub key: String,
    pub routing_key: Option<String>,
}

/// Deletes the records that the lookup finds, including those of requests that are still running. A reply of
/// [`MAX_LISTED`] means that more records may remain.
#[derive(Debug, Serialize, Deserialize)]
pub struct Clear(pub Lookup);

/// Deletes one page of a route's records, starting at the row `from`. Records of requests that are still running are
/// kept.
#[derive(Debug, Serialize, Deserialize)]
pub struct ClearRoute {
    pub route: Name,
    pub from: String,
}

impl Lookup {
    pub fn find(&self, rows: &dyn Rows) -> io::Result<Vec<Record>> {
        let prefix = row(&self.route, &self.key, self.routing_key.as_deref().map(str::as_bytes));
        let keys = RECORDS.keys(rows, &prefix, MAX_LISTED)?;
        keys.iter()
            .filter(|key| key.starts_with(&prefix))
            .filter_map(|key| RECORDS.get(rows, key).transpose())
            .collect()
    }
}

impl Command for Clear {
    const NAME: &'static str = "clear_key";
    /// The number of records that were deleted.
    type Reply = usize;

    fn apply(self, rows: &mut dyn RowsMut, _: ApplyContext) -> io::Result<usize> {
        let records = self.0.find(rows)?;
        records.iter().try_for_each(|record| record.remove(rows))?;
        Ok(records.len())
    }
}

impl Command for ClearRoute {
    const NAME: &'static str = "clear_route_keys";
    /// The number of records that were deleted, and the `from` for the next command. The second value is `None` once
    /// no rows are left to visit.
    type Reply = (usize, Option<String>);

    fn apply(self, rows: &mut dyn RowsMut, _: ApplyContext) -> io::Result<Self::Reply> {
        let page = RECORDS.below::<Record>(&self.route).page(rows, &self.from, CLEARED_AT_ONCE)?;
        let mut count = 0;
        for (_, record) in &page {
            if record.ending(rows)?.is_some() {
                record.remove(rows)?;
                count += 1;
            }
        }
        Ok((count, page.last().map(|(last, _)| format!("{last}\0"))))
    }
}
