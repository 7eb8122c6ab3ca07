//! What a command wants operators to hear of. Every node logs it, and puts it on its control stream.

use std::io;

use serde::{Deserialize, Serialize};

use crate::json::Verbatim;
use crate::store::{Hex, Machines, Query, Rows, RowsMut, Table};

/// The latest, by number: each one's kind and data.
const NOTICES: Table<Notice> = Table::new("store/notice/");
/// One row: how many there have been.
const COUNT: Table<u64> = Table::new("store/notices");
const KEPT: u64 = 1024;

type Notice = (String, Verbatim);

/// It holds how many the asker knows of.
#[derive(Serialize, Deserialize)]
pub struct Since(pub Option<u64>);

impl Query for Since {
    const NAME: &'static str = "notices";
    type Answer = (u64, Vec<Notice>);

    fn awaits(&self, rows: &dyn Rows) -> io::Result<Option<String>> {
        Ok((self.0 == Some(count(rows)?)).then(|| COUNT.key("")))
    }
}

pub fn notify(rows: &mut dyn RowsMut, kind: &str, data: &impl Serialize) -> io::Result<()> {
    let number = count(rows)?;
    NOTICES.put(rows, Hex(number), &(kind.into(), Verbatim::of(data)));
    COUNT.put(rows, "", &(number + 1));
    if let Some(old) = number.checked_sub(KEPT) {
        NOTICES.remove(rows, Hex(old));
    }
    Ok(())
}

pub fn register(machines: &mut Machines) {
    machines.query(|Since(seen), rows, _| {
        let count = count(rows)?;
        let new = NOTICES.page(rows, Hex(seen.unwrap_or(count)), KEPT as usize)?;
        Ok((count, new.into_iter().map(|(_, notice)| notice).collect()))
    });
}

fn count(rows: &dyn Rows) -> io::Result<u64> {
    Ok(COUNT.get(rows, "")?.unwrap_or(0))
}
