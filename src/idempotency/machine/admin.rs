//! What operators do with idempotency keys: look them up, and clear them.

use std::io;

use serde::{Deserialize, Serialize};

use super::{RECORDS, Record, row};
use crate::config::Name;
use crate::store::{ApplyContext, Command, Rows, RowsMut};

/// One key may have been used under many routing keys.
const MAX_LISTED: usize = 100;
const CLEARED_AT_ONCE: usize = 500;

/// An operator's name for a key.
#[derive(Debug, Serialize, Deserialize)]
pub struct Lookup {
    pub route: Name,
    pub key: String,
    pub routing_key: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Clear(pub Lookup);

/// Clears some of a route's keys, from the row `from` on. It leaves those whose requests are running.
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
    /// How many records.
    type Reply = usize;

    fn apply(self, rows: &mut dyn RowsMut, _: ApplyContext) -> io::Result<usize> {
        let records = self.0.find(rows)?;
        records.iter().try_for_each(|record| record.remove(rows))?;
        Ok(records.len())
    }
}

impl Command for ClearRoute {
    const NAME: &'static str = "clear_route_keys";
    /// How many records, and the `from` of the next command, unless the route's end was reached.
    type Reply = (usize, Option<String>);

    fn apply(self, rows: &mut dyn RowsMut, _: ApplyContext) -> io::Result<Self::Reply> {
        let (page, mut count) =
            (RECORDS.below::<Record>(&self.route).page(rows, &self.from, CLEARED_AT_ONCE)?, 0);
        for (_, record) in &page {
            if record.ending(rows)?.is_some() {
                record.remove(rows)?;
                count += 1;
            }
        }
        Ok((count, page.last().map(|(last, _)| format!("{last}\0"))))
    }
}
