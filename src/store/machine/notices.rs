//! Notices, which are a command's messages to operators. Every node logs each notice, and publishes it on its
//! control stream.

use std::io;

use serde::Serialize;

use crate::json::RawJson;
use crate::store::{Hex, Machines, Rows, RowsMut, Table, Watched};

/// The latest [`MAX_NOTICES`] notices, by sequence number.
const NOTICES: Table<Notice> = Table::new("store/notice/");
/// The number of notices ever published, in a single row. This is also the next sequence number.
const COUNT: Table<u64> = Table::new("store/notices");
const MAX_NOTICES: u64 = 1024;

/// A notice's kind, and its data as JSON.
type Notice = (String, RawJson);

/// The notices that were published since the caller last looked. The first look finds none.
pub struct NewNotices;

impl Watched for NewNotices {
    const NAME: &'static str = "notices";
    type Value = Vec<Notice>;

    fn version_row() -> String {
        COUNT.key("")
    }

    fn read(rows: &dyn Rows, seen: Option<u64>) -> io::Result<Vec<Notice>> {
        let Some(seen) = seen else { return Ok(Vec::new()) };
        let new = NOTICES.page(rows, Hex(seen), MAX_NOTICES as usize)?;
        Ok(new.into_iter().map(|(_, notice)| notice).collect())
    }
}

/// Publishes a notice, and drops the oldest notice if the table is full.
pub fn notify(rows: &mut dyn RowsMut, kind: &str, data: &impl Serialize) -> io::Result<()> {
    let number = NewNotices::version(rows)?;
    NOTICES.put(rows, Hex(number), &(kind.into(), RawJson::of(data)));
    COUNT.put(rows, "", &(number + 1));
    if let Some(old) = number.checked_sub(MAX_NOTICES) {
        NOTICES.remove(rows, Hex(old));
    }
    Ok(())
}

pub fn register(machines: &mut Machines) {
    machines.watched::<NewNotices>();
}
