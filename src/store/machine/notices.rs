//! Notices, which are a command's messages to operators. Every node logs each notice, and publishes it on its
//! control stream.

use std::io;

use serde::{Deserialize, Serialize};

use crate::json::RawJson;
use crate::store::{Hex, Machines, Query, Rows, RowsMut, Table};

/// The latest [`MAX_NOTICES`] notices, by sequence number.
const NOTICES: Table<Notice> = Table::new("store/notice/");
/// The number of notices ever published, in a single row. This is also the next sequence number.
const COUNT: Table<u64> = Table::new("store/notices");
const MAX_NOTICES: u64 = 1024;

/// A notice's kind, and its data as JSON.
type Notice = (String, RawJson);

/// A long poll for new notices, which holds the count that the caller last saw. The answer is the current count and
/// the newer notices. With `None`, the answer comes at once and has no notices.
#[derive(Serialize, Deserialize)]
pub struct NoticesSince(pub Option<u64>);

impl Query for NoticesSince {
    const NAME: &'static str = "notices";
    type Answer = (u64, Vec<Notice>);

    fn watched_row(&self, rows: &dyn Rows) -> io::Result<Option<String>> {
        Ok((self.0 == Some(count(rows)?)).then(|| COUNT.key("")))
    }
}

/// Publishes a notice, and drops the oldest notice if the table is full.
pub fn notify(rows: &mut dyn RowsMut, kind: &str, data: &impl Serialize) -> io::Result<()> {
    let number = count(rows)?;
    NOTICES.put(rows, Hex(number), &(kind.into(), RawJson::of(data)));
    COUNT.put(rows, "", &(number + 1));
    if let Some(old) = number.checked_sub(MAX_NOTICES) {
        NOTICES.remove(rows, Hex(old));
    }
    Ok(())
}

pub fn register(machines: &mut Machines) {
    machines.query(|NoticesSince(seen), rows, _| {
        let count = count(rows)?;
        let new = NOTICES.page(rows, Hex(seen.unwrap_or(count)), MAX_NOTICES as usize)?;
        Ok((count, new.into_iter().map(|(_, notice)| notice).collect()))
    });
}

fn count(rows: &dyn Rows) -> io::Result<u64> {
    Ok(COUNT.get(rows, "")?.unwrap_or(0))
}
