//! A timer is a command that is applied later, by log time. Timers are rows, so they last.

use std::fmt::Display;
use std::io;

use crate::store::raft::records::EncodedCommand;
use crate::store::{Command, Hex, Rows, RowsMut, Table, encode};

/// By time, command and id.
const TIMERS: Table<()> = Table::new("store/timer/");
/// One entry rings no more than this, so that it never holds up the log for long.
const MAX_TIMERS: usize = 500;

/// Replaces any timer with the same time, kind of command and `id`.
pub fn set_timer<C: Command>(rows: &mut dyn RowsMut, at: u64, id: impl Display, command: &C) {
    rows.write(TIMERS.key(format_args!("{}/{}/{id}", Hex(at), C::NAME)), Some(encode(command)));
}

pub fn cancel_timer<C: Command>(rows: &mut dyn RowsMut, at: u64, id: impl Display) {
    TIMERS.remove(rows, format_args!("{}/{}/{id}", Hex(at), C::NAME));
}

pub fn earliest(rows: &dyn Rows) -> io::Result<Option<u64>> {
    TIMERS.keys(rows, "", 1)?.first().map(|key| Ok(Hex::split(key)?.0)).transpose()
}

/// The keys of the earliest timers that are due.
pub fn due(rows: &dyn Rows, now: u64) -> io::Result<Vec<String>> {
    let mut keys = Vec::new();
    TIMERS.scan(rows, "", |key, _| {
        let is_due = Hex::split(key)?.0 <= now;
        keys.extend(is_due.then(|| key.to_owned()));
        Ok(is_due && keys.len() < MAX_TIMERS)
    })?;
    Ok(keys)
}

/// Removes a timer and returns its command, unless an earlier timer has cancelled it.
pub fn take(rows: &mut dyn RowsMut, key: &str) -> io::Result<Option<EncodedCommand>> {
    let Some(body) = TIMERS.raw(rows, key)? else { return Ok(None) };
    TIMERS.remove(rows, key);
    let name = Hex::split(key)?.1.split('/').next().unwrap_or_default();
    Ok(Some(EncodedCommand { name: name.into(), body }))
}
